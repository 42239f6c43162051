"""A sample of the scenarios on GPUs, the branches that only they take, and proof that these tests can fail."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import (
    WIDTH,
    Stack,
    assert_matches,
    assert_same_weights,
    batch,
    compiled,
    new_mesh,
    plain_step,
    run_cases,
    sgd,
    whole,
)
from tests.scenarios import test_across_graphs, test_buffers, test_habits, test_loops, test_outside_calls
from tests.scenarios.test_buffers import MOVES, Centering
from yafsdp_compile import _torch
from yafsdp_compile.distributed.streams import Streams
from yafsdp_compile.integrations.seeds import share_random_state
from yafsdp_compile.sharding import registry
from yafsdp_compile.testing import RankFailure

pytestmark = pytest.mark.long


def statistics_follow_ddp():
    test_buffers.follows_ddp(lambda: test_buffers.normed().cuda())


def test_a_sample():
    cases = [
        test_loops.no_sync_with_parameters_used_early_late_or_never,
        test_loops.several_forwards_and_backwards,
        test_loops.first_call_in_inference_mode,
        test_loops.autograd_grad_leaves_grads_alone,
        test_loops.an_exception_leaves_the_next_step_correct,
        test_loops.weights_change_after_their_prefetch,
        test_loops.freezing_and_thawing_between_steps,
        test_habits.accumulating_with_inputs_or_a_penalty,
        test_across_graphs.one_rank_skips_a_block,
        test_outside_calls.a_mean_over_uneven_shards,
        statistics_follow_ddp,
    ]
    run_cases(2, *cases, device="cuda", timeout=500)


def a_buffer_that_was_taken_for_a_constant():
    model = yafsdp.shard(Centering(lambda *_: None, persistent=False).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(yafsdp.ShardingError, match=r"centre.*broadcast_buffers=True"):
        for number in range(6):
            model.write = MOVES[1] if number == 3 else lambda *_: None
            plain_step(model, dist.get_rank(), number)
            optimizer.step()
    assert number == 4


def a_write_to_a_gathered_weight():
    for write in (lambda w: w.copy_(w.flip(0)), lambda w: w.data.copy_(w.flip(1))):
        model = yafsdp.shard(test_habits.Writes(write, 256).cuda(), mesh=new_mesh())
        with torch.no_grad(), pytest.raises(yafsdp.ShardingError, match=r"writes to its parameter table|wrote to a"):
            model(batch(0, 0))
            torch.optim.SGD(model.parameters()).step()


def memory_that_one_rank_cannot_register():
    register = _torch.collectives.register_pool if dist.get_rank() else mock.Mock(side_effect=RuntimeError)
    with mock.patch.object(_torch.collectives, "register_pool", register):
        assert_matches(prepare=lambda model: compiled(yafsdp.shard(model, mesh=new_mesh())))


def random_values_differ_between_shards():
    torch.manual_seed(0)
    weight = yafsdp.shard(nn.Linear(51, 81).cuda()).weight
    values = whole(nn.init.normal_(weight)).detach()
    assert len(values.unique()) > 0.99 * values.numel() and 0.9 < values.std() < 1.1


def weights_are_drawn_on_any_stream():
    torch.manual_seed(0)
    reference, found = Stack().cuda(), {}
    weights = yafsdp.full_weights(yafsdp.shard(copy.deepcopy(reference)), bucket_bytes=4 * WIDTH**2)
    for _ in reference.state_dict():
        with torch.cuda.stream(torch.cuda.Stream()):
            name, tensor = next(weights)
            found[name] = tensor.cpu()
    assert next(weights, None) is None
    torch.testing.assert_close(found, reference.cpu().state_dict(), rtol=0, atol=0)


def a_run_with_dropout_resumes(folder):
    def start():
        torch.manual_seed(dist.get_rank())
        model = compiled(nn.Sequential(nn.Dropout(), Stack(1)).cuda())
        return model, torch.optim.AdamW(yafsdp.shard(model).parameters(), fused=True)

    def steps(model, optimizer, numbers):
        for number in numbers:
            plain_step(model, dist.get_rank(), number)
            optimizer.step()
            optimizer.zero_grad()
        return [whole(one).clone() for one in model.parameters()]

    steps(*(first := start()), [0, 1])
    yafsdp.save_checkpoint(folder, *first)
    expected = steps(*first, [2, 3])
    yafsdp.load_checkpoint(folder, *(second := start()))
    assert all(map(torch.equal, steps(*second, [2, 3]), expected))


class Drops(nn.Linear):
    def forward(self, x):
        y = super().forward(x)[:, None]
        ones = F.scaled_dot_product_attention(y, y, y)[:, 0] * 0 + 1
        return F.dropout(ones), F.dropout1d(ones.mT).mT


def a_context_group_draws_as_one_device():
    torch.manual_seed(dist.get_rank())
    share_random_state(2, torch.device("cuda"))
    model = compiled(yafsdp.shard(Drops(16, 16).cuda(), context_ranks=2))
    apart, shared = model(torch.ones(1, 22, 16, device="cuda"))
    assert not torch.equal(*apart.chunk(2, 1)) and torch.equal(*shared.chunk(2, 1)) and shared.std() > 0
    dist.all_gather_object(later := [None, None], torch.rand(3, device="cuda").tolist())
    assert later[0] == later[1]


def an_optimizers_state_follows_offloaded_shards():
    torch.manual_seed(0)
    models = [reference := Stack(1).cuda(), copy.deepcopy(reference)]
    optimizers = [sgd(one.parameters()) for one in models]
    for number in range(3):
        for model, optimizer in zip(models, optimizers):
            plain_step(model, 0, number)
            optimizer.step()
            optimizer.zero_grad()
        yafsdp.shard(models[1], offload=True)
    assert_same_weights(models[1], reference)


def reports_and_checks_leave_the_generator():
    model, x = nn.Sequential(nn.Dropout(), Stack(1)).cuda(), batch(0, 0)
    state = torch.cuda.get_rng_state()
    assert yafsdp.explain(model, x).step_seconds > 0
    yafsdp.verify(compiled(model), x)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    groups = registry.record_of(next(model.parameters())).groups
    before, taken = groups.free_bytes(), torch.empty(2**20, dtype=torch.uint8, device="cuda")
    assert before - groups.free_bytes() == taken.nbytes


def test_branches_of_their_own(tmp_path):
    cases = [
        a_buffer_that_was_taken_for_a_constant,
        a_write_to_a_gathered_weight,
        memory_that_one_rank_cannot_register,
        random_values_differ_between_shards,
        weights_are_drawn_on_any_stream,
        a_context_group_draws_as_one_device,
        an_optimizers_state_follows_offloaded_shards,
        reports_and_checks_leave_the_generator,
        functools.partial(a_run_with_dropout_resumes, tmp_path / "saved"),
    ]
    run_cases(2, *cases, device="cuda")


def without_the_wait_for_a_collective():
    def run(streams, job, after=None, usual=Streams.run):
        task = usual(streams, job, after)
        task.event = None
        return task

    with mock.patch.object(Streams, "run", run):
        assert_matches()


def without_the_division_of_a_sum():
    with mock.patch.object(torch, "div", lambda total, ranks, out: out.copy_(total)):
        assert_matches()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the emulated NCCL is sure to be late")
@pytest.mark.parametrize("case", [without_the_wait_for_a_collective, without_the_division_of_a_sum])
def test_a_fault_fails(case):
    with pytest.raises(RankFailure, match="are not close"):
        run_cases(2, case, device="cuda")
