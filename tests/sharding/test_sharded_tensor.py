"""Code that was written for whole parameters and gradients gets their numbers from shards, or an error."""

import copy
import functools
import io
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.utils._foreach_utils import _has_foreach_support

import yafsdp_compile as yafsdp
from tests.harness import (
    Stack,
    assert_matches,
    assert_same_gradients,
    assert_same_weights,
    batch,
    compiled,
    plain_step,
    reference_step,
    run_cases,
    whole,
)
from yafsdp_compile import _torch

needs_operators = pytest.mark.skipif(not _torch.distributed.SUBCLASS_SEES_OPERATORS, reason="needs torch 2.13")


def trained_pair(**settings):
    torch.manual_seed(0)
    model = Stack()
    reference = copy.deepcopy(model)
    plain_step(yafsdp.shard(model, **settings), dist.get_rank(), 0)
    reference_step(reference, plain_step, 0)
    return model, reference


def assigning_data():
    def sharpen(model):
        for p in model.parameters():
            old, p.grad.data = p.data, p.grad.data * 2
            p.data = p.data - 0.1 * p.grad
            p.data = (old + p.data) / 2

    assert_matches(between=sharpen, steps=4)
    model, reference = trained_pair()
    for one in (model, reference):
        one.head.weight.data = torch.arange(18.0).view(3, 6)
    assert_same_weights(model, reference)
    with pytest.raises(yafsdp.ShardingError, match=r"unsharded\(model\)"):
        model.head.weight.data = torch.zeros(4, 6)


def set_item(index, value):
    return lambda t: t.__setitem__(index, value)


WRITES = {
    "a row": lambda t: t[0].zero_(),
    "the last rows": lambda t: t[-3:].mul_(2),
    "through data": lambda t: t.data[1].data.fill_(3),
    "a view of a view": lambda t: t[2:9][1, :2].add_(1),
    "a column": lambda t: t[:, 1].zero_(),
    "an element": set_item((8, 2), 7.0),
    "a plain row": set_item(7, torch.arange(6.0)),
    "listed rows": set_item(torch.tensor([0, 12]), 1.0),
    "a plain mask": set_item(torch.arange(78).view(13, 6) % 5 == 0, 0.0),
    "its own mask": lambda t: t.__setitem__(t > 0, 0.0),
    "each row": lambda t: [row.mul_(number) for number, row in enumerate(t)],
    "chunks": lambda t: t.chunk(3)[1].neg_(),
    "narrow": lambda t: t.narrow(0, 5, 4).zero_(),
    "an old view": lambda t: (view := t[0], t.mul_(2), view.add_(1)),
    "from another row": lambda t: t[0].copy_(t[12]),
    "index_fill_": lambda t: t.index_fill_(0, torch.tensor([9]), 4),
    "tril_": lambda t: t.tril_(),
    "copy_": lambda t: t.copy_(torch.arange(6.0)),
    "eye_": nn.init.eye_,
    "uniform_": lambda t: t.uniform_(),
    "a random row": lambda t: t[12].normal_(),
    "noise": lambda t: t.add_(torch.randn_like(t)),
    "trunc_normal_": nn.init.trunc_normal_,
}


def writes_match(**settings):
    for name, write in WRITES.items():
        model, reference = trained_pair(**settings)
        for one in (model, reference):
            torch.manual_seed(1)
            with torch.no_grad():
                write(one.layers[0].up.weight)
                write(one.layers[1].up.weight.grad)
        assert_same_weights(model, reference, msg=lambda text: f"{name}: {text}")  # noqa: B023
        assert_same_gradients(model, reference, msg=lambda text: f"{name}: {text}")  # noqa: B023


def reset_parameters_draws_the_whole_weight():
    model, reference = trained_pair()
    for one in (model, reference):
        torch.manual_seed(1)
        one.layers[0].up.reset_parameters()
    assert_same_weights(model, reference)


READS = [
    lambda t: t.norm().item(),
    lambda t: float(torch.linalg.vector_norm(t.detach(), 1)),
    lambda t: t.data.abs().max().item(),
    lambda t: t.min().item(),
    lambda t: t.mean().item(),
    lambda t: t.std().item(),
    lambda t: (t**2).sum().sqrt().item(),
    lambda t: int((t > 0).sum()),
    lambda t: bool(torch.isnan(t).any()),
    lambda t: bool(t.isfinite().all()),
    lambda t: bool(t.abs().sum() > 1),
    lambda t: t[12, 0].item(),
    lambda t: t.sum(0)[1].item(),
]


