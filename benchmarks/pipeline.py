"""Races yafsdp against FSDP2 with compiled blocks in one 1F1B pipeline of 2 stages, each on 2 CPU ranks."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import yafsdp_compile
from benchmarks import network, settings
from benchmarks.launch import torchrun, wait
from benchmarks.workloads import workload

MICROBATCHES, _WARM_UP, _LAPS = 4, 3, 9
WORKLOAD = workload("reference", None, None)


def _stage(index: int) -> nn.Module:
    """A half of the Llama."""
    model = WORKLOAD.build("yafsdp")
    half = len(model.layers) // 2
    return _Half(model, model.layers[index * half : (index + 1) * half], is_first=index == 0)


class _Half(nn.Module):
    def __init__(self, model: nn.Module, layers: nn.ModuleList, is_first: bool) -> None:
        super().__init__()
        self.head_width = model.shape.width // model.shape.heads
        self.before = model.embedding if is_first else nn.Identity()
        self.layers, self.after = layers, nn.Sequential(*[] if is_first else [model.norm, model.head])

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        half = self.head_width // 2
        angles = torch.arange(x.shape[1])[:, None] * 10_000.0 ** (-torch.arange(half) / half)
        for layer in self.layers:
            x = layer(x, angles.cos(), angles.sin())
        return self.after(x)


class _Contender:
    def __init__(self, name: str, mesh: DeviceMesh) -> None:
        self.index = mesh["pp"].get_local_rank()
        module = _stage(self.index)
        if name == "yafsdp":
            yafsdp_compile.shard(module, mesh=mesh["dp"]).compile(backend="yafsdp", options={"progress": False})
        else:
            for layer in module.layers:
                layer.compile()
            for unit in (*module.layers, module):
                fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=False)
        stage = PipelineStage(module, self.index, 2, torch.device("cpu"), group=mesh.get_group("pp"))
        self.schedule = Schedule1F1B(stage, MICROBATCHES, lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()))
        self.optimizer = torch.optim.AdamW(module.parameters(), fused=True)

    def step(self) -> tuple[float, int]:
        """Seconds and bytes of forward and backward."""
        tokens = torch.cat([WORKLOAD.batches(0, 0, torch.device("cpu"))[0]] * MICROBATCHES)
        dist.barrier()
        start, sent = time.perf_counter(), network.traffic("lo")[1]
        self.schedule.step(target=tokens) if self.index else self.schedule.step(tokens)
        dist.barrier()
        sample = time.perf_counter() - start, network.traffic("lo")[1] - sent
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sample


def _measure() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    contenders = {name: _Contender(name, mesh) for name in ("fsdp2", "yafsdp")}
    laps = [{name: one.step() for name, one in contenders.items()} for _ in range(_WARM_UP + _LAPS)][_WARM_UP:]
    medians = {name: [*map(statistics.median, zip(*(lap[name] for lap in laps)))] for name in contenders}
    if dist.get_rank() == 0:
        (their_time, their_bytes), (time_, nbytes) = medians.values()
        print(json.dumps({"seconds_and_bytes": medians, "speed": their_time / time_, "bytes": nbytes / their_bytes}))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--link", type=settings.link_list, default="3gbit", help="for all traffic (default: 3gbit)")
    with network.one_host() as host, network.limited_loopback(parser.parse_args().link[0].bits_per_second, host):
        options = {"env": {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}}
        wait([host.popen([*torchrun([host], 0, 4), "-m", "benchmarks.pipeline"], **options)], 1800)


if __name__ == "__main__":
    _measure() if "RANK" in os.environ else main()
