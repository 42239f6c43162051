"""The regions of one step, and the simulation of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.programs import program_of
from yafsdp_compile.report.buckets import BucketUse, bucket_uses
from yafsdp_compile.report.region import Region
from yafsdp_compile.report.tracing import GraphBreak
from yafsdp_compile.schedule.memory import Holdings, MemoryPlan
from yafsdp_compile.simulation import Timeline, simulate

# From this one on, all microbatches are alike.
_PLAYED = 3


@dataclass(eq=False, repr=False)
class Summary:
    """`regions` are in the order of their calls. Every time, and the peak of memory, comes from a simulation."""

    regions: Sequence[Region]
    title: str
    parameters: int
    holdings: Holdings
    breaks: Sequence[GraphBreak] = ()
    notes: Sequence[str] = ()
    plans: Sequence[MemoryPlan] = ()

    @property
    def resident_bytes(self) -> int:
        """A rank's shards of weights and AdamW state."""
        return self.holdings.stored

    @cached_property
    def timeline(self) -> Timeline:
        return self._played(1)

    def accumulated(self, microbatches: int) -> Timeline:
        """A step of so many microbatches, each of which reduces its gradients. It has the spans of the first three."""
        if microbatches <= _PLAYED:
            return self.timeline if microbatches == 1 else self._played(microbatches)
        before, last = self._played(_PLAYED - 1), self._played(_PLAYED)
        sums = "step_seconds", "compute_seconds", "exposed_seconds", "bytes_sent", "bytes_between_hosts"
        each = {name: getattr(last, name) - getattr(before, name) for name in sums}
        return replace(last, **{name: getattr(last, name) + (microbatches - _PLAYED) * each[name] for name in sums})

    def _played(self, microbatches: int) -> Timeline:
        away = {one.first_weight for plan in self.plans for one in plan.treatments if one.offloaded}
        regions = [region.graphs for region in self.regions]
        regions = [replace(one, offloaded=any(weight.name in away for weight in one.weights)) for one in regions]
        return self._simulate(
            regions, room=min((plan.room for plan in self.plans), default=None), microbatches=microbatches
        )

    @cached_property
    def baseline(self) -> Timeline:
        """The step if each weight were gathered and reduced by itself, while compute waits."""
        made: dict[int, Graphs] = {}
        for region in self.regions:
            if id(region.graphs.forward) not in made:
                made[id(region.graphs.forward)] = region.unoptimized()
        return self._simulate([made[id(region.graphs.forward)] for region in self.regions])

    def _simulate(self, graphs: Sequence[Graphs], **settings: Any) -> Timeline:
        return simulate(graphs, resident_bytes=self.resident_bytes, shard_dtype=self.holdings.shard_dtype, **settings)

    @property
    def step_seconds(self) -> float:
        return self.timeline.step_seconds

    @property
    def peak_bytes(self) -> int:
        return self.timeline.peak_bytes

    @cached_property
    def buckets(self) -> list[BucketUse]:
        return bucket_uses([region.graphs for region in self.regions], self.timeline)

    def break_seconds(self, graph_break: GraphBreak) -> float:
        """How long compute waits for the first gathers on the far side of a break, forward and backward."""
        first = {
            (place, backward, gather.bucket)
            for after in graph_break.before
            for place, backward in ((after, False), (after - 1, True))
            if place < len(self.regions) and not self.regions[place].eager
            for gather in program_of(self.regions[place].graphs, backward).prologue
        }
        seconds = 0.0
        for span in self.timeline.spans:
            if span.lane == "wait" and (key := (span.region, span.backward, span.bucket)) in first:
                first.remove(key)
                seconds += span.end - span.start
        return seconds

    @property
    def eager_seconds(self) -> float:
        """How long compute waits for the weights that are read outside any graph."""
        waits = (span for span in self.timeline.spans if span.lane == "wait" and self.regions[span.region].eager)
        return sum(span.end - span.start for span in waits)
