"""How tokens reach divided experts, whatever the routing. The measure is one process with transformers' own code."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, assert_matches, batch, compiled, new_mesh, run_cases, whole
from tests.sharding.test_experts import Sparse, divided, moe, uneven_step
from tests.tiers import tiered
from yafsdp_compile.collectives.tokens import Journal
from yafsdp_compile.passes import expert_ops, row_ops
from yafsdp_compile.runtime.runtime import runtime_of
from yafsdp_compile.sharding import registry

case = functools.partial


def exchanges():
    return mock.patch.object(Journal, "run", autospec=True, side_effect=Journal.run)


class Fixed(Sparse):
    def __init__(self, chosen):
        super().__init__()
        self.chosen = chosen

    def forward(self, x):
        chosen = torch.tensor(self.chosen).expand(len(x), -1)
        return x + self.experts(x, chosen, self.router(x)[:, : chosen.shape[1]].softmax(-1))


def a_token_travels_to_a_rank_once():
    for chosen, ranks in (([2, 3], 1), ([0, 1, 3], 2), ([1, 1, 0, 1], 1)):
        with exchanges() as run:
            assert_matches(moe(1, Fixed, chosen=chosen), prepare=divided(mesh=new_mesh()), steps=1)
        sent = next(call.args[1].source for call in run.call_args_list if call.args[1].splits)
        assert len(sent) == ranks * len(batch(0, 0))


class Shared(Sparse):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.before(x).tanh() + super().forward(x) + self.after(x).sin()


def hidden_products(module):
    """For each exchange that is split, the products between its start and its wait."""
    counts, is_open = [], False
    for node in module.graph.nodes:
        counts += [0] * (node.target is expert_ops.exchange_start)
        is_open = node.target is expert_ops.exchange_start or (is_open and node.target is not expert_ops.exchange_wait)
        counts[-1:] = [count + (is_open and "mm" in str(node.target)) for count in counts[-1:]]
    return counts


def shared_experts_run_beside_the_exchanges(**settings):
    model = assert_matches(moe(3, Shared), uneven_step, divided(prepare=case(compiled, **settings)))
    graphs = yafsdp.explain(model).regions[1].graphs
    assert hidden_products(graphs.forward) == [1, 1] and any(hidden_products(graphs.backward))


class WithPenalty(Shared):
    def forward(self, x):
        return super().forward(x), self.router(x).square().mean()


def the_experts_result_may_get_no_gradient():
    def step(model, rank, number):
        result, penalty = model(batch(rank, number))
        (loss := penalty + result.sum() if number == 0 else penalty).backward()
        return loss

    assert_matches(WithPenalty, step, divided(mesh=new_mesh()), steps=2)


def the_monitor_tells_of_uneven_routing():
    for chosen, expected in (([0, 3], 1.0), ([0, 2, 3], 4 / 3), ([0, 1], 2.0)):
        model = divided(mesh=new_mesh())(moe(1, Fixed, chosen=chosen)())
        monitor, optimizer = yafsdp.monitor(model, every=None), torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(5):
            uneven_step(model, dist.get_rank(), step)
            optimizer.step()
        dist.barrier()
        assert monitor.read()["expert_imbalance"] == pytest.approx(expected)
        monitor.close()


@pytest.mark.long
def test_on_two_ranks():
    run_cases(
        2,
        a_token_travels_to_a_rank_once,
        shared_experts_run_beside_the_exchanges,
        the_experts_result_may_get_no_gradient,
        the_monitor_tells_of_uneven_routing,
    )


@pytest.mark.inductor
@pytest.mark.slow
def test_through_inductor():
    run_cases(2, case(shared_experts_run_beside_the_exchanges, inductor=True), timeout=400)


def test_memory_is_planned_for_twice_an_even_share():
    def peak(uneven):
        with mock.patch.object(expert_ops, "UNEVEN", uneven):
            report = yafsdp.explain(moe(count=8)(), batch(0, 0, 4096), world_size=8, expert_ranks=8)
        return report.timeline.peak_bytes, report.timeline.step_seconds

    (even, seconds), (planned, same) = peak(1), peak(expert_ops.UNEVEN)
    assert 1.5 * even < planned <= 2 * even and seconds == same


def error_of(ours, right):
    return (whole(ours).cpu() - right).norm() / right.norm()


class Layer(nn.Module):
    """It is told the routing, so that rounding cannot change it."""

    def __init__(self, kind, checkpoints):
        import transformers
        from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

        super().__init__()
        sizes = {"hidden_size": 24, "moe_intermediate_size": 40, "experts_implementation": "grouped_mm"}
        if kind == "relu2":
            self.experts = NemotronHExperts(transformers.NemotronHConfig(n_routed_experts=4, **sizes))
        else:
            self.experts = Qwen3MoeExperts(transformers.Qwen3MoeConfig(num_experts=4, hidden_act=kind, **sizes))
        for stack in self.experts.parameters():
            nn.init.normal_(stack, std=0.2)
        self.first, self.router, self.checkpoints = nn.Linear(24, 24), nn.Linear(24, 3), checkpoints

    def block(self, x, chosen):
        return self.experts(self.first(x).float(), chosen, self.router(x).float().softmax(-1))

    def forward(self, x, chosen):
        return checkpoint(self.block, x, chosen, use_reentrant=False) if self.checkpoints else self.block(x, chosen)


def routing(rank, step):
    """Lengths differ. Then all go to one rank, and choose an expert twice."""
    generator, length = torch.Generator().manual_seed(10 * rank + step), 5 + 4 * rank + step
    chosen = torch.randint(4 if step != 1 else 2, (length, 3), generator=generator)
    return torch.randn(length, 24, generator=generator), chosen


def one_step(model, ranks, step, device="cuda"):
    """This rank's result, and the gradients."""
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
        results = {rank: model(*(one.to(device) for one in routing(rank, step))) for rank in ranks}
    (sum(one.square().sum() for one in results.values()) / len(ranks)).backward()
    return [results[dist.get_rank()].detach(), *(one.grad for one in model.parameters() if one.requires_grad)]


