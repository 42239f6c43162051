"""A model whose sizes depend on its pictures trains beside models that divide their tokens or experts."""

import functools

import pytest
import torch

import yafsdp_compile
from tests.harness import assert_matches, compiled, new_mesh, run_cases, start_collectives_on_time
from tests.passes.dynamo.test_split_tokens import matches as divided_tokens_match

pytestmark = pytest.mark.extras

PICTURE, START = 40, 41


def build(kind):
    import transformers

    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 44, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rotary, "use_cache": False}
    if kind == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 16}
    vision |= {
        "patch_size": 2,
        "temporal_patch_size": 1,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    }
    tokens = {"image_token_id": PICTURE, "vision_start_token_id": START, "video_token_id": 42}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **tokens)
    return transformers.AutoModelForImageTextToText.from_config(config)


def step(group, model, rank, number):
    generator = torch.Generator().manual_seed(rank // group + 10 * number)
    ids = torch.randint(PICTURE, (1, 11), generator=generator)
    ids[:, 1], ids[:, 2:6] = START, PICTURE
    picture = {"pixel_values": torch.randn(16, 12, generator=generator), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    loss = model(input_ids=ids, labels=ids, mm_token_type_ids=(ids == PICTURE).int(), **picture).loss
    loss.backward()
    return loss


def matches(kind, **settings):
    def prepare(model):
        return compiled(yafsdp_compile.shard(model, mesh=new_mesh(), **settings))

    assert_matches(lambda: build(kind), functools.partial(step, settings.get("context_ranks", 1)), prepare, steps=1)


def after_a_model_with_context_ranks():
    divided_tokens_match()
    matches("qwen3_vl")


@pytest.mark.long
def test_after_a_model_with_context_ranks():
    run_cases(2, after_a_model_with_context_ranks, timeout=400)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        pytest.param("qwen3_vl", "context_ranks", marks=pytest.mark.slow),
        pytest.param("qwen3_vl_moe", "expert_ranks", marks=pytest.mark.sweep),
    ],
)
def test_with_divided_tokens_or_experts(kind, setting):
    run_cases(2, functools.partial(matches, kind, **{setting: 2}), setup=start_collectives_on_time, timeout=400)
