"""Small jobs for the hollow GPU, whose buckets are still large enough to travel as full-size ones do."""

from dataclasses import replace

from benchmarks import hollow
from benchmarks.hollow.counting import WARM_UP
from benchmarks.hollow.jobs import Job, Training
from yafsdp_compile.llama import LlamaShape

LAYERS = 4
SHAPE = LlamaShape(1024, LAYERS, 8, 3584, 32000, kv_heads=2)
ORDERED = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}


def small(inductor=False, **changes):
    job = Job(**{"shape": SHAPE, "tokens": 256} | changes)
    return replace(job, options={"inductor": inductor} | job.options)


def warmed_up(job, contender="yafsdp"):
    training = Training(job, contender)
    for _ in range(WARM_UP):
        training.step()
    return training


def run(function, job, *args):
    return hollow.run(function, job, *args, ranks=job.ranks, env=job.env)
