"""Each refusal of a training script names a remedy, and the script that follows it matches one process."""

import functools
import re
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.func import functional_call
from torch.nn.utils import parametrize

import yafsdp_compile as yafsdp
from tests.harness import (
    Stack,
    assert_matches,
    batch,
    compile_blocks,
    compiled,
    new_mesh,
    plain_step,
    run_cases,
    start_collectives_on_time,
    whole,
)
from tests.scenarios.test_outside_calls import Doubling
from yafsdp_compile.passes import default_passes


class Remedy(NamedTuple):
    """`wrong` and `right` are arguments of `assert_matches`. Those that `right` lacks are as in `wrong`."""

    advice: str
    wrong: dict
    right: dict

    def __call__(self):
        with pytest.raises((RuntimeError, ValueError), match=re.escape(self.advice)):
            assert_matches(**self.wrong, steps=1)
        torch.compiler.reset()
        assert_matches(**{**self.wrong, **self.right}, steps=2)


def sharded(**settings):
    return lambda model: compiled(yafsdp.shard(model, **settings))


def after(change, prepare=compiled):
    return lambda model: (change(model), prepare(model))[1]


def is_ours(model):
    return hasattr(model, "_orig_mod")


class Clamping(Stack):
    def forward(self, x):
        self.head.bias.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Penalized(Stack):
    def __init__(self, weights):
        super().__init__(1)
        self.weights = weights

    def forward(self, x):
        return super().forward(x).sum() + sum(weight.square().sum() for weight in self.weights(self))


class Called(nn.Module):
    """Stands for a script that compiles a function."""

    def __init__(self, model, shards):
        super().__init__()
        self._orig_mod = yafsdp.shard(model) if shards else model
        self.forward = compiled(lambda x: model(x))


def in_part(model):
    compile_blocks(model.layers)
    return model


def checkpointed_blocks(model):
    composable_checkpoint(model.layers[0])
    return in_part(yafsdp.shard(model))


def added_later(shards_again):
    def prepare(model):
        head, model.head = model.head, nn.Identity()
        yafsdp.shard(model).head = head
        return yafsdp.shard(model) if shards_again else model

    return prepare


def on_two_meshes(model):
    yafsdp.shard(model.first, mesh=new_mesh())
    yafsdp.shard(model.layers, mesh=new_mesh())
    yafsdp.shard(model.head)
    return model


class Parametrizing(Stack):
    def forward(self, x):
        if not parametrize.is_parametrized(self.head):
            parametrize.register_parametrization(self.head, "weight", Doubling())
        return super().forward(x)


def parametrized():
    model = Stack(1)
    parametrize.register_parametrization(model.head, "weight", Doubling())
    return model


def options(**chosen):
    return lambda model: compiled(model, options={"passes": default_passes(), **chosen})


def stepped_by(kind):
    return lambda model: kind([*model.parameters()], lr=1e-9).step()


def with_backend(name):
    return lambda model: torch.compile(yafsdp.shard(model), backend=name)


SETTING_UP = [
    Remedy(
        "Remove that wrapper",
        {"prepare": lambda m: compiled(nn.parallel.DistributedDataParallel(m))},
        {"prepare": compiled},
    ),
    Remedy(
        "Call model.zero_grad() first",
        {"prepare": after(lambda model: plain_step(model, 0, 0))},
        {"prepare": after(lambda model: (plain_step(model, 0, 0), model.zero_grad()))},
    ),
    Remedy(
        "shard(model) on the whole model first",
        {"prepare": lambda m: Called(m, False)},
        {"prepare": lambda m: Called(m, True)},
    ),
    Remedy(
        "shard(model) on the whole model first", {"prepare": in_part}, {"prepare": lambda m: in_part(yafsdp.shard(m))}
    ),
    Remedy(
        "once the model has all its parameters",
        {"prepare": added_later(False), "between": stepped_by(torch.optim.SGD)},
        {"prepare": added_later(True)},
    ),
    Remedy('backend="yafsdp"', {"prepare": with_backend("aot_eager")}, {"prepare": sharded()}),
    Remedy(
        "on each such block",
        {"prepare": after(lambda m: composable_checkpoint(m.layers[0]))},
        {"prepare": checkpointed_blocks},
    ),
    Remedy("Shard them over one mesh", {"prepare": after(on_two_meshes)}, {"prepare": sharded()}),
    Remedy(
        "shard(model, param_dtype=...)",
        {"prepare": options(param_dtype=torch.float32)},
        {"prepare": sharded(param_dtype=torch.float32)},
    ),
    Remedy(
        "needs at least 1024 bytes", {"prepare": options(memory_budget=1)}, {"prepare": options(memory_budget=1024)}
    ),
    Remedy("replicate=[...]", {"build": Clamping}, {"prepare": sharded(replicate=["head.bias"])}),
    Remedy(
        "read `module.weight`",
        {"build": lambda: Penalized(nn.Module.parameters)},
        {"build": lambda: Penalized(lambda m: [m.head.weight])},
    ),
    Remedy(
        "before the model is sharded",
        {"build": Parametrizing, "prepare": yafsdp.shard, "between": stepped_by(torch.optim.SGD)},
        {"build": parametrized},
    ),
    Remedy(
        "Use torch.optim.Adam",
        {"between": stepped_by(torch.optim.SparseAdam)},
        {"between": stepped_by(torch.optim.Adam)},
    ),
]


