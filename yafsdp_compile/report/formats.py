"""`Report`: a summary that can be printed and saved."""

from __future__ import annotations

import html
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from yafsdp_compile.report import page, text
from yafsdp_compile.report.summary import Summary, label
from yafsdp_compile.simulation import Timeline
from yafsdp_compile.weights.atomic import Contents, Staging

File = str | os.PathLike[str] | None
_LANES = ("compute", "wait", "gather", "reduce", "all_reduce", "upload", "download", "tokens")


class Report(Summary):
    """What `explain` returns. Print it, or read its figures. Times and peaks are simulated, for one rank."""

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__

    def facts(self, step: Timeline) -> dict[str, Any]:
        """What its JSON shares with that of `yafsdp plan`."""
        first = self.regions[0].graphs
        return {
            "title": self.title,
            "simulation": True,
            "parameters": self.parameters,
            **{
                key: getattr(first.topology, key)
                for key in ("world_size", "shard_ranks", "replicas", "secondary_ranks")
            },
            "hardware": first.hardware.name,
            **step.figures,
            "is_complete": self.is_complete,
            "resident_bytes": self.resident_bytes,
            "graph_breaks": [
                {"reason": each.reason, "place": each.place, "wait_seconds": self.break_seconds(each)}
                for each in self.breaks
            ],
            "eager_wait_seconds": self.eager_seconds,
            "memory_plans": [{**asdict(replace(plan, front=())), "peak": plan.peak} for plan in self.plans],
            "notes": self.notes,
        }

    def to_json(self, file: File = None) -> str:
        """Like the other `to_` methods, it returns the text, and also writes it to `file` if there is one."""
        regions = [
            {
                "eager": one.eager,
                "passes": one.last_stage.names,
                "policy": one.graphs.plan and asdict(one.graphs.plan.policy),
            }
            for one in self.regions
        ]
        facts = {**self.facts(self.timeline), "regions": regions, "buckets": [asdict(use) for use in self.buckets]}
        return write_file(file, json.dumps(facts, indent=2))

    def to_html(self, file: File = None) -> str:
        """One page that needs no other file and no network."""
        return write_file(file, page.render(self))

    def to_perfetto(self, file: File = None) -> str:
        """The simulated step and the unoptimized one, in the trace format that Perfetto opens."""
        events = [*self._events(1, "planned", self.timeline), *self._events(2, "unoptimized", self.baseline)]
        return write_file(file, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def _events(self, pid: int, title: str, timeline: Timeline) -> Iterator[dict[str, Any]]:
        process = f"{self.title}: {title} schedule (simulation)"
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
        # Slices of one track must nest, and gathers within and between hosts can overlap.
        tracks: dict[tuple[str, int], float] = {}
        for span in timeline.spans:
            row = next(n for n in range(len(tracks) + 1) if tracks.get((span.lane, n), 0.0) <= span.start + 1e-12)
            track = {"pid": pid, "tid": pid * 1000 + _LANES.index(span.lane) * 100 + row}
            if (span.lane, row) not in tracks:
                yield {"ph": "M", "name": "thread_name", **track, "args": {"name": span.lane}}
            tracks[span.lane, row] = span.end
            weights, start, end = self.weights_of(span), round(span.start * 1e9), round(span.end * 1e9)
            name = f"{span.name if span.lane == 'compute' else span.lane} {label(weights)}".strip()
            times, args = (
                {"ts": start / 1e3, "dur": (end - start) / 1e3},
                {"weights": weights, "backward": span.backward},
            )
            yield {"ph": "X", "name": name, "cat": span.lane, **track, **times, "args": args}
        for time, nbytes in timeline.memory:
            yield {"ph": "C", "name": "memory", "pid": pid, "ts": time * 1e6, "args": {"bytes": nbytes}}

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" style="width:100%;height:900px;border:0" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe>'
        )


def check_writable(file: str) -> None:
    """Refuses a bad path before the work, not after it."""
    if (path := Path(file)).is_dir():
        raise ValueError(f"{path} is a folder. Give the name of a file.")
    needed = [path] * path.exists() + [path.parent] * (not _is_special(path))
    if not path.parent.is_dir() or not all(os.access(one, os.W_OK) for one in needed):
        raise ValueError(f"Cannot write {path}: its folder is missing or read-only. Choose another path.")


def write_file(file: File, content: str) -> str:
    """An earlier file survives if the write fails."""
    if file is None:
        return content
    if _is_special(path := Path(file)):
        path.write_text(content, encoding="utf-8")
        return content
    staging = Staging(path.parent, Contents(f".yafsdp-{uuid.uuid4().hex}", lambda _: ()), None)
    try:
        staging.begin()
        (staging.place / path.name).write_text(content, encoding="utf-8")
        staging.commit()
    finally:
        staging.discard()
    return content


def _is_special(path: Path) -> bool:
    """A link, or such as /dev/stdout, must not be replaced."""
    return path.is_symlink() or (path.exists() and not path.is_file())
