"""`Report`: a summary that can be printed and saved."""

from __future__ import annotations

import html
import json
import os
from dataclasses import asdict, replace
from pathlib import Path

from yafsdp_compile.report import page, perfetto, text
from yafsdp_compile.report.summary import Summary

File = str | os.PathLike[str] | None


class Report(Summary):
    """What `explain` returns. Print it, or read its figures. Times and peaks are simulated, for one rank."""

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
            "world_size": first.topology.world_size,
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
                    "passes": region.last_stage.names,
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
            "memory_plans": [{**asdict(replace(plan, front=())), "peak": plan.peak} for plan in self.plans],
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
