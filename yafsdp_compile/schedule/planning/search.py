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
from dataclasses import replace

from yafsdp_compile.schedule.layout import ALIGNMENT, Layout, align
from yafsdp_compile.schedule.planning.buckets import find_buckets, find_stages
from yafsdp_compile.schedule.planning.placement import minimum_bytes, place
from yafsdp_compile.schedule.planning.types import Access, Bucket, Plan, Policy, Prices, Stage

_INTENSITIES = (0.5, 1.0, 2.0)
_DISTANCES = (1, 2, 3, 4, 6, 10)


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
                if collective == "reduce":
                    seconds = prices.reduce.seconds(bucket.gradient_nbytes)
                else:
                    price = prices.backward_gather if stage.backward else prices.forward_gather
                    seconds = price.seconds(bucket.nbytes)
                done[collective, event.bucket] = link_free = max(now, link_free) + seconds
        now += stage.work * prices.forward_gather.per_byte * intensity
    return max(now, link_free)


def natural_bucket_bytes(prices: Prices) -> int:
    """The power of two at which latency is about an eighth of a gather."""
    price = prices.forward_gather
    return 2 ** round(math.log2(min(max(8 * price.latency / price.per_byte, 2**20), 2**28)))


def default_budget(weights: Sequence[Layout], natural: int) -> int:
    """Room for two of the largest weight and its gradient, whatever the model's depth.

    A size that occurs three times is a layer's and not an embedding's, so it also gets a second gradient:
    one is being reduced while the next is computed.
    """
    counts = Counter((align(weight.nbytes), align(weight.gradient_nbytes)) for weight in weights)
    needs = (2 * nbytes + (2 if count > 2 else 1) * gradient for (nbytes, gradient), count in counts.items())
    return max([4 * natural, *needs])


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
) -> Plan:
    """Searches the choices that are left as `None`, one at a time, until none improves the step."""
    natural = natural_bucket_bytes(prices)
    pool_bytes = natural // 2 if pool else 0

    @functools.cache
    def group(size: int) -> tuple[tuple[Bucket, ...], tuple[Stage, ...]]:
        buckets = find_buckets(weights, accesses, size, pool_bytes)
        return buckets, find_stages(buckets, accesses)

    sizes = [bucket_bytes] if bucket_bytes else [natural // 4, natural // 2, natural, 2 * natural, 4 * natural]
    if budget is None:
        budget = max(default_budget(weights, natural), minimum_bytes(*group(sizes[0])) + natural)
    limit = budget // ALIGNMENT * ALIGNMENT
    if minimum_bytes(*group(sizes[0])) > limit:
        sizes = [bucket_bytes or 1]
        if minimum_bytes(*group(sizes[0])) > limit:
            pool_bytes, with_pool = 0, minimum_bytes(*group(sizes[0]))
            group.cache_clear()
            if (minimum := minimum_bytes(*group(sizes[0]))) > limit:
                largest = max(weights, key=lambda weight: weight.nbytes)
                raise BudgetError(budget, min(minimum, with_pool), largest.name or "its largest weight")

    @functools.cache
    def attempt(size: int, ahead: int, in_flight: int) -> tuple[float, Plan]:
        plan = place(*group(size), limit, Policy(ahead, in_flight, keep, fill=prefetch is None))
        return sum(step_seconds(plan, prices, intensity) for intensity in _INTENSITIES), plan

    axes = [
        [size for size in sizes if minimum_bytes(*group(size)) <= limit],
        _DISTANCES if prefetch is None else [prefetch],
        _DISTANCES if reduces_in_flight is None else [reduces_in_flight],
    ]
    choice = tuple(axis[(len(axis) - 1) // 2] for axis in axes)
    for _ in range(2):
        for position, axis in enumerate(axes):
            neighbours = [(*choice[:position], value, *choice[position + 1 :]) for value in axis]
            choice = min(neighbours, key=lambda neighbour: attempt(*neighbour)[0])
    plan = attempt(*choice)[1]
    # Where the budget binds, the last gap is an accident of packing: take it, so that depth cannot show.
    return replace(plan, arena_bytes=limit) if sum(bucket.nbytes for bucket in plan.buckets) > limit else plan
