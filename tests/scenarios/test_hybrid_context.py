"""Small copies of hybrid models and diffusion transformers, whose tokens are divided, against one process."""

import functools
import importlib

import pytest
import torch

import yafsdp_compile as yafsdp
from tests.harness import assert_matches, compiled, run_cases, run_on
from tests.scenarios.test_current_models import SIZES, matches, operators
from tests.tiers import tiered
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.passes.dynamo.head_rules import RECURRENCES

pytestmark = pytest.mark.extras
transformers = pytest.importorskip("transformers")

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
LINEAR |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
KINDS = {
    "Qwen3_5": LINEAR,
    "NemotronH": {
        **{"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": None, "chunk_size": 8},
        **{"mamba_num_heads": 6, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2},
        **{"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16, **EXPERTS},
    },
    "Llama4": {
        "num_local_experts": 4,
        "intermediate_size_mlp": 48,
        "attention_chunk_size": 8,
        "no_rope_layers": [1, 0],
    },
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "Qwen3Next": {**LINEAR, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "OlmoHybrid": LINEAR,
    "KimiLinear": {
        **{"layer_types": LINEAR["layer_types"], "linear_head_dim": 8, "linear_num_heads": 4, "head_dim": None},
        **{"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 2},
        **{"num_local_experts": 4, **EXPERTS},
    },
    "Mamba2": {"num_heads": 4, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "Bamba": {**MAMBA, "attn_layer_indices": [1]},
    "FalconH1": {**MAMBA, "mamba_d_ssm": 64},
    "GraniteMoeHybrid": {**MAMBA, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
    "MiniMax": {"block_size": 8, "num_local_experts": 4, "layer_types": LINEAR["layer_types"]},
}


def build(kind, **changes):
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForCausalLM")
    settings = SIZES | {"num_hidden_layers": 2} | KINDS[kind] | changes
    model = model(model.config_class(**{name: one for name, one in settings.items() if one is not None}))
    for module in model.modules():
        if hasattr(module, "A_log"):
            torch.nn.init.constant_(module.A_log, -2)
    return model


def with_lora(model):
    """PEFT refuses two of a Mamba layer's modules."""
    import peft

    names = {name.rpartition(".")[2] for name, one in model.named_modules() if type(one) is torch.nn.Linear}
    targets = sorted(name for name in names - {"out_proj", "lm_head"} if not name.isdigit())
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    )


def divides(kind, config=(), lora=False, operator="sum_over_ranks", length=21, shard=(), **settings):
    model = build(kind, **dict(config))
    shard = {"context_ranks": 2, **dict(shard)}
    matches(with_lora(model) if lora else model, "right", length, shard=shard, **settings)
    assert operators()[f"yafsdp.{operator}.default"], operators()


case = functools.partial


@pytest.mark.parametrize("kind", tiered(KINDS, long=["NemotronH"], rest="slow"))
def test_architectures(kind):
    run_cases(2, case(divides, kind))


PAIRS = {
    "checkpointing": {"checkpoints": True},
    "lora": {"lora": True},
    "peak_memory": {"options": {"peak_memory": "1GiB"}, "checkpoints": True},
    "a cache": {"config": {"use_cache": True}},
}
NAMED = [(kind, pair) for kind in [*KINDS][:4] for pair in PAIRS]


@pytest.mark.parametrize(("kind", "pair"), tiered(NAMED, long=[("Qwen3_5", "peak_memory")], rest="slow"))
def test_with_other_features(kind, pair):
    run_cases(2, case(divides, kind, **PAIRS[pair]))


@pytest.mark.slow
def test_many_chunks_any_length_and_divided_experts():
    run_cases(
        2,
        case(divides, "Qwen3_5", operator="recut", length=1400),
        case(divides, "Qwen3_5", dynamic=True),
        case(divides, "NemotronH", shard={"expert_ranks": 2}),
        timeout=400,
    )


ON_GPUS = [(kind, pair) for kind in [*KINDS][:4] for pair in ("lora", "peak_memory")]


@pytest.mark.inductor
@pytest.mark.parametrize(("kind", "pair"), tiered(ON_GPUS, rest="slow"))
def test_on_gpus(kind, pair):
    run_cases(2, case(divides, kind, narrow=True, inductor=pair != "lora", **PAIRS[pair]), device="cuda", timeout=590)


def documents_cross_ranks():
    """The second document begins on the first rank, and flash-linear-attention forgets the first one there."""
    ids = torch.randint(1, 50, (1, 21), generator=torch.Generator().manual_seed(0)).cuda()
    edges = torch.tensor([0, 7, 21], dtype=torch.int32).cuda()
    given = {
        "input_ids": ids,
        "labels": ids,
        "position_ids": torch.cat([torch.arange(7), torch.arange(14)])[None].cuda(),
    }
    given |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 14, "max_length_k": 14}

    def step(model, rank, number):
        (loss := model(**given).loss).backward()
        return loss

    def prepare(model):
        return compiled(yafsdp.shard(model, context_ranks=2))

    assert_matches(lambda: build("Qwen3_5", linear_num_key_heads=2), step, prepare, steps=1, rtol=1e-3, atol=1e-5)
    assert operators()["yafsdp.opaque_kernel.default"] == 1 < operators()["yafsdp.recut.default"]


@pytest.mark.long
def test_documents_in_a_kernel_for_linear_attention():
    run_cases(2, documents_cross_ranks, device="cuda", timeout=400)


def heads_stay_apart(name):
    torch.manual_seed(0)
    q, k, v, g = torch.rand(4, 1, 9, 2, 16).cuda().to(torch.bfloat16)
    given = {"q": q, "k": k / 4, "v": v, "g": -g.float(), "beta": g[..., 0].contiguous()}
    if name in ("chunk_gated_delta_rule", "chunk_simple_gla"):
        given["g"] = given["g"][..., 0].contiguous()
    given.pop({"chunk_delta_rule": "g", "chunk_gla": "beta", "chunk_simple_gla": "beta"}.get(name), None)
    function = getattr(importlib.import_module("fla.ops"), name)
    second = function(**{key: one[:, :, 1:].contiguous() for key, one in given.items()})[0]
    torch.testing.assert_close(second, function(**given)[0][:, :, 1:])
    assert second.abs().sum() > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENCES)
def test_the_listed_kernels_treat_heads_one_by_one(name):
    run_on("cuda", heads_stay_apart, 1, name)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


BLOCKS = {"num_layers": 2, "attention_head_dim": 12, "num_attention_heads": 3, "in_channels": 4}
JOINT = {"joint_attention_dim": 10, "axes_dims_rope": (4, 4, 4)}
DIFFUSION = {
    "Flux": (
        "FluxTransformer2DModel",
        {**JOINT, "num_single_layers": 2, "pooled_projection_dim": 6, "num_attention_heads": 4},
        {"hidden_states": (2, 15, 4), "pooled_projections": (2, 6), "img_ids": (15, 3), "txt_ids": (7, 3)},
    ),
    "Wan": (
        "WanTransformer3DModel",
        {"out_channels": 4, "text_dim": 10, "freq_dim": 8, "ffn_dim": 20, "rope_max_seq_len": 16},
        {"hidden_states": (2, 4, 3, 6, 10)},
    ),
    "SD3": (
        "SD3Transformer2DModel",
        {"joint_attention_dim": 10, "caption_projection_dim": 36, "pooled_projection_dim": 6, "out_channels": 4},
        {"hidden_states": (2, 4, 6, 10), "pooled_projections": (2, 6)},
    ),
    "QwenImage": (
        "QwenImageTransformer2DModel",
        {**JOINT, "out_channels": 1},
        {
            "hidden_states": (2, 15, 4),
            "img_shapes": [(1, 3, 5)] * 2,
            "encoder_hidden_states_mask": torch.arange(7) < torch.tensor([[7], [4]]),
        },
    ),
}


def diffuses(kind, checkpoints=False, lora=False, options=(), device="cpu"):
    import diffusers

    name, config, shapes = DIFFUSION[kind]
    shapes = shapes | {"encoder_hidden_states": (2, 7, 10), "timestep": (2,)}
    given = {key: normal(*one).to(device) if type(one) is tuple else one for key, one in shapes.items()}

    def make():
        model = getattr(diffusers, name)(**BLOCKS | config)
        if checkpoints:
            model.enable_gradient_checkpointing()
        return with_lora(model) if lora else model

    def step(model, rank, number):
        (loss := model(**given).sample.sin().mean()).backward()
        return loss

    compiled_units.clear()
    assert_matches(make, step, lambda model: compiled(yafsdp.shard(model, context_ranks=2), options=options), steps=1)
    assert operators()["yafsdp.all_tokens.default"] == 1 <= operators()["yafsdp.recut.default"], operators()


DIFFUSING = [(kind, None) for kind in DIFFUSION] + [(kind, pair) for kind in ("Flux", "Wan") for pair in [*PAIRS][:3]]


@pytest.mark.parametrize(("kind", "pair"), tiered(DIFFUSING, long=[("Flux", "checkpointing")], rest="slow"))
def test_diffusion_transformers(kind, pair):
    pytest.importorskip("diffusers")
    run_cases(2, case(diffuses, kind, **PAIRS.get(pair, {})))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Flux", "Wan"])
def test_diffusion_transformers_on_gpus(kind):
    pytest.importorskip("diffusers")
    run_cases(2, case(diffuses, kind, checkpoints=True, device="cuda"), device="cuda", timeout=400)
