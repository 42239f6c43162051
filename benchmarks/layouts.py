"""Checks `yafsdp plan --search` against measured steps, on two simulated hosts with a slow link between them.

It calibrates, lets the search pick a layout, and then times in turns every layout without offloading or context ranks.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import yafsdp_compile
from benchmarks import network, settings
from benchmarks.launch import torchrun, wait
from yafsdp_compile.cli.jobs import Job
from yafsdp_compile.cli.models import find_model
from yafsdp_compile.cli.search import Search, layouts
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.schedule.hardware import find_hardware

HOSTS = RANKS_PER_HOST = 2
SHAPE = LlamaShape(512, 4, 8, 1408, 2048)
JOB = Job(HOSTS * RANKS_PER_HOST, 128, precision="fp32", whole_graph=True, peak_memory=2**30, global_batch=1024)
_LAPS, _WARM_UP, _TIMEOUT = 7, 3, 3600


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.layouts", description=__doc__)
    parser.add_argument("--link", type=settings.link_list, default="1gbit", help="each way (default: 1gbit)")
    parser.add_argument("--most-context-ranks", type=settings.positive, default=1, help="among those that are timed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, network.two_hosts(arguments.link[0].bits_per_second) as hosts:
        folder = Path(name)
        _on(hosts, "-m", "yafsdp_compile", "calibrate", "--device", "cpu", "--output", str(folder / "hardware.json"))
        (folder / "config.json").write_text(json.dumps(_config()))
        found = Search(find_model(name), JOB, find_hardware(folder / "hardware.json")).run()
        every = layouts(JOB, {"offload"}, SHAPE.layers, 0, RANKS_PER_HOST)
        timed = [
            one for one in every if (one.context_ranks or 1) <= arguments.most_context_ranks or one == found[0].job
        ]
        (folder / "jobs.pickle").write_bytes(pickle.dumps(timed))
        _on(hosts, "-m", "benchmarks.layouts", name)
        measured = dict(zip(timed, json.loads((folder / "seconds.json").read_text())))
    simulated = {one.job: f"{one.step_seconds * 1e3:.0f}" for one in found}
    print("| Layout | Measured, ms | Simulated, ms |\n| --- | --- | --- |")
    for job in sorted(timed, key=measured.__getitem__):
        print(f"| {' '.join(job.flags(JOB)) or 'plain'} | {measured[job] * 1e3:.0f} | {simulated.get(job, '')} |")
    print(f"\nThe search's pick takes {measured[found[0].job] / min(measured.values()):.2f} times as long as the best.")


def _config() -> dict:
    names = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size"
    sizes = SHAPE.width, SHAPE.layers, SHAPE.heads, SHAPE.mlp, SHAPE.vocabulary
    return {"model_type": "llama", **dict(zip(names, sizes))}


def _on(hosts: tuple[network.Host, ...], *program: str) -> None:
    options = {"env": {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}, "stdout": sys.stderr}
    commands = [[*torchrun(hosts, index, RANKS_PER_HOST), *program] for index in range(HOSTS)]
    wait([host.popen(command, **options) for host, command in zip(hosts, commands)], _TIMEOUT)


class _Run:
    def __init__(self, job: Job, number: int, hardware: str) -> None:
        self.job, self.model = job, Llama(SHAPE)
        # Models on one mesh would share an arena, and meshes with equal names are one.
        shape = (job.replicas, job.ranks // job.replicas)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=(f"replica{number}", f"shard{number}"))
        yafsdp_compile.shard(
            self.model, mesh=mesh, secondary_ranks=job.secondary_ranks, context_ranks=job.context_ranks
        )
        options = {"peak_memory": job.peak_memory, "hardware": hardware, "progress": False}
        self.forward = torch.compile(self.model, backend="yafsdp", dynamic=False, options=options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def step(self) -> float:
        """With the optimizer's step, which the simulator leaves out."""
        tokens = torch.zeros(self.job.batch_size, self.job.seq_len, dtype=torch.int64)
        dist.barrier()
        start = time.perf_counter()
        for _ in range(self.job.microbatches):
            self.forward(tokens, tokens.clone()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start


def _measure(folder: Path) -> None:
    dist.init_process_group("gloo")
    jobs = pickle.loads((folder / "jobs.pickle").read_bytes())
    torch._dynamo.config.recompile_limit += len(jobs)
    runs = [_Run(job, number, str(folder / "hardware.json")) for number, job in enumerate(jobs)]
    samples: dict[_Run, list[float]] = {run: [] for run in runs}
    for lap in range(_WARM_UP + _LAPS):
        for run in random.Random(lap).sample(runs, len(runs)):
            samples[run].append(run.step())
    if dist.get_rank() == 0:
        (folder / "seconds.json").write_text(json.dumps([statistics.median(samples[run][_WARM_UP:]) for run in runs]))
    dist.destroy_process_group()


if __name__ == "__main__":
    _measure(Path(sys.argv[1])) if "RANK" in os.environ else main()
