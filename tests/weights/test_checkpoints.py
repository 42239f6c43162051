"""`save_checkpoint` and `load_checkpoint`."""

import contextlib
import errno
import functools
import gc
import itertools
import os
import random
import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from tests.harness import Stack, plain_step, run_cases, whole
from tests.weights.kills import states_during
from yafsdp_compile import ShardingError, load_checkpoint, save_checkpoint, shard
from yafsdp_compile.testing import RankFailure, run_ranks


class Loader:
    def __init__(self, position=None):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def job(seed=0, wrap=shard, kind=torch.optim.AdamW):
    """One of its parameters never gets a gradient, and so has no state."""
    torch.manual_seed(seed)
    model = Stack(1)
    model.spare = nn.Parameter(torch.randn(3))
    model = wrap(model)
    optimizer = kind(model.parameters(), lr=0.01)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def train(model, optimizer, scheduler, steps):
    """All ranks have the same data, so their number changes nothing."""
    for number in steps:
        plain_step(model, 0, number)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return {name: whole(parameter).detach().clone() for name, parameter in model.named_parameters()}


def _first_half(folder, kind):
    model, optimizer, scheduler = parts = job(kind=kind)
    train(*parts, range(2))
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    more = {"scheduler": scheduler, "step": 2, "loader": Loader(dist.get_rank())}
    saving = save_checkpoint(folder, model, optimizer, background=True, **more)
    draws = torch.rand(()).item(), random.random()
    weights = train(*parts, range(2, 4))
    saving.result()
    return weights, draws


def _second_half(folder, kind):
    model, optimizer, scheduler = parts = job(seed=1, kind=kind)
    loader = Loader()
    if dist.get_world_size() != 2:
        with pytest.raises(ShardingError, match=r"its own loader.*Leave that out"):
            load_checkpoint(folder, model, optimizer, loader=loader)
    more = {"loader": loader} if dist.get_world_size() == 2 else {}
    assert load_checkpoint(folder, model, optimizer, scheduler=scheduler, step=0, **more) == {"step": 2}
    draws = torch.rand(()).item(), random.random()
    return train(*parts, range(2, 4)), draws, loader.position


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_a_run_resumes_exactly_on_any_number_of_ranks(tmp_path, kind):
    unbroken = run_ranks(_first_half, 2, tmp_path, kind)
    for ranks in (2, 3):
        for rank, (weights, draws, position) in enumerate(run_ranks(_second_half, ranks, tmp_path, kind)):
            torch.testing.assert_close(weights, unbroken[0][0])
            assert rank == 2 or draws == unbroken[rank][1]
            assert position == (rank if ranks == 2 else None)


def _with_fsdp2(folder):
    def theirs(seed):
        torch.manual_seed(seed)
        model = fully_shard(Stack(1), mesh=init_device_mesh("cpu", (2,)))
        return model, torch.optim.AdamW(model.parameters(), lr=0.01), mock.Mock()

    def ours(seed):
        torch.manual_seed(seed)
        model = shard(Stack(1))
        return model, torch.optim.AdamW(model.parameters(), lr=0.01), mock.Mock()

    def state_of(parts):
        return dict(zip(("model", "optimizer"), get_state_dict(*parts[:2])))

    train(*(first := theirs(0)), range(2))
    dcp.save(state_of(first), checkpoint_id=folder)
    second = ours(1)
    assert load_checkpoint(folder, *second[:2]) == {}
    train(*second, range(2, 3))
    save_checkpoint(folder, *second[:2], step=3)
    dcp.load(state := state_of(third := theirs(2)) | {"step": 0}, checkpoint_id=folder)
    set_state_dict(*third[:2], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert state["step"] == 3
    torch.testing.assert_close(train(*third, range(3, 5)), train(*first, range(2, 5)))


def test_checkpoints_pass_to_and_from_fsdp2(tmp_path):
    run_ranks(_with_fsdp2, 2, tmp_path)
    assert len([*tmp_path.iterdir()]) == 2, "only the metadata and the last save's shards"


def _numbered(number):
    model, optimizer, _ = parts = job()
    return model, optimizer, train(*parts, range(number))


def _save(folder, number, victim=None, countdown=None):
    """The victim dies before so many calls that touch the disk."""
    model, optimizer, _ = _numbered(number)
    left = itertools.count(countdown, -1) if victim is not None and dist.get_rank() == victim else itertools.repeat(1)

    def dying(function):
        return lambda *args, **kwargs: function(*args, **kwargs) if next(left) else os.kill(os.getpid(), signal.SIGKILL)

    with contextlib.ExitStack() as stack:
        for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
            stack.enter_context(mock.patch.object(os, name, dying(getattr(os, name))))
        save_checkpoint(folder, model, optimizer, step=number)


def _whole_step(folder):
    model, optimizer, _ = job(seed=1)
    number = load_checkpoint(folder, model, optimizer)["step"]
    _, expected, weights = _numbered(number)
    torch.testing.assert_close({name: whole(one) for name, one in model.named_parameters()}, weights, rtol=0, atol=0)
    moments = (
        [whole(state["exp_avg"]) for state in one.state_dict()["state"].values()] for one in (optimizer, expected)
    )
    torch.testing.assert_close(*(sorted(each, key=torch.Tensor.sum) for each in moments), rtol=0, atol=0)
    return number


def test_a_save_that_stops_anywhere_leaves_the_old_checkpoint_or_the_new(tmp_path):
    _save(folder := tmp_path / "saved", 1)
    model, optimizer, _ = _numbered(2)
    copies = states_during(lambda: save_checkpoint(folder, model, optimizer, step=2), folder)
    assert [step for step, _ in itertools.groupby(map(_whole_step, copies))] == [1, 2]


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path, victim):
    found = []
    for countdown in itertools.count():
        run_ranks(_save, 2, tmp_path, 1) if not found or found[-1] == 2 else None
        try:
            run_ranks(_save, 2, tmp_path, 2, victim, countdown, timeout=30)
            break
        except RankFailure as failure:
            assert f"rank {victim} died" in str(failure)
        found.append(run_ranks(_whole_step, 1, tmp_path)[0])
    assert found == sorted(found) and {*found} == ({1, 2} if victim == 0 else {1})
    assert run_ranks(_whole_step, 1, tmp_path) == [2] and len([*tmp_path.iterdir()]) == 2


