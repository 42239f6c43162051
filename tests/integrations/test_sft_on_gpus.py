"""TRL's `SFTTrainer(bf16=True)` on two GPUs, through Inductor, against the stock trainer under DDP."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.harness import run_cases, whole
from tests.integrations.common import Llama, stored, tokenizer, transformers
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.kernels.attention import flex, sequences, tapes

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

from yafsdp_compile.integrations import SFTTrainer  # noqa: E402

pytestmark = [pytest.mark.extras, pytest.mark.inductor, pytest.mark.long]

LAYERS, STEPS = 3, 3
FORMS = {
    "padded": {"per_device_train_batch_size": 2},
    "padding kept": {"per_device_train_batch_size": 2},
    "packed": {"packing": True, "max_length": 90, "per_device_train_batch_size": 2},
}


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.by_step = {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        named = model.named_parameters()
        self.by_step[state.global_step] = {name.replace("_orig_mod.", ""): whole(p.grad).cpu() for name, p in named}


def train(kind, folder, form, resume=None):
    """The losses, each step's gradients, and the trainer."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 47, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = Llama(transformers.LlamaConfig(**sizes, head_dim=16, num_hidden_layers=LAYERS, vocab_size=257))
    rows = [{"input_ids": torch.randint(256, (length,)).tolist()} for length in torch.randint(5, 64, (40,)).tolist()]
    settings = {"max_steps": STEPS, "save_steps": 2, "logging_steps": 1, "disable_tqdm": True, **FORMS[form]}
    # With so large an epsilon, Adam does not magnify the rounding of a gradient near zero.
    args = trl.SFTConfig(str(folder), bf16=True, learning_rate=0.02, adam_epsilon=0.1, report_to="none", **settings)
    data, gradients = datasets.Dataset.from_list(rows), Gradients()
    off = {"options": {"drop_padding": False, "peak_memory": None}}
    own = {"compile_kwargs": off} if kind is SFTTrainer and form == "padding kept" else {}
    trainer = kind(model, args, train_dataset=data, processing_class=tokenizer(), callbacks=[gradients], **own)
    trainer.train(resume and str(resume))
    trainer.save_model()
    dist.barrier()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log], gradients.by_step, trainer


def follows_the_stock_trainer(folder, form):
    expected_losses, expected, _ = train(trl.SFTTrainer, folder / "stock", form)
    kernel, other = (flex, sequences) if form == "padding kept" else (sequences, flex)
    with (
        mock.patch.object(flex, "block_tables", wraps=flex.block_tables) as tables,
        mock.patch.object(other, "attend", None),
        mock.patch.object(kernel, "attend", wraps=kernel.attend) as attention,
        mock.patch.object(tapes._Tape, "play", autospec=True, side_effect=tapes._Tape.play) as backward,
    ):
        losses, gradients, trainer = train(SFTTrainer, folder / "ours", form)
    # Only without a plan is each layer recomputed. No backward has had to run the kernel once more.
    assert attention.call_count / (1 + (kernel is flex)) == backward.call_count == LAYERS * STEPS
    assert tables.call_count == STEPS * (kernel is flex)
    assert not torch._dynamo.utils.counters["graph_break"] and LAYERS in {len(one.bindings) for one in compiled_units}
    assert losses == pytest.approx(expected_losses, rel=1e-3) and len(gradients) == STEPS
    for step, named in gradients.items():
        for name, gradient in named.items():
            assert (gradient - expected[step][name]).norm() < 0.02 * expected[step][name].norm(), (step, name)

    weights = {
        name.replace("_orig_mod.", ""): whole(one).detach().cpu() for name, one in trainer.model.named_parameters()
    }
    torch.testing.assert_close(Llama.from_pretrained(folder / "ours").state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(weights, stored(folder / "stock"), rtol=0, atol=2e-4)
    resumed_losses, resumed, _ = train(SFTTrainer, folder / "resumed", form, folder / "ours/checkpoint-2")
    assert resumed_losses == losses and list(resumed) == [2]
    torch.testing.assert_close(stored(folder / "resumed"), weights, rtol=0, atol=1e-7)


@pytest.mark.parametrize("form", ["padded", "padding kept", pytest.param("packed", marks=pytest.mark.slow)])
def test_it_trains_saves_resumes_and_exports(form, tmp_path):
    run_cases(2, functools.partial(follows_the_stock_trainer, tmp_path, form), device="cuda", timeout=590)
