"""Times a step of Muon on shards, torch's beside ours, and compares both with one process.

python -m benchmarks.muon [--ranks 4]
"""

from __future__ import annotations

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import distribute_tensor

from benchmarks import settings, workloads
from yafsdp_compile import optim, shard
from yafsdp_compile.testing import run_ranks

RATE = 0.02


def matrices() -> nn.Module:
    blocks = workloads.workload("reference").build("muon").layers
    return nn.ParameterList(one for one in blocks.parameters() if one.ndim == 2)


def set_gradients(model: nn.Module, step: int) -> None:
    generator = torch.Generator().manual_seed(step)
    for parameter in model.parameters():
        value = torch.randn(parameter.shape, generator=generator)
        if hasattr(parameter, "placements"):
            value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.grad = value


def race(steps: int) -> dict[str, tuple[float, float]]:
    """For each optimizer, its median seconds, and its largest error after the first step over the largest update."""
    plain, start = matrices(), matrices()
    set_gradients(plain, 0)
    torch.optim.Muon(plain.parameters(), lr=RATE).step()
    update = max((new - old).abs().max().item() for new, old in zip(plain, start))
    models = {kind: shard(matrices()) for kind in (torch.optim.Muon, optim.Muon)}
    optimizers = {kind: kind(model.parameters(), lr=RATE) for kind, model in models.items()}
    seconds, errors = {kind: [] for kind in models}, {}
    for step in range(steps + 1):
        for kind, model in models.items():
            set_gradients(model, step)
            dist.barrier()
            began = time.perf_counter()
            optimizers[kind].step()
            dist.barrier()
            seconds[kind].append(time.perf_counter() - began)
            if not step:
                pairs = zip(model.parameters(), plain)
                errors[kind] = max((ours.full_tensor() - one).abs().max().item() for ours, one in pairs) / update
    return {kind.__module__: (statistics.median(seconds[kind][1:]), errors[kind]) for kind in models}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.muon", description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=settings.positive, default=4)
    parser.add_argument("--steps", type=settings.positive, default=5)
    arguments = parser.parse_args()
    results = run_ranks(race, arguments.ranks, arguments.steps, timeout=3600)[0]
    stock = results[torch.optim.Muon.__module__][0]
    for name, (seconds, error) in results.items():
        print(
            f"{name:22} {seconds * 1000:7.0f} ms  {stock / seconds:5.2f}x  error over the largest update: {error:.1e}"
        )


if __name__ == "__main__":
    main()
