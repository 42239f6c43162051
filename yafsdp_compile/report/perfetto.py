"""A simulated step in Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

import json
from typing import Any

from yafsdp_compile.report.buckets import label
from yafsdp_compile.report.graph_text import weight_names
from yafsdp_compile.report.summary import Summary

_LANES = ("compute", "wait", "gather", "reduce", "all_reduce", "upload", "download", "tokens")


def render(report: Summary) -> str:
    names = [weight_names(region.graphs) for region in report.regions]
    events: list[dict[str, Any]] = []
    timelines = {"planned": report.timeline, "unoptimized": report.baseline}
    for pid, (title, timeline) in enumerate(timelines.items(), 1):
        process = f"{report.title}: {title} schedule (simulation)"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}})
        # Slices of one track must nest, and gathers within and between hosts can overlap.
        tracks: dict[tuple[str, int], float] = {}
        for span in timeline.spans:
            row = next(n for n in range(len(tracks) + 1) if tracks.get((span.lane, n), 0.0) <= span.start + 1e-12)
            tid = pid * 1000 + _LANES.index(span.lane) * 100 + row
            if (span.lane, row) not in tracks:
                events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": span.lane}})
            tracks[span.lane, row] = span.end
            weights = [names[span.region][index] for index in span.weights]
            action = span.name if span.lane == "compute" else span.lane
            start, end = round(span.start * 1e9), round(span.end * 1e9)
            events.append(
                {
                    "ph": "X",
                    "name": f"{action} {label(weights)}".strip(),
                    "cat": span.lane,
                    "pid": pid,
                    "tid": tid,
                    "ts": start / 1e3,
                    "dur": (end - start) / 1e3,
                    "args": {"weights": weights, "backward": span.backward},
                }
            )
        for time, nbytes in timeline.memory:
            events.append({"ph": "C", "name": "memory", "pid": pid, "ts": time * 1e6, "args": {"bytes": nbytes}})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
