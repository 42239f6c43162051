"""The trainers' defaults keep the fast path: one graph with no break, whose blocks share their code."""

import pytest
from torch._dynamo.utils import counters

from tests.integrations.common import NO_INDUCTOR, llama, on_ranks, tokenizer, transformers
from tests.tiers import tiered
from yafsdp_compile.backend.compiled_unit import compiled_units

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
    return Trainer(
        peft.get_peft_model(model, adapter) if adapter else model, args, None, tokens([8] * 12), **NO_INDUCTOR
    )


def sft_trainer(folder, adapter=None, lengths=[8] * 12, **settings):
    args = trl.SFTConfig(folder, **COMMON | settings)
    data = {"train_dataset": tokens(lengths), "processing_class": tokenizer()}
    return SFTTrainer(llama(layers=LAYERS), args, **data, peft_config=adapter, **NO_INDUCTOR)


LORA = {"adapter": peft.LoraConfig(task_type="CAUSAL_LM")}
CASES = {
    "Trainer": (trainer, {}),
    "Trainer, checkpointing and LoRA": (trainer, {**LORA, "activation_checkpointing": True}),
    "SFTTrainer": (sft_trainer, {}),
    "SFTTrainer, selective": (sft_trainer, {"activation_checkpointing_kwargs": {"selective": True}}),
    "SFTTrainer, LoRA": (sft_trainer, LORA),
    "SFTTrainer, ragged": (sft_trainer, {"lengths": [*range(3, 35), *[9] * 32], "max_steps": 16}),
}


def _observe(folder, name):
    build, settings = CASES[name]
    counters.clear()
    build(folder, **settings).train()
    breaks = [*counters["graph_break"], *counters["unimplemented"]]
    return counters["stats"]["unique_graphs"], breaks, sorted(len(region.bindings) for region in compiled_units)


@pytest.mark.parametrize("name", tiered(CASES, slow=["SFTTrainer", "SFTTrainer, LoRA"], rest="long"))
def test_one_graph_whose_blocks_share_their_code(tmp_path, name):
    for graphs, breaks, calls in on_ranks(_observe, 2, str(tmp_path), name):
        assert (graphs, breaks, calls) == (1, [], [1, 1, LAYERS])
