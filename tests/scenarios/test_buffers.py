"""Buffers that forward writes give DDP's numbers, and counts stay each rank's own."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, assert_same_gradients, batch, compiled, plain_step, run_cases
from yafsdp_compile.agreement.replication import Replication


class Centering(nn.Module):
    def __init__(self, write, persistent=True):
        super().__init__()
        self.layer, self.write = nn.Linear(WIDTH, WIDTH), write
        self.register_buffer("centre", torch.zeros(WIDTH), persistent)

    def forward(self, x):
        y = self.layer(x)
        centred = y - self.centre.clone()
        self.write(self, y.detach().mean(0))
        return centred


MOVES = [
    lambda module, mean: module.centre.lerp_(mean, 0.5),
    lambda module, mean: module.centre.data.mul_(0.5).add_(mean),
    lambda module, mean: setattr(module, "centre", module.centre + mean),
]


def follows_ddp(build, prepare=compiled):
    torch.manual_seed(0)
    model, rank = build(), dist.get_rank()
    theirs, ours = nn.parallel.DistributedDataParallel(copy.deepcopy(model)), prepare(model)
    for number in range(4):
        torch.testing.assert_close(plain_step(ours, rank, number), plain_step(theirs, rank, number))
    assert_same_gradients(ours, theirs.module)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(batch(0, 0)), theirs.eval()(batch(0, 0)))


def normed():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))


def written_buffers():
    for move, persistent in zip(MOVES * 2, [True] * 3 + [False] * 3):
        torch.compiler.reset()
        follows_ddp(functools.partial(Centering, move, persistent))
    follows_ddp(normed)
    follows_ddp(normed, yafsdp.shard)
    for persistent in (True, False):
        follows_ddp(functools.partial(type("Uncompiled", (Centering,), {}), MOVES[1], persistent), yafsdp.shard)


class Counting(nn.Module):
    def __init__(self, add):
        super().__init__()
        self.router, self.add = nn.Linear(WIDTH, 3), add
        self.register_buffer("counts", torch.zeros(3))

    def forward(self, x):
        scores = self.router(x)
        self.add(self, scores.argmax(-1))
        return scores


def tally(chosen):
    return nn.functional.one_hot(chosen, 3).sum(0)


def add_to_slice(module, chosen):
    module.counts[:2] += tally(chosen)[:2]


ADDS = [
    lambda module, chosen: module.counts.add_(tally(chosen)),
    lambda module, chosen: module.counts.index_add_(0, chosen, torch.ones(len(chosen))),
    lambda module, chosen: setattr(module, "counts", module.counts + tally(chosen)),
    add_to_slice,
]


def counts_stay_each_ranks_own():
    for add in ADDS:
        torch.compiler.reset()
        torch.manual_seed(0)
        plain = Counting(add)
        for model in (ours := compiled(copy.deepcopy(plain)), plain):
            for number in range(3):
                plain_step(model, dist.get_rank(), number)
            with torch.no_grad():
                model.eval()(batch(dist.get_rank(), 3))
        assert plain.counts.any() and torch.equal(ours.counts, plain.counts)


def constants_cost_nothing():
    class Constant(Centering):
        pass

    model, sent = compiled(Constant(lambda *_: None, persistent=False)), []
    Replication._in_flat_buffers = lambda *args: sent.append(args)
    for number in range(3):
        plain_step(model, dist.get_rank(), number)
    assert not sent


@pytest.mark.long
def test_buffers():
    run_cases(2, written_buffers, counts_stay_each_ranks_own, constants_cost_nothing)
