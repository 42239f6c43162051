"""Counts a steady step."""

from __future__ import annotations

import collections
import statistics
import time
import warnings
from typing import Any

import torch

from benchmarks.hollow import clock
from benchmarks.hollow.extents import observing
from benchmarks.hollow.jobs import Job, Training
from benchmarks.hollow.log import Log, recording
from benchmarks.hollow.work import work_of

GIGABYTES_PER_SECOND = (300, 1000, 100)
# yafsdp learns a step's order in the first, checks it in the second, and has bound all its views after the third.
WARM_UP = 3
_ATTENTION = ("flash", "fmha", "flex", "softmax_warp")


def count(job: Job, contender: str, timed_steps: int = 7) -> tuple[dict[str, Any], Log]:
    """The figures of forward and backward, and their log. The peaks include the optimizer's step."""
    warnings.simplefilter("ignore")
    training = Training(job, contender)
    for _ in range(WARM_UP):
        training.step()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(timed_steps):
        start = time.process_time()
        training.forward_backward()
        seconds.append(time.process_time() - start)
        training.update()
    with recording() as log:
        training.forward_backward()
    with recording() as update:
        training.update()
    with observing() as step:
        training.step()
    return figures(log, update, seconds, step), log


def figures(log: Log, update: Log, host_seconds: list[float], step: Log) -> dict[str, Any]:
    """The clock times the whole `step`, which was observed."""
    work = work_of(step)
    clocks = {rate: clock.replay(work, clock.with_one_link(rate * 1e9)) for rate in GIGABYTES_PER_SECOND}
    return {
        "launches": len(log.launches),
        "nccl_calls": len(log.collectives),
        "sent_gb": log.sent_bytes / 1e9,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        "host_ms": statistics.median(host_seconds) * 1e3,
        "host_waits": log.host_waits,
        "mallocs": len(log.of_kind("malloc", "pin")),
        "kernels": len(log.of_kind("kernel", "gemm", "copy")),
        "gemms": len(log.of_kind("gemm")),
        "attention": dict(collections.Counter(kind for name in log.kernels for kind in _ATTENTION if kind in name)),
        "simulated_ms": {str(rate): one.step * 1e3 for rate, one in clocks.items()},
        "simulated_link_ms": {str(rate): one.link * 1e3 for rate, one in clocks.items()},
        "simulated_host_ms": clocks[GIGABYTES_PER_SECOND[0]].host * 1e3,
        "update": {"kernels": len(update.kernels), "host_waits": update.host_waits, "launches": len(update.launches)},
    }
