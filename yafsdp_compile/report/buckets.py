"""Reads the buckets back from the step that was simulated, so that a report also shows what a user's pass did."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.report.graph_text import weight_names
from yafsdp_compile.simulation import Timeline


@dataclass
class BucketUse:
    """How often a step moves a bucket. `kept` counts the gathers that find it still in the arena."""

    region: int
    bucket: int
    label: str = ""
    weights: list[str] = field(default_factory=list)
    nbytes: int = 0
    forward_gathers: int = 0
    backward_gathers: int = 0
    kept: int = 0
    reduces: int = 0


def bucket_uses(regions: Sequence[Graphs], timeline: Timeline) -> list[BucketUse]:
    """The graphs cannot tell which gathers move data: between two, other graphs may or may not take the arena."""
    uses: dict[tuple[int, int | None], BucketUse] = {}
    for call in timeline.step.calls if timeline.step else ():
        region = call.binding.keys[0][0]
        graphs, names = regions[region], weight_names(regions[region])
        for each in call.binding.program.starts:
            own, nbytes = [names[i] for i in each.weights], sum(graphs.weights[i].nbytes for i in each.weights)
            use = uses.setdefault((region, each.bucket), BucketUse(region, each.bucket, label(own), own, nbytes))
            use.reduces += each.gradients
            use.kept += not each.gradients
    for span in (span for span in timeline.spans if span.lane == "gather"):
        use = uses[span.region, span.bucket]
        use.forward_gathers += not span.backward
        use.backward_gathers += span.backward
        use.kept = max(0, use.kept - 1)
    return sorted(uses.values(), key=lambda use: use.region)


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
