"""A trainer's checkpoint is the old one or the new one, whole, wherever its save stops."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest
import torch

from tests.integrations import test_accelerator, test_trainer
from tests.integrations.common import on_ranks, transformers, whole
from yafsdp_compile.integrations import Accelerator, Trainer

pytestmark = pytest.mark.extras


def states_during(save, folder):
    """Copies of the folder as a kill before each change to the disk would leave it, and then as it ends."""
    copies, is_copying = [], False

    def copy():
        nonlocal is_copying
        if not is_copying:
            is_copying = True
            copies.append(shutil.copytree(folder, folder.with_name(f"copy{len(copies)}")))
            is_copying = False

    def watched(function):
        return lambda *args, **kwargs: (copy(), function(*args, **kwargs))[1]

    with contextlib.ExitStack() as stack:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            stack.enter_context(mock.patch.object(os, name, watched(getattr(os, name))))
        save()
    copy()
    return copies


def _accelerator(root):
    accelerator, model = test_accelerator.make(Accelerator), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, *_ = accelerator.prepare(model, optimizer, scheduler)

    def state():
        moments = [optimizer.state[one]["momentum_buffer"].sum().item() for one in model.parameters()]
        return whole(model)["bias"].tolist(), moments, scheduler.last_epoch

    def step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
        return state()

    old = step()
    accelerator.save_state(root / "state")
    new, found = step(), []
    for copy in states_during(lambda: accelerator.save_state(root / "state"), root / "state"):
        accelerator.load_state(str(copy))
        found.append(state())
    assert [key for key, _ in itertools.groupby(found)] == [old, new]
    assert not [*(root / "state").glob(".yafsdp*")]


def _trainer(root):
    settings = {"max_steps": 2, "save_steps": 1, "save_total_limit": 1, "eval_strategy": "no"}
    (run := root / "run").mkdir()
    copies = states_during(test_trainer.make(Trainer, run, test_trainer.Tagger(), **settings).train, run)
    latest = [found for copy in copies if (found := transformers.trainer_utils.get_last_checkpoint(copy))]
    assert {*map(os.path.basename, latest)} == {"checkpoint-1", "checkpoint-2"}
    assert {tuple(sorted(os.listdir(one))) for one in latest} == {tuple(sorted(os.listdir(run / "checkpoint-2")))}
    assert os.listdir(run) == ["checkpoint-2"]


@pytest.mark.parametrize("case", [_accelerator, _trainer])
def test_a_save_that_stops_anywhere(tmp_path, case):
    on_ranks(case, 1, tmp_path)
