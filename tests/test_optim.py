"""Optimizers that need whole matrices or blocks."""

import copy
import functools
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


def test_muon():
    run_cases(4, each_matrix_is_orthogonalized_once, under_tensor_parallelism)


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
    run_cases(3, eight_bit_adamw, bitsandbytes_names_the_remedy, timeout=400)
