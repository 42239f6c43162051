"""Trains a model on the ranks of a test, and compares it with one process that sees all their data."""

import copy
import random
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from yafsdp_compile.passes import default_passes, schedule
from yafsdp_compile.runtime import arena, transport
from yafsdp_compile.schedule.planning.search import BudgetError
from yafsdp_compile.testing import run_ranks

WIDTH = 6


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    def __init__(self, depth=2, block=Block):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def batch(rank, step, length=4, micro=0):
    generator = torch.Generator().manual_seed(rank * 10_000 + step * 100 + micro)
    return torch.randn(length, WIDTH, generator=generator)


def plain_step(model, rank, step):
    loss = model(batch(rank, step)).float().square().mean()
    loss.backward()
    return loss


def least_budget(graphs, **choices):
    try:
        schedule(replace(graphs, memory_budget=1), **choices)
    except BudgetError as error:
        return error.minimum
    return 1


def tight_schedule(graphs):
    """Plans for twice the least memory, so that even a tiny model reuses its buffers."""
    vectors = sum(256 for weight in graphs.weights if len(weight.shape) < 2)
    budget = 2 * least_budget(graphs, bucket_bytes=1) + vectors
    graphs.memory_budget = max(budget, least_budget(graphs, bucket_bytes=256))
    schedule(graphs, bucket_bytes=256)


TIGHT = [tight_schedule if step is schedule else step for step in default_passes()]


def compiled(model, inductor=False, options=(), **kwargs):
    options = {"inductor": inductor, "passes": TIGHT, **dict(options)}
    return torch.compile(model, backend="yafsdp", options=options, **kwargs)


def compile_blocks(blocks, inductor=False, **options):
    for block in blocks:
        block.compile(backend="yafsdp", options={"inductor": inductor, "passes": TIGHT, **options})


def run_cases(ranks, *cases, timeout=200):
    """Runs several cases in one set of ranks, which costs less than a set for each."""
    run_ranks(_in_turn, ranks, cases, timeout=timeout)


def _in_turn(cases):
    for case in cases:
        torch.compiler.reset()
        case()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_weights(model, reference, **tolerance):
    actual = {name.replace("_orig_mod.", ""): whole(p).detach() for name, p in model.named_parameters()}
    torch.testing.assert_close(actual, {name: p.detach() for name, p in reference.named_parameters()}, **tolerance)


def assert_same_gradients(model, reference, **tolerance):
    actual = {name.replace("_orig_mod.", ""): whole(p.grad) for name, p in model.named_parameters()}
    torch.testing.assert_close(actual, {name: p.grad for name, p in reference.named_parameters()}, **tolerance)


def reference_step(reference, step_function, step):
    """Leaves the mean of all ranks' gradients in `reference`, and returns this rank's loss."""
    losses = []
    for rank in range(dist.get_world_size()):
        torch.manual_seed(rank * 100 + step)
        losses.append(step_function(reference, rank, step))
    for parameter in reference.parameters():
        if parameter.grad is not None:
            parameter.grad /= dist.get_world_size()
    return losses[dist.get_rank()]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def assert_matches(
    build=Stack, step=plain_step, prepare=compiled, optimizer=sgd, steps=3, between=None, set_to_none=True, **tolerance
):
    """`prepare` shards or compiles the model. `between(model)` runs on both models before each update."""
    make_hostile()
    torch.manual_seed(0)
    model = build()
    reference = copy.deepcopy(model)
    optimizers = optimizer(model.parameters()), optimizer(reference.parameters())
    model = prepare(model)
    tolerance = tolerance or {"rtol": 1e-4, "atol": 1e-5}
    for number in range(steps):
        expected = reference_step(reference, step, number)
        torch.manual_seed(dist.get_rank() * 100 + number)
        torch.testing.assert_close(step(model, dist.get_rank(), number), expected, **tolerance)
        if between is not None:
            torch.testing.assert_close(between(model), between(reference), **tolerance)
        assert_same_gradients(model, reference, **tolerance)
        for one in optimizers:
            one.step()
            one.zero_grad(set_to_none)
    assert_same_weights(model, reference, **tolerance)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model


class Hostile(transport.Transport):
    """Puts half of all collectives off until their wait, with NaN in their place until then."""

    def __init__(self, inner):
        self.inner, self.posts, self.random = inner, inner.posts, random.Random(0)

    def gather(self, group, weights):
        for weight in weights:
            weight[: group.rank()] = weight[group.rank() + 1 :] = 0xFF
        return self.maybe_late(lambda: self.inner.gather(group, weights))

    def reduce(self, group, gradients, dtype):
        return self.maybe_late(lambda: self.inner.reduce(group, gradients, dtype))

    def maybe_late(self, start):
        return start() if self.random.random() < 0.5 else transport.Transfer([], lambda: start().wait())


def make_hostile():
    """Delays collectives at random, and fills every released buffer with NaN, in this rank's process."""
    if isinstance(transport.TRANSPORTS["p2p"], Hostile):
        return
    transport.TRANSPORTS.update({name: Hostile(inner) for name, inner in transport.TRANSPORTS.items()})
    drop = arena.Arena.drop

    def poisoning_drop(self, ranges):
        drop(self, ranges)
        for placed in ranges:
            self.memory[placed.start : placed.end] = 0xFF

    arena.Arena.drop = poisoning_drop


class Traffic:
    """Records the bytes of full tensors in each gather and reduce from now on, in this rank's process."""

    def __init__(self):
        self.gathers, self.reduces, self.groups, self.order = [], [], [], []
        for one in transport.TRANSPORTS.values():
            one.gather = self.counting(one.gather, "gather", self.gathers)
            one.reduce = self.counting(one.reduce, "reduce", self.reduces)

    def counting(self, function, kind, sizes):
        def counted(group, tensors, *args):
            sizes.append(sum(tensor.nbytes for tensor in tensors))
            self.order.append((kind, sizes[-1]))
            self.groups.append(group.size())
            return function(group, tensors, *args)

        return counted

    def clear(self):
        for log in (self.gathers, self.reduces, self.groups, self.order):
            log.clear()
