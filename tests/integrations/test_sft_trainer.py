"""`SFTTrainer` against TRL's own under DDP."""

import pytest
import torch

from tests.integrations.common import (
    NO_INDUCTOR,
    SETTINGS,
    assert_follows,
    llama,
    on_ranks,
    save_llama,
    stored,
    tokenizer,
    train_and_save,
    whole,
)
from yafsdp_compile import shard

pytestmark = pytest.mark.extras
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

from yafsdp_compile.integrations import SFTTrainer  # noqa: E402

STOCK = trl.SFTTrainer


def texts(count):
    rows = [{"prompt": f"{n} is", "completion": f" {n + 1} less one" + "!" * (n % 5)} for n in range(count)]
    return datasets.Dataset.from_list(rows)


def run(kind, folder, model, adapter=None, resume=None, **settings):
    args = trl.SFTConfig(str(folder), **{**SETTINGS, "bf16": False, "pad_to_multiple_of": 32, **settings})
    data = {"train_dataset": texts(24), "eval_dataset": texts(5), "processing_class": tokenizer()}
    trainer = kind(model, args, **data, peft_config=adapter, **({} if kind is STOCK else NO_INDUCTOR))
    return train_and_save(trainer, resume, sharded=kind is not STOCK)


def lora():
    return peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


def _adapters(root, base, adapter):
    return (
        run(STOCK, root / "ddp", base, adapter()),
        run(SFTTrainer, root / "ours", base, adapter()),
        run(SFTTrainer, root / "resumed", base, adapter(), resume=root / "ours/checkpoint-2"),
    )


def prompts():
    return peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")


@pytest.mark.long
@pytest.mark.parametrize("adapter", [lora, pytest.param(prompts, marks=pytest.mark.slow)])
def test_an_adapter_follows_ddp_resumes_and_opens_in_peft(tmp_path, adapter):
    ddp, ours, resumed = on_ranks(_adapters, 2, tmp_path, save_llama(tmp_path / "base"), adapter)[1]
    assert_follows(ours, ddp)
    assert_follows(resumed, ddp)
    torch.testing.assert_close(stored(tmp_path / "ours"), stored(tmp_path / "ddp"))
    assert {file.name for file in (tmp_path / "ours").iterdir()} == {file.name for file in (tmp_path / "ddp").iterdir()}
    reopened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours", is_trainable=adapter is lora)
    torch.testing.assert_close(whole(reopened), ours[1], rtol=0, atol=0)


def _two_adapters(seed):
    model = peft.get_peft_model(llama(), lora())
    torch.manual_seed(seed)
    model.add_adapter("second", lora())
    model.set_adapter("second")
    return model


def _case(root, name):
    if name == "second adapter":
        run(SFTTrainer, root / "start", _two_adapters(0))
        resumed = run(SFTTrainer, root / "ours", _two_adapters(1), resume=root / "start/checkpoint-2")
        return resumed, run(STOCK, root / "ddp", _two_adapters(0))
    if name == "sharded first":
        return run(SFTTrainer, root / "ours", shard(llama()), lora()), run(STOCK, root / "ddp", llama(), lora())
    settings = {
        # Ranks see other lengths, and so recompile at other steps.
        "ragged": {"pad_to_multiple_of": None, "per_device_train_batch_size": 1},
        "packed": {"packing": True, "max_length": 40, "pad_to_multiple_of": None},
        "reentrant": {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        "bf16": {"bf16": True},
    }[name]
    return [run(kind, root / str(n), llama(), **settings) for n, kind in enumerate((SFTTrainer, STOCK))]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["second adapter", "sharded first", "ragged", "packed", "reentrant", "bf16"])
def test_other_settings_follow_ddp(tmp_path, name):
    assert_follows(*on_ranks(_case, 2, tmp_path, name)[1], 1e-2 if name == "bf16" else 1e-4)
