"""Trains a model on the ranks of a test, and compares it with one process that sees all their data."""

import copy
import functools
import itertools
import os
import random
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path
from types import FunctionType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from benchmarks import hollow
from tests import fork_server
from yafsdp_compile.collectives import transport
from yafsdp_compile.passes import default_passes, schedule
from yafsdp_compile.runtime.player import Player
from yafsdp_compile.schedule.executor import Executor
from yafsdp_compile.schedule.planning.search import BudgetError
from yafsdp_compile.sharding.shard import unsharded_parameters
from yafsdp_compile.testing import RankFailure, run_ranks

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


def device():
    """Where this rank computes. Batches, meshes and the models of `assert_matches` go there."""
    return "cuda" if dist.is_initialized() and "nccl" in dist.get_backend() else "cpu"


def batch(rank, step, length=4, micro=0):
    generator = torch.Generator().manual_seed(rank * 10_000 + step * 100 + micro)
    return torch.randn(length, WIDTH, generator=generator).to(device())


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


def by_default(model, **options):
    """As users compile: with the default passes, and through Inductor."""
    return torch.compile(model, backend="yafsdp", options=options or None)


def compile_blocks(blocks, inductor=False, **options):
    for block in blocks:
        block.compile(backend="yafsdp", options={"inductor": inductor, "passes": TIGHT, **options})


_mesh_numbers = itertools.count()


def new_mesh(ranks_per_host=None):
    """A mesh with a runtime of its own. The ranks may pretend to be on several hosts."""
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks_per_host or dist.get_world_size())
    # Meshes compare by ranks and names, not by their groups.
    return DeviceMesh.from_group(dist.new_group(), device(), mesh_dim_names=(f"mesh{next(_mesh_numbers)}",))


def run_on(device, function, ranks, *args, timeout=200, backend="nccl"):
    """`run_ranks`. For "cuda" the GPUs are this machine's, or emulated ones if it has none."""
    if device == "cpu" or torch.cuda.is_available():
        return run_ranks(function, ranks, *args, timeout=timeout, backend="gloo" if device == "cpu" else backend)
    if reason := hollow.why_unavailable():
        pytest.skip(reason)
    return hollow.emulate(function, ranks, *args, backend=backend, preloaded=fork_server.emulated, timeout=timeout)


def run_cases(ranks, *cases, setup=None, timeout=200, device="cpu"):
    """Runs several cases in one set of ranks, which costs less than a set for each. A failure takes a new set."""
    failures, start = [], 0
    while start < len(cases):
        with tempfile.TemporaryDirectory() as folder:
            try:
                run_on(device, _in_turn, ranks, cases[start:], setup, Path(folder), timeout=timeout)
                break
            except RankFailure as failure:
                start = min(start + _failed_case(Path(folder), ranks) + 1, len(cases))
                failures.append(f"Case {start} of {len(cases)}, {_name(cases[start - 1])}: {failure}")
                # If pytest's own time-out ends the test, it still shows this.
                print(failures[-1].partition("\n")[0], file=sys.stderr)
    if failures:
        raise RankFailure("\n\n".join(failures))


def _in_turn(cases, setup, progress):
    rank = dist.get_rank()
    if setup is not None:
        setup()
    for number, case in enumerate(cases):
        torch.compiler.reset()
        try:
            case()
        except Exception as error:
            error.__notes__ = [*getattr(error, "__notes__", ()), *_choices(error)]
            raise
        (progress / f"{number}-passed-{rank}").touch()


def _choices(error):
    """The plain variables of the tests' own frames, which say how far a loop over variants had come."""
    plain = str, int, type, torch.dtype, FunctionType, functools.partial
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if Path(frame.f_code.co_filename).name.startswith("test_"):
            values = [f"{key}={_name(one)[:100]}" for key, one in frame.f_locals.items() if isinstance(one, plain)]
            if values:
                yield f"In {frame.f_code.co_name}: {', '.join(values)}"


