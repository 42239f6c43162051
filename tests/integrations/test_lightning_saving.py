"""A Lightning checkpoint is the old one or the new one, whole, wherever its save stops."""

import functools
import gc
import itertools
import os

import pytest
import torch
from torch import nn

from tests.harness import run_cases, whole
from tests.weights.kills import states_during
from yafsdp_compile import integrations

pytestmark = pytest.mark.extras
lightning = pytest.importorskip("lightning")

NO_INDUCTOR = {"compile_kwargs": {"options": {"inductor": False}}}


def machine():
    environment = lightning.fabric.plugins.environments.TorchElasticEnvironment()
    return {"accelerator": "cpu", "devices": torch.distributed.get_world_size(), "plugins": [environment]}


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def training_step(self, x):
        return self.layer(x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def check(root, layer, save, load):
    """`save` stores a number beside the weights, and `load` returns it."""

    def saved(number, path):
        nn.init.constant_(layer.bias, number)
        save(path, number)

    # As a run under DDP leaves it.
    (path := root / "run" / "last.ckpt").parent.mkdir(parents=True)
    path.write_text("a whole checkpoint")
    saved(1, path)
    # A run on more ranks has left the first.
    for name in ("__1_0.distcp", "notes.txt"):
        (path / name).write_text("earlier")
    copies = states_during(lambda: saved(2, path), path)
    found = [(load(copy), whole(layer.bias).tolist()) for copy in copies]
    assert [key for key, _ in itertools.groupby(found)] == [(1, [1] * 3), (2, [2] * 3)]
    assert sorted(os.listdir(path)) == [".metadata", "__0_0.distcp", "meta.pt", "notes.txt"]

    (fresh := root / "fresh").mkdir()
    appeared = [one / "new.ckpt" for one in states_during(lambda: saved(3, fresh / "new.ckpt"), fresh)]
    assert {load(one) for one in appeared if one.exists()} == {3} and os.listdir(fresh) == ["new.ckpt"]


def under_the_trainer(root):
    strategy = integrations.LightningStrategy(**NO_INDUCTOR)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(strategy=strategy, max_steps=1, **quiet, **machine())
    trainer.fit(task := Task(), torch.utils.data.DataLoader(torch.ones(1, 2)))

    def save(path, number):
        task.on_save_checkpoint = lambda checkpoint: checkpoint.update(number=number)
        trainer.save_checkpoint(path)

    check(root / "trainer", task.layer, save, lambda path: strategy.load_checkpoint(path)["number"])


def under_fabric(root):
    fabric = lightning.Fabric(strategy=integrations.FabricStrategy(**NO_INDUCTOR), **machine())
    fabric.launch()
    state = {"model": fabric.setup(layer := nn.Linear(2, 3))}

    def save(path, number):
        fabric.save(path, {**state, "number": number})

    check(root / "fabric", layer, save, lambda path: fabric.load(path, state)["number"])


def test_a_save_that_stops_anywhere(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUP_RANK", "0")
    run_cases(1, *(functools.partial(case, tmp_path) for case in (under_the_trainer, under_fabric)), setup=gc.freeze)