def reads_match(**settings):
    model, reference = trained_pair(**settings)
    for _ in range(2):
        ours, theirs = (
            [read(one.layers[0].up.weight.grad) for read in READS[_ * 8 : 10 if _ else None]]
            for one in (model, reference)
        )
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
        for one in (model, reference):
            one.layers[0].up.weight.grad[12, 0] = torch.nan


def a_norm_on_one_rank():
    model, reference = trained_pair()
    ours, theirs = (nn.utils.clip_grad_norm_(one.parameters(), 0.1) for one in (model, reference))
    if dist.get_rank() == 0:
        assert ours.item() == pytest.approx(theirs.item())
    with pytest.raises(yafsdp.RankMismatchError, match=r"item\(\) of a sharded tensor"):
        model.head.weight.grad.norm().item() if dist.get_rank() == 0 else model(batch(0, 0)).sum().backward()


def penalties_over_parameters():
    def step(model, rank, number):
        loss, total = model(batch(rank, number)).square().mean(), torch.tensor(0.0)
        total += model.head.weight.norm()
        squares = sum(p.pow(2).sum() for p in model.parameters())
        loss = (
            loss
            + 0.01 * squares
            + total * loss.detach()
            + torch.stack([p.abs().mean() for p in model.parameters()]).sum()
        )
        loss.backward()
        return loss

    assert_matches(step=step)


def from_rank_0(state):
    file = io.BytesIO()
    torch.save(state, file)
    contents = [file.getvalue()]
    assert b"yafsdp" not in contents[0]
    own = torch.load(io.BytesIO(contents[0]))
    dist.broadcast_object_list(contents)
    return own, torch.load(io.BytesIO(contents[0]))


def one_ranks_state_is_refused_on_all():
    model = yafsdp.shard(nn.Linear(4, 4))
    optimizer, before = torch.optim.AdamW(model.parameters()), whole(model.weight).clone()
    own, first = from_rank_0({name: value * 2 for name, value in model.state_dict().items()})
    attempts = [
        lambda: model.load_state_dict(first),
        lambda: model.load_state_dict(first, assign=True),
        lambda: setattr(model.weight, "data", first["weight"]),
    ]
    for attempt in attempts:
        with pytest.raises(yafsdp.ShardingError, match="saved by one rank"):
            attempt()
    assert torch.equal(whole(model.weight), before)
    model.load_state_dict(own)
    assert torch.equal(whole(model.weight), 2 * before)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    own, first = from_rank_0(optimizer.state_dict())
    optimizer.load_state_dict(own)
    optimizer.step()
    with pytest.raises(yafsdp.ShardingError, match="saved by one rank"):
        optimizer.load_state_dict(first)
    fresh = torch.optim.AdamW(model.parameters())
    fresh.load_state_dict(first)
    with pytest.raises(yafsdp.ShardingError, match="saved by one rank"):
        fresh.step()


def they_remain_dtensors():
    model, reference = trained_pair()
    parameters = list(model.parameters())
    assert all(isinstance(one, DTensor) for p in parameters for one in (p, p.grad))
    assert _has_foreach_support([p.grad for p in parameters], torch.device("cpu"))
    assert _default_to_fused_or_foreach(parameters, False, use_fused=True)[0]
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    dcp.async_save(model.state_dict(), checkpoint_id=folder[0]).result()
    other = yafsdp.shard(Stack())
    dcp.load(other.state_dict(), checkpoint_id=folder[0])
    assert_same_weights(other, reference)


def a_compiled_optimizer():
    def optimizer(parameters):
        made = torch.optim.AdamW(parameters, foreach=True)
        made.step = torch.compile(made.step, backend="aot_eager")
        return made

    assert_matches(functools.partial(Stack, 0), prepare=compiled, optimizer=optimizer)


def with_replicas():
    mesh = init_device_mesh("cpu", (2, 2))
    writes_match(mesh=mesh)
    reads_match(mesh=mesh)


def test_on_any_torch():
    run_cases(
        2, assigning_data, one_ranks_state_is_refused_on_all, they_remain_dtensors, a_compiled_optimizer, timeout=90
    )


@needs_operators
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_operators(ranks):
    cases = writes_match, reset_parameters_draws_the_whole_weight, reads_match, penalties_over_parameters
    run_cases(ranks, *cases, a_norm_on_one_rank)


@needs_operators
@pytest.mark.slow
def test_with_replicas():
    run_cases(4, with_replicas)
