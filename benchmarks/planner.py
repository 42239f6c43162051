"""Measures the planner alone: its gap to a brute-force optimum, and its time against depth."""

from __future__ import annotations

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Sequence
from unittest import mock

import torch

from yafsdp_compile import explain
from yafsdp_compile.backend import stages
from yafsdp_compile.backend.stages import plan_memory
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.hardware import PROFILES
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.schedule.planning.search import best_plan, step_seconds
from yafsdp_compile.schedule.planning.types import Access, Price, Prices

MiB = 2**20
# Seconds for a collective and for each MiB in it. A layer's forward takes as long as moving its weight.
LATENCY, PER_MIB = 0.125, 1.0


def optimum(sizes: Sequence[int], budget: int) -> float:
    """The shortest step of a stack of layers whose weights have these sizes, in MiB.

    It tries every split into buckets and every order of starts, waits and evictions that the budget allows.
    Memory never fragments here, so no real plan can be faster.
    """
    best = math.inf
    for cuts in itertools.product((False, True), repeat=len(sizes) - 1):
        buckets = [sizes[0]]
        for cut, size in zip(cuts, sizes[1:]):
            buckets[-1:] = [buckets[-1], size] if cut else [buckets[-1] + size]
        best = min(best, _best_order(buckets, budget))
    return best


def _best_order(sizes: list[int], budget: int) -> float:
    order = [*range(len(sizes)), *reversed(range(len(sizes)))]

    # `held` and `reducing` hold (bucket, seconds until its collective ends); `link` is the latest of those.
    @functools.cache
    def remaining(stage: int, link: float, held: frozenset, reducing: frozenset, unsent: int | None) -> float:
        def after(seconds: float, items: frozenset) -> frozenset:
            return frozenset((bucket, max(0, left - seconds)) for bucket, left in items)

        def passing(seconds: float, stage: int, held: frozenset, reducing: frozenset, unsent: int | None) -> float:
            return seconds + remaining(
                stage, max(0, link - seconds), after(seconds, held), after(seconds, reducing), unsent
            )

        if stage == len(order) and unsent is None:
            return link
        ready = dict(held)
        free = (
            budget - sum(sizes[bucket] for bucket, _ in (*held, *reducing)) - (0 if unsent is None else sizes[unsent])
        )
        choices = [math.inf]
        for bucket in set(order[stage:]) - ready.keys():
            if sizes[bucket] <= free:
                end = link + LATENCY + PER_MIB * sizes[bucket]
                choices.append(remaining(stage, end, held | {(bucket, end)}, reducing, unsent))
        for bucket, left in reducing:
            choices.append(passing(left, stage, held, reducing - {(bucket, left)}, unsent))
        if unsent is not None:
            end = link + LATENCY + PER_MIB * sizes[unsent]
            choices.append(remaining(stage, end, held, reducing | {(unsent, end)}, None))
        elif (bucket := order[stage]) in ready:
            without = held - {(bucket, ready[bucket])}
            if stage < len(sizes):
                seconds = ready[bucket] + PER_MIB * sizes[bucket]
                choices += [passing(seconds, stage + 1, kept, reducing, None) for kept in (held, without)]
            elif sizes[bucket] <= free:
                choices.append(
                    passing(ready[bucket] + 2 * PER_MIB * sizes[bucket], stage + 1, without, reducing, bucket)
                )
        return min(choices)

    return remaining(0, 0.0, frozenset(), frozenset(), None)


def stack(shapes: Sequence[tuple[int, ...]], ranks: int = 1) -> tuple[list[Layout], list[Access]]:
    weights = [Layout(shape, torch.bfloat16, torch.bfloat16, ranks) for shape in shapes]
    forward = [Access(False, (i,), (), weight.nbytes) for i, weight in enumerate(weights)]
    backward = [Access(True, (i,), (i,), 2 * weight.nbytes) for i, weight in enumerate(weights)]
    return weights, forward + backward[::-1]


def gaps(count: int, most_layers: int) -> list[float]:
    """The planner's step over the optimum, less one, on seeded random stacks and budgets."""
    price = Prices(*[Price(LATENCY, PER_MIB / MiB)] * 3)
    generator, found = random.Random(0), []
    for _ in range(count):
        sizes = [generator.randint(1, 4) for _ in range(generator.randint(2, most_layers))]
        budget = generator.randint(2 * max(sizes), 2 * sum(sizes))
        # The optimum holds a weight until its gradient is written, so the planner must too.
        plan = best_plan(*stack([(size, MiB // 2) for size in sizes]), price, budget * MiB, lend=False)
        found.append(step_seconds(plan, price) / optimum(sizes, budget) - 1)
    return found


def planning_seconds(layers: int) -> float:
    """For a decoder of the width of Llama 70B, on 256 ranks."""
    width, mlp = 8192, 28672
    block = [(width,), (width, width), (1024, width), (1024, width), (width, width), (width,), *[(mlp, width)] * 3]
    problem = stack([(32000, width), *block * layers, (32000, width)], ranks=256)
    start = time.process_time()
    best_plan(*problem, Costs(PROFILES["a100-80gb"], MeshPlan(256)).prices())
    return time.process_time() - start


def fitting_seconds(layers: int) -> float:
    """What `peak_memory` adds to the start of a model as wide as Llama 3 70B, at a target that makes it recompute."""
    with torch.device("meta"):
        model, tokens = Llama(LlamaShape(8192, layers, 64, 28672, 128256, 8)), torch.zeros(1, 8192, dtype=torch.int64)
    spent = []

    def timed(*args: object):
        start = time.process_time()
        plan = plan_memory(*args)
        spent.append(time.process_time() - start)
        return plan

    options = {"hardware": "h100-80gb", "peak_memory": (20 + layers * 0.6) * 2**30}
    with mock.patch.object(stages, "plan_memory", timed):
        explain(model, tokens, tokens, world_size=64, param_dtype=torch.bfloat16, options=options)
    return sum(spent)


def main() -> None:
    found = gaps(500, most_layers=5)
    print(
        f"Gap to the optimum on {len(found)} random stacks of 2 to 5 layers (simulated): optimal in "
        f"{sum(gap < 1e-9 for gap in found)}, mean {statistics.mean(found):.1%}, worst {max(found):.1%}"
    )
    for layers in (8, 80):
        print(f"Planning {layers} layers: {planning_seconds(layers):.2f} s")
    # The first is only there to import what the others need.
    _, *times = ((layers, fitting_seconds(layers)) for layers in (3, 10, 20, 40, 80))
    print("Planning for peak_memory:", ", ".join(f"{seconds:.1f} s at {layers} layers" for layers, seconds in times))


if __name__ == "__main__":
    main()
