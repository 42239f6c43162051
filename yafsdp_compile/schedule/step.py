"""A `Step`, and its planner, which has the calls share an arena and overlap as the layers of one graph do.

It is the planner's problem once more, one level up. A call is a stage. The part of the arena that its program
reads is a bucket of weights, and the part that it only writes gradients to is that bucket's gradient. The calls of a
block that no one graph covers share a bucket, a stage and a launch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

from yafsdp_compile.schedule.calls import Binding, Call, CallPlan, Range, first_gathers, joined
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.layout import ALIGNMENT
from yafsdp_compile.schedule.planning.placement import minimum_bytes
from yafsdp_compile.schedule.planning.search import best_placement
from yafsdp_compile.schedule.planning.types import Bucket, Plan, Prices, Stage

# Without a budget, uploaded shards are kept from forward to backward if they add no more than this to the arena.
_UPLOADS_SHARE = 1 / 8
_TINY_SHARE = 1 / 64


@dataclass(frozen=True)
class Step:
    """All that a steady step does. Each of its `calls` has a plan, which places its instructions in the arena.

    No gather starts early across a position in `barriers`. With `keeps_uploads`, backward sends the offloaded shards
    that forward uploaded.
    """

    calls: tuple[Call, ...]
    barriers: frozenset[int]
    call_plans: tuple[CallPlan, ...]
    arena_bytes: int
    keeps_uploads: bool

    @cached_property
    def ends(self) -> set[int]:
        """The positions that follow the last call of a forward or a backward."""
        return {len(self.calls), *(position for position, call in enumerate(self.calls) if call.opens)}

    @cached_property
    def meetings(self) -> set[int]:
        """The positions of the calls before which ranks make sure that they agree.

        Batches are compared, and tables' rows counted, at a meeting too. In most models that is one of the four.
        """
        counting = (i for i, call in enumerate(self.calls) if call.checks_batch or call.binding.program.has_tables)
        return {*self.ends, *(end - 1 for end in self.ends), *self.barriers, *counting}

    @cached_property
    def reusable(self) -> list[Range]:
        return first_gathers(part for call_plan in self.call_plans for part in call_plan.starts)


def plan_step(
    calls: Sequence[Call], costs: Costs, budget: int | None, barriers: Collection[int] = (), keeps_all: bool = False
) -> Step:
    """Without a `budget`, it has room for about two calls, and if it `keeps_all` also for every weight."""
    bindings = [call.binding for call in calls]
    prices = costs.prices(one for binding in bindings if binding.program.backward for one in binding.program.layouts)
    blocks = _split_blocks(bindings, budget)
    bases, pool_bytes = _pool([binding for binding in bindings if binding.keys not in blocks], budget)
    positions = [position for position, binding in enumerate(bindings) if binding.keys not in bases]
    buckets, stages, places = _as_stages([calls[position] for position in positions], blocks)
    room = _default_room(buckets, stages) if budget is None else (budget - pool_bytes) // ALIGNMENT * ALIGNMENT
    room += sum(bucket.nbytes for bucket in buckets) if keeps_all and budget is None else 0
    plan = _placement(tuple(buckets), tuple(stages), prices, room)

    found, placed = list(_read_plan(plan)), dict(zip(positions, places))
    firsts = {place.stage: position for position, place in reversed(placed.items())}
    call_plans, wanted = [], []
    for position, binding in enumerate(bindings):
        if position in placed:
            base, gradients, start = found[(place := placed[position]).stage]
            base, gradients = base + place.offset, gradients if place.is_apart else None
        else:
            base, gradients, start = plan.arena_bytes + bases[binding.keys], None, 0
        call_plans.append(
            CallPlan(binding, base, base if gradients is None else gradients - binding.program.gradient_extent[0])
        )
        wanted.append(firsts[start] if start > 0 else 0)
    opens = {*barriers, *(position for position, call in enumerate(calls) if call.opens)}
    _start_early(call_plans, wanted, opens, blocks)

    nbytes = max(plan.arena_bytes + pool_bytes, ALIGNMENT)
    gathers = (part for call_plan in call_plans for part in call_plan.starts if not part.instruction.gradients)
    layouts = {copy: layout for part in gathers for copy, layout in zip(part.copies, part.layouts)}.values()
    uploads = sum(layout.nbytes // layout.ranks for layout in layouts if layout.offload)
    spare = nbytes * _UPLOADS_SHARE if budget is None else budget - nbytes
    keeps_uploads = any(call.in_backward for call in calls) and uploads <= spare
    return Step(tuple(calls), frozenset(barriers), tuple(call_plans), nbytes, keeps_uploads)


@lru_cache(maxsize=8)
def _placement(buckets: tuple[Bucket, ...], stages: tuple[Stage, ...], prices: Prices, room: int) -> Plan:
    """Cached, since steps that differ only in what they recompute mostly pose the same problem."""
    return best_placement([(buckets, stages)], prices, max(room, minimum_bytes(buckets, stages)))


def _pool(bindings: Sequence[Binding], budget: int | None) -> tuple[dict[object, int], int]:
    """Gives tiny calls, such as a last norm, room of their own, where they stand in no other's way."""
    needs: dict[object, int] = {}
    for binding in bindings:
        needs[binding.keys] = max(needs.get(binding.keys, 0), binding.program.arena_bytes)
    largest = max(needs.values(), default=0)
    tiny = {keys: need for keys, need in needs.items() if need < largest * _TINY_SHARE}
    *bases, total = accumulate(tiny.values(), initial=0)
    fits = total <= (largest / 8 if budget is None else min(largest / 8, budget - largest))
    return (dict(zip(tiny, bases)), total) if fits else ({}, 0)


