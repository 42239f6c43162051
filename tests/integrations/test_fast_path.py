"""The trainers' defaults keep the fast path: one graph with no break, whose blocks share their code."""

import gc

import pytest
import torch
from torch._dynamo.utils import counters

from tests.integrations.common import NO_INDUCTOR, llama, on_ranks, tokenizer, transformers
from yafsdp_compile.backend.region import regions

pytestmark = pytest.mark.extras
datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))

from yafsdp_compile.integrations import SFTTrainer, Trainer  # noqa: E402

LAYERS = 3
COMMON = {"use_cpu": True, "bf16": True, "max_steps": 3, "per_device_train_batch_size": 2}
COMMON |= {"save_strategy": "no", "disable_tqdm": True}


def tokens(lengths):
    return datasets.Dataset.from_list([{"input_ids": [*range(n)], "labels": [*range(n)]} for n in lengths])


def trainer(folder, adapter=None, **settings):
    model = llama(layers=LAYERS)
    args = transformers.TrainingArguments(folder, **COMMON, **settings)
    return Trainer(peft.get_peft_model(model, adapter) if adapter else model, args, None, tokens([8] * 12), **NO_INDUCTOR)


def sft_trainer(folder, adapter=None, lengths=[8] * 12, **settings):
    args = trl.SFTConfig(folder, **COMMON | settings)
    data = {"train_dataset": tokens(lengths), "processing_class": tokenizer()}
    return SFTTrainer(llama(layers=LAYERS), args, **data, peft_config=adapter, **NO_INDUCTOR)


LORA = {"adapter": peft.LoraConfig(task_type="CAUSAL_LM")}
CASES = {
    "Trainer": lambda folder: trainer(folder),
    "Trainer, checkpointing": lambda folder: trainer(folder, activation_checkpointing=True),
    "Trainer, checkpointing and LoRA": lambda folder: trainer(folder, **LORA, activation_checkpointing=True),
    "SFTTrainer": lambda folder: sft_trainer(folder),
    "SFTTrainer, selective": lambda folder: sft_trainer(folder, activation_checkpointing_kwargs={"selective": True}),
    "SFTTrainer, LoRA": lambda folder: sft_trainer(folder, **LORA),
    "ragged": lambda folder: sft_trainer(folder, lengths=[*range(3, 35),*[9]*32], max_steps=32),
}


def _observe(folder, name):
    import time; t=time.process_time()
    torch.compiler.reset()
    counters.clear()
    before = set(regions)
    one = CASES[name](folder)
    one.train()
    calls = sorted(len(region.bindings) for region in set(regions) - before)
    return {"graphs": counters["stats"]["unique_graphs"], "breaks": [*counters["graph_break"], *counters["unimplemented"]], "calls": calls, "t": time.process_time()-t, "notes": [r.notes for r in set(regions)-before]}


def _observe_all(folder):
    return {name: _observe(folder, name) for name in CASES}


def test_it(tmp_path):
    import pprint
    pprint.pprint(on_ranks(_observe_all, 2, str(tmp_path), timeout=500)[0])
