"""Optimizers that need whole matrices or blocks."""

import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import yafsdp_compile as yafsdp
from tests.harness import assert_same_weights, run_cases, whole
from yafsdp_compile import _torch, optim
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.holdings import live_holdings


def matrices(*shapes):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(columns, rows, bias=False) for rows, columns in shapes))


def run(model, optimizer, steps=3):
    """Both sides get the very same gradients, so that only the optimizers differ."""
    for step in range(steps):
        for number, parameter in enumerate(model.parameters()):
            value = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(100 * step + number))
            value = value.to(parameter.device)
            if hasattr(parameter, "placements"):
                value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.grad = value
        optimizer.step()
    return model


def muon_is_exact(prepare, shapes=((24, 16), (16, 24), (3, 200), (7, 5), (1, 4), (32, 32)), device="cpu", **settings):
    plain, calls, whole_step = matrices(*shapes).to(device), [], _torch.optimizers.orthogonalized
    model = prepare(copy.deepcopy(plain))
    run(plain, torch.optim.Muon(plain.parameters(), lr=0.02, **settings))
    with mock.patch.object(_torch.optimizers, "orthogonalized", lambda *args: calls.append(1) or whole_step(*args)):
        run(model, optim.Muon(model.parameters(), lr=0.02, **settings))
    assert_same_weights(model, plain, rtol=0, atol=1e-7)
    dist.all_reduce(count := torch.tensor(len(calls), device=device))
    return count.item() / 3


def each_matrix_is_orthogonalized_once():
    assert muon_is_exact(yafsdp.shard) == 6
    assert muon_is_exact(functools.partial(yafsdp.shard, mesh=init_device_mesh("cpu", (2, 2))), nesterov=False) == 6
    assert muon_is_exact(functools.partial(yafsdp.shard, offload=True, placement=lambda _: Shard(1))) == 6
    assert muon_is_exact(functools.partial(yafsdp.shard, replicate=["0"]), adjust_lr_fn="match_rms_adamw") == 5 + 4
    with mock.patch.object(optim, "_ROUND_NUMEL", 1):
        assert muon_is_exact(yafsdp.shard) == 6


def under_tensor_parallelism():
    def prepare(model):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return yafsdp.shard(model, mesh=mesh["dp"])

    assert muon_is_exact(prepare, ((24, 16), (16, 24), (8, 8))) == 3


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.num_experts = count
        self.up, self.down = nn.Parameter(torch.randn(count, 9, 5)), nn.Parameter(torch.randn(count, 5, 9))

    def forward(self, tokens, chosen, weights):
        raise NotImplementedError


def each_expert_is_its_own_matrix():
    cuts = {}, {"placement": lambda _: Shard(2)}
    for count, layout in [*((3, one) for one in cuts), (6, {"expert_ranks": 2}), (4, {"expert_ranks": 4})]:
        torch.manual_seed(0)
        model = Experts(count)
        apart = [[nn.Parameter(one.detach().clone()) for one in stack] for stack in model.parameters()]
        ours = optim.Muon(yafsdp.shard(model, **layout).named_parameters(), lr=0.02)
        theirs = torch.optim.Muon([one for stack in apart for one in stack], lr=0.02)
        for _ in range(2):
            for parameter, stack in zip(model.parameters(), apart):
                gradient = torch.randn(parameter.shape)
                parameter.grad = distribute_tensor(
                    gradient, parameter.device_mesh, parameter.placements, src_data_rank=None
                )
                for one, own in zip(stack, gradient):
                    one.grad = own
            ours.step(), theirs.step()
        for parameter, stack in zip(model.parameters(), apart):
            torch.testing.assert_close(whole(parameter), torch.stack(stack), rtol=0, atol=1e-6)
    with pytest.raises(ValueError, match=r"not a \[3\]. Give that to AdamW"):
        optim.Muon([nn.Parameter(torch.ones(3))])


def test_muon():
    run_cases(4, each_matrix_is_orthogonalized_once, under_tensor_parallelism, each_expert_is_its_own_matrix)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 9000), st.integers(1, 9000)), min_size=1, max_size=40), st.integers(1, 9))
def test_rounds_are_balanced_and_bounded(shapes, ranks):
    given = [optim._Matrix(torch.empty(shape, device="meta"), {"ns_steps": 5}) for shape in shapes]
    rounds = list(optim._rounds(given, ranks))
    assert sorted(id(one) for shares in rounds for share in shares for one in share) == sorted(map(id, given))
    for shares in rounds:
        loads = [sum(one.work for one in share) for share in shares]
        assert max(loads) - min(loads) <= max(one.work for share in shares for one in share)
        assert all(
            len(share) < 2 or sum(one.parameter.numel() for one in share) <= optim._ROUND_NUMEL for share in shares
        )


def eight_bit_adamw():
    from torchao.optim import AdamW8bit

    # Shards that hold whole blocks; that do on some ranks only; and that are empty on one.
    shapes = (96, 128), (100, 128), (2, 16)
    plain, model, start = matrices(*shapes), yafsdp.shard(matrices(*shapes)), matrices(*shapes)
    run(plain, torch.optim.AdamW(plain.parameters(), lr=0.01))
    run(model, optimizer := AdamW8bit(model.parameters(), lr=0.01))
    for ours, expected, first in zip(model.parameters(), plain.parameters(), start.parameters()):
        assert (whole(ours) - expected).norm() < 0.05 * (expected - first).norm()
    assert optimizer.state[model[0].weight]["exp_avg"].to_local().codes.itemsize == 1


def the_plan_counts_the_state_that_is_kept():
    import torchao.optim as ao

    for kind in (ao.AdamW8bit, ao.AdamW4bit, ao.AdamWFp8, torch.optim.AdamW, optim.Muon):
        gc.collect()
        model = yafsdp.shard(matrices((96, 256), (2, 16)))
        runtime, optimizer = registry.mark_of(model).sharding.runtime, kind(model.parameters(), lr=0.01)
        before = live_holdings(runtime).stored
        with torch.compiler.set_stance("force_eager"):
            run(model, optimizer, steps=1)
        # Each has a table of its codes too.
        assert before == pytest.approx(live_holdings(runtime).stored, abs=2200), kind
        del model, optimizer


def bitsandbytes_names_the_remedy():
    import bitsandbytes

    model = yafsdp.shard(matrices((8, 8)))
    with pytest.raises(yafsdp.ShardingError, match=r"AdamW8bit cannot step shards.*torchao"):
        run(model, bitsandbytes.optim.AdamW8bit(model.parameters()))
    plain, model = matrices((8, 8)), yafsdp.shard(matrices((8, 8)), replicate=["0"])
    assert_same_weights(*(run(one, bitsandbytes.optim.AdamW8bit(one.parameters())) for one in (model, plain)))


@pytest.mark.long
@pytest.mark.extras
@pytest.mark.inductor
def test_eight_bit_optimizers_on_three_ranks():
    pytest.importorskip("torchao")
    pytest.importorskip("bitsandbytes")
    run_cases(3, the_plan_counts_the_state_that_is_kept, eight_bit_adamw, bitsandbytes_names_the_remedy, timeout=400)
