"""Trains tiny models of many kinds with the one-liner on 2 gloo ranks, and compares each with one process.

A model passes if it matches, or if it stops with a ShardingError and matches once its recipe is applied.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from benchmarks.model_zoo import ARCHITECTURES, Architecture
from yafsdp_compile import ShardingError
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.names import nearest
from yafsdp_compile.testing import RankFailure, run_ranks

RANKS, STEPS, TOLERANCE = 2, 3, 1e-3


@dataclass(frozen=True)
class Trial:
    """One training run: the error that stopped it, or the largest deviation and the tensor that has it."""

    stop: str = ""
    deviation: float = 0.0
    worst: str = ""
    graphs: int = 0
    share_in_graphs: float = 0.0


@dataclass(frozen=True)
class Verdict:
    passed: bool
    outcome: str
    last: Trial | None = None
    details: str = ""


def deviations(actual: Mapping[str, Tensor | None], expected: Mapping[str, Tensor | None]) -> dict[str, float]:
    """Each tensor's largest error, relative to its largest element."""
    sizes = {name: value.abs().max().item() for name, value in expected.items() if value is not None}
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 1e-3 * max(sizes.values(), default=0) or sys.float_info.min
    found = {}
    for name in {**actual, **expected}:
        ours, theirs = actual.get(name), expected.get(name)
        if ours is None or theirs is None:
            found[name] = 0.0 if ours is theirs else math.inf
        else:
            error = (ours - theirs).abs_().max().item()
            found[name] = math.inf if math.isnan(error) else error / max(sizes[name], floor)
    return found


def _whole(tensor: Tensor | None) -> Tensor | None:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _observe(model: nn.Module, loss: Tensor) -> dict[str, dict[str, Tensor | None]]:
    return {
        "loss": {"": loss.detach()},
        "gradient": {name: _whole(value.grad) for name, value in model.named_parameters()},
        "weight": {name: _whole(value.detach()) for name, value in model.named_parameters()},
        "buffer": dict(model.named_buffers()),
    }


def _backward(architecture: Architecture, model: nn.Module, rank: int, step: int) -> Tensor:
    torch.manual_seed(1000 * rank + step)
    loss = architecture.loss(model)
    loss.backward()
    return loss


def _reference_backward(architecture: Architecture, model: nn.Module, step: int) -> Tensor:
    """Averages the gradients of all ranks' batches. As under DDP, each rank starts from rank 0's buffers."""
    before = [buffer.clone() for buffer in model.buffers()]
    for buffer in before:
        dist.broadcast(buffer, 0)
    for rank in sorted(range(dist.get_world_size()), key=lambda rank: rank == dist.get_rank()):
        for buffer, value in zip(model.buffers(), before):
            buffer.copy_(value)
        loss = _backward(architecture, model, rank, step)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad /= dist.get_world_size()
    return loss


def train(architecture: Architecture, inductor: bool, with_recipe: bool) -> Trial:
    """Runs on every rank. Each builds the model from another seed, so all must end up with rank 0's."""
    torch.manual_seed(0)
    reference = architecture.build()
    torch.manual_seed(dist.get_rank())
    model = architecture.build()
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.02, momentum=0.9) for one in (model, reference)]
    if with_recipe and architecture.recipe is not None:
        architecture.recipe.apply(model)
    compiled = torch.compile(model, backend="yafsdp", options={"inductor": inductor})

    found = {}
    for step in range(STEPS):
        expected_loss = _reference_backward(architecture, reference, step)
        try:
            loss = _backward(architecture, compiled, dist.get_rank(), step)
            for optimizer in optimizers:
                optimizer.step()
        except Exception as error:
            # Dynamo wraps what a backend raises.
            if not isinstance(cause := getattr(error, "inner_exception", error), ShardingError):
                raise
            return Trial(stop=f"{type(cause).__name__}: {cause}")
        actual, expected = _observe(model, loss), _observe(reference, expected_loss)
        for kind in expected:
            for name, deviation in deviations(actual[kind], expected[kind]).items():
                found[f"step {step + 1}: {kind} {name}".strip()] = deviation
        for optimizer in optimizers:
            optimizer.zero_grad()

    ran = [region for region in compiled_units if region.bindings]
    in_graphs = {record for region in ran for binding in region.bindings for record in binding}
    share = sum(record.live.numel() for record in in_graphs) / sum(value.numel() for value in model.parameters())
    worst = max(found, key=found.__getitem__)
    return Trial(deviation=found[worst], worst=worst, graphs=len(ran), share_in_graphs=share)


def _train_by_name(name: str, inductor: bool, with_recipe: bool) -> Trial:
    return train(ARCHITECTURES[name], inductor, with_recipe)


def judge(name: str, inductor: bool = False) -> Verdict:
    def attempt(with_recipe: bool) -> Trial:
        trials = run_ranks(_train_by_name, RANKS, name, inductor, with_recipe, timeout=900 if inductor else 180)
        return max(trials, key=lambda trial: (bool(trial.stop), trial.deviation))

    recipe, outcome = ARCHITECTURES[name].recipe, "matches"
    try:
        first = last = attempt(with_recipe=False)
        if first.stop and recipe is not None:
            last, outcome = attempt(with_recipe=True), f"stops; matches after {recipe.text}"
    except RankFailure as failure:
        return Verdict(False, "CRASHES", details=str(failure))
    if last.stop:
        return Verdict(False, "STOPS, and no recipe works", details=last.stop)
    if last.deviation > TOLERANCE:
        return Verdict(False, "DIFFERS", last, last.worst)
    return Verdict(True, outcome, last, first.stop)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--inductor", action="store_true", help="compile with Inductor: minutes for each model")
    arguments = parser.parse_args(argv)
    names = list(dict.fromkeys(arguments.names or ARCHITECTURES))
    for name in names:
        if name not in ARCHITECTURES:
            parser.error(f"unknown architecture {name!r}. Did you mean {nearest(name, ARCHITECTURES)!r}?")
    for name in names:
        try:
            # The ranks fork from a process that preloads what this imports.
            ARCHITECTURES[name].build()
        except ModuleNotFoundError as error:
            parser.error(f"{name} needs {error.name}: pip install 'yafsdp-compile[transformers]'")

    row = "{:<14}{:<32}{:>7}{:>11}{:>11}  {}".format
    print(row("name", "kind", "graphs", "in graphs", "deviation", "outcome"), flush=True)
    verdicts = {}
    for name in names:
        verdicts[name] = verdict = judge(name, arguments.inductor)
        last = verdict.last
        figures = (last.graphs, f"{last.share_in_graphs:.0%}", f"{last.deviation:.0e}") if last else ("-",) * 3
        print(row(name, ARCHITECTURES[name].kind, *figures, verdict.outcome), flush=True)
        for line in verdict.details.splitlines():
            print(f"    {line}", flush=True)
    if failed := [name for name, verdict in verdicts.items() if not verdict.passed]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
