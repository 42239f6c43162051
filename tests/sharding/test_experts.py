"""Expert parallelism, against one process that holds every expert and sees every rank's tokens."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import (
    WIDTH,
    Stack,
    Traffic,
    assert_matches,
    assert_same_weights,
    batch,
    compiled,
    new_mesh,
    plain_step,
    reference_step,
    run_cases,
    start_collectives_on_time,
    whole,
)
from yafsdp_compile import _torch
from yafsdp_compile.passes import expert_ops
from yafsdp_compile.passes.programs import instruction_of, program_of
from yafsdp_compile.testing import run_ranks

needs_one_type = pytest.mark.skipif(not _torch.distributed.SUBCLASS_SEES_OPERATORS, reason="needs torch 2.13")


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.num_experts = count
        self.up, self.down = (
            nn.Parameter(torch.randn(count, 10, WIDTH) / 3),
            nn.Parameter(torch.randn(count, WIDTH, 10) / 3),
        )
        self.bias = nn.Parameter(torch.randn(count, WIDTH))

    def forward(self, tokens, chosen, weights):
        hidden = (self.up[chosen] * tokens[:, None, None]).sum(-1).tanh()
        return (((self.down[chosen] * hidden[:, :, None]).sum(-1) + self.bias[chosen]) * weights[..., None]).sum(1)


class Sparse(nn.Module):
    """No token goes to any expert after the first `used`."""

    def __init__(self, count=4, used=4):
        super().__init__()
        self.router, self.experts, self.used = nn.Linear(WIDTH, count), Experts(count), used

    def forward(self, x):
        weights, chosen = self.router(x)[:, : self.used].softmax(-1).topk(2)
        return x + self.experts(x, weights=weights, chosen=chosen)


class Checkpointed(Sparse):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def moe(depth=2, block=Sparse, **sizes):
    return lambda: Stack(depth, functools.partial(block, **sizes))


def divided(ranks=2, prepare=compiled, **settings):
    return lambda model: prepare(yafsdp.shard(model, expert_ranks=ranks, **settings))


def uneven_step(model, rank, step):
    (loss := model(batch(rank, step, 3 + rank + step)).square().mean()).backward()
    return loss


def blocks_share_one_graph_whatever_the_routing():
    torch._dynamo.utils.counters.clear()
    model = assert_matches(moe(4), prepare=divided(prepare=functools.partial(compiled, fullgraph=True)), steps=4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    regions = yafsdp.explain(model).regions
    assert len(regions) == 6 and len({id(region.graphs.forward) for region in regions}) == 3
    assert len(program_of(regions[1].graphs, backward=True).routes) == 2
    assert len(model.layers[0].experts.up.to_local()) * dist.get_world_size() == 4


def a_rank_may_get_no_token():
    assert_matches(moe(used=2), uneven_step, divided())


def eager_checkpointed_and_accumulated():
    def accumulate(model, rank, step):
        with yafsdp.no_sync(model) if hasattr(model.head.weight, "placements") else torch.enable_grad():
            plain_step(model, rank, step + 10)
        return plain_step(model, rank, step)

    assert_matches(moe(), accumulate, divided(prepare=lambda model: model))
    assert_matches(moe(block=Checkpointed), accumulate, divided())


def one_rank_alone_may_generate_inside_unsharded():
    torch.manual_seed(0)
    plain = moe()()
    model = divided()(copy.deepcopy(plain))
    with yafsdp.unsharded(model), torch.no_grad():
        if dist.get_rank() == 0:
            torch.testing.assert_close(model(batch(0, 0)), plain(batch(0, 0)))
        for each in (model, plain):
            each.layers[0].experts.up[3] += 1
    assert_same_weights(model, plain)


def a_rank_that_skips_the_experts_stops_all():
    class Skipping(Stack):
        def forward(self, x, skip=False):
            return self.head(x if skip else self.layers[0](x))

    for prepare in (compiled, lambda model: model):
        model = divided(prepare=prepare, mesh=new_mesh())(Skipping(1, Sparse))
        for _ in range(4):
            plain_step(model, 0, 0)
        with pytest.raises(yafsdp.RankMismatchError, match="every rank must call each layer that exchanges tokens"):
            model(batch(0, 0), dist.get_rank() == 1).sum().backward()


class Penalized(Sparse):
    def forward(self, x):
        experts = self.experts
        penalty = experts.down.square().sum() + experts.up[3].mean() + experts.bias.shape[0] + experts.num_experts
        return super().forward(x) + penalty / 100


class Recomputing(Experts):
    def forward(self, tokens, chosen, weights):
        return checkpoint(super().forward, tokens, chosen, weights, use_reentrant=False)


class Stashing(Experts):
    def forward(self, tokens, chosen, weights):
        self.penalty = self.down.square().sum()
        return super().forward(tokens, chosen, weights)


class Looping(Experts):
    """Its sizes depend on values, so it breaks the graph."""

    def forward(self, tokens, chosen, weights):
        result = torch.zeros_like(tokens)
        for expert in range(self.num_experts):
            rows, places = torch.where(chosen == expert)
            outputs = (tokens[rows] @ self.up[expert].T).tanh() @ self.down[expert].T + self.bias[expert]
            result = result.index_add(0, rows, outputs * weights[rows, places, None])
        return result


def with_experts(kind):
    model = moe(1, Penalized)()
    model.layers[0].experts = kind(4)
    return model


def other_code_sees_all_experts():
    model = assert_matches(moe(3, Penalized), uneven_step, divided(prepare=functools.partial(compiled, fullgraph=True)))
    assert model.layers[0].experts.num_experts == 4
    model = assert_matches(lambda: with_experts(Recomputing), uneven_step, divided(prepare=lambda model: model))
    twin, x = copy.deepcopy(model), batch(dist.get_rank(), 0)
    with torch.no_grad():
        expected = model(x)
        model.layers[0].experts.down.zero_()
        torch.testing.assert_close(twin(x), expected)


def experts_may_break_the_graph():
    assert_matches(lambda: with_experts(Looping), uneven_step, divided(), steps=2)


def what_the_experts_keep_of_their_share_is_refused():
    with pytest.raises(yafsdp.ShardingError, match=r"its penalty would not be.*the module that calls it"):
        divided(mesh=new_mesh())(with_experts(Stashing))(batch(0, 0))


def a_rank_may_have_no_rows():
    def step(model, rank, number):
        (loss := model(batch(rank, number, 3 * rank)).square().sum()).backward()
        return loss

    assert_matches(moe(), step, divided(), steps=1)


class Selecting(Stack):
    def forward(self, x):
        return super().forward(x[x[:, 0] > 0])


def no_setting_of_dynamo_reaches_another_model():
    assert_matches(moe(1), prepare=divided(), steps=1)
    graphs = torch._dynamo.utils.counters["graph_break"]
    graphs.clear()
    assert_matches(Selecting, steps=1)
    assert any("Dynamic shape operator" in reason for reason in graphs)


@pytest.mark.long
def test_what_code_around_the_experts_sees():
    run_cases(
        2,
        other_code_sees_all_experts,
        experts_may_break_the_graph,
        what_the_experts_keep_of_their_share_is_refused,
        a_rank_may_have_no_rows,
        no_setting_of_dynamo_reaches_another_model,
        setup=start_collectives_on_time,
    )


def a_penalty_through_inductor():
    assert_matches(moe(1, Penalized), prepare=divided(prepare=functools.partial(compiled, inductor=True)), steps=1)


@pytest.mark.slow
@pytest.mark.inductor
def test_a_penalty_through_inductor():
    run_cases(2, a_penalty_through_inductor, timeout=400)


def mistakes_are_named():
    for model, ranks, message in (
        (Stack(), 2, "no layer of experts.*num_experts"),
        (moe()(), 3, "does not divide the 2 ranks"),
        (moe(count=3, used=3)(), 2, "does not divide the 3 experts of layers.0.experts"),
    ):
        with pytest.raises(yafsdp.ShardingError, match=message):
            yafsdp.shard(model, expert_ranks=ranks)
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_on_two_ranks():
    run_cases(
        2,
        blocks_share_one_graph_whatever_the_routing,
        a_rank_may_get_no_token,
        eager_checkpointed_and_accumulated,
        one_rank_alone_may_generate_inside_unsharded,
        a_rank_that_skips_the_experts_stops_all,
        mistakes_are_named,
        setup=start_collectives_on_time,
    )


def clip(model):
    return whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True))


def experts_are_sharded_over_the_other_ranks():
    traffic = Traffic()
    for kind in ("foreach", "fused"):
        adamw = functools.partial(torch.optim.AdamW, eps=1e-3, **{kind: True})
        assert_matches(moe(), uneven_step, divided(), adamw, between=clip, steps=2)
    assert set(traffic.groups) == {2, 4}


def with_replicas_secondary_shards_and_offloading():
    assert_matches(moe(1), prepare=divided(mesh=init_device_mesh("cpu", (2, 2))), between=clip)
    assert_matches(moe(1, count=2, used=2), prepare=divided(secondary_ranks=2), between=clip)
    assert_matches(moe(1), prepare=divided(offload=True), between=clip)


@needs_one_type
def test_on_four_ranks():
    run_cases(4, experts_are_sharded_over_the_other_ranks, with_replicas_secondary_shards_and_offloading)


def resume_on_other_meshes_and_export(folder):
    def start(**settings):
        torch.manual_seed(0)
        model = yafsdp.shard(moe()(), **settings) if settings else moe()()
        return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    def state(pair):
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*pair)))

    plain, pair = start(), None
    for number, ranks in enumerate((2, None, 4, 2)):
        earlier, pair = pair, start(expert_ranks=ranks)
        if earlier is not None:
            dcp.save(state(earlier), checkpoint_id=folder / str(number))
            dcp.load(loaded := state(pair), checkpoint_id=folder / str(number))
            set_state_dict(*pair, **loaded)
        plain_step(pair[0], dist.get_rank(), number)
        reference_step(plain[0], plain_step, number)
        for _, optimizer in (pair, plain):
            optimizer.step()
            optimizer.zero_grad()
    yafsdp.export(pair[0], folder / "export")
    with torch.device("meta"):
        again = moe()()
    yafsdp.load(yafsdp.shard(again, expert_ranks=2), folder / "export")
    assert_same_weights(again, plain[0], rtol=1e-4, atol=1e-5)


def test_resuming_on_other_meshes_and_export(tmp_path):
    run_ranks(resume_on_other_meshes_and_export, 4, tmp_path)


def hugging_face(name, inductor, folder):
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 3}
    sizes |= {"vocab_size": 40, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    own = {"mixtral": {"num_local_experts": 4}, "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 12}}[name]
    config = transformers.AutoConfig.for_model(name, intermediate_size=12, use_cache=False, **sizes, **own)

    def step(model, rank, number):
        tokens = torch.randint(40, (1, 8), generator=torch.Generator().manual_seed(rank + 10 * number))
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        return loss

    build = functools.partial(transformers.AutoModelForCausalLM.from_config, config)
    model = assert_matches(build, step, divided(prepare=functools.partial(compiled, inductor=inductor)))
    assert sum(bool(program_of(one.graphs, False).exchanges) for one in yafsdp.explain(model).regions) == 3
    yafsdp.export(model, folder)
    assert_same_weights(model, transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "inductor"), [("mixtral", False), pytest.param("qwen3_moe", True, marks=pytest.mark.inductor)]
)
def test_hugging_face_with_the_routers_loss(name, inductor, tmp_path):
    pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    run_ranks(hugging_face, 2, name, inductor, tmp_path, timeout=400)


def under_a_peak():
    assert_matches(moe(3), uneven_step, divided(prepare=functools.partial(compiled, options={"peak_memory": "1GiB"})))
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_matches(moe(3), uneven_step, divided(mesh=new_mesh()))


def test_recomputing_sends_no_token_again():
    run_cases(2, under_a_peak)


def test_explain_counts_tokens_on_the_link_and_fewer_weights():
    model, x = moe(count=8)(), batch(0, 0, 64)
    usual, report = (yafsdp.explain(model, x, world_size=8, expert_ranks=ranks) for ranks in (None, 4))
    assert {weight.ranks for region in report.regions for weight in region.graphs.weights} == {2, 8}
    spans = [span for span in report.timeline.spans if span.lane == "tokens"]
    assert len(spans) == 2 * 5 and not any(span.lane == "tokens" for span in usual.timeline.spans)
    exchange = next(node for node in report.regions[0].graphs.forward.graph.nodes if node.target in expert_ops.MOVES)
    assert instruction_of(exchange).ranks == 4 and "tokens" in report.to_html()
