"""Ranks that divide a sequence get the loss and the gradients of one process."""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import yafsdp_compile
from tests.harness import assert_matches, assert_same_weights, compiled, new_mesh, run_cases
from tests.tiers import tiered
from yafsdp_compile.llama import Llama, LlamaShape

pytestmark = pytest.mark.extras

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "pad_token_id": 0}
DENSE = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**DENSE, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
KINDS = {
    "llama": DENSE,
    "mistral": {**DENSE, "sliding_window": 5, "num_key_value_heads": 1},
    "qwen3": {**DENSE, "num_attention_heads": 6, "num_key_value_heads": 3},
    "gemma3_text": {
        **DENSE,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 4,
        "num_attention_heads": 2,
    },
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "n_positions": 64},
    "phi3": {"intermediate_size": 48, "num_key_value_heads": 2},
    "gpt_neox": {"intermediate_size": 48},
    "deepseek_v3": {
        **{
            "num_key_value_heads": 4,
            "kv_lora_rank": 8,
            "q_lora_rank": 8,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "v_head_dim": 8,
        },
        **{"num_hidden_layers": 2, "first_k_dense_replace": 1, "intermediate_size": 48, "moe_intermediate_size": 16},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    },
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16},
}


def build(kind, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **{**SIZES, "use_cache": False, **KINDS[kind], **changes})
    return transformers.AutoModelForCausalLM.from_config(config)


def batch(seed, length, form, rows=2):
    generator = torch.Generator().manual_seed(seed)
    ids, places = torch.randint(1, 50, (rows, length), generator=generator), torch.arange(length)
    edge = torch.randint(1, length - 1, (rows, 1), generator=generator)
    more = {
        "plain": {},
        "packed": {"position_ids": torch.where(places < edge, places, (places - edge) % 7)},
        "left": {"attention_mask": (places >= edge).long()},
        "right": {"attention_mask": (places <= edge).long()},
    }[form]
    return {"input_ids": ids, "labels": ids.masked_fill(ids < 12, -100), **more}


def matches(kind, form="packed", ranks=2, lengths=(13, 13), rows=2, change=lambda model: model, micro=1, **settings):
    """`settings` are for the model's `config`, for `shard`, and for compiling."""

    def step(model, rank, number):
        for part in range(micro):
            loss = model(**batch(rank // ranks + 10 * number + 100 * part, lengths[number], form, rows)).loss
            loss.backward()
        return loss

    def prepare(model):
        mesh = init_device_mesh("cpu", shape) if (shape := settings.get("mesh")) else None
        yafsdp_compile.shard(model, mesh=mesh, context_ranks=ranks, **settings.get("shard", {}))
        return compiled(model, settings.get("inductor", False), settings.get("options", {}))

    model = assert_matches(lambda: change(build(kind, **settings.get("config", {}))), step, prepare, steps=len(lengths))
    regions = (report := yafsdp_compile.explain(model)).regions
    assert any("all_to_all" in region.graphs.forward.code for region in regions) == (ranks > 1), report
    assert not any("attn_mask" in region.graphs.forward.code for region in regions)
    return model


def case(*args, **kwargs):
    return functools.partial(matches, *args, **kwargs)


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def with_lora(model):
    import peft

    # At the default scale, these adapters put even the plain model's float32 gradients 1e-4 off its float64 ones.
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


# The tests after these have Llama with packed rows.
ON_TWO = [("llama", "plain"), ("mistral", "left"), ("gemma3_text", "packed"), ("gpt2", "right"), ("mixtral", "right")]
MORE = [("phi3", "right"), *((kind, "packed") for kind in ("qwen3", "gpt_neox", "deepseek_v3", "qwen3_moe"))]


@pytest.mark.parametrize(("kind", "form"), tiered(ON_TWO + MORE, long=ON_TWO, rest="slow"))
def test_architectures_and_kinds_of_batch(kind, form):
    run_cases(2, case(kind, form))


ON_FOUR = [("qwen3", "plain"), ("mistral", "left"), ("gemma3_text", "packed")]


@pytest.mark.parametrize(("kind", "form"), tiered(ON_FOUR, long=ON_FOUR[:1], rest="slow"))
def test_architectures_on_four_ranks(kind, form):
    """They have query heads that do not divide, fewer key heads than ranks, and fewer query heads than ranks."""
    run_cases(4, case(kind, form, 4))


def any_length_compiles_once(layers, **settings):
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    matches(
        "llama",
        lengths=(12, 13, 16, 9, 22, 35),
        config={"num_hidden_layers": layers, **settings.pop("config", {})},
        **settings,
    )
    assert graphs["unique_graphs"] - before == 2


@pytest.mark.long
def test_lengths_that_change():
    run_cases(2, functools.partial(any_length_compiles_once, 3))


@pytest.mark.slow
def test_lengths_that_change_with_one_head():
    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1}
    run_cases(2, functools.partial(any_length_compiles_once, 1, config=one_head))


@pytest.mark.long
def test_a_cache_of_keys():
    run_cases(2, case("mistral", "right", config={"use_cache": True}))


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"change": checkpointed, "config": {"num_hidden_layers": 3}, "lengths": (12, 13)}, id="checkpointing"
        ),
        pytest.param({"change": with_lora, "config": {"num_hidden_layers": 2}}, id="lora"),
        pytest.param({"options": {"peak_memory": "1GiB"}, "micro": 2}, id="peak_memory"),
    ],
)
def test_with_other_features(settings):
    run_cases(2, case("llama", **settings))


