"""Counts a steady step on the hollow GPU, beside FSDP2's: of Llama 3 8B in a plain loop, and of models in a trainer."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.hollow import HollowFailure, run, why_unavailable
from benchmarks.hollow.counting import GIGABYTES_PER_SECOND, count
from benchmarks.hollow.fine_tunings import FINE_TUNINGS, FULL_SCALE, PEERS, FineTuning, count_fine_tuning
from benchmarks.hollow.jobs import CONTENDERS, JOBS, LONG_JOBS, Job

_ALL_JOBS: dict[str, Any] = JOBS | LONG_JOBS | FINE_TUNINGS | FULL_SCALE
# Each column's heading, its key, and its decimals.
_COUNTS = [
    ("Launches", "launches", 0),
    ("NCCL calls", "nccl_calls", 0),
    ("GB sent", "sent_gb", 1),
    ("Peak GiB", "peak_gib", 2),
    ("Host ms", "host_ms", 0),
    ("Host waits", "host_waits", 0),
    ("First, s", "first_step_s", 0),
]


def main() -> None:
    args = _arguments()
    results: dict[str, Any] = {}
    done: dict[str, Any] = {}
    _print_row("Job", "Contender", [name for name, *_ in _COUNTS] + [f"{r} GB/s*" for r in GIGABYTES_PER_SECOND])
    for name in args.jobs:
        job, rows = _job(name, args), results.setdefault(name, {})
        entrants = (*PEERS, "yafsdp") if isinstance(job, FineTuning) else CONTENDERS
        for contender in (one for one in entrants if one in args.contenders):
            if (key := repr((job.as_run_by(contender), contender))) not in done:
                done[key] = _measure(job, contender, args.cold, args.calls and args.calls / f"{name}-{contender}.txt")
            rows[contender] = done[key]
            _print_row(name, contender, _cells(done[key]))
        times = {
            who: row["simulated_ms"][str(GIGABYTES_PER_SECOND[0])] for who, row in rows.items() if "error" not in row
        }
        if times.pop("yafsdp", None) and times:
            ratios = rows["ratios"] = _ratios(rows["yafsdp"], rows[best := min(times, key=times.__getitem__)])
            speeds = [f"{speed:.2f}x" for speed in ratios["simulated_speed"].values()]
            cells = [f"{ratios[key]:.2f}" if key in ratios else "" for _, key, _ in _COUNTS]
            _print_row(name, f"/ {best}", cells + speeds)
        if args.json:
            args.json.write_text(json.dumps({"torch": torch.__version__, "layers": args.layers, "jobs": results}))
    print("* A simulation: the step's milliseconds on the clock, and our speed over the fastest FSDP2's.")
    sys.exit(any("error" in rows.get("yafsdp", ()) for rows in results.values()))


def _job(name: str, args: argparse.Namespace) -> Any:
    job = _ALL_JOBS[name]
    if args.layers is not None:
        is_tuning = isinstance(job, FineTuning)
        job = (
            replace(job, layers=args.layers)
            if is_tuning
            else replace(job, shape=replace(job.shape, layers=args.layers))
        )
    return replace(job, options=job.options | args.options, shard=job.shard | args.shard)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.hollow", description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=_ALL_JOBS, default=[*JOBS, *FINE_TUNINGS])
    add("--contenders", nargs="+", choices=[*PEERS, "yafsdp"], default=[*PEERS, "yafsdp"])
    add("--layers", type=int)
    add("--cold", action="store_true", help="compile each run from an empty cache")
    add("--options", type=json.loads, default={}, help="more options for the backend, as JSON")
    add("--shard", type=json.loads, default={}, help="more arguments for shard, as JSON")
    add("--json", type=Path, help="also write the figures to this file")
    add("--calls", type=Path, help="write the log of each run's step to this folder")
    args = parser.parse_args()
    if reason := why_unavailable():
        parser.error(reason)
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    for folder in filter(None, (args.calls, args.json and args.json.parent)):
        folder.mkdir(parents=True, exist_ok=True)
    return args


def _measure(job: Job | FineTuning, contender: str, is_cold: bool, calls: Path | None) -> dict[str, Any]:
    counter, ranks, env = (count_fine_tuning, 8, {}) if isinstance(job, FineTuning) else (count, job.ranks, job.env)
    try:
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR") * is_cold, folder)
            figures, log = run(counter, job, contender, ranks=ranks, env=env | caches, timeout=1800)
    except HollowFailure as failure:
        print(failure, file=sys.stderr)
        return {"error": str(failure)}
    if calls:
        calls.write_text("".join(f"{kind} {stream} {' '.join(details)}\n" for kind, stream, details in log.calls))
    return figures


def _ratios(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    speeds = {rate: theirs["simulated_ms"][rate] / time for rate, time in ours["simulated_ms"].items()}
    return {key: ours[key] / theirs[key] for _, key, _ in _COUNTS if theirs.get(key)} | {"simulated_speed": speeds}


def _cells(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return ["failed"]
    return [f"{row[key]:.{places}f}" if key in row else "" for _, key, places in _COUNTS] + [
        f"{t:.0f}" for t in row["simulated_ms"].values()
    ]


def _print_row(job: str, contender: str, cells: list[str]) -> None:
    print(f"{job:<28}{contender:<15}", *(f"{cell:>11}" for cell in cells), sep="", flush=True)


if __name__ == "__main__":
    main()
