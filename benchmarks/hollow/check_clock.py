"""Compares the clock with steps that were measured on H100s: ours, which it was fitted to, and published ones."""

from __future__ import annotations

import csv
import statistics
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.hollow import clock, run
from benchmarks.hollow.counting import WARM_UP
from benchmarks.hollow.extents import observing
from benchmarks.hollow.jobs import Job, Training
from benchmarks.hollow.work import work_of
from yafsdp_compile.llama import LlamaShape

_MEASURED = Path(__file__).parents[1] / "one_gpu/h100-ce2f468.csv"
_FITTED = {"fsdp2": Job(mesh=(64,), eager=True), "fsdp2_compiled": Job(mesh=(64,))}
# Meta's cards have 2.4 TB/s of memory bandwidth. They are also held to 500 W, which no price here knows of.
_METAS = replace(clock.H100, memory_bandwidth=clock.H100.memory_bandwidth * 2.4 / 3.35)
_TITAN = Job(tokens=8192, selective=True)
_LLAMA_2_7B = Job(shape=LlamaShape(4096, 32, 32, 11008, 32000), mesh=(12, 8), tokens=4096, rows=2)
_IBMS = replace(clock.H100, between_hosts=replace(clock.H100.between_hosts, bandwidth=0.8 * 100e9))
# Every published H100 run of FSDP without other parallelism whose settings are stated: tokens a second on each GPU.
# The sources are in docs/performance.md.
_PUBLISHED = {
    "torchtitan 2024, 8 GPUs": (replace(_TITAN, rows=2, eager=True), _METAS, 5762),
    "the same, compiled": (replace(_TITAN, rows=2), _METAS, 6667),
    "torchtitan 2024, 128 GPUs": (replace(_TITAN, rows=2, eager=True, mesh=(128,)), _METAS, 5605),
    "those, compiled": (replace(_TITAN, rows=2, mesh=(128,)), _METAS, 6514),
    "torchtitan 2025, 8 GPUs": (replace(_TITAN, eager=True), _METAS, 7380),
    "torchtitan 2025, 64 GPUs": (replace(_TITAN, eager=True, mesh=(64,)), _METAS, 5097),
    "torchao's baseline, 8 GPUs": (_TITAN, _METAS, 6150),
    "fms-fsdp, Llama 2 7B, 96 GPUs": (_LLAMA_2_7B, _IBMS, 9600),
}


def observe(job: Job, updates: bool) -> Any:
    warnings.simplefilter("ignore")
    training = Training(job, "fsdp2")
    for _ in range(WARM_UP - 1):
        training.step()
    with observing() as log:
        training.step() if updates else training.forward_backward()
    return work_of(log)


def main() -> None:
    # Under its own name, the other process can import it.
    from benchmarks.hollow.check_clock import observe

    def work(job: Job, updates: bool) -> Any:
        return run(observe, job, updates, ranks=job.ranks, timeout=900)

    measured = {row.pop("contender"): row for row in csv.DictReader(_MEASURED.read_text().splitlines())}
    for name, job in _FITTED.items():
        step = work(job, False)
        for rate in ("300", "1000", "100"):
            times = clock.replay(step, clock.with_one_link(int(rate) * 1e9))
            print(f"Fitted: {name} at {rate} GB/s: {times.step * 1e3:.0f} ms, measured {measured[name][rate]}")
    errors = []
    for name, (job, hardware, published) in _PUBLISHED.items():
        speed = job.rows * job.tokens / clock.replay(work(job, True), hardware).step
        errors.append(speed / published - 1)
        print(f"{name}: {speed:.0f} tokens/s, published {published}, {errors[-1]:+.0%}", flush=True)
    print(f"Median error: {statistics.median(map(abs, errors)):.0%}")


if __name__ == "__main__":
    main()
