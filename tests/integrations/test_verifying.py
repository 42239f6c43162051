"""`verify` checks the first batch, and changes no number of the run."""

import os
from unittest import mock

import pytest
import torch
from torch import nn

from tests.harness import run_cases
from tests.integrations import recipes
from tests.integrations.common import NO_INDUCTOR, on_ranks, rows, save_llama, transformers
from tests.integrations.test_alignment import finish, grpo_trainer
from tests.integrations.test_lightning import DATA, Manual, Task, fit, lightning, machine, torchmetrics
from yafsdp_compile import ShardingError, integrations, verification

pytestmark = pytest.mark.extras
VERIFYING = {"verify": True, **NO_INDUCTOR}
CAUGHT = {"expected_exception": ShardingError, "match": "does not compute what it does uncompiled"}


@pytest.fixture(autouse=True)
def _as_under_torchrun(monkeypatch):
    monkeypatch.setenv("GROUP_RANK", "0")


def counted():
    return mock.patch.object(verification, "verify_step", wraps=verification.verify_step)


class Faulty(nn.Module):
    def __init__(self, inputs, fault=2.0):
        super().__init__()
        self.layer, self.fault = nn.Linear(inputs, 3), fault

    def forward(self, input_ids, labels=None):
        y = self.layer(input_ids.float()) * (self.fault if torch.compiler.is_compiling() else 1.0)
        return y if labels is None else {"loss": y.square().mean()}


def _sft(root):
    recipe = recipes.SFT["packed, dft"]
    with counted() as check:
        ours = recipes.follow(recipe, root / "ours", {}, verify=True)
    assert check.call_count == 1
    recipes.assert_same(ours, recipes.follow(recipe, root / "ddp"))

    (file := root / f"{torch.distributed.get_rank()}.yaml").write_text("verify: true")
    with mock.patch.dict(os.environ, YAFSDP_CONFIG=str(file)), pytest.raises(**CAUGHT):
        args = transformers.TrainingArguments(str(root), use_cpu=True)
        integrations.Trainer(Faulty(8), args, train_dataset=rows(16), **NO_INDUCTOR).train()


@pytest.mark.long
def test_a_trainer_logs_the_same_and_finds_a_fault(tmp_path):
    on_ranks(_sft, 2, tmp_path)


def _stock_dpo(root):
    return recipes.follow(recipes.OTHERS["DPO"], root)


def _dpo_in_a_context_group(root):
    return recipes.follow(recipes.OTHERS["DPO"], root, {"context_ranks": 2}, verify=True)


@pytest.mark.slow
def test_with_a_reference_model_and_context_ranks(tmp_path):
    ours = on_ranks(_dpo_in_a_context_group, 2, tmp_path / "ours")[1]
    recipes.assert_same(ours, on_ranks(_stock_dpo, 1, tmp_path / "ddp")[0])


def _grpo(root, base):
    stock = finish(grpo_trainer(recipes.trl.GRPOTrainer, root / "ddp", base, max_steps=2))
    with mock.patch.dict(NO_INDUCTOR, verify=True), counted() as check:
        ours = finish(grpo_trainer(integrations.GRPOTrainer, root / "ours", base, max_steps=2))
    assert check.call_count == 1
    torch.testing.assert_close(ours[1], stock[1], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_rollouts_are_drawn_once(tmp_path):
    on_ranks(_grpo, 2, tmp_path, save_llama(tmp_path / "base"))


def in_a_loop(prepare):
    x = torch.randn(5, 8)
    with counted() as check:
        model = prepare(Faulty(8, fault=1.0))
        with torch.no_grad():
            model(x)
        assert check.call_count == 0
        for _ in range(2):
            model(x)
        assert check.call_count == 1 and all(one.grad is None for one in model.parameters())
    with pytest.raises(**CAUGHT):
        prepare(Faulty(8))(x)


def under_accelerate():
    accelerator = integrations.Accelerator(cpu=True, **VERIFYING)
    in_a_loop(accelerator.prepare)
    in_a_loop(lambda model: accelerator.prepare(torch.compile(model, backend="yafsdp", options={"inductor": False})))


def under_fabric():
    fabric = lightning.Fabric(strategy=integrations.FabricStrategy(**VERIFYING), **machine())
    fabric.launch()
    in_a_loop(fabric.setup)


def test_a_loop_has_its_first_training_call_checked():
    run_cases(2, under_accelerate, under_fabric)


class Counting(Task):
    def __init__(self):
        super().__init__()
        self.rows, self.calls = torchmetrics.SumMetric(), []

    def training_step(self, x):
        if self.trainer.training:
            self.rows.update(len(x))
            self.calls.append(None)
            self.log("steps", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return super().training_step(x)

    @property
    def automatic_optimization(self):
        return True

    @automatic_optimization.setter
    def automatic_optimization(self, value):
        pass


def _under_lightning(folder):
    with counted() as check:
        trainer, ours = fit(integrations.LightningStrategy(**VERIFYING), folder / "ours", Counting, epochs=1)
    torch.testing.assert_close(ours, fit("ddp", folder / "ddp", Counting, epochs=1)[1], rtol=0, atol=1e-5)
    assert check.call_count == 1 and trainer.model.rows.compute() == len(DATA)
    assert len(trainer.model.calls) == trainer.callback_metrics["steps"] == 4
    with pytest.raises(ShardingError, match="steps its optimizers itself"):
        fit(integrations.LightningStrategy(**VERIFYING), folder / "manual", Manual)


@pytest.mark.long
def test_lightning_counts_the_first_batch_once(tmp_path):
    on_ranks(_under_lightning, 2, tmp_path)
