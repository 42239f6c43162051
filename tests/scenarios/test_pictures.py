"""A model whose sizes depend on its pictures compiles once, and trains beside those that divide tokens or experts."""

import functools
import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import yafsdp_compile
from tests.harness import assert_matches, compiled, device, new_mesh, run_cases, start_collectives_on_time
from tests.passes.dynamo.test_split_tokens import matches as divided_tokens_match
from yafsdp_compile.backend.compiled_unit import compiled_units

pytestmark = pytest.mark.extras

PICTURE, START = 40, 41


def build(kind, layers=1):
    import transformers

    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 44, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": layers, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rotary, "use_cache": False}
    if kind == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    vision = {"depth": layers, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 16}
    vision |= {
        "patch_size": 2,
        "temporal_patch_size": 1,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    }
    if kind == "qwen2_5_vl":
        vision |= {"window_size": 8, "fullatt_block_indexes": [layers - 1]}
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


# For each step, the height and width of each rank's pictures.
SIZES = [
    ([(4, 4)], [(4, 6)]),
    ([(6, 6), (2, 4)], [(8, 4)]),
    ([(2, 4), (4, 4), (6, 2)], [(2, 6), (4, 2)]),
    ([], [(4, 4)]),
    ([(6, 4)], []),
]


def varied_step(model, rank, number):
    generator, sizes, place = torch.Generator().manual_seed(rank + 10 * number), SIZES[number][rank], 1
    ids = torch.randint(PICTURE, (1, 23), generator=generator)
    for height, width in sizes:
        ids[:, place], ids[:, place + 1 :][:, : height * width // 4] = START, PICTURE
        place += 2 + height * width // 4
    given = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == PICTURE).int()}
    if sizes:
        given["pixel_values"] = torch.randn(sum(map(math.prod, sizes)), 12, generator=generator)
        given["image_grid_thw"] = torch.tensor([[1, *size] for size in sizes])
    loss = model(**{name: one.to(device()) for name, one in given.items()}).loss
    loss.backward()
    return loss


def compiles_once(kind, steps=5, inductor=False):
    def prepare(model):
        model.gradient_checkpointing_enable()
        return compiled(yafsdp_compile.shard(model, mesh=new_mesh()), inductor)

    def count(model):
        counts.append(Counter(one.unit.name for one in compiled_units if len(one.bindings) > 1))

    counts = []
    compiled_units.clear()
    assert_matches(lambda: build(kind, 4), varied_step, prepare, steps=steps, between=count)
    assert len(counts[0]) == 2 and all(one == counts[0] for one in counts[: 2 * 3]), counts


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qwen3_vl", pytest.param("qwen2_5_vl", marks=pytest.mark.slow)])
def test_any_pictures_share_the_code_of_both_towers(kind):
    run_cases(2, functools.partial(compiles_once, kind), setup=start_collectives_on_time, timeout=400)


@pytest.mark.long
@pytest.mark.inductor
def test_on_gpus():
    run_cases(2, functools.partial(compiles_once, "qwen3_vl", 2, inductor=True), device="cuda", timeout=590)


def a_second_model_is_sharded_before_it_runs():
    def base_step(model, rank, number):
        def as_loss(labels, **given):
            return SimpleNamespace(loss=model(**given).last_hidden_state[..., 0].mean())

        return varied_step(as_loss, rank, number)

    for _ in range(2):
        assert_matches(lambda: build("qwen3_vl").model, base_step, steps=1)


@pytest.mark.long
def test_the_module_that_joins_the_towers_may_be_what_is_compiled():
    run_cases(2, a_second_model_is_sharded_before_it_runs, timeout=400)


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
