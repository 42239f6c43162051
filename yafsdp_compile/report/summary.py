"""The regions of one step, and the simulation of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.programs import program_of
from yafsdp_compile.report.graph_text import weight_names
from yafsdp_compile.report.tracing import GraphBreak, Trace
from yafsdp_compile.schedule.memory import Holdings
from yafsdp_compile.simulation import Occupancy, Span, Timeline, simulate

# From this one on, all microbatches are alike.
_PLAYED = 3


@dataclass
class BucketUse:
    """How often a step moves a bucket. `kept` counts the gathers that find it still in the arena."""

    region: int
    bucket: int
    label: str
    weights: list[str]
    nbytes: int
    forward_gathers: int = 0
    backward_gathers: int = 0
    kept: int = 0
    reduces: int = 0


@dataclass(eq=False, repr=False)
class Summary(Trace):
    """Every time, and the peak of memory, comes from a simulation."""

    title: str
    parameters: int
    holdings: Holdings

    @property
    def resident_bytes(self) -> int:
        """A rank's shards of weights and optimizer state."""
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
        kinds = {region.graphs.forward: region for region in reversed(self.regions)}
        made = {forward: region.unoptimized() for forward, region in kinds.items()}
        return self._simulate([made[region.graphs.forward] for region in self.regions])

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
        """They are read from the simulated step. Whether a gather moves data depends on the graphs around it."""
        uses: dict[tuple[int, int | None], BucketUse] = {}
        for call in self.timeline.step.calls if self.timeline.step else ():
            region = call.binding.keys[0][0]
            for each in call.binding.program.starts:
                own = [self._names[region][index] for index in each.weights]
                nbytes = sum(self.regions[region].graphs.weights[index].nbytes for index in each.weights)
                use = uses.setdefault((region, each.bucket), BucketUse(region, each.bucket, label(own), own, nbytes))
                use.reduces += each.gradients
                use.kept += not each.gradients
        for span in (span for span in self.timeline.spans if span.lane == "gather"):
            use = uses[span.region, span.bucket]
            use.forward_gathers += not span.backward
            use.backward_gathers += span.backward
            use.kept = max(0, use.kept - 1)
        return sorted(uses.values(), key=lambda use: use.region)

    def weights_of(self, item: Span | Occupancy) -> list[str]:
        return [self._names[item.region][index] for index in item.weights]

    @cached_property
    def _names(self) -> list[list[str]]:
        return [weight_names(region.graphs) for region in self.regions]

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


def label(names: Sequence[str]) -> str:
    """Names weights by their modules: `layers.0.mlp.up .. down`."""
    if not names:
        return ""
    if len(names) == 1:
        return names[0].removesuffix(".weight")
    first, last = (re.sub(r"\.(weight|bias)$", "", name).split(".") for name in (names[0], names[-1]))
    if first == last:
        return ".".join(first)
    shared = sum(1 for _ in takewhile(bool, map(str.__eq__, first, last)))
    if shared == min(len(first), len(last)):
        return ".".join(first[:shared])
    # A bare index says little without the list that it is in.
    shared -= shared > 0 and last[shared].isdigit()
    return f"{'.'.join(first)} .. {'.'.join(last[shared:])}"
