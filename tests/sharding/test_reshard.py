"""Whatever is done to the parameters inside `unsharded` lasts."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, Stack, assert_matches, plain_step, run_cases, whole
from tests.scenarios.test_loops import is_sharded


def whole_model(model):
    return yafsdp.unsharded(model) if is_sharded(model) else contextlib.nullcontext()


def after_a_change(change):
    """It trains, changes the model, and trains on with a new optimizer."""

    def step(model, rank, number):
        if number == 2 and (is_sharded(model) or rank == 0):
            torch.manual_seed(7)
            with whole_model(model):
                change(getattr(model, "_orig_mod", model))
        return plain_step(model, rank, number).detach()

    class Fresh:
        def __init__(self, _):
            self.step = lambda: None
            self.zero_grad = lambda _: None

    def update(model):
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()

    model = assert_matches(step=step, optimizer=Fresh, between=update, steps=4)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model


def resize(model):
    model.head.weight.data, model.head.bias.data = torch.randn(5, WIDTH), torch.zeros(5)


def replacements_last():
    changes = [
        lambda model: model.first.load_state_dict({"weight": torch.eye(WIDTH)}, strict=False, assign=True),
        lambda model: setattr(model, "head", nn.Linear(WIDTH, 3)),
        lambda model: setattr(model, "head", nn.Linear(WIDTH, 8)),
        lambda model: setattr(model.layers[1].up, "weight", model.layers[0].up.weight),
        lambda model: setattr(model.head, "bias", None),
        lambda model: model.first.requires_grad_(False),
        lambda model: prune.l1_unstructured(model.first, "weight", 0.5),
        resize,
    ]
    for change in changes:
        torch.compiler.reset()
        after_a_change(change)


def an_old_optimizer_goes_on_training():
    model = yafsdp.shard(Stack())
    optimizer = torch.optim.AdamW(model.parameters())
    for number in range(2):
        before = [whole(parameter).clone() for parameter in model.parameters()]
        plain_step(model, dist.get_rank(), number)
        optimizer.step()
        assert not any(map(torch.equal, before, map(whole, model.parameters())))
        with yafsdp.unsharded(model):
            model.first.weight = nn.Parameter(torch.eye(WIDTH))
            resize(model)


def an_exception_keeps_the_old_weights():
    model = yafsdp.shard(Stack())
    before = model.first.weight
    with pytest.raises(KeyError), yafsdp.unsharded(model):
        model.first.weight = nn.Parameter(torch.eye(WIDTH))
        raise KeyError
    assert model.first.weight is before


def test_changes():
    run_cases(2, replacements_last, an_old_optimizer_goes_on_training, an_exception_keeps_the_old_weights)
