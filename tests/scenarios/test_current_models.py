"""Small copies of current models take the fast path, and get the gradients of one process."""

import copy
import functools
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import yafsdp_compile as yafsdp
from tests.harness import compiled, device, make_hostile, new_mesh, reference_step, run_cases, whole
from tests.scenarios.test_long_context import batch
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.passes.nodes import nodes_of

pytestmark = [pytest.mark.extras, pytest.mark.long]
transformers = pytest.importorskip("transformers")

LAYERS = 3
SIZES = {"vocab_size": 51, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": LAYERS, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
GEMMA = {"layer_types": ["sliding_attention"] * LAYERS, "sliding_window": 5}
KINDS = {
    "llama": {},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 16,
        "output_router_logits": True,
    },
    "gpt_oss": {**GEMMA, "num_local_experts": 4, "num_experts_per_tok": 4},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 0.02, "attn_implementation": "eager"},
    # Each layer has another constant. With small weights its two attentions are alike, and the gradient of their
    # balance is mostly cancellation.
    "diffllama": {"num_key_value_heads": 2, "initializer_range": 0.2},
    "gemma4_text": {
        **{"num_hidden_layers": LAYERS + 1, "layer_types": [*GEMMA["layer_types"], "full_attention"]},
        **{"sliding_window": 5, "global_head_dim": 32, "hidden_size_per_layer_input": 8},
        "vocab_size_per_layer_input": 51,
    },
    "qwen3_5_text": {
        **{"num_hidden_layers": LAYERS + 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    },
}


