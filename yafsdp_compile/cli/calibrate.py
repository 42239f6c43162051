"""`yafsdp calibrate`: measures the ranks that run it, and writes a hardware profile."""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from yafsdp_compile import _torch
from yafsdp_compile.collectives.transport import Gather, Transport
from yafsdp_compile.distributed.streams import Streams
from yafsdp_compile.progress import say
from yafsdp_compile.report.formats import check_writable, write_file
from yafsdp_compile.schedule.hardware import Hardware, Link, profile_text
from yafsdp_compile.testing.ranks import run_ranks

_REPEATS = 15


def run(arguments: argparse.Namespace) -> int:
    path, launched = arguments.output, "LOCAL_WORLD_SIZE" in os.environ
    if launched and arguments.ranks:
        raise ValueError("--ranks starts its own processes. Leave it out under torchrun.")
    if (int(os.environ["WORLD_SIZE"]) if launched else arguments.ranks or 2) < 2:
        raise ValueError("Measuring a link takes at least 2 ranks. Start more.")
    leads = not launched or os.environ["RANK"] == "0"
    if leads:
        check_writable(path)
    if launched:
        hardware = _measure_launched(arguments.device)
    elif arguments.device == "cuda":
        raise ValueError("Start one rank for each GPU: torchrun --nproc-per-node 8 -m yafsdp_compile calibrate")
    else:
        hardware = run_ranks(measure, arguments.ranks or 2, "cpu", _REPEATS, timeout=900)[0]
    if leads:
        print(write_file(path, profile_text(hardware)), end="")
        say(f"Wrote {path}. Pass it as --hardware, or as options={{'hardware': {path!r}}}.")
    return 0


def _measure_launched(device: str | None) -> Hardware:
    enough = torch.accelerator.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    accelerator = torch.accelerator.current_accelerator() if enough else None
    if device == "cuda" and accelerator is None:
        raise ValueError("--device cuda needs a GPU for each rank. Start fewer ranks, or pass --device cpu.")
    device = device or (accelerator.type if accelerator else "cpu")
    if device != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        return measure(device, _REPEATS)
    finally:
        dist.destroy_process_group()


def measure(device: str, repeats: int) -> Hardware:
    """All ranks work at once, so that they compete for cores and memory as they do in training."""
    bench = _Bench(device, repeats)
    world, per_host = dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    bench.say("Measuring compute")
    float32_flops = bench.matmul_flops(torch.float32)
    half_flops = bench.matmul_flops(torch.bfloat16)
    attention_share = bench.attention_flops() / (float32_flops if bench.on_cpu else half_flops)

    bench.say("Measuring links")
    assert dist.group.WORLD is not None
    launch_seconds, within = bench.link(dist.group.WORLD)
    between = within
    if world == per_host:
        bench.say("All ranks share one host, so between_hosts is a copy of within_host.")
    elif per_host > 1:
        if bench.on_cpu:
            # Each of a host's ranks sends directly to every rank elsewhere. A ring leaves the host once.
            between = replace(within, bandwidth=within.bandwidth * per_host * (world - per_host) / (world - 1))
        within = bench.link(dist.new_subgroups(per_host)[0])[1]

    if bench.on_cpu:
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // per_host
    else:
        memory_bytes = torch.get_device_module(device).mem_get_info()[1]
    return Hardware(
        name=f"calibrated-{device}",
        ranks_per_host=per_host,
        within_host=within,
        between_hosts=between,
        launch_seconds=launch_seconds,
        device=device,
        float32_flops=float32_flops,
        half_flops=half_flops,
        attention_share=attention_share,
        memory_bandwidth=bench.memory_bandwidth,
        kernel_seconds=bench.kernel_seconds,
        memory_bytes=memory_bytes,
        host_bandwidth=bench.host_bandwidth(),
    )