def stepping_early(model, rank, number):
    loss = model(batch(rank, number)).square().mean()
    if is_ours(model):
        model.head.weight.data.mul_(2)
    loss.backward()
    return loss


def skipping(by_zero):
    def step(model, rank, number):
        loss = model(batch(rank, number)).square().mean()
        if by_zero or not rank:
            (loss * (not rank)).backward()
        return model(batch(rank, number + 1)).detach()

    return step


def own_layer(by_zero):
    def step(model, rank, number):
        x = batch(rank, number)
        terms = [layer(x).sum() * (rank == own) for own, layer in enumerate(model.layers) if by_zero or rank == own]
        parameters = [*model.layers.parameters()]
        for one, gradient in zip(parameters, torch.autograd.grad(sum(terms), parameters, allow_unused=True)):
            one.grad = gradient if one.grad is None or gradient is None else one.grad + gradient
        return terms[0] * 0

    return step


def adaptive_weight(model, rank, number):
    """As VQGAN weighs its two losses."""
    y = model(batch(rank, number))
    first, second = y.square().mean(), y.tanh().mean()
    norms = [torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0].norm() for loss in (first, second)]
    (loss := first + second * (norms[0] / norms[1]).detach()).backward()
    return loss


def adapting(model, rank, number):
    """As first-order MAML takes a step on each rank's own task."""
    (gradient,) = torch.autograd.grad(model(batch(rank, number)).square().mean(), model.head.weight)
    name = "_orig_mod." * is_ours(model) + "head.weight"
    (loss := functional_call(model, {name: model.head.weight - gradient}, batch(rank, number)).sum()).backward()
    return loss


def trains_unsharded(model):
    if is_ours(model):
        with yafsdp.unsharded(model):
            plain_step(model._orig_mod, 0, 0)


def stale_reference(asks_again):
    kept = []

    def between(model):
        return whole((model.head.weight if asks_again or not is_ours(model) else kept[0]).detach() * 2)

    return {"prepare": after(lambda model: kept.append(model.head.weight)), "between": between}


IN_THE_LOOP = [
    Remedy("Finish every backward before", {"step": stepping_early}, {"step": plain_step}),
    Remedy("run each backward", {"step": skipping(False)}, {"step": skipping(True)}),
    Remedy("if only times zero", {"step": own_layer(False), "prepare": yafsdp.shard}, {"step": own_layer(True)}),
    Remedy("replicate=[...]", {"step": adaptive_weight}, {"prepare": sharded(replicate=["head.weight"])}),
    Remedy("replicate=[...]", {"step": adapting}, {"prepare": sharded(replicate=["head.weight"])}),
    Remedy("Train outside unsharded", {"between": trains_unsharded}, {"between": None}),
    Remedy("Ask the model for its parameters again", stale_reference(False), stale_reference(True)),
    Remedy(
        "every rank must ask",
        {"between": lambda model: (torch.median, torch.std)[dist.get_rank()](model.head.weight.detach()).item()},
        {"between": lambda model: model.head.weight.detach().median().item()},
    ),
]


REMEDIES = SETTING_UP + IN_THE_LOOP


def follow(number, advice):
    REMEDIES[number]()


@pytest.mark.long
def test_remedies():
    cases = (functools.partial(follow, number, remedy.advice) for number, remedy in enumerate(REMEDIES))
    run_cases(2, *cases, setup=start_collectives_on_time, timeout=300)
