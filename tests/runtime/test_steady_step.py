"""What a step costs the host once its order is known, counted on the paths that a GPU takes."""

import collections
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import yafsdp_compile as yafsdp
from tests.harness import Traffic, assert_matches, compile_blocks, compiled, new_mesh, plain_step, run_cases
from tests.runtime.queued import as_on_a_gpu, needs_all_to_all
from tests.scenarios.test_across_graphs import Wayward, change_on_rank_0
from tests.scenarios.test_loops import by_blocks, is_sharded
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.passes import default_passes
from yafsdp_compile.runtime import agreement

pytestmark = needs_all_to_all


def steady_step(layers, blocks):
    """Counts the waits, the ranks' meetings, the collectives and the operators of a fourth step."""
    torch.compiler.reset()
    model = Llama(LlamaShape(width=16, layers=layers, heads=2, mlp=32, vocabulary=64))
    yafsdp.shard(model, mesh=new_mesh(), param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    compile_blocks(model.layers if blocks else [], passes=default_passes())
    call = model if blocks else compiled(model, options={"passes": default_passes()})
    optimizer, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.arange(8)[None]
    for _ in range(3):
        call(tokens).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    waits, traffic = as_on_a_gpu(), Traffic()
    waits.clear()
    meetings = mock.patch.object(agreement, "_maximum", wraps=agreement._maximum)
    with meetings as met, torch.profiler.profile() as profile:
        call(tokens).sum().backward()
    counts = collections.Counter(event.name for event in profile.events())
    counts.update(waits=len(waits), meetings=met.call_count, gathers=len(traffic.gathers), reduces=len(traffic.reduces))
    optimizer.step()
    return counts


def the_host_waits_for_nothing_and_work_goes_by_the_bucket():
    whole, shallow, deep = steady_step(2, False), steady_step(2, True), steady_step(6, True)
    for counts in (whole, shallow, deep):
        assert counts["waits"] == counts["aten::_local_scalar_dense"] == counts["aten::equal"] == 0, counts
    assert (whole["meetings"], shallow["meetings"], deep["meetings"]) == (2, 4, 4)
    more = deep - shallow
    assert more["reduces"] == 4 and 4 <= more["gathers"] <= 8
    # For each block: a cast in forward and at most one in backward, a comparison, and the gradients of two norms.
    assert more["aten::_foreach_copy_"] <= 4 * 5 and more["aten::any"] == 4


def writes_in_every_forward_are_learnt():
    def step(model, rank, number):
        model.whim = change_on_rank_0(model, rank)
        return plain_step(model, rank, number)

    assert_matches(Wayward, step, lambda model: by_blocks(yafsdp.shard(model, mesh=new_mesh())), steps=5)


def a_write_by_surprise_is_refused_before_the_optimizer_steps():
    model = assert_matches(Wayward, prepare=lambda model: by_blocks(yafsdp.shard(model, mesh=new_mesh())))
    model.whim = lambda weight: weight.mul_(0.5)
    plain_step(model, dist.get_rank(), 0)
    before = model.head.weight.to_local().clone()
    with pytest.raises(yafsdp.ShardingError, match=r"layers\.2\..*changed through `.data`"):
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(model.head.weight.to_local(), before)


def weights_that_a_budget_keeps_cost_one_wait():
    waits = as_on_a_gpu()

    def step(model, rank, number):
        plain_step(model, rank, number + 10)
        waits.clear()
        loss = plain_step(model, rank, number)
        assert len(waits) == 1 or not is_sharded(model) or number < 2
        return loss

    def prepare(model):
        return by_blocks(yafsdp.shard(model, mesh=new_mesh()), passes=default_passes(), memory_budget="1MiB")

    assert_matches(Wayward, step, prepare, steps=4)


def test_a_steady_step():
    run_cases(2, the_host_waits_for_nothing_and_work_goes_by_the_bucket, setup=as_on_a_gpu)


def test_writes_that_only_the_device_sees():
    cases = writes_in_every_forward_are_learnt, a_write_by_surprise_is_refused_before_the_optimizer_steps
    run_cases(2, *cases, weights_that_a_budget_keeps_cost_one_wait, setup=as_on_a_gpu)
