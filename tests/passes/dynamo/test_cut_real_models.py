"""Hugging Face models, as they are, compile one layer of each kind."""

import functools

import pytest
import torch

from tests.harness import compiled, run_cases
from tests.integrations.common import transformers
from tests.passes.dynamo.test_cut_at_blocks import calls_of_each_graph
from tests.scenarios.test_hugging_face import IMAGE, LOOSE, lora, tokens

pytestmark = pytest.mark.extras
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 4}
TEXT = {**SIZES, "vocab_size": 96, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def causal(kind, **settings):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **TEXT | settings))


def checkpointed_in_part():
    model = causal("llama", num_hidden_layers=6, use_cache=False)
    model.gradient_checkpointing_enable()
    for layer in model.model.layers[::2]:
        layer.gradient_checkpointing = False
    return model


def t5():
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2, "num_layers": 4, "vocab_size": 96}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    )


def llava():
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_index=IMAGE
    )
    return transformers.LlavaForConditionalGeneration(config)


SLIDING = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "decoder_sparse_step": 2}
JAMBA = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_experts": 1,
    "num_experts_per_tok": 1,
    "use_mamba_kernels": False,
}

# Each model, and the fewest blocks that must run in graphs which another block has compiled.
MODELS = {
    "llama": (lambda: causal("llama"), 3),
    "gemma3": (lambda: causal("gemma3_text", **SLIDING), 2),
    "dense and experts": (lambda: causal("qwen3_moe", **EXPERTS), 2),
    "jamba": (lambda: causal("jamba", **JAMBA, mamba_d_state=2), 2),
    "t5": (t5, 4),
    "llava": (llava, 5),
    "checkpointed in part": (checkpointed_in_part, 4),
    "lora on some": (lambda: lora(causal("llama", num_hidden_layers=6), layers_to_transform=[2, 3, 4]), 2),
}


def shares(name, prepare=compiled):
    def step(model, rank, number):
        x, extra = tokens(rank, number, 6), {}
        if name == "llava":
            x[0, 1:5], extra = IMAGE, {"pixel_values": torch.randn(1, 3, 8, 8)}
        loss = model(input_ids=x, labels=x, **extra).loss
        loss.backward()
        return loss

    build, spared = MODELS[name]
    counts, _ = calls_of_each_graph(build, step, prepare, **LOOSE)
    assert sum(counts) - len(counts) >= spared, counts


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "llama")) for name in MODELS])
def test_layers_are_shared(name):
    run_cases(2, functools.partial(shares, name), timeout=400)


@pytest.mark.slow
def test_with_dynamic_shapes_and_no_graph_break():
    run_cases(
        2, functools.partial(shares, "llama", functools.partial(compiled, dynamic=True, fullgraph=True)), timeout=400
    )
