"""Simulates the one-GPU race: the rows that an H100 ran at commit ce2f468, and the same job as it is planned now.

h100-ce2f468.csv holds those rows: a step's milliseconds at each speed of the link, in GB/s, and the peak.
"""

from __future__ import annotations

import csv
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.distributed.tensor import Shard

from benchmarks.one_gpu.link import LATENCY
from yafsdp_compile import explain
from yafsdp_compile.cli.models import find_model
from yafsdp_compile.cli.parts import prepare
from yafsdp_compile.passes import apply_plan, localize_reads, schedule
from yafsdp_compile.report import Report
from yafsdp_compile.schedule.hardware import PROFILES
from yafsdp_compile.simulation import Timeline, simulate

H100 = PROFILES["h100-80gb"]
SPEEDS = (300, 1000, 100)
# That commit cast each gradient to float32 in a pass of its own, had smaller buckets in a larger arena,
# and gathered the embedding.
_THEN = [localize_reads, partial(schedule, bucket_bytes=2**28), apply_plan]
_BUDGETS = {"yafsdp": "4GiB", "yafsdp_blocks": "5GiB", "yafsdp_blocks@20GiB": "20GiB"}


def trace(
    whole: bool, ranks: int = 64, tokens: int = 2048, wire: torch.dtype | None = None, placement=None, **options
) -> Report:
    batch = torch.empty(1, tokens, dtype=torch.int64, device="meta")
    model = prepare(find_model("llama3-8b").build(), torch.empty_like(batch), 0, whole)
    precision = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32, "wire_dtype": wire}
    return explain(
        model, batch, world_size=ranks, options={"hardware": H100, **options}, placement=placement, **precision
    )


def on_link(report: Report, gigabytes_per_second: float) -> Timeline:
    """The emulated link is equally fast within and between hosts."""
    link = replace(H100.within_host, latency=0.0, bandwidth=gigabytes_per_second * 1e9)
    ranks = report.regions[0].graphs.topology.shard_ranks
    hardware = replace(H100, ranks_per_host=ranks, within_host=link, launch_seconds=LATENCY)
    graphs = [region.graphs for region in report.regions]
    return simulate(graphs, resident_bytes=report.resident_bytes, hardware=hardware)


def against_measured(name: str) -> list[tuple[float, float]]:
    """Pairs of simulated and measured milliseconds."""
    with Path(__file__).with_name("h100-ce2f468.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["contender"] == name)
    if name == "compute_only":
        return [(trace(False).timeline.compute_seconds * 1e3, float(row["300"]))]
    options = {"passes": _THEN, "memory_budget": _BUDGETS[name], "share_blocks": False}
    report = trace(name == "yafsdp", wire=torch.float32, placement=lambda _: Shard(0), **options)
    return [(on_link(report, speed).step_seconds * 1e3, float(row[str(speed)])) for speed in SPEEDS]


def main() -> None:
    print(f"Milliseconds at {SPEEDS} GB/s, simulated and measured")
    for name in ("compute_only", *_BUDGETS):
        pairs = against_measured(name)
        print(f"{name:<22}", *(f"{ours:4.0f} {real:4.0f} ({ours / real - 1:+.0%})" for ours, real in pairs), sep=" | ")
    print("Simulated only, as planned now: milliseconds at each speed, of compute alone, and the peak")
    for settings in ({}, {"wire": torch.bfloat16}, {"ranks": 8}, {"tokens": 8192}):
        for whole in (True, False):
            timelines = [on_link(report, speed) for report in [trace(whole, **settings)] for speed in SPEEDS]
            times = [f"{timeline.step_seconds * 1e3:5.0f}" for timeline in timelines]
            rest = f"{timelines[0].compute_seconds * 1e3:5.0f}", f"{timelines[0].peak_bytes / 2**30:.1f} GiB"
            print(f"{'one-liner' if whole else 'by blocks':<10}{settings!s:<26}", *times, *rest, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