def _split_blocks(bindings: Sequence[Binding], budget: int | None) -> dict[object, object]:
    """The block of the keys of each call that is one of several there, unless a budget has no room for it whole."""
    needs: dict[object, dict[object, int]] = {}
    for binding in (binding for binding in bindings if binding.block is not None):
        own = needs.setdefault(binding.block, {})
        own[binding.keys] = max(own.get(binding.keys, 0), binding.program.arena_bytes)
    fitting = {block: own for block, own in needs.items() if budget is None or 2 * sum(own.values()) <= budget}
    return {keys: block for block, own in fitting.items() if len(own) > 1 for keys in own}


class _Place(NamedTuple):
    """A call's weights lie at an `offset` in its stage's bucket. Its gradients lie there too, or `is_apart`."""

    stage: int
    offset: int
    is_apart: bool


def _as_stages(
    calls: Sequence[Call], blocks: Mapping[object, object]
) -> tuple[list[Bucket], list[Stage], list[_Place]]:
    """A forward and its backward get the same bucket, so that what one leaves gathered can serve the other."""
    reads: dict[object, int] = {}
    bindings = [call.binding for call in calls]
    for binding in bindings:
        reads[binding.keys] = max(reads.get(binding.keys, 0), binding.program.weight_bytes)
    for binding in bindings:
        if binding.program.gradient_extent[0] < reads[binding.keys]:
            reads[binding.keys] = max(reads[binding.keys], binding.program.arena_bytes)
    sizes, offsets = Counter[object](), {}
    for keys, nbytes in reads.items():
        offsets[keys] = sizes[blocks.get(keys, keys)]
        sizes[blocks.get(keys, keys)] += nbytes
    numbers = {owner: number for number, owner in enumerate(sizes)}
    buckets, stages, places = [Bucket((), (), nbytes, 0) for nbytes in sizes.values()], list[Stage](), []
    for position, call in enumerate(calls):
        program, keys = call.binding.program, call.binding.keys
        (start, end), number = program.gradient_extent, numbers[blocks.get(keys, keys)]
        if apart := end > reads[keys]:
            buckets.append(Bucket((), (), 0, end - start))
        used = {*program.members("gather_start"), *program.members("reduce_start")}
        work: float = sum(program.layouts[index].nbytes for index in used) * (1 + program.backward)
        reading = program.weight_bytes > 0 or 0 < end <= reads[keys]
        exchanged = sum(each.row_bytes for each in program.instructions)
        goes_on = position and keys in blocks and blocks[keys] == blocks.get(bindings[position - 1].keys)
        if goes_on and not call.opens and not stages[-1].gradients:
            last = stages.pop()
            reading, work, exchanged = reading or bool(last.reads), work + last.work, exchanged + last.exchanged
        places.append(_Place(len(stages), offsets[keys], apart))
        stages.append(
            Stage(call.in_backward, (number,) * reading, (len(buckets) - 1,) * apart, work, exchanged=exchanged)
        )
    return buckets, stages, places