def collectives_of(kind, checkpoints=False, lora=False, capacity=None, steps=3, **settings):
    """Under autocast, it may be about as far from one process in float32 as an unsharded copy is."""
    torch.manual_seed(0)
    reference = Layer(kind, checkpoints)
    if lora:
        import peft

        config = peft.LoraConfig(
            r=3, target_modules=["first"], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
        )
        reference = peft.get_peft_model(reference, config)
    unsharded = copy.deepcopy(reference).cuda()
    model = yafsdp.shard(copy.deepcopy(unsharded), mesh=new_mesh(), expert_ranks=2)
    # Autocast does not cast grouped products, and ours and FSDP2's are narrow.
    for stack in (one for one in unsharded.parameters() if one.ndim == 3):
        stack.data = stack.data.bfloat16()
    groups = runtime_of(registry.record_of(next(model.parameters()))).groups
    groups.capacity, model = capacity or groups.capacity, compiled(model, **settings)
    with exchanges() as run:
        for step in range(steps):
            ours, usual = one_step(model, [dist.get_rank()], step), one_step(unsharded, range(2), step)
            for one, other, right in zip(ours, usual, one_step(reference, range(2), step, "cpu"), strict=True):
                assert error_of(one, right) <= 2 * error_of(other, right) + 0.01, (step, right.shape)
    return {call.args[1].collective for call in run.call_args_list}


def no_host_asks_the_device(*args, **settings):
    assert collectives_of(*args, **settings) == {"among_hosts", "all_gather", "reduce_scatter"}


def the_host_asks(*args, **settings):
    assert collectives_of(*args, **settings) - {"among_hosts"} == {"all_to_all"}


def a_users_own_function_is_not_passed_over():
    from transformers.integrations import moe

    def doubled(*args):
        return 2 * moe.grouped_mm_experts_forward(*args)

    with mock.patch.dict(moe.ExpertsInterface._global_mapping, grouped_mm=doubled):
        the_host_asks("silu", steps=1)


def a_rank_that_skips_the_experts_stops_all():
    model = compiled(yafsdp.shard(Layer("silu", False).cuda(), mesh=new_mesh(), expert_ranks=2))
    given = [one.cuda() for one in routing(0, 0)]
    with torch.autocast("cuda", torch.bfloat16):
        for _ in range(4):
            model(*given).sum().backward()
        with pytest.raises(yafsdp.RankMismatchError, match="every rank must call each layer that exchanges tokens"):
            (model.first(given[0]) if dist.get_rank() else model(*given)).sum().backward()


ON_GPUS = {
    "room for any routing": [
        case(no_host_asks_the_device, "silu"),
        case(no_host_asks_the_device, "gelu_pytorch_tanh", checkpoints=True, steps=1),
        case(no_host_asks_the_device, "relu2", steps=1),
        case(the_host_asks, "silu", capacity=1, steps=2),
        case(the_host_asks, "tanh", steps=2),
        a_users_own_function_is_not_passed_over,
        a_rank_that_skips_the_experts_stops_all,
    ],
    "inductor": [case(no_host_asks_the_device, "silu", checkpoints=True, lora=True, inductor=True, dynamic=True)],
}


@pytest.mark.extras
@pytest.mark.inductor
@pytest.mark.parametrize("name", tiered(ON_GPUS, long=["room for any routing"], rest="slow"))
def test_on_gpus(name):
    pytest.importorskip("transformers")
    run_cases(2, *ON_GPUS[name], device="cuda", timeout=500)


def kernels_leave_the_rest_of_the_room_alone():
    """A row is wider than a block, and all past the fifth are NaN."""
    torch.manual_seed(0)
    x, weights, upstream = (torch.randn(shape).bfloat16() for shape in ((7, 2 * 1031), (7,), (7, 1031)))
    ends, places = torch.tensor([2, 5], dtype=torch.int32), torch.tensor([[4, -1], [0, 3], [-1, -1], [2, 1]]).int()
    sources = torch.tensor([1, 3, 3, 1, 0, 2, 2]).int()
    x[5:] = weights[5:] = upstream[5:] = torch.nan
    close = functools.partial(torch.testing.assert_close, rtol=0.01, atol=1e-3, check_device=False, check_dtype=False)
    ours, theirs = (
        [one.to(to).requires_grad_() for one in (x.clone(), weights.clone())] for to in ("cuda", torch.float32)
    )
    gate, up = theirs[0].chunk(2, 1)
    expected = nn.functional.silu(gate) * up * theirs[1][:, None]
    gated = row_ops.gate_rows(*ours, ends.cuda(), "silu", True)
    gated.backward(upstream.cuda()), expected.backward(upstream.float())
    close([gated[:5], *(one.grad[:5] for one in ours)], [expected[:5], *(one.grad[:5] for one in theirs)])
    at = sources.cuda(), places.cuda(), ends.cuda(), False
    close(row_ops.take_rows(x.cuda()[:4, 3:], *at)[:5], x[sources[:5], 3:])
    close(row_ops.sum_rows(x.cuda(), *at), torch.zeros(4, x.shape[1]).index_add(0, sources[:5], x[:5].float()))
    close(row_ops.add_rows(x.cuda(), x.cuda() * 2, at[2])[:5], 3 * x[:5].float())


def test_the_kernels_on_rows():
    run_cases(1, kernels_leave_the_rest_of_the_room_alone, device="cuda")