def _failed_case(progress, ranks):
    """The first that not all ranks have passed: it raised on one of them, or one died or hangs in it."""
    return next(number for number in itertools.count() if len([*progress.glob(f"{number}-passed-*")]) < ranks)


def _name(case):
    if not isinstance(case, functools.partial):
        return getattr(case, "__name__", None) or repr(case)
    arguments = [*map(_name, case.args), *(f"{key}={_name(value)}" for key, value in case.keywords.items())]
    return f"{_name(case.func)}({', '.join(arguments)})"


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_weights(model, reference, **tolerance):
    actual = {name.replace("_orig_mod.", ""): whole(p).detach() for name, p in model.named_parameters()}
    expected = {name: p.detach() for name, p in reference.named_parameters()}
    # Offloaded shards lie on the host.
    torch.testing.assert_close(actual, expected, check_device=False, **tolerance)


def assert_same_gradients(model, reference, **tolerance):
    actual = {name.replace("_orig_mod.", ""): whole(p.grad) for name, p in model.named_parameters()}
    expected = {name: p.grad for name, p in reference.named_parameters()}
    torch.testing.assert_close(actual, expected, check_device=False, **tolerance)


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
    model = model if device() == "cpu" else model.to(device())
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
    assert any(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert not unsharded_parameters(model)
    return model


def intercept(wrap):
    """Has `wrap(transfer, start)` make the job of every gather and reduce, in this rank's process."""
    for kind in (transport.Gather, transport.Reduce, transport.Direct):
        kind.start = lambda self, start=kind.start: wrap(self, functools.partial(start, self))


class Hostile:
    """Puts half of all collectives off until their wait, with NaN in their place until then."""

    random = random.Random(0)

    @classmethod
    def is_late(cls):
        return cls.random.random() < 0.5

    @classmethod
    def job(cls, transfer, start):
        if isinstance(transfer, transport.Gather):
            for rows in transfer.rows:
                rows[: transfer.group.rank()] = rows[transfer.group.rank() + 1 :] = 0xFF
        return cls.late(start) if cls.is_late() else start()

    @staticmethod
    def late(start):
        yield []
        return (yield from start())


def start_collectives_on_time():
    """Those that are put off until their wait need ranks to wait in one order, which ranks that part ways do not."""
    Hostile.is_late = lambda: False


@functools.cache
def make_hostile():
    """Delays gloo's collectives at random, and fills every released buffer with NaN, in this rank's process."""
    # NCCL's are late by themselves.
    if device() == "cpu":
        intercept(Hostile.job)
    drop, reduce = Executor.drop, Player.reduce

    def poison(effects, part):
        if isinstance(effects, Player):
            effects.arena.memory[part.start : part.end] = 0xFF

    def poisoning_drop(self, parts):
        for part in list(parts):
            drop(self, [part])
            poison(self.effects, part)

    def poisoning_reduce(self, part, *args):
        reducing = reduce(self, part, *args)
        wait = reducing.wait
        return SimpleNamespace(
            wait=lambda: (wait(), poison(self, part)), download=reducing.download, finish=reducing.finish
        )

    Executor.drop, Player.reduce = poisoning_drop, poisoning_reduce


class Traffic:
    """Records the bytes of full tensors in each gather and reduce from now on, in this rank's process."""

    def __init__(self):
        self.gathers, self.reduces, self.groups, self.order = [], [], [], []
        intercept(self.count)

    def count(self, transfer, start):
        is_gather = isinstance(transfer, transport.Gather)
        nbytes = sum(rows.nbytes for rows in transfer.rows)
        (self.gathers if is_gather else self.reduces).append(nbytes)
        self.order.append(("gather" if is_gather else "reduce", nbytes))
        self.groups.append(len(transfer.rows[0]))
        return start()

    def clear(self):
        for log in (self.gathers, self.reduces, self.groups, self.order):
            log.clear()
