"""The race itself, as each rank runs it. It returns raw samples; report.py draws the conclusions."""

from __future__ import annotations

import contextlib
import gc
import os
import platform
import random
import re
import resource
import sys
import time
from dataclasses import asdict, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks import memory, network, workloads
from benchmarks.contenders import Contender, ranks_per_host
from benchmarks.settings import Entry, Link, Race

# Long enough for one rank to wait while another compiles a deep model.
_TIMEOUT = timedelta(minutes=30)
# Untimed steps after the first. DDP rebuilds its buckets in the second; memory is read in the later ones.
_WARM_UP = 3


def run_under_torchrun(race: Race) -> dict:
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if race.device == "cuda" and not gpus:
        raise SystemExit("--device cuda needs a GPU for each rank; lower --ranks or pass --device cpu")
    if gpus and race.device != "cpu":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=_TIMEOUT, device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    results = run(race, device)
    dist.destroy_process_group()
    return results


def run(race: Race, device: torch.device) -> dict:
    """Every rank returns the same results."""
    entries = [Entry.parse(name) for name in race.contenders]
    if (
        any(entry.layout in ("hybrid", "secondary") for entry in entries)
        and not 1 < ranks_per_host() < dist.get_world_size()
    ):
        raise SystemExit("hybrid and secondary layouts need 2 hosts of 2 ranks or more; see benchmarks.hosts")
    track = _Track(race, device)
    # Dynamo's default at its limit is to carry on eagerly.
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        contenders = [track.enter(entry) for entry in entries]
        # Otherwise a full collection walks every contender's graphs in the middle of somebody's step.
        gc.collect()
        gc.freeze()
        for link in race.links:
            track.race(contenders, link)
    return track.results()


def _graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class _Track:
    def __init__(self, race: Race, device: torch.device) -> None:
        self.settings, self.device, self.rank = race, device, dist.get_rank()
        self.workload = workloads.workload(race.workload, race.layers, race.tokens)
        self.control = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self.memory = memory.counters(device.type)
        self.records: dict[str, dict] = {}
        self.least = 0
        self.started = time.monotonic()
        # cuBLAS's workspaces, for forward and for backward, should not be charged to the first contender.
        square = torch.ones(8, 8, device=device, requires_grad=True)
        (square @ square).sum().backward()

    def enter(self, entry: Entry) -> Contender:
        """Sets a contender up and warms it, while the others stand still, so all new memory is its own."""
        self._say(f"{entry.name}: setting up")
        target = self._target(entry)
        entry = replace(entry, budget=str(target)) if target else entry
        gc.collect()
        others, graphs = self.memory.memory_allocated(), _graphs_compiled()
        model = self.workload.build(entry.name).to(self.device)
        self._barrier()
        start = time.perf_counter()
        contender = Contender(entry, self.workload, model, self.device, self.settings.inductor)
        loss = contender.forward_backward(self.workload.batches(0, self.rank, self.device)).item()
        self._barrier()
        record = self.records[entry.name] = {
            "first_step_seconds": time.perf_counter() - start,
            "gradient_norm": contender.gradient_norm(),
            "shard_bytes": contender.shard_bytes,
            "target_bytes": target,
            "losses": [loss],
            "links": {},
        }
        contender.update()
        if contender.compiles and _graphs_compiled() == graphs:
            raise RuntimeError(f"{entry.name} compiled nothing, so its times would be those of eager code")
        if self.settings.links:
            self._step(contender)
            gc.collect()
            self.memory.reset_peak_memory_stats()
            for _ in range(_WARM_UP - 1):
                self._step(contender)
            record["peak_bytes"] = self.memory.max_memory_allocated() - others
        record["graphs"] = _graphs_compiled() - graphs
        return contender

    def _target(self, entry: Entry) -> int | None:
        if entry.measured_against is None:
            return None
        peak = torch.tensor(self.records[entry.measured_against]["peak_bytes"])
        dist.all_reduce(peak, dist.ReduceOp.MAX, self.control)
        if not entry.budget.endswith("%"):
            return int(peak)
        self.least = self.least or self._least(replace(entry, name="least", budget="1"))
        return self.least + (int(peak) - self.least) * int(entry.budget[:-1]) // 100

    def _least(self, entry: Entry) -> int:
        """As a user would learn it, from the error."""
        model = self.workload.build(entry.name).to(self.device)
        contender = Contender(entry, self.workload, model, self.device, self.settings.inductor)
        try:
            contender.forward_backward(self.workload.batches(0, self.rank, self.device))
        except torch._dynamo.exc.BackendCompilerFailed as error:
            return int(re.search(r"at least (\d+) bytes", str(error))[1])
        raise RuntimeError("a peak_memory of one byte was accepted")

    def race(self, contenders: list[Contender], link: Link) -> None:
        limit = self.rank == 0 and self.settings.network == "loopback" and link.bits_per_second
        graphs = _graphs_compiled()
        with network.limited_loopback(link.bits_per_second) if limit else contextlib.nullcontext():
            for lap in range(self.settings.steps + 1):
                self._say(f"{link.name}: lap {lap} of {self.settings.steps}")
                # A new order in each lap, so that nobody always inherits the same caches and heap.
                for contender in random.Random(lap).sample(contenders, len(contenders)):
                    sample = self._step(contender)
                    if lap:  # In the first, TCP adapts to the link.
                        self.records[contender.entry.name]["links"].setdefault(link.name, []).append(sample)
        if _graphs_compiled() != graphs:
            raise RuntimeError("a contender recompiled in a timed step; TORCH_LOGS=recompiles says which")

    def _step(self, contender: Contender) -> dict:
        losses = self.records[contender.entry.name]["losses"]
        batches = self.workload.batches(len(losses), self.rank, self.device)
        interface = network.VETH if self.settings.network == "veth" else None
        before = network.traffic(interface)
        self._barrier()
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        start = time.perf_counter()
        loss = contender.forward_backward(batches)
        self._synchronize()
        seconds = time.perf_counter() - start
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        # A fast rank's optimizer must not take a core from a rank that is still being timed.
        self._barrier()
        contender.update()
        losses.append(loss.item())
        self._barrier()
        received, sent = (now - then for now, then in zip(network.traffic(interface), before))
        return {"seconds": seconds, "page_faults": faults, "host_sent": sent, "host_received": received}

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _barrier(self) -> None:
        self._synchronize()
        dist.barrier(self.control)

    def _say(self, message: str) -> None:
        if self.rank == 0:
            print(f"[{time.monotonic() - self.started:4.0f} s] {message}", file=sys.stderr, flush=True)

    def results(self) -> dict:
        ranks: list = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, self.records, group=self.control)
        cpu = f"{platform.machine()} CPU ({os.cpu_count()} cores, threads per rank: {torch.get_num_threads()})"
        return {
            "race": asdict(self.settings),
            "workload": asdict(self.workload),
            "ranks": len(ranks),
            "ranks_per_host": ranks_per_host(),
            "device": self.device.type,
            "hardware": torch.cuda.get_device_name() if self.device.type == "cuda" else cpu,
            "torch": str(torch.__version__),
            "samples": {name: [records[name] for records in ranks] for name in self.records},
        }