def build(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for module in model.modules():
        # At its first value a state is forgotten at once, and the gradient of this is all rounding.
        if hasattr(module, "A_log"):
            torch.nn.init.constant_(module.A_log, -2)
    return model


def operators():
    return Counter(str(node.target) for one in compiled_units for node in nodes_of(one.unit.module))


def matches(model, form="plain", length=13, narrow=False, checkpoints=False, change=None, shard=None, **compiling):
    """Returns how many calls share the most used code. The measure is the plain model in float32 on a CPU.

    With `narrow`, ours runs under autocast, and may be about as far off as an unsharded copy then is.
    """
    group, here = (shard or {}).get("context_ranks", 1), device()

    def step(model, rank, number, device=here, narrow=narrow):
        given = {name: one.to(device) for name, one in batch(rank // group + 10 * number, length, form).items()}
        with torch.autocast(device, torch.bfloat16, enabled=narrow):
            loss = model(**given).loss
        loss.backward()
        return loss.cpu()

    make_hostile()
    compiled_units.clear()
    exact, unsharded = copy.deepcopy(model), copy.deepcopy(model).to(device())
    for one in (unsharded, model.to(device())):
        if checkpoints:
            one.gradient_checkpointing_enable()
        if change is not None:
            change(one)
    model = compiled(yafsdp.shard(model, mesh=new_mesh(), **shard or {}), **compiling)
    for number in range(2):
        loss = step(model, dist.get_rank(), number)
        expected = reference_step(exact, functools.partial(step, device="cpu", narrow=False), number)
        torch.testing.assert_close(loss, expected, rtol=4e-3 if narrow else 1e-5, atol=0)
        if narrow:
            reference_step(unsharded, step, number)
        for (name, right), ours, usual in zip(exact.named_parameters(), model.parameters(), unsharded.parameters()):
            assert (ours.grad is None) == (right.grad is None), name
            if right.grad is not None:
                error, usual_error = (error_of(one.grad, right.grad) for one in (ours, usual if narrow else right))
                assert error <= (2 * usual_error + 0.02 if narrow else 1e-4), (name, error, usual_error)
            ours.grad = right.grad = usual.grad = None
    return max((len(one.bindings) for one in compiled_units), default=0)


def error_of(gradient, right):
    return float((whole(gradient).cpu() - right).norm() / (right.norm() + 1e-9))


def shares_blocks(kind, operator="", **settings):
    assert matches(build(kind), **settings) >= LAYERS
    assert any(operator in name for name in operators())


def with_lora(kind, **settings):
    import peft

    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    # The first layer is unlike the others, since its input wants no gradient.
    assert matches(peft.get_peft_model(build(kind, num_hidden_layers=LAYERS + 1), config), **settings) >= LAYERS


def with_breaks(kind, **settings):
    model = build(kind, tie_word_embeddings=True)
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    matches(model, **settings)


def a_recurrence_is_not_unrolled():
    sizes = []
    for length in (70, 1400):
        torch.compiler.reset()
        matches(build("qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"]), length=length)
        sizes.append(operators().total())
    assert sizes[1] <= sizes[0] < 1000, sizes


def with_liger(**settings):
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    def change(model):
        with mock.patch.dict(vars(modeling_llama)):
            apply_liger_kernel_to_llama(model=model)
            rotate = modeling_llama.apply_rotary_pos_emb
        # Liger replaces this for all models, and has no kernel for the one on a CPU.
        modeling_llama.apply_rotary_pos_emb = lambda q, *rest: (rotate if q.is_cuda else usual)(q, *rest)

    usual = modeling_llama.apply_rotary_pos_emb
    assert matches(build("llama"), change=change, **settings) >= LAYERS and operators()["yafsdp.opaque_kernel.default"]


def a_norms_two_reductions_share_a_kernel_at_any_length():
    """Inductor would by itself fuse them only from 4096 tokens on, and compile again for fewer."""
    before = torch._inductor.metrics.codegen_mix_order_reduction
    with torch.compiler.config.patch(force_disable_caches=True):
        for length in (13, 75):
            matches(build("llama"), length=length, inductor=True, dynamic=True)
    assert torch._inductor.metrics.codegen_mix_order_reduction > before


case = functools.partial
ON_CPUS = {
    "sinks": [
        case(shares_blocks, "gpt_oss", "attend", form="left", checkpoints=True),
        case(shares_blocks, "gpt_oss", "attend", form="packed", shard={"context_ranks": 2}),
    ],
    "capped": [case(shares_blocks, "gemma2", "attend", form="left", inductor=True)],
    "experts": [
        case(shares_blocks, "qwen3_moe", "grouped_mm", narrow=True, checkpoints=True),
        case(with_lora, "qwen3_moe", narrow=True),
    ],
    "inputs of layers": [case(shares_blocks, "gemma4_text", form="right", checkpoints=True)],
    "constants": [case(shares_blocks, "diffllama", form="left", checkpoints=True)],
    "breaks": [case(with_breaks, "llama", narrow=True, checkpoints=True), case(with_breaks, "qwen3_moe", narrow=True)],
    "recurrence": [a_recurrence_is_not_unrolled],
}
ON_GPUS = {
    "sinks": [case(shares_blocks, "gpt_oss", "attend", form="left", narrow=True, checkpoints=True, inductor=True)],
    "experts": [case(shares_blocks, "qwen3_moe", "grouped_mm", narrow=True, checkpoints=True)],
    "inputs of layers": [case(shares_blocks, "gemma4_text", form="right", narrow=True)],
    "constants": [case(shares_blocks, "diffllama", checkpoints=True, inductor=True)],
    "linear attention": [case(shares_blocks, "qwen3_5_text", "opaque", narrow=True, checkpoints=True, inductor=True)],
    "any length": [a_norms_two_reductions_share_a_kernel_at_any_length],
    "liger": [case(with_liger, narrow=True, checkpoints=True, inductor=True)],
}


@pytest.mark.inductor
@pytest.mark.parametrize("feature", ON_CPUS)
def test_on_cpus(feature):
    run_cases(2, *ON_CPUS[feature], timeout=400)


@pytest.mark.inductor
@pytest.mark.parametrize("feature", ON_GPUS)
def test_on_gpus(feature):
    run_cases(2, *ON_GPUS[feature], device="cuda", timeout=590)