def _default_room(buckets: Sequence[Bucket], stages: Sequence[Stage]) -> int:
    """Two of the calls that move most of the bytes, or the largest call and the weights of one of those."""
    needs: dict[int, tuple[int, int]] = {}
    for stage in stages:
        weights = sum(buckets[number].nbytes for number in stage.reads)
        need = weights + sum(buckets[number].gradient_nbytes for number in stage.gradients), weights
        for number in (stage.reads or stage.gradients)[:1]:
            needs[number] = max(needs.get(number, need), need)
    counts = Counter(needs.values())
    usual, weights = max(counts, key=lambda need: need[0] * counts[need], default=(0, 0))
    return min(max(2 * usual, minimum_bytes(buckets, stages) + weights), sum(need for need, _ in needs.values()))


def _read_plan(plan: Plan) -> Iterator[tuple[int, int | None, int]]:
    """For each stage, the offset of its weights, that of its gradients if apart, and when its gathers may start."""
    gathers: dict[int, list[tuple[int, int]]] = {}
    reduces: dict[int, int] = {}
    for boundary, events in enumerate(plan.events):
        for event in events:
            if event.kind == "gather_start":
                gathers.setdefault(event.bucket, []).append((boundary, event.offset))
            elif event.kind == "reduce_start":
                reduces[event.bucket] = event.offset
    bases: dict[int, int] = {}
    for now, stage in enumerate(plan.stages):
        start = now - 1
        for event in (event for event in plan.events[now] if event.kind == "gather_wait"):
            start, bases[event.bucket] = gathers[event.bucket].pop(0)
        yield sum(bases[number] for number in stage.reads), next(map(reduces.get, stage.gradients), None), start


def _start_early(
    call_plans: Sequence[CallPlan], wanted: Sequence[int], barriers: Collection[int], blocks: Mapping[object, object]
) -> None:
    due: list[list[Range]] = [[] for _ in call_plans]
    earliest, runs = 0, accumulate(position in barriers for position in range(len(call_plans)))
    owners = [(run, blocks.get(one.binding.keys, one)) for run, one in zip(runs, call_plans)]
    for _, group in groupby(range(len(call_plans)), owners.__getitem__):
        position, *rest = group
        plans = call_plans[position : position + 1 + len(rest)]
        earliest = position if position in barriers else max(earliest, wanted[position])
        parts = plans[0].prologue
        if rest:
            # The block's own calls may overwrite the later of these before they are read.
            free = first_gathers(part for plan in plans for part in plan.starts)
            members = [part for part in dict.fromkeys(part for one in plans for part in one.prologue) if part in free]
            parts = [joined(members)] if members else []
        for part in parts:
            own = part.members or (part,)
            clashes = (
                i for i in range(earliest, position) if any(x.overlaps(y) for x in own for y in call_plans[i].starts)
            )
            # Gathers start in the order in which they are needed.
            if (earliest := max(clashes, default=earliest - 1) + 1) < position:
                due[earliest].append(part)
            elif rest:
                plans[0].ahead[0].append(part)
        if any(not part.instruction.gradients for plan in plans for part in plan.starts[len(plan.prologue) :]):
            earliest = position + len(rest)
    for call_plan, parts in zip(call_plans, due):
        first = max((i + 1 for i, part in enumerate(call_plan.starts) if not part.instruction.gradients), default=0)
        # They take turns with the reduces. All at once they would hold up the first, whose memory is needed sooner.
        for number, part in enumerate(parts):
            call_plan.ahead[first + number * (len(call_plan.starts) - first) // len(parts)].append(part)