def _fills_the_disk(folder, background):
    _save(folder, 1)
    model, optimizer, _ = _numbered(2)
    full = mock.patch(
        "torch.distributed.checkpoint.filesystem._write_item", side_effect=OSError(errno.ENOSPC, "No space")
    )
    with full if dist.get_rank() == 1 else contextlib.nullcontext(), pytest.raises(ShardingError, match="No space"):
        save_checkpoint(folder, model, optimizer, background=background, step=2)
        # A script that never asks the future still learns of it.
        load_checkpoint(folder, model, optimizer)
    dist.barrier()
    assert _whole_step(folder) == 1 and len([*folder.iterdir()]) == 2


def _destroys_the_group_too_soon(folder):
    _save(folder, 1)
    model, optimizer, _ = _numbered(2)
    written, destroyed, save = threading.Event(), threading.Event(), dcp.save

    def pausing(*args, **kwargs):
        save(*args, **kwargs)
        written.set()
        destroyed.wait(60)

    with mock.patch.object(dcp, "save", pausing):
        saving = save_checkpoint(folder, model, optimizer, background=True, step=2)
        assert written.wait(60)
        dist.barrier()
        dist.destroy_process_group()
        destroyed.set()
        return saving.exception() is None


def test_a_background_save_that_outlives_its_process_group_leaves_a_whole_checkpoint(tmp_path):
    is_saved, _ = run_ranks(_destroys_the_group_too_soon, 2, tmp_path)
    assert _whole_step(tmp_path) == 1 + is_saved


def _mistakes(folder):
    model, optimizer, scheduler = job()
    save_checkpoint(folder / "saved", model, optimizer)
    wider = job(wrap=lambda one: shard(one.add_module("head", nn.Linear(6, 4)) or one))
    calls = {
        "holds no checkpoint": lambda: load_checkpoint(folder, model, optimizer),
        "only the model has": lambda: load_checkpoint(folder / "saved", shard(Stack(2)), None),
        r"head\.weight has the shape": lambda: load_checkpoint(folder / "saved", *wider[:2]),
        "other groups": lambda: load_checkpoint(folder / "saved", model, torch.optim.AdamW(model.head.parameters())),
        "has no scheduler": lambda: load_checkpoint(folder / "saved", model, optimizer, scheduler=scheduler),
        "that the model lacks": lambda: save_checkpoint(folder / "saved", model, wider[1]),
        "is a file": lambda: save_checkpoint(folder / "saved/.metadata", model, optimizer),
        "Give the path": lambda: save_checkpoint(folder / "saved/.metadata", model, optimizer, background=True),
    }
    for message, call in calls.items():
        with pytest.raises(ShardingError, match=message):
            call()


def test_a_full_disk_leaves_the_old_checkpoint_and_mistakes_are_named_on_every_rank(tmp_path):
    disks = (functools.partial(_fills_the_disk, tmp_path / str(background), background) for background in (False, True))
    run_cases(2, *disks, functools.partial(_mistakes, tmp_path), setup=gc.freeze)


def _rows_then_columns(folder):
    """The recipe of earlier releases, when a large embedding was cut by rows."""
    from torchao.optim import AdamW8bit

    from yafsdp_compile.integrations import states

    def build(kind, **settings):
        torch.manual_seed(0)
        model = shard(nn.Embedding(30_016, 32), **settings)
        return model, kind(model.parameters(), lr=0.01)

    def step(model, optimizer):
        model(torch.arange(0, 30_000, 7)).sub(1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return whole(model.weight).detach().clone()

    for kind in (torch.optim.AdamW, AdamW8bit):
        old, new = build(kind, placement=lambda _: Shard(0)), build(kind)
        assert new[0].weight.placements == (Shard(1),)
        before = step(*old)
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*old))), checkpoint_id=folder / kind.__name__)
        load_checkpoint(folder / kind.__name__, *new)
        trainers = build(kind)
        trainers[0].load_state_dict(new[0].state_dict())
        states.save_optimizer(old[1], folder / "optimizer.pt")
        states.load_optimizer(trainers[1], folder / "optimizer.pt")
        expected = step(*old)
        for resumed in (new, trainers):
            assert (step(*resumed) - expected).norm() < 0.05 * (expected - before).norm(), kind


@pytest.mark.extras
@pytest.mark.inductor
@pytest.mark.long
def test_a_checkpoint_of_an_embedding_by_rows_resumes_by_columns(tmp_path):
    pytest.importorskip("torchao")
    run_ranks(_rows_then_columns, 2, tmp_path, timeout=300)
