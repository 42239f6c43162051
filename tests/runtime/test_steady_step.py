"""Writes to weights in a steady step, on a GPU. tests/hollow has what such a step costs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import yafsdp_compile as yafsdp
from tests.harness import assert_matches, new_mesh, plain_step, run_cases
from tests.scenarios.test_across_graphs import Wayward, change_on_rank_0
from tests.scenarios.test_loops import by_blocks
from yafsdp_compile.distributed.streams import HostFlags
from yafsdp_compile.passes import default_passes


def writes_in_every_forward_are_learnt():
    def step(model, rank, number):
        model.whim = change_on_rank_0(model, rank)
        return plain_step(model, rank, number)

    assert_matches(Wayward, step, lambda model: by_blocks(yafsdp.shard(model, mesh=new_mesh())), steps=5)


def a_write_by_surprise_is_refused_before_the_optimizer_steps():
    model = assert_matches(Wayward, prepare=lambda model: by_blocks(yafsdp.shard(model, mesh=new_mesh())))
    model.whim = lambda weight: weight.mul_(0.5)
    # The device's answers are still on their way when backward ends.
    with mock.patch.object(HostFlags, "has_arrived", lambda flags: False):
        plain_step(model, dist.get_rank(), 0)
    before = model.head.weight.to_local().clone()
    with pytest.raises(yafsdp.ShardingError, match=r"layers\.2\..*changed through `.data`"):
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(model.head.weight.to_local(), before)


def a_budget_keeps_weights_across_microbatches():
    def step(model, rank, number):
        plain_step(model, rank, number + 10)
        return plain_step(model, rank, number)

    def prepare(model):
        return by_blocks(yafsdp.shard(model, mesh=new_mesh()), passes=default_passes(), memory_budget="1MiB")

    assert_matches(Wayward, step, prepare, steps=4)


@pytest.mark.long
def test_writes_that_only_the_device_sees():
    cases = writes_in_every_forward_are_learnt, a_write_by_surprise_is_refused_before_the_optimizer_steps
    run_cases(2, *cases, a_budget_keeps_weights_across_microbatches, device="cuda")
