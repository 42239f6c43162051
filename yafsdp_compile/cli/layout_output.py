"""A search's layouts as text, JSON and a page, and one layout as a settings file."""

from __future__ import annotations

import html
import json
import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from string import Template

from yafsdp_compile.cli.jobs import Job
from yafsdp_compile.cli.search import TOLERANCE, Search, Trial
from yafsdp_compile.names import seconds, size
from yafsdp_compile.schedule.hardware import PROFILES, Hardware
from yafsdp_compile.schedule.memory import usable

_KEYS = "reduce_dtype", "wire_dtype", "secondary_ranks", "expert_ranks", "context_ranks", "offload", "memory_budget"
_MOST_ROWS = 5
_HEADINGS = "Tokens/s", "Step", "Peak", "Microbatches", "Flags"
# The plot's area, in the page's picture.
_LEFT, _TOP, _WIDTH, _HEIGHT, _TICKS = 90, 20, 780, 320, 4


@dataclass(frozen=True)
class Ranking:
    """`profile` is the hardware as the user named it."""

    found: Search
    profile: str

    def __str__(self) -> str:
        fitting = self.found.fitting[:_MOST_ROWS]
        if not fitting:
            return "\n".join([self._title, "", *self._notes()])
        rows = _HEADINGS, *map(self._cells, fitting)
        lines = ["  ".join([*(cell.rjust(12) for cell in row[:-1]), row[-1]]) for row in rows]
        best = f"For the best in detail: yafsdp plan {shlex.join([self.found.model.name, *self._flags(fitting[0])])}"
        return "\n".join([self._title, "", *lines, "", *self._notes(), best])

    def to_json(self) -> str:
        found = self.found
        layouts = [{"flags": self._flags(one), **one.figures} for one in found.fitting]
        facts = {"title": found.model.name, "simulation": True, "hardware": found.hardware.name, "fits": bool(layouts)}
        speed = layouts[0]["tokens_per_second"] if layouts else 0.0
        return json.dumps(
            {**facts, "tokens_per_second": speed, "layouts": layouts, "notes": [*self._notes()]}, indent=2
        )

    def to_html(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        trials = sorted(self.found.trials, key=lambda one: (not one.fits, -one.tokens_per_second))
        rows = [row((str(number), *self._cells(one)), "td") for number, one in enumerate(trials, 1)]
        return Template(resources.files(__package__).joinpath("layouts.html").read_text("utf-8")).substitute(
            style=resources.files("yafsdp_compile.report").joinpath("page.css").read_text("utf-8"),
            title=html.escape(self._title),
            notes="".join(f"<li>{html.escape(note)}</li>" for note in self._notes()),
            plot="\n".join(self._plot(trials)),
            rows="\n".join([row(("", *_HEADINGS), "th"), *rows]),
        )

    @property
    def _title(self) -> str:
        found = self.found
        setting = f"{found.job.ranks} ranks of {found.hardware.name}, in sequences of {found.job.seq_len} tokens"
        return f"{found.model.name} on {setting} (a simulation)"

    def _flags(self, trial: Trial) -> list[str]:
        return [*trial.job.flags(), "--hardware", self.profile]

    def _cells(self, trial: Trial) -> tuple[str, ...]:
        times = (f"{trial.tokens_per_second:,.0f}", seconds(trial.step_seconds)) if trial.fits else ("too large", "")
        flags = " ".join(trial.job.flags(self.found.job)) or "none"
        return *times, size(trial.peak_bytes), str(trial.job.microbatches), flags

    def _notes(self) -> Iterator[str]:
        found, job = self.found, self.found.job
        count, limit = len(found.layouts(job)), size(job.peak_memory or 0)
        tried = f"Simulated {len(found.trials)} of {count} layouts, each planned for a peak of {limit}."
        if not found.fitting:
            yield f"{tried} None fits. Use more ranks or shorter sequences."
        else:
            gain = max(found.ceiling / found.fitting[0].tokens_per_second - 1, TOLERANCE)
            yield f"{tried} By its bound, no other is over {gain:.0%} faster than the best."
        if not job.global_batch:
            yield "A layout's batch changes the tokens in an optimizer step. --global-batch holds them fixed."
        yield from (*found.model.notes, *found.notes)

    def _plot(self, trials: list[Trial]) -> Iterator[str]:
        limit = self.found.job.peak_memory or 0
        widest = 1.05 * max([limit, *(one.peak_bytes for one in trials)])
        speeds = [one.tokens_per_second for one in trials if math.isfinite(one.step_seconds)]
        low, high = 0.98 * min(speeds, default=0.0), 1.02 * max(speeds, default=1.0)

        def place(nbytes: float, speed: float) -> tuple[int, int]:
            height = (high - max(speed, low)) / (high - low)
            return round(_LEFT + _WIDTH * nbytes / widest), round(_TOP + _HEIGHT * height)

        for share in (tick / _TICKS for tick in range(_TICKS + 1)):
            x, y = place(share * widest, speed := low + share * (high - low))
            yield f'<path class="axis" d="M{_LEFT} {y}h{_WIDTH}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{speed:,.0f}</text>'
            yield f'<text x="{x}" y="{_TOP + _HEIGHT + 22}" text-anchor="middle">{size(share * widest)}</text>'
        yield f'<path class="limit" d="M{place(limit, low)[0]} {_TOP}v{_HEIGHT}"/>'
        for number, one in reversed([*enumerate(trials, 1)]):
            x, y = place(one.peak_bytes, one.tokens_per_second)
            kind = "over" if not one.fits else "chosen" if number == 1 else "fits"
            tip = html.escape(f"{number}: {self._cells(one)[-1]}")
            yield f'<circle class="{kind}" cx="{x}" cy="{y}" r="5"><title>{tip}</title></circle>'
            yield f'<text x="{x - 8}" y="{y + 4}" text-anchor="end">{number}</text>'


def settings(job: Job, hardware: Hardware, profile: str) -> str:
    """YAML, whose values are written as JSON's. A built-in profile is left out, since a run finds its own."""
    values = {
        "mesh": [job.replicas, job.ranks // job.replicas] if job.replicas > 1 else None,
        "param_dtype": job.precision,
        **{key: getattr(job, key) for key in _KEYS},
        "peak_memory": "auto" if job.peak_memory == usable(hardware.memory_bytes) else job.peak_memory,
        "hardware": None if profile in PROFILES else os.path.abspath(profile),
    }
    lines = [
        f"# For {job.ranks} ranks and sequences of {job.seq_len} tokens. The script sets the batch:",
        f"# per_device_train_batch_size={job.batch_size}, gradient_accumulation_steps={job.microbatches}",
        *[f"# It also checkpoints {job.checkpoint_layers} layers."] * bool(job.checkpoint_layers),
        *(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value),
    ]
    return "\n".join(lines) + "\n"
