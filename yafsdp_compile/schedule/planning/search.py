"""Picks the bucket size, prefetch distance and reduces in flight that give the shortest step.

Ranks plan alone and must agree, so the search may not look at batch shapes. It assumes the batch at which
scheduling matters most, where a weight's matrix product takes as long as its gather, and also batches of
half and twice that size, where the link or the compute is the limit.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence

from yafsdp_compile.schedule.layout import ALIGNMENT, Layout, align
from yafsdp_compile.schedule.planning.buckets import find_buckets, find_stages, lend_room
from yafsdp_compile.schedule.planning.placement import minimum_bytes, place
from yafsdp_compile.schedule.planning.types import Access, Bucket, Plan, Policy, Prices, Stage

_INTENSITIES = (0.5, 1.0, 2.0)
_DISTANCES = (1, 2, 3, 4, 6, 10)
# A layer travels whole if it is at most this many times the natural size of a bucket.
_LAYER_LIMIT = 2
# A weight with this share of a graph's bytes, such as a head beside a norm, counts as its only one.
_ALONE = 0.9

Grouping = tuple[Sequence[Bucket], Sequence[Stage]]


class BudgetError(ValueError):
    """The memory budget is below `minimum` bytes, the least that one stage of the graph needs."""

    def __init__(self, budget: int, minimum: int, culprit: str) -> None:
        super().__init__(
            f"memory_budget is {budget} bytes, but this graph needs at least {minimum} bytes "
            f"({math.ceil(minimum / 2**20)}MiB), mostly for {culprit}. Raise the budget or leave it out."
        )
        self.minimum = minimum


def step_seconds(plan: Plan, prices: Prices, intensity: float = 1.0) -> float:
    """Plays the plan on one stream of compute and one link that serves collectives in order."""
    now = link_free = 0.0
    done: dict[tuple[str, int], float] = {}
    for events, stage in zip(plan.events, (*plan.stages, Stage(backward=True))):
        for event in events:
            bucket = plan.buckets[event.bucket]
            collective, moment = event.kind.split("_")
            if moment == "wait":
                now = max(now, done.pop((collective, event.bucket), 0.0))
            elif moment == "start" and not event.kept:
                gather = prices.backward_gather if stage.backward else prices.forward_gather
                price = prices.reduce if collective == "reduce" else gather
                seconds = price.seconds(bucket.gradient_nbytes if collective == "reduce" else bucket.nbytes)
                now += price.host
                done[collective, event.bucket] = link_free = max(now, link_free) + seconds
        now += stage.work * prices.forward_gather.per_byte * intensity
        if stage.exchanged and prices.exchange is not None:
            # Tokens queue behind the collectives that have started, and compute waits for them.
            now = link_free = max(now, link_free) + prices.exchange.seconds(stage.exchanged * prices.rows * intensity)
    return max(now, link_free)


def natural_bucket_bytes(prices: Prices) -> int:
    """The power of two at which latency and the host's work are about an eighth of a gather."""
    price = prices.forward_gather
    return 2 ** round(math.log2(min(max(8 * (price.latency + price.host) / price.per_byte, 2**20), 2**30)))


