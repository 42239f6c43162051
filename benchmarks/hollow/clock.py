"""Replays a log on a clock: a rough simulation of how well streams overlap.

The prices are an H100's for Llama 3 8B at 2048 tokens. The host is never the limit. All collectives share a link.
"""

from __future__ import annotations

import collections

from benchmarks.hollow.log import Collective, Log

# Products beside a busy link; any other kernel; a collective's latency.
FLOPS, KERNEL, LAUNCH = 600e12, 30e-6, 60e-6
FSDP2_COPIES = {"chunk_cat": 730e-6, "split_with_sizes": 340e-6}


def replay(log: Log, bytes_per_second: float) -> tuple[float, float]:
    """The step's seconds, and those in which the link is busy."""
    copies = FSDP2_COPIES if any("chunk_cat" in name for name in log.kernels) else {}
    streams, events = collections.defaultdict(float), {}
    free = busy = depth = launched = 0
    for call in log.calls:
        kind, stream, details = call
        if kind == "gemm" and details[0].isdigit():
            streams[stream] += 2 * int(details[0]) * int(details[1]) * int(details[2]) / FLOPS
        elif kind in ("kernel", "gemm"):
            streams[stream] += next((price for name, price in copies.items() if name in details[-1]), KERNEL)
        elif kind == "record":
            events[details[0]] = streams[stream]
        elif kind == "wait":
            streams[stream] = max(streams[stream], events.get(details[0], 0))
        elif kind == "group":
            depth += 1 if details[0] == "start" else -1
        elif kind == "nccl":
            seconds = Collective.of(call).sent_bytes / bytes_per_second + LAUNCH * (not launched)
            free = streams[stream] = max(free, streams[stream]) + seconds
            busy, launched = busy + seconds, True
        launched = launched and depth
    return max(streams.values()), busy
