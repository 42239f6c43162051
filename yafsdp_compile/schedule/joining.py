"""Joins the programs of a step into one, so that blocks share an arena and overlap as a whole graph does.

It is the planner's problem once more, one level up. A call is a stage. The part of the arena that its program
reads is a bucket of weights, and the part that it only writes gradients to is that bucket's gradient.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from yafsdp_compile.schedule.calls import Call, Cue, Range, first_gathers
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.layout import ALIGNMENT
from yafsdp_compile.schedule.planning.placement import minimum_bytes
from yafsdp_compile.schedule.planning.search import best_placement
from yafsdp_compile.schedule.planning.types import Bucket, Plan, Stage

# Without a budget, cast shards are kept from forward to backward if they add no more than this to the arena.
_CASTS_SHARE = 1 / 8


@dataclass(frozen=True)
class Joined:
    """A cue for each call. With `keeps_casts`, backward sends the cast shards that forward sent."""

    cues: tuple[Cue, ...]
    arena_bytes: int
    keeps_casts: bool

    @cached_property
    def reusable(self) -> list[Range]:
        return first_gathers(part for cue in self.cues for part in cue.starts)


def join(calls: Sequence[Call], costs: Costs, budget: int | None, barriers: Collection[int] = ()) -> Joined:
    """No gather starts early across the start of a forward or backward, or across a position in `barriers`."""
    buckets, stages = _as_stages(calls)
    prices = costs.prices(
        one for call in calls if call.binding.program.backward for one in call.binding.program.layouts
    )
    least = minimum_bytes(buckets, stages)
    room = max(_default_room(buckets, stages) if budget is None else budget, least)
    plan = best_placement([(buckets, stages)], prices, room // ALIGNMENT * ALIGNMENT)
    cues, wanted = _read_plan(calls, plan)
    _start_early(cues, wanted, {*barriers, *(i for i, call in enumerate(calls) if call.opens)})
    gathers = (part for cue in cues for part in cue.starts if not part.instruction.gradients)
    casts = sum({k: one.nbytes // one.ranks for part in gathers for k, one in zip(part.keys, part.layouts)}.values())
    spare = plan.arena_bytes * _CASTS_SHARE if budget is None else budget - plan.arena_bytes
    return Joined(tuple(cues), plan.arena_bytes, any(call.in_backward for call in calls) and casts <= spare)


def _as_stages(calls: Sequence[Call]) -> tuple[list[Bucket], list[Stage]]:
    """A forward and its backward get the same bucket, so that what one leaves gathered can serve the other."""
    reads: dict[object, int] = {}
    for program, keys in ((call.binding.program, call.binding.keys) for call in calls):
        reads[keys] = max(reads.get(keys, 0), program.weight_bytes)
    for program, keys in ((call.binding.program, call.binding.keys) for call in calls):
        if program.gradient_extent[0] < reads[keys]:
            reads[keys] = max(reads[keys], program.arena_bytes)
    numbers = {keys: number for number, keys in enumerate(reads)}
    buckets, stages = [Bucket((), (), nbytes, 0) for nbytes in reads.values()], []
    for call in calls:
        program, number = call.binding.program, numbers[call.binding.keys]
        start, end = program.gradient_extent
        apart = end > buckets[number].nbytes
        if apart:
            buckets.append(Bucket((), (), 0, end - start))
        used = {*program.members("gather_start"), *program.members("reduce_start")}
        work = sum(program.layouts[index].nbytes for index in used) * (1 + program.backward)
        reading = program.weight_bytes > 0 or 0 < end <= buckets[number].nbytes
        stages.append(Stage(call.in_backward, (number,) * reading, (len(buckets) - 1,) * apart, work))
    return buckets, stages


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


def _read_plan(calls: Sequence[Call], plan: Plan) -> tuple[list[Cue], list[int]]:
    """Each call's cue, and the call during which the plan would have its gathers start."""
    gathers: dict[int, list[tuple[int, int]]] = {}
    reduces: dict[int, int] = {}
    for boundary, events in enumerate(plan.events):
        for event in events:
            if event.kind == "gather_start":
                gathers.setdefault(event.bucket, []).append((boundary, event.offset))
            elif event.kind == "reduce_start":
                reduces[event.bucket] = event.offset
    cues, wanted, bases = [], [], dict[int, int]()
    for position, (call, stage) in enumerate(zip(calls, plan.stages)):
        start = position - 1
        for event in plan.events[position]:
            if event.kind == "gather_wait":
                start, bases[event.bucket] = gathers[event.bucket].pop(0)
        base = shift = sum(bases[number] for number in stage.reads)
        for number in stage.gradients:
            shift = reduces[number] - call.binding.program.gradient_extent[0]
        cues.append(Cue(call.binding, base, shift))
        wanted.append(start)
    return cues, wanted


def _start_early(cues: Sequence[Cue], wanted: Sequence[int], barriers: Collection[int]) -> None:
    due: list[list[Range]] = [[] for _ in cues]
    earliest = 0
    for position, cue in enumerate(cues):
        earliest = position if position in barriers else max(earliest, wanted[position])
        for part in cue.prologue:
            clashes = (i for i in range(earliest, position) if any(map(part.overlaps, cues[i].starts)))
            # Gathers start in the order in which they are needed.
            if (earliest := max(clashes, default=earliest - 1) + 1) < position:
                due[earliest].append(part)
        if any(not part.instruction.gradients for part in cue.starts[len(cue.prologue) :]):
            earliest = position
    for cue, parts in zip(cues, due):
        first = max((i + 1 for i, part in enumerate(cue.starts) if not part.instruction.gradients), default=0)
        # They take turns with the reduces. All at once they would hold up the first, whose memory is needed sooner.
        for number, part in enumerate(parts):
            cue.ahead[first + number * (len(cue.starts) - first) // len(parts)].append(part)
