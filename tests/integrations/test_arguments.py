"""The arguments of `TrainingArguments` and `SFTConfig`, against the stock classes under DDP."""

import dataclasses

import pytest
import torch

import yafsdp_compile
from tests.integrations import recipes
from tests.integrations.common import NO_INDUCTOR, SETTINGS, Llama, llama, on_ranks, rows, transformers
from yafsdp_compile import _torch, integrations
from yafsdp_compile.backend.compiled_unit import compiled_units

pytestmark = pytest.mark.extras
accelerate, peft = map(pytest.importorskip, ("accelerate", "peft"))

# Those that no recipe sets.
REFUSED = "fsdp fsdp_config deepspeed parallelism_config bf16_full_eval fp16_full_eval save_on_each_node"
IN_TEST_TRAINER = "bf16 torch_compile torch_compile_backend torch_compile_mode save_total_limit"
NEED_A_GPU = "fp16 tf32 activation_offloading use_liger_kernel liger_kernel_config"
NEED_OTHER_PACKAGES = "optim_target_modules"
# They act before the trainer sees the model or a batch, in code that nothing here overrides.
EARLIER = "model_init_kwargs trust_remote_code chat_template_path dataset_kwargs dataset_num_proc"
CHANGE_NO_NUMBER = """
    output_dir do_train do_eval do_predict resume_from_checkpoint local_rank debug skip_memory_metrics
    torch_empty_cache_steps dataloader_pin_memory ddp_bucket_cap_mb ddp_static_graph ddp_backend ddp_timeout
    logging_strategy logging_first_step log_on_each_node log_level log_level_replica run_name project
    trackio_space_id trackio_bucket_id trackio_static_space_id save_only_model save_strategy enable_jit_checkpoint
    push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
"""


def test_every_argument_is_in_a_list():
    """If a release adds one, read what it does. Then put it into a recipe, or into a list above."""
    listed = {*f"{REFUSED} {IN_TEST_TRAINER} {NEED_A_GPU} {NEED_OTHER_PACKAGES} {EARLIER} {CHANGE_NO_NUMBER}".split()}
    tried = {name for recipe in (*recipes.TRAINER.values(), *recipes.SFT.values()) for name in recipe.settings}
    arguments = {one.name for one in dataclasses.fields(recipes.trl.SFTConfig) if one.init}
    assert arguments > {one.name for one in dataclasses.fields(transformers.TrainingArguments) if one.init}
    assert arguments - listed - tried - SETTINGS.keys() == set()


FIRST, *REST = recipes.TRAINER
CASES = [
    pytest.param("TRAINER", [FIRST], marks=pytest.mark.long, id=FIRST),
    pytest.param("TRAINER", REST, marks=pytest.mark.slow, id="Trainer"),
    pytest.param("SFT", [*recipes.SFT], marks=pytest.mark.slow, id="SFTTrainer"),
]


@pytest.mark.parametrize(("table", "names"), CASES)
def test_logs_and_weights_follow_ddp(tmp_path, table, names):
    recipes.all_follow(table, names, tmp_path, 2, 2, {})


class Looking(integrations.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.seen = model
        return torch.zeros(())


class Checking(transformers.Trainer):
    def __init__(self, model, args):
        assert isinstance(model, Llama)
        super().__init__(model, args)


def _what_libraries_see(folder):
    def wrapped(model):
        return torch.compile(model, backend="yafsdp", options={"inductor": False})

    def trained(model, **more):
        args = transformers.TrainingArguments(folder, use_cpu=True, max_steps=1, save_strategy="no", max_grad_norm=0)
        (trainer := Looking(model, args, train_dataset=rows(16), **more, **NO_INDUCTOR)).train()
        return trainer.seen

    lora = peft.get_peft_model(llama(), peft.LoraConfig())
    assert accelerate.utils.is_peft_model(trained(lora))
    seen = [trained(llama()), trained(wrapped(llama())), trained(None, model_init=lambda: wrapped(llama()))]
    seen.append(integrations.Accelerator(cpu=True, **NO_INDUCTOR).prepare(llama()))
    adapted = integrations.adapt(Checking)(wrapped(llama()), transformers.TrainingArguments(folder, use_cpu=True))
    assert _torch.stack.options_of(adapted._wrap_model(adapted.model)) == {"inductor": False}
    for model in seen:
        plain = accelerate.utils.extract_model_from_parallel(model)
        assert isinstance(plain, Llama) and plain._get_name() == type(plain).__name__ == Llama.__name__
        assert [*plain.state_dict()] == [*llama().state_dict()]
        assert model._compiled_call_impl is not None
    # It is compiled in place, and yet generation compiles nothing.
    with yafsdp_compile.unsharded(model):
        model.generate(torch.ones(1, 3, dtype=torch.int64), max_new_tokens=2)
    assert not compiled_units


@pytest.mark.long
def test_libraries_see_the_models_own_class_and_names(tmp_path):
    on_ranks(_what_libraries_see, 2, str(tmp_path))