def usual_bucket_bytes(weights: Sequence[Layout], natural: int) -> int:
    """One layer's weights, if near the natural size. A matrix whose size occurs three times is a layer's."""
    sizes = Counter(align(weight.nbytes) for weight in weights if len(weight.shape) > 1)
    repeated = {nbytes: count for nbytes, count in sizes.items() if count > 2}
    layer = sum(nbytes * count for nbytes, count in repeated.items()) // (math.gcd(*repeated.values()) or 1)
    return max(layer if layer <= _LAYER_LIMIT * natural else natural, natural // 8, *repeated)


def default_budget(buckets: Sequence[Bucket], stages: Sequence[Stage], usual: int) -> int:
    """Two usual buckets with their gradients, or one beside the largest stage, whatever the model's depth."""
    gradient = sum(bucket.gradient_nbytes for bucket in buckets) / (sum(bucket.nbytes for bucket in buckets) or 1)
    pool = sum(bucket.nbytes for bucket in buckets if bucket.pool)
    return max(pool + 2 * align(math.ceil(usual * (1 + max(gradient, 0.5)))), minimum_bytes(buckets, stages) + usual)


def best_plan(
    weights: Sequence[Layout],
    accesses: Sequence[Access],
    prices: Prices,
    budget: int | None = None,
    *,
    bucket_bytes: int | None = None,
    prefetch: int | None = None,
    reduces_in_flight: int | None = None,
    keep: bool = True,
    pool: bool = True,
    lend: bool = True,
    part: bool = False,
    lean: bool = False,
) -> Plan:
    """Searches the choices that are left as `None`. A graph that is a `part` of a model has others beside it.

    A `lean` plan takes no more of the budget than it would without one.
    """
    natural = natural_bucket_bytes(prices)
    usual = usual_bucket_bytes(weights, natural)
    pool_bytes = usual // 2 if pool else 0

    @functools.cache
    def group(size: int | None) -> Grouping:
        buckets = find_buckets(weights, accesses, size, pool_bytes)
        large = 2 * usual if lend and size else math.inf
        return buckets, lend_room(buckets, find_stages(buckets, accesses), large)

    if part and bucket_bytes is None:
        # Its neighbours hide its collectives, so the fewest are best, as long as two such graphs fit.
        single = group(1 if len(weights) == 1 else None)
        sizes = [weight.nbytes for weight in weights]
        if lend and (budget is None or lean) and len(sizes) > 1 and max(sizes) > max(_ALONE * sum(sizes), natural / 2):
            single = single[0], lend_room(*single, 0)
        least, small = minimum_bytes(*single), sum(sizes) <= _LAYER_LIMIT * natural
        if (small or len(weights) == 1) and (budget is None or 2 * least <= budget):
            return place(*single, least, Policy(1, 1 if reduces_in_flight is None else reduces_in_flight, keep))

    sizes = [bucket_bytes] if bucket_bytes else [usual // 4, usual // 2, usual, 2 * usual, 4 * usual]
    if budget is None or lean:
        default = default_budget(*group(sizes[0]), usual)
        budget = min(budget or default, default)
    limit = budget // ALIGNMENT * ALIGNMENT
    if minimum_bytes(*group(sizes[0])) > limit:
        sizes = [bucket_bytes or 1]
        if minimum_bytes(*group(sizes[0])) > limit:
            pool_bytes, with_pool = 0, minimum_bytes(*group(sizes[0]))
            group.cache_clear()
            if (minimum := minimum_bytes(*group(sizes[0]))) > limit:
                largest = max(weights, key=lambda weight: weight.nbytes)
                raise BudgetError(budget, min(minimum, with_pool), largest.name or "its largest weight")
    groupings = [group(size) for size in sizes if minimum_bytes(*group(size)) <= limit]
    return best_placement(groupings, prices, limit, prefetch, reduces_in_flight, keep)


def best_placement(
    groupings: Sequence[Grouping],
    prices: Prices,
    budget: int,
    prefetch: int | None = None,
    reduces_in_flight: int | None = None,
    keep: bool = True,
) -> Plan:
    """Varies one choice at a time, until none improves the step."""

    @functools.cache
    def attempt(slots: bool, grouping: int, ahead: int, in_flight: int) -> tuple[float, Plan]:
        plan = place(*groupings[grouping], budget, Policy(ahead, in_flight, keep, prefetch is None, slots))
        return sum(step_seconds(plan, prices, intensity) for intensity in _INTENSITIES), plan

    axes = [
        range(len(groupings)),
        _DISTANCES if prefetch is None else [prefetch],
        _DISTANCES if reduces_in_flight is None else [reduces_in_flight],
    ]

    def descend(slots: bool, distance: int) -> tuple[float, Plan]:
        choice = (len(groupings) - 1) // 2, *(distance if distance in axis else axis[0] for axis in axes[1:])
        for _ in range(2):
            for position, axis in enumerate(axes):
                neighbours = [(*choice[:position], value, *choice[position + 1 :]) for value in axis]
                choice = min(neighbours, key=lambda neighbour: attempt(slots, *neighbour)[0])
        return attempt(slots, *choice)

    # Slots reach the top of the budget, so they are only for a budget that the weights would fill anyway.
    is_tight = sum(bucket.nbytes for bucket in groupings[0][0]) > budget
    # Small buckets want long distances and large ones short, and no change of one choice leads from here to there.
    return min(descend(False, 3), descend(False, 1), descend(is_tight, 1), key=lambda scored: scored[0])[1]
