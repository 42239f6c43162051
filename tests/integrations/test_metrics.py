"""`monitor=True` sends the monitor's figures to each trainer's loggers."""

import csv

import pytest
import torch
import torch.distributed as dist

from tests.integrations.common import NO_INDUCTOR, SETTINGS, llama, on_ranks, rows, transformers
from yafsdp_compile import integrations

pytestmark = pytest.mark.extras


def assert_counts(logged, tokens):
    assert logged["yafsdp/tokens_per_second"] * logged["yafsdp/step_seconds"] == pytest.approx(tokens)
    assert logged["yafsdp/mfu"] > 0 < logged["yafsdp/predicted_mfu"] and logged["yafsdp/slowest_rank"] in (0, 1)


def with_trainer(folder):
    arguments = transformers.TrainingArguments(str(folder), **SETTINGS | {"max_steps": 5})
    trainer = integrations.Trainer(llama(), arguments, train_dataset=rows(40), eval_dataset=rows(4), **NO_INDUCTOR)
    trainer.train()
    return [log for log in trainer.state.log_history if "loss" in log][-1]


@pytest.mark.long
def test_the_trainer_takes_it_from_the_settings_file(tmp_path, monkeypatch):
    (file := tmp_path / "settings.yaml").write_text("monitor: true")
    monkeypatch.setenv("YAFSDP_CONFIG", str(file))
    assert_counts(on_ranks(with_trainer, 2, tmp_path)[0], 2 * 2 * 2 * 8)


def with_accelerator():
    accelerator, logged = integrations.Accelerator(cpu=True, monitor=True, **NO_INDUCTOR), []
    accelerator.trackers = [type("Tracker", (), {"name": "", "log": lambda _, values, step: logged.append(values)})()]
    model = llama()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for row in rows(4):
        accelerator.backward(model(**{key: value[None] for key, value in row.items()}).loss)
        optimizer.step()
        dist.barrier()
        accelerator.log({"own": 1})
    return logged


@pytest.mark.long
def test_accelerate():
    logged = on_ranks(with_accelerator, 2)[0]
    assert logged[0] == {"own": 1}
    assert_counts(logged[-1], 2 * 8)


def with_lightning(folder):
    import lightning

    from tests.integrations.test_lightning import DATA, Task, machine

    strategy, logger = integrations.LightningStrategy(monitor=True, **NO_INDUCTOR), lightning.pytorch.loggers.CSVLogger
    settings = {"log_every_n_steps": 2, "max_epochs": 1, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(strategy=strategy, logger=logger(folder), **settings, **machine())
    trainer.fit(Task(), torch.utils.data.DataLoader(DATA, batch_size=2))


@pytest.mark.long
def test_lightning(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setenv("GROUP_RANK", "0")
    on_ranks(with_lightning, 2, tmp_path)
    *_, last = csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    assert_counts({key: float(value) for key, value in last.items() if value}, 2 * 2)
