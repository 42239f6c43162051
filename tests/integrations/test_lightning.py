"""The strategies against Lightning's own DDP."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.harness import WIDTH, Stack, Traffic, run_cases, whole
from yafsdp_compile import explain
from yafsdp_compile.testing import run_ranks

pytestmark = pytest.mark.extras
lightning, torchmetrics = map(pytest.importorskip, ("lightning", "torchmetrics"))

from lightning.fabric.plugins.environments import TorchElasticEnvironment  # noqa: E402

from yafsdp_compile.integrations import FabricStrategy, LightningStrategy  # noqa: E402

NO_INDUCTOR = {"compile_kwargs": {"options": {"inductor": False}}}
DATA = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _as_under_torchrun(monkeypatch):
    monkeypatch.setenv("GROUP_RANK", "0")


def machine():
    return {"accelerator": "cpu", "devices": dist.get_world_size(), "plugins": [TorchElasticEnvironment()]}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-2)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.tail = Stack(3), nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
        self.scale, self.validated = nn.Parameter(torch.ones(1)), []

    def training_step(self, x):
        return (self.tail(self.body(x)) * self.scale - x[:, :1]).square().mean()

    def validation_step(self, x):
        self.log("validation", self.training_step(x).float(), sync_dist=True)

    def on_validation_end(self):
        self.validated.append(self.trainer.callback_metrics["validation"].item())

    def configure_optimizers(self):
        optimizer = adamw(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Manual(Task):
    def training_step(self, x):
        loss = super().training_step(x)
        if self.training:
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss


def fit(strategy, folder, task=Task, epochs=2, resume=None, **settings):
    model = task()
    model.automatic_optimization = task is Task
    if task is Task:
        settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, **settings}
    quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        strategy=strategy, max_epochs=epochs, default_root_dir=folder, **machine(), **quiet, **settings
    )
    # Every number of ranks sees the same rows in a step.
    rows = DataLoader(
        DATA, 6 // dist.get_world_size(), sampler=torch.utils.data.DistributedSampler(DATA, shuffle=False)
    )
    trainer.fit(model, rows, rows, ckpt_path=resume)
    assert hasattr(model.scale, "placements") == (strategy != "ddp")
    return trainer, ({name: whole(one).detach() for name, one in model.named_parameters()}, model.validated[-1])


def follows_ddp(folder, options=NO_INDUCTOR, **settings):
    trainer, ours = fit(LightningStrategy(**options), folder / "ours", **settings)
    _, ddp = fit("ddp", folder / "ddp", **settings)
    torch.testing.assert_close(ours, ddp, rtol=0, atol=0.03 if "precision" in settings else 1e-5)
    return trainer, ddp


@pytest.mark.long
def test_manual_optimization_and_precisions(tmp_path):
    cases = {"task": Manual}, {"precision": "bf16-mixed"}, {"precision": "bf16-true"}
    run_cases(2, *(functools.partial(follows_ddp, tmp_path / str(n), **case) for n, case in enumerate(cases)))


def _train(folder):
    trainer, ddp = follows_ddp(folder, options={})
    read = {one.name for region in explain(trainer.model).regions for one in region.graphs.weights}
    assert {"body.layers.2.up.weight", "tail.2.weight"} <= read
    (found,) = trainer.validate(trainer.model, DataLoader(DATA, 3), ckpt_path="best", verbose=False)
    assert found["validation"] == pytest.approx(ddp[1], rel=1e-4)
    fit(LightningStrategy(), folder / "half", epochs=1)
    return ddp


def _resume(folder):
    (path,) = (folder / "half/checkpoints").iterdir()
    assert (path / ".metadata").is_file()
    strategy = LightningStrategy(shard_kwargs={"mesh": [1, 3], "offload": True}, **NO_INDUCTOR)
    return fit(strategy, folder / "resumed", resume=path)[1]


@pytest.mark.long
@pytest.mark.inductor
def test_the_trainer_follows_ddp_and_resumes_on_other_ranks(tmp_path):
    expected, _ = run_ranks(_train, 2, tmp_path, timeout=280)
    torch.testing.assert_close(run_ranks(_resume, 3, tmp_path)[0], expected, rtol=0, atol=1e-5)


def _fabric(is_ours, steps, folder, resume):
    options = NO_INDUCTOR if resume else {}
    fabric = lightning.Fabric(strategy=FabricStrategy(**options) if is_ours else "ddp", **machine())
    fabric.launch()
    torch.manual_seed(0)
    model, traffic = Stack(3), Traffic()
    model, optimizer = fabric.setup(model, adamw(model))
    state = {"model": model, "optimizer": optimizer}
    if resume:
        fabric.load(folder, state)
    for step in steps:
        for micro, rows in enumerate(DATA.view(2, 2, 6, WIDTH)[step % 2]):
            traffic.clear()
            with fabric.no_backward_sync(model, enabled=micro == 0):
                fabric.backward(model(rows.chunk(fabric.world_size)[fabric.global_rank]).square().mean())
            assert bool(traffic.reduces) == (is_ours and micro == 1)
        norm = whole(fabric.clip_gradients(model, optimizer, max_norm=0.1))
        optimizer.step()
        optimizer.zero_grad()
    if is_ours and not resume:
        fabric.save(folder, state)
    return [whole(parameter).detach() for parameter in model.parameters()], norm


def _fabric_on_two(folder):
    _fabric(True, range(2), folder, False)
    return _fabric(False, range(4), folder, False)


@pytest.mark.long
@pytest.mark.inductor
def test_fabric_follows_ddp_and_resumes_on_other_ranks(tmp_path):
    expected, _ = run_ranks(_fabric_on_two, 2, tmp_path / "state")
    torch.testing.assert_close(run_ranks(_fabric, 3, True, range(2, 4), tmp_path / "state", True)[0], expected)


def batches_of_a_context_group():
    fabric = lightning.Fabric(strategy=FabricStrategy({"context_ranks": 2}), **machine())
    fabric.launch()
    trainer = lightning.Trainer(strategy=LightningStrategy({"context_ranks": 2}), logger=False, **machine())
    trainer.strategy.connect(Task())
    trainer.strategy.setup_environment()
    assert trainer.distributed_sampler_kwargs == fabric.strategy.distributed_sampler_kwargs
    return torch.cat([*fabric.setup_dataloaders(DataLoader(range(4)))]).tolist()


def test_the_ranks_of_a_context_group_get_the_same_batches():
    assert run_ranks(batches_of_a_context_group, 4) == [[0, 2], [0, 2], [1, 3], [1, 3]]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, number):
        return torch.rand(())


class Counting(Task):
    def __init__(self):
        super().__init__()
        self.total, self.drawn = torchmetrics.SumMetric(), []

    def setup(self, stage):
        torch.manual_seed(dist.get_rank())

    def validation_step(self, x):
        self.drawn += [x.item(), torch.rand(()).item()]
        self.total.update(len(x))
        self.log_dict({"by a metric": self.total})
        self.log("by a sum", float(len(x)), reduce_fx="sum", sync_dist=True)

    def on_validation_end(self):
        assert self.all_gather(torch.tensor(self.global_rank // 2)).tolist() == [0, 1]


def results_of_context_groups():
    lightning.seed_everything(0, workers=True)
    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(strategy=LightningStrategy({"context_ranks": 2}), **quiet, **machine())
    (found,) = trainer.validate(model := Counting(), DataLoader(Noisy(), num_workers=1), verbose=False)
    assert found == {"by a metric": 4, "by a sum": 4}
    assert trainer.strategy.reduce_boolean_decision(True) and not trainer.strategy.reduce_boolean_decision(False)
    fabric = lightning.Fabric(strategy=FabricStrategy({"context_ranks": 2}), **machine())
    fabric.launch()
    assert fabric.all_reduce(torch.ones(()), reduce_op="sum") == 2
    return *model.drawn, *torch.cat([*fabric.setup_dataloaders(DataLoader(Noisy(), num_workers=1))]).tolist()


def test_a_context_group_draws_alike_and_counts_once():
    for draws in zip(*run_ranks(results_of_context_groups, 4, timeout=200)):
        assert draws[0] == draws[1] != draws[2] == draws[3]


def _with_an_average(folder):
    results = []
    for strategy in ("ddp", LightningStrategy(**NO_INDUCTOR)):
        callback = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.7)
        results.append(fit(strategy, folder / str(len(results)), epochs=3, callbacks=[callback])[1])
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)
    # The callback makes it before the model is sharded.
    assert not hasattr(callback._average_model.module.scale, "placements")


@pytest.mark.slow
def test_an_average_follows_ddp_and_stays_whole(tmp_path):
    run_ranks(_with_an_average, 2, tmp_path, timeout=280)