def at_the_least_memory():
    """One group repeats its exchanges in backward, and the other, with a shorter batch, need not."""
    shape = LlamaShape(width=16, layers=3, heads=2, mlp=96, vocabulary=50)

    def step(model, rank, number, lengths=(901, 40)):
        ids = batch(rank // 2 + 10 * number, lengths[rank // 2], "plain", 1)["input_ids"]
        (loss := model(ids, ids)).backward()
        return loss

    def fitted(model, peak):
        yafsdp_compile.shard(model, mesh=new_mesh(), context_ranks=2)
        return torch.compile(model, backend="yafsdp", options={"peak_memory": peak, "inductor": False})

    with pytest.raises(Exception, match="needs at least") as caught:
        step(fitted(Llama(shape), 1), 0, 0)
    least = int(re.search(r"at least (\d+) bytes", str(caught.value))[1])
    del caught
    torch.compiler.reset()
    model = assert_matches(lambda: Llama(shape), step, lambda model: fitted(model, least))
    graphs = yafsdp_compile.explain(model).regions[1].graphs
    assert (graphs.backward.code.count("all_to_all.default") > 4) == (dist.get_rank() < 2)


@pytest.mark.long
def test_groups_that_plan_apart():
    run_cases(4, at_the_least_memory)


def under_autocast_with_evaluation_and_an_export(folder):
    def step(model, rank, number):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch(number, 13, "packed")).loss
        loss.backward()
        return loss

    def evaluate(model):
        with torch.inference_mode():
            return model(**batch(9, 13, "left")).logits.clone()

    def prepare(model):
        return compiled(yafsdp_compile.shard(model, context_ranks=2))

    model = assert_matches(lambda: build("llama"), step, prepare, steps=2, between=evaluate, rtol=0.05, atol=0.01)
    yafsdp_compile.export(model, folder)
    assert_same_weights(model, type(build("llama")).from_pretrained(folder), rtol=0, atol=0)


@pytest.mark.long
def test_autocast_evaluation_and_an_export(tmp_path):
    run_cases(2, functools.partial(under_autocast_with_evaluation_and_an_export, tmp_path))


@pytest.mark.long
def test_two_groups_on_a_hybrid_mesh():
    run_cases(4, case("llama", mesh=(2, 2), micro=2), case("llama", ranks=4, mesh=(2, 2)))


@pytest.mark.long
def test_explain_divides_a_mixture_of_experts():
    model, given = build("mixtral", output_router_logits=False), batch(0, 12, "plain")
    alone, shared = (
        yafsdp_compile.explain(model, **given, world_size=4, context_ranks=n).regions[0].graphs for n in (1, 4)
    )
    rows = [
        [node.meta["val"].shape[0] for node in one.forward.graph.nodes if "grouped_mm" in node.name]
        for one in (alone, shared)
    ]
    assert rows == [[48, 48], [12, 12]]


@pytest.mark.long
def test_with_experts_on_their_own_ranks():
    run_cases(2, case("qwen3_moe", shard={"expert_ranks": 2}))


@pytest.mark.sweep
@pytest.mark.inductor
def test_through_inductor():
    run_cases(2, functools.partial(any_length_compiles_once, 3, inductor=True), timeout=400)
