"""`Accelerator` against Accelerate's own under DDP."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.integrations.common import (
    NO_INDUCTOR,
    assert_follows,
    is_sharded,
    llama,
    on_ranks,
    rows,
    stored,
    transformers,
    whole,
)
from yafsdp_compile import ShardingError
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.integrations import Accelerator

pytestmark = pytest.mark.extras
accelerate = pytest.importorskip("accelerate")
STOCK = accelerate.Accelerator


class Net(nn.Module):
    """A tie, a layer that is never used, and a first dimension of 1."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(256, 5)
        self.unused = nn.Linear(5, 5)
        self.gate = nn.Linear(5, 1)
        self.head = nn.Linear(5, 256, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids)
        logits = self.head(x * self.gate(x).sigmoid())
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.roll(1, 1).flatten())}


def make(kind, **settings):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
    unused = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
    ours = {} if kind is STOCK else NO_INDUCTOR
    return kind(cpu=True, gradient_accumulation_steps=2, kwargs_handlers=[unused], **{**ours, **settings})


def loop(kind, folder, model, resume=None, **settings):
    """The loop of Accelerate's own guides. It saves after each of two epochs, or resumes after the first."""
    project = accelerate.utils.ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
    accelerator = make(kind, project_config=project, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    batches, held_out = DataLoader(rows(20), batch_size=2), DataLoader(rows(7, seed=1), batch_size=2)
    optimizer, model, batches, held_out, scheduler = accelerator.prepare(optimizer, model, batches, held_out, scheduler)
    assert is_sharded(model) == (kind is not STOCK)
    if resume:
        accelerator.load_state(None if resume is True else str(resume))
    curve = {}
    for epoch in range(bool(resume), 2):
        for step, batch in enumerate(batches, 10 * epoch):
            with accelerator.accumulate(model):
                # The random factor shows whether a resumed run has its generator back.
                loss = model(**batch)["loss"] * (1 + torch.rand(()))
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    curve["norm", step] = accelerator.clip_grad_norm_(model.parameters(), 0.05).item()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            curve["loss", step] = loss.item()
        with torch.no_grad():
            losses = [accelerator.gather_for_metrics(model(**batch)["loss"].repeat(2)) for batch in held_out]
        curve["eval", step] = torch.cat(losses).mean().item()
        if not resume and epoch == 0:
            accelerator.save_state()
    accelerator.save_model(model, folder / "final")
    plain = accelerator.unwrap_model(model)
    if hasattr(plain, "save_pretrained"):
        state = accelerator.get_state_dict(model)
        plain.save_pretrained(folder / "pretrained", is_main_process=accelerator.is_main_process, state_dict=state)
    accelerator.wait_for_everyone()
    return curve, whole(plain)


def _loops(root, build, settings):
    runs = {
        "ddp": loop(STOCK, root / "ddp", build(0), **settings),
        "ours": loop(Accelerator, root / "ours", build(0), dynamo_backend="yafsdp", **settings),
        "resumed": loop(Accelerator, root / "ours", build(1), resume=True, **settings),
    }
    assert any(region.bindings for region in compiled_units)
    if build is not _lora:
        runs["moved"] = loop(Accelerator, root / "moved", build(1), root / "ddp/checkpoints/checkpoint_0", **settings)
    return runs


def _refusals(root):
    with pytest.raises(ValueError, match="Name 'yafsdp'"):
        make(Accelerator, dynamo_backend="aot_eager")
    with pytest.raises(ShardingError, match="fsdp_plugin is turned on"):
        make(Accelerator, fsdp_plugin=object())
    with pytest.raises(ValueError, match="'YAFSDP' is not a valid DynamoBackend"):
        make(STOCK, dynamo_backend="yafsdp")
    with mock.patch.dict(os.environ, ACCELERATE_DYNAMO_BACKEND="yafsdp"):
        accelerator = make(Accelerator)
    model, teacher = Net(), accelerator.prepare_model(Net(1), evaluation_mode=True)
    model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    assert accelerator.prepare(model) is model and is_sharded(model) and not is_sharded(teacher)
    with pytest.raises(ShardingError, match="has neither"):
        accelerator.load_state(str(root))
    accelerator.save_state(str(root / "cut"))
    if accelerator.is_main_process:
        (root / "cut/optimizer/.metadata").unlink()
    accelerator.wait_for_everyone()
    with pytest.raises(ShardingError, match="save did not finish"):
        accelerator.load_state(str(root / "cut"))


def _everything(root):
    with mock.patch.dict(NO_INDUCTOR, clear=True):
        runs = _loops(root, Net, {})
    _refusals(root)
    return runs


@pytest.mark.long
@pytest.mark.inductor
def test_a_loop_follows_ddp_saves_and_resumes(tmp_path):
    for runs in on_ranks(_everything, 2, tmp_path):
        for name in ("ours", "resumed", "moved"):
            assert_follows(runs[name], runs["ddp"])
    torch.testing.assert_close(stored(tmp_path / "ours/final"), stored(tmp_path / "ddp/final"))


def _lora(seed):
    peft = pytest.importorskip("peft")
    base = llama(seed)
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["v_proj"], modules_to_save=["norm"]))
    # An adapter file would lose this one.
    base.model.layers[0].mlp.up_proj.requires_grad_(True)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("build", "precision"), [(llama, "bf16"), (_lora, "no")])
def test_transformers_models(tmp_path, build, precision):
    runs = on_ranks(_loops, 2, tmp_path, build, {"mixed_precision": precision})[1]
    tolerance = 5e-2 if precision == "bf16" else 1e-4
    assert_follows(runs["ours"], runs["ddp"], tolerance)
    assert_follows(runs["resumed"], runs["ours"])
    saved = [stored(tmp_path / name / "pretrained") for name in ("ours", "ddp")]
    torch.testing.assert_close(*saved, rtol=0, atol=tolerance / 10)
    if build is llama:
        reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/pretrained")
        torch.testing.assert_close(whole(reopened), runs["resumed"][1], rtol=0, atol=0)
