"""`Report`: the regions of one step, and the simulation of it."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs, Pass
from yafsdp_compile.passes.nodes import arguments
from yafsdp_compile.passes.pipeline import default_passes, run_passes
from yafsdp_compile.passes.programs import program_of
from yafsdp_compile.report import page, perfetto, text
from yafsdp_compile.report.buckets import BucketUse, bucket_uses
from yafsdp_compile.report.region import Region
from yafsdp_compile.report.tracing import GraphBreak
from yafsdp_compile.schedule.memory_plan import MemoryPlan
from yafsdp_compile.simulation import Timeline, simulate

File = str | os.PathLike[str] | None


@dataclass(eq=False, repr=False)
class Report:
    """`regions` are in the order of their calls. `resident_bytes` are a rank's shards of weights and AdamW state.

    Every time, and the peak of memory, comes from a simulation.
    """

    regions: Sequence[Region]
    title: str
    parameters: int
    resident_bytes: int
    shard_dtype: torch.dtype = torch.float32
    breaks: Sequence[GraphBreak] = ()
    notes: Sequence[str] = ()
    plans: Sequence[MemoryPlan] = ()

    @classmethod
    def from_graphs(
        cls, traced: Sequence[Graphs], passes: Sequence[Pass] | None = None, title: str = "Model"
    ) -> Report:
        """Runs `passes` on copies of graphs that no pass has seen. Shards are taken to be float32."""
        passes = default_passes() if passes is None else passes
        done: dict[int, Region] = {}
        numel: dict[object, int] = {}
        resident: dict[object, int] = {}
        for position, graphs in enumerate(traced):
            if id(graphs.forward) not in done:
                done[id(graphs.forward)] = region = Region(graphs.copy(), graphs, passes)
                run_passes(region.graphs, passes)
            nodes = graphs.backward.graph.nodes if graphs.backward is not None else ()
            trained = {arguments(node)[2] for node in nodes if node.target is ops.reduce_grad}
            for index, weight in enumerate(graphs.weights):
                key = weight.name or (position, index)
                numel[key] = weight.numel
                resident[key] = weight.piece_numel * (12 if index in trained else 4)
        regions = [done[id(graphs.forward)].on(graphs.weights) for graphs in traced]
        return cls(regions, title, sum(numel.values()), sum(resident.values()))

    @cached_property
    def timeline(self) -> Timeline:
        away = {one.first_weight for plan in self.plans for one in plan.treatments if one.offloaded}
        regions = [region.graphs for region in self.regions]
        regions = [replace(one, offloaded=any(weight.name in away for weight in one.weights)) for one in regions]
        return self._simulate(regions, min((plan.room for plan in self.plans), default=None))

    @cached_property
    def baseline(self) -> Timeline:
        """The step if each weight were gathered and reduced by itself, while compute waits."""
        made: dict[int, Graphs] = {}
        for region in self.regions:
            if id(region.graphs.forward) not in made:
                made[id(region.graphs.forward)] = region.unoptimized()
        return self._simulate([made[id(region.graphs.forward)] for region in self.regions])

    def _simulate(self, graphs: Sequence[Graphs], room: int | None = None) -> Timeline:
        return simulate(graphs, resident_bytes=self.resident_bytes, shard_dtype=self.shard_dtype, room=room)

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

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__

    def to_json(self, file: File = None) -> str:
        """Like the other `to_` methods, it returns the text, and also writes it to `file` if there is one."""
        timeline, first = self.timeline, self.regions[0].graphs
        facts = {
            "title": self.title,
            "simulation": True,
            "parameters": self.parameters,
            "world_size": first.topology.shard_ranks * first.topology.replicas,
            **{key: getattr(first.topology, key) for key in ("shard_ranks", "replicas", "secondary_ranks")},
            "hardware": first.hardware.name,
            "step_seconds": timeline.step_seconds,
            "compute_seconds": timeline.compute_seconds,
            "exposed_seconds": timeline.exposed_seconds,
            "peak_bytes": timeline.peak_bytes,
            "resident_bytes": self.resident_bytes,
            "arena_bytes": timeline.arena_bytes,
            "bytes_sent": timeline.bytes_sent,
            "bytes_between_hosts": timeline.bytes_between_hosts,
            "regions": [
                {
                    "eager": region.eager,
                    "passes": region.pass_names,
                    "policy": region.graphs.plan and asdict(region.graphs.plan.policy),
                }
                for region in self.regions
            ],
            "buckets": [asdict(use) for use in self.buckets],
            "graph_breaks": [
                {"reason": each.reason, "place": each.place, "wait_seconds": self.break_seconds(each)}
                for each in self.breaks
            ],
            "eager_wait_seconds": self.eager_seconds,
            "memory_plans": [{**asdict(plan), "peak": plan.peak} for plan in self.plans],
            "notes": list(self.notes),
        }
        return _write(json.dumps(facts, indent=2), file)

    def to_html(self, file: File = None) -> str:
        """One page that needs no other file and no network."""
        return _write(page.render(self), file)

    def to_perfetto(self, file: File = None) -> str:
        """The simulated step and the unoptimized one, in the trace format that Perfetto opens."""
        return _write(perfetto.render(self), file)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" style="width:100%;height:900px;border:0" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe>'
        )


def _write(content: str, file: File) -> str:
    if file is not None:
        Path(file).write_text(content, encoding="utf-8")
    return content
