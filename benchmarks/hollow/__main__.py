"""Counts a steady step of Llama 3 8B on the hollow GPU, for yafsdp and for FSDP2 with compiled blocks and loss."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.hollow import HollowFailure, run, why_unavailable
from benchmarks.hollow.counting import GIGABYTES_PER_SECOND, count
from benchmarks.hollow.jobs import CONTENDERS, JOBS, LONG_JOBS, Job

# Each column's heading, its key, and its decimals.
_COUNTS = [
    ("Launches", "launches", 0),
    ("NCCL calls", "nccl_calls", 0),
    ("GB sent", "sent_gb", 1),
    ("Peak GiB", "peak_gib", 2),
    ("Host ms", "host_ms", 0),
    ("Host waits", "host_waits", 0),
]


def main() -> None:
    args = _arguments()
    results: dict[str, Any] = {}
    done: dict[str, Any] = {}
    _print_row("Job", "Contender", [name for name, *_ in _COUNTS] + [f"{r} GB/s*" for r in GIGABYTES_PER_SECOND])
    for name in args.jobs:
        job = (JOBS | LONG_JOBS)[name]
        job = replace(job, shape=replace(job.shape, layers=args.layers))
        job = replace(job, options=job.options | args.options, shard=job.shard | args.shard)
        rows = results[name] = {}
        for contender in args.contenders:
            if (key := repr((job.as_run_by(contender), contender))) not in done:
                done[key] = _measure(job, contender, args.calls and args.calls / f"{name}-{contender}.txt")
            rows[contender] = done[key]
            _print_row(name, contender, _cells(done[key]))
        if len(rows) == len(CONTENDERS) and not any("error" in row for row in rows.values()):
            ratios = rows["ratios"] = _ratios(rows["yafsdp"], rows["fsdp2"])
            speeds = [f"{speed:.2f}x" for speed in ratios["simulated_speed"].values()]
            _print_row(name, "ratio", [f"{ratios[key]:.2f}" if key in ratios else "" for _, key, _ in _COUNTS] + speeds)
        if args.json:
            args.json.write_text(json.dumps({"torch": torch.__version__, "layers": args.layers, "jobs": results}))
    print("* A simulation: the step's milliseconds on the clock, and our speed over FSDP2's. No kernel computed.")
    sys.exit(any("error" in row for row in done.values()))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.hollow", description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS | LONG_JOBS, default=list(JOBS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--layers", type=int, default=32)
    add("--options", type=json.loads, default={}, help="more options for the backend, as JSON")
    add("--shard", type=json.loads, default={}, help="more arguments for shard, as JSON")
    add("--json", type=Path, help="also write the figures to this file")
    add("--calls", type=Path, help="write the log of each run's step to this folder")
    args = parser.parse_args()
    if reason := why_unavailable():
        parser.error(reason)
    if args.layers < 1:
        parser.error("--layers must be at least 1")
    for folder in filter(None, (args.calls, args.json and args.json.parent)):
        folder.mkdir(parents=True, exist_ok=True)
    return args


def _measure(job: Job, contender: str, calls: Path | None) -> dict[str, Any]:
    try:
        figures, log = run(count, job, contender, ranks=job.ranks, env=job.env, timeout=1800)
    except HollowFailure as failure:
        print(failure, file=sys.stderr)
        return {"error": str(failure)}
    if calls:
        calls.write_text("".join(f"{kind} {stream} {' '.join(details)}\n" for kind, stream, details in log.calls))
    return figures


def _ratios(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    speeds = {rate: theirs["simulated_ms"][rate] / time for rate, time in ours["simulated_ms"].items()}
    return {key: ours[key] / theirs[key] for _, key, _ in _COUNTS if theirs[key]} | {"simulated_speed": speeds}


def _cells(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return ["failed"]
    return [f"{row[key]:.{places}f}" for _, key, places in _COUNTS] + [f"{t:.0f}" for t in row["simulated_ms"].values()]


def _print_row(job: str, contender: str, cells: list[str]) -> None:
    print(f"{job:<15}{contender:<10}", *(f"{cell:>11}" for cell in cells), sep="", flush=True)


if __name__ == "__main__":
    main()
