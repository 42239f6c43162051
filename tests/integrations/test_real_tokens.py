"""Trainers that leave padding out and deal rows, against the stock ones under DDP."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from tests.backend.test_flash_attention import with_flash
from tests.integrations.common import NO_INDUCTOR, SETTINGS, on_ranks, tokenizer, transformers, whole
from yafsdp_compile import explain
from yafsdp_compile.simulation.sizes import repeated_operators

pytestmark = pytest.mark.extras
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

from yafsdp_compile.integrations import DPOTrainer, SFTTrainer, Trainer, dealing  # noqa: E402

SIZES = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 3, "num_attention_heads": 2}
SIZES |= {"vocab_size": 257, "num_key_value_heads": 1, "pad_token_id": 256, "eos_token_id": 256, "bos_token_id": None}
SIZES |= {"initializer_range": 0.2, "head_dim": 8, "use_cache": False}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5, "intermediate_size": 8},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
}


def mean_of_own_labels(logits, labels, vocab_size, **_):
    targets = F.pad(labels, (0, 1), value=-100)[..., 1:].reshape(-1)
    return F.cross_entropy(logits.view(-1, vocab_size), targets, reduction="sum") / (targets != -100).sum()


class Square(torch.nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return 2 * upstream * ctx.saved_tensors[0]

    def forward(self, x):
        return self.Function.apply(x)


def build(name):
    torch.manual_seed(0)
    if name == "own count":
        (model := build("llama")).loss_function = mean_of_own_labels
        return model
    if name == "own activation":
        for layer in (model := build("qwen3_moe")).model.layers:
            layer.mlp.experts.act_fn = Square()
        return model
    if name == "flash":
        (model := with_flash("mistral", 3)).resize_token_embeddings(257, mean_resizing=False)
        return model
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    # GPT-2 would log that it has none, which ends the graph.
    model.loss_type = "ForCausalLM"
    return model


def random_rows(seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 24, (72,), generator=generator).tolist()
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]


def plain(ours, model, folder, settings, side="right", kind=Trainer, **more):
    words = tokenizer()
    words.padding_side = side
    rows = [
        {"input_ids": row, "labels": [-100] * (1 + len(row) // 3) + row[1 + len(row) // 3 :]} for row in random_rows(0)
    ]
    collator = transformers.DataCollatorForSeq2Seq(words)
    args = transformers.TrainingArguments(folder, **settings)
    return (kind if ours else transformers.Trainer)(model, args, collator, rows, **more)


def sft(ours, model, folder, settings, **more):
    data = {"train_dataset": datasets.Dataset.from_dict({"input_ids": random_rows(0)}), "processing_class": tokenizer()}
    return (SFTTrainer if ours else trl.SFTTrainer)(model, trl.SFTConfig(folder, **settings), **data, **more)


def dpo(ours, model, folder, settings, **more):
    words = [["".join(chr(97 + one % 26) for one in row) for row in random_rows(seed)] for seed in range(3)]
    data = datasets.Dataset.from_dict(dict(zip(("prompt", "chosen", "rejected"), words)))
    more |= {"train_dataset": data, "processing_class": tokenizer()}
    reference = None if "peft_config" in more else build("llama")
    return (DPOTrainer if ours else trl.DPOTrainer)(model, reference, trl.DPOConfig(folder, **settings), **more)


class ReadsPadding(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, inputs, *args, **kwargs)


def lora():
    return {"peft_config": peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")}


def on_experts():
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = peft.LoraConfig(r=3, target_modules=["q_proj"], target_parameters=stacks, task_type="CAUSAL_LM")
    return {"peft_config": adapter, "shard_kwargs": {"expert_ranks": 2}}


PACKED = "without their padding"
# The trainer, the model, more settings and arguments, what `explain` says, and whether rows are dealt.
CASES = {
    "SFTTrainer": (sft, "llama", {}, dict, PACKED, True),
    "Trainer": (plain, "llama", {}, dict, "only the tokens that have a label", True),
    "DPOTrainer": (dpo, "llama", {}, dict, PACKED, True),
    "a window": (plain, "mistral", {"gradient_checkpointing": True}, dict, PACKED, True),
    "a table of positions": (plain, "gpt2", {}, dict, PACKED, True),
    "flash attention": (sft, "flash", {}, dict, PACKED, True),
    "LoRA": (sft, "llama", {}, lora, PACKED, True),
    "experts": (sft, "qwen3_moe", {"router_aux_loss_coef": 0.0}, dict, PACKED, True),
    "experts, sinks and a loss of the router's": (sft, "gpt_oss", {"router_aux_loss_coef": 0.1}, dict, PACKED, False),
    "adapters on divided experts": (sft, "qwen3_moe", {}, on_experts, PACKED, False),
    "padding on the left": (plain, "llama", {}, lambda: {"side": "left"}, PACKED, False),
    "a mean on each rank": (sft, "llama", {"average_tokens_across_devices": False}, dict, PACKED, False),
    "a model that counts its own labels": (plain, "own count", {}, dict, PACKED, False),
    "a loss over a batch's pairs": (dpo, "llama", {"loss_type": "aot"}, lora, PACKED, False),
    "experts with a function of the user's": (sft, "own activation", {}, dict, "The padding is computed", False),
    "a convolution": (sft, "lfm2", {}, dict, "The padding is computed, because of", False),
    "a loss of the user's": (plain, "llama", {}, lambda: {"kind": ReadsPadding}, None, False),
}
SLOW = "a window", "a table of positions", "experts", "a loss over a batch's pairs"


def _case(root, name):
    make, model, settings, more, _, _ = CASES[name]
    settings = SETTINGS | {"bf16": False, "eval_strategy": "no", "save_strategy": "no", "max_steps": 7} | settings
    results, deal, deals = [], dealing.deal, []
    dealing.deal = lambda *args: deals.append(None) or deal(*args)
    for ours in (False, True):
        own = {"per_device_train_batch_size": 3} | ({"ddp_find_unused_parameters": False} if not ours else {})
        given = more() | NO_INDUCTOR if ours else {key: one for key, one in more().items() if key != "shard_kwargs"}
        trainer = make(ours, build(model), str(root), settings | own, **given)
        trainer.train()
        logs = ((key, log["step"], value) for log in trainer.state.log_history for key, value in log.items())
        results.append(
            (
                {(key, step): value for key, step, value in logs if "time" not in key and "second" not in key},
                whole(trainer.model),
            )
        )
    return *results, str(explain(trainer.model)), len(deals), counters["stats"]["unique_graphs"]


@pytest.mark.long
@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.slow] * (one in SLOW)) for one in CASES])
def test_every_logged_figure_and_the_weights_follow_ddp(tmp_path, name):
    ddp, ours, report, deals, graphs = on_ranks(_case, 2, tmp_path, name)[1]
    make, *_, note, is_dealt = CASES[name]
    report = " ".join(report.split())
    assert note in report if note else "padding" not in report, report
    # All but the first step, and the last of the epoch.
    assert deals == 10 * is_dealt, report
    assert note is None or graphs == 1 + (make is dpo)
    ours = {key: pytest.approx(value, rel=1e-4, abs=1e-6) for key, value in ours[0].items()}, ours[1]
    assert ours[0] == ddp[0]
    torch.testing.assert_close(ours[1], ddp[1], rtol=0, atol=1e-5)


def _resumed(root):
    def run(folder, resume=None):
        settings = SETTINGS | {"bf16": False, "eval_strategy": "no", "max_steps": 5, "save_steps": 3}
        adapter = peft.LoraConfig(r=3, target_modules=["q_proj"], lora_dropout=0.5, init_lora_weights=False)
        trainer = sft(True, build("llama"), str(root / folder), settings, peft_config=adapter, **NO_INDUCTOR)
        trainer.train(resume)
        return whole(trainer.model), trainer._real.is_proved

    return run("whole"), run("resumed", str(root / "whole/checkpoint-3"))


@pytest.mark.long
def test_a_resumed_run_draws_the_same_dropout(tmp_path):
    unbroken, resumed = on_ranks(_resumed, 2, tmp_path)[1]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def _recomputed(root, options):
    settings = SETTINGS | {"bf16": False, "eval_strategy": "no", "save_strategy": "no", "max_steps": 1}
    trainer = sft(True, build("llama"), str(root), settings, compile_kwargs={"options": {"inductor": False} | options})
    trainer.train()
    report = explain(trainer.model)
    return any(repeated_operators(one.graphs) for one in report.regions), PACKED in str(report)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "expected"), [({}, (False, True)), ({"peak_memory": None, "drop_padding": False}, (True, False))]
)
def test_each_default_can_be_turned_off(tmp_path, options, expected):
    assert on_ranks(_recomputed, 2, tmp_path, options)[0] == expected