class _Bench:
    """Every rank gets the same timings, so all choose the same sizes and stay in step."""

    def __init__(self, device: str, repeats: int) -> None:
        self.device, self.repeats, self.on_cpu = torch.device(device), repeats, device == "cpu"
        tiny = self.random(8, 8)
        self.kernel_seconds = self.time(lambda: [torch.mm(tiny, tiny) for _ in range(100)]) / 100
        # Many tensors, so that caches hold none of them, as they hold no activation until backward.
        # Results go to memory that exists, since page faults would vary with the state of the heap.
        parts = self.random(32, 3, 2**18 if self.on_cpu else 2**22)
        self.memory_bandwidth = parts.nbytes / self.time(lambda: [torch.add(a, b, out=out) for a, b, out in parts])

    def say(self, message: str) -> None:
        if dist.get_rank() == 0:
            say(message)

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.rand(shape, dtype=dtype, device=self.device)

    def time(self, work: Callable[[], Any], repeats: int | None = None) -> float:
        """The median time of the slowest rank, after one untimed run."""
        samples = []
        for _ in range(1 + (repeats or self.repeats)):
            dist.all_reduce(torch.zeros(1, device=self.device))
            self._synchronize()
            began = time.perf_counter()
            work()
            self._synchronize()
            samples.append(time.perf_counter() - began)
        slowest = torch.tensor(samples[1:], device=self.device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return statistics.median(slowest.tolist())

    def _synchronize(self) -> None:
        if not self.on_cpu:
            torch.accelerator.synchronize()

    def host_bandwidth(self) -> float:
        """The slower of the two directions. GPUs that share a PCIe switch compete here too."""
        if self.on_cpu:
            return self.memory_bandwidth
        here = self.random(2**26)
        there = torch.empty(here.shape, device="cpu", pin_memory=True)
        down = self.time(lambda: there.copy_(here, non_blocking=True))
        return here.nbytes / max(down, self.time(lambda: here.copy_(there, non_blocking=True)))

    def _linear(self, width: int, dtype: torch.dtype) -> tuple[Callable[[], Any], float, int]:
        """The three products that train a linear layer, with their FLOPs and bytes."""
        tokens = width // 4
        x, weights = self.random(tokens, width, dtype=dtype), self.random(4, width, width, dtype=dtype)
        turns, out = itertools.cycle(weights), torch.empty_like(weights[0])

        def work() -> None:
            torch.mm(x.t(), x @ next(turns).t() @ next(turns), out=out)

        return work, 3 * 2 * tokens * width * width, 3 * (2 * x.nbytes + out.nbytes)

    def matmul_flops(self, dtype: torch.dtype) -> float:
        # Devices differ a millionfold, most of all CPUs without bfloat16 instructions.
        for width in (2**power for power in range(7, 11 if self.on_cpu else 14)):
            work, flops, nbytes = self._linear(width, dtype)
            if self.time(work, repeats=1) > 0.05:
                break
        seconds = self.time(work)
        # The cost model charges for launches and a CPU's bytes apart, so they are not part of this rate.
        return flops / max(
            seconds - self.on_cpu * nbytes / self.memory_bandwidth - 3 * self.kernel_seconds, seconds / 2
        )

    def attention_flops(self) -> float:
        tokens, width, dtype = (256, 64, torch.float32) if self.on_cpu else (4096, 128, torch.bfloat16)
        heads = 8 if self.on_cpu else 32
        inputs = [self.random(1, heads, tokens, width, dtype=dtype).requires_grad_() for _ in range(3)]

        def work() -> None:
            mixed = F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], is_causal=True)
            torch.autograd.grad(mixed, inputs, mixed)

        # Seven products, of which the mask skips half.
        return 7 * heads * tokens * tokens * width / self.time(work)

    def link(self, group: dist.ProcessGroup) -> tuple[float, Link]:
        """The time to launch a collective, and the link, through the transport that training uses."""
        ranks = group.size()
        on_gloo = _torch.distributed.group_backend(group, self.device) == "gloo"
        transport, streams = Transport(on_gloo, not on_gloo, 0, 0), Streams(self.device, not on_gloo, concurrent=False)

        def gathers(nbytes: int, count: int) -> Callable[[], list[Any]]:
            rows = torch.zeros(count, ranks, max(nbytes // ranks, 1), dtype=torch.uint8, device=self.device)
            bound = [Gather(transport, group, [full]) for full in rows]
            return lambda: [streams.run(gather.start()) for gather in bound]

        def wait(transfers: list[Any]) -> None:
            for transfer in transfers:
                transfer.wait()

        small, pending = gathers(1024, 16), list[Any]()
        launch = self.time(lambda: pending.extend(small()), repeats=min(self.repeats, 5)) / 16
        wait(pending)
        one = gathers(1024, 1)
        round_trip = self.time(lambda: [one()[0].wait() for _ in range(16)]) / 16
        latency = max(round_trip - launch, 0.0) / (ranks - 1)

        nbytes, count = (4 * 2**20 if self.on_cpu else 2**28), 8
        large = gathers(nbytes, count)
        alone = self.time(lambda: wait(large()))
        moving = max(alone - count * round_trip, alone / 2)
        link = Link(latency, count * nbytes * (ranks - 1) / ranks / moving)
        if not self.on_cpu:
            return launch, link

        linear = self._linear(512, torch.float32)[0]
        turns = 1 + int(1.5 * alone / self.time(linear))

        def compute(start: Callable[[], list[Any]]) -> None:
            transfers = start()
            for _ in range(turns):
                linear()
            wait(transfers)

        # Pairs, since the CPU's speed drifts by more than the difference.
        pairs = (
            (self.time(lambda: compute(large), 1), self.time(lambda: compute(list), 1)) for _ in range(self.repeats)
        )
        lost = statistics.median(both - quiet for both, quiet in pairs) - count * launch
        return launch, replace(link, core_share=min(max(lost / alone, 0.0), 1.0))
