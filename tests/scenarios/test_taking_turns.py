"""Ranks that call different modules serve each other, with the result of DDP's `find_unused_parameters`."""

import copy
import functools
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import (
    Block,
    Stack,
    Traffic,
    assert_matches,
    assert_same_weights,
    batch,
    compiled,
    new_mesh,
    plain_step,
    run_cases,
    start_collectives_on_time,
)
from tests.scenarios.test_loops import by_blocks, is_sharded, no_sync
from yafsdp_compile.agreement.turns import choose_rank
from yafsdp_compile.collectives.transport import Transport

WAYS = compiled, by_blocks, yafsdp.shard


class Routed(Stack):
    """It runs the layers that it is told to."""

    def __init__(self, call=Block.__call__):
        super().__init__(depth=4)
        self.call = call

    def forward(self, x, route):
        x = self.first(x)
        for number in route:
            x = self.call(self.layers[number], x)
        return self.head(x)


def following(*routes):
    """`routes[step]` has a route for each rank. Ranks wait for each other between forward and backward."""

    def step(model, rank, number):
        choices = routes[number % len(routes)]
        loss = model(batch(rank, number), choices[rank % len(choices)]).square().mean()
        if is_sharded(model):
            dist.barrier()
        loss.backward()
        return loss

    return step


ALL, EXPERTS, NO_TOWER = [(0, 1, 2)], [(0, 2), (1, 2), ()], [(0, 1, 2), (1, 2)]


def other_experts_from_the_first_call():
    for prepare in WAYS:
        model = assert_matches(Routed, following(EXPERTS), prepare)
        assert model.layers[3].up.weight.grad is None


def a_missing_tower_by_surprise():
    for prepare in WAYS:
        assert_matches(Routed, following(ALL, ALL, ALL, NO_TOWER, ALL, [(2, 1), (1, 2, 2)]), prepare, steps=7)


def with_accumulation():
    routes = following(ALL, ALL, ALL, ALL, ALL, ALL, NO_TOWER, ALL, ALL, EXPERTS, [(3,), (0,)], [(1,)])

    def step(model, rank, number):
        with no_sync(model):
            routes(model, rank, 2 * number)
        return routes(model, rank, 2 * number + 1)

    assert_matches(Routed, step, by_blocks, steps=6)
    # Here the ranks part while they trust the order, in a backward that sends nothing.
    routes = following(ALL, ALL, ALL, ALL, ALL, ALL, ALL, NO_TOWER)
    assert_matches(Routed, step, by_blocks, steps=4, set_to_none=False)


def with_checkpointing():
    for reentrant in (False, True):
        build = functools.partial(Routed, functools.partial(checkpoint, use_reentrant=reentrant))
        assert_matches(build, following(ALL, ALL, ALL, NO_TOWER, EXPERTS), by_blocks, steps=5)


def with_an_optimizer_in_backward():
    """Each hook must run once, after every rank has added its share."""

    def update(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    torch.manual_seed(0)
    model, step = Routed(), following(ALL, ALL, ALL, NO_TOWER, EXPERTS)
    reference = copy.deepcopy(model)
    for parameter in by_blocks(model).parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for number in range(5):
        step(model, dist.get_rank(), number)
        for rank in range(dist.get_world_size()):
            step(reference, rank, number)
        for parameter in reference.parameters():
            if parameter.grad is not None:
                parameter.grad /= dist.get_world_size()
                update(parameter)
        assert_same_weights(model, reference)


def with_replicas_and_secondary_shards():
    mesh = init_device_mesh("cpu", (2, 2))
    for settings in ({"mesh": mesh}, {"secondary_ranks": 2}):
        step = following(ALL, ALL, ALL, NO_TOWER, EXPERTS)
        assert_matches(Routed, step, lambda model: by_blocks(yafsdp.shard(model, **settings)), steps=5)  # noqa: B023


def a_tower_that_is_called_apart():
    def step(model, rank, number):
        x = batch(rank, number)
        loss = model(model.layers[3](x) if rank == number % 2 else x, (0,))
        loss = (model.layers[2](loss.repeat(1, 2)) if rank else loss).square().mean()
        loss.backward()
        return loss

    assert_matches(Routed, step, by_blocks, steps=4)


def uneven_evaluation():
    def step(model, rank, number):
        with torch.no_grad():
            outputs = [model(batch(rank, 9, micro=micro)) for micro in range(1 + 3 * rank)]
        return plain_step(model, rank, number) + sum(outputs).sum()

    for prepare in WAYS:
        assert_matches(step=step, prepare=prepare)


def ranks_that_know_the_order_serve_only_what_one_skips():
    traffic, counts = Traffic(), []

    def step(model, rank, number):
        traffic.clear()
        loss = following(ALL, [(1, 2), (0, 1, 2)])(model, rank, number)
        counts.extend([len(traffic.reduces)] * is_sharded(model))
        return loss

    assert_matches(Routed, step, by_blocks, steps=2)
    assert counts[0] == counts[1]


class SetsItselfUp(Block):
    ready = False

    def forward(self, x):
        if not self.ready:
            with threading.Lock():
                self.ready = True
        return super().forward(x)


class BreaksOnce(Stack):
    def __init__(self):
        super().__init__()
        self.inner = SetsItselfUp()

    def forward(self, x):
        return self.head(self.inner(self.first(x)))


def graphs_that_are_cut_differently_agree_and_are_traced_again():
    turns = []

    def step(model, rank, number):
        with mock.patch("yafsdp_compile.agreement.turns.choose_rank", wraps=choose_rank) as choose:
            loss = model(batch(rank, number, 3 if rank and number else 4)).square().mean()
            loss.backward()
        turns.extend([choose.called] * is_sharded(model))
        return loss

    assert_matches(BreaksOnce, step, steps=4)
    assert turns == [False, True, False, False]


class TwoHeads(Stack):
    def forward(self, x):
        x = self.first(x)
        return self.layers[0](x), self.layers[1](x), self.head(x)


def ranks_use_different_outputs():
    def step(model, rank, number):
        loss = model(batch(rank, number))[rank % 2 if number > 2 else 0].square().mean()
        loss.backward()
        return loss

    for prepare in WAYS:
        assert_matches(TwoHeads, step, prepare, steps=5)


class Branches(Stack):
    def forward(self, x):
        return self.layers[0](x), self.layers[1](x)


def one_ranks_backward_goes_on_after_the_usual_end():
    def step(model, rank, number):
        first, second = model(batch(rank, number))
        loss = (second + first if rank and number == 4 else second).square().mean()
        loss.backward()
        return loss

    assert_matches(Branches, step, by_blocks, steps=6)


def inside_a_compiled_function():
    def step(model, rank, number):
        forward = compiled(lambda x, route: model(x, route)) if is_sharded(model) else model
        loss = forward(batch(rank, number), EXPERTS[rank]).square().mean()
        if is_sharded(model):
            dist.barrier()
        loss.backward()
        return loss

    assert_matches(Routed, step, yafsdp.shard, steps=2)


GROUPS = {
    "routes": [other_experts_from_the_first_call, a_missing_tower_by_surprise, inside_a_compiled_function],
    "features": [with_accumulation, with_checkpointing, with_an_optimizer_in_backward],
    "outside forward": [a_tower_that_is_called_apart, uneven_evaluation, ranks_use_different_outputs],
    "order": [
        ranks_that_know_the_order_serve_only_what_one_skips,
        graphs_that_are_cut_differently_agree_and_are_traced_again,
        one_ranks_backward_goes_on_after_the_usual_end,
    ],
}


@pytest.mark.long
@pytest.mark.parametrize("group", GROUPS)
def test_matches_one_process(group):
    run_cases(2, *GROUPS[group], setup=start_collectives_on_time)


@pytest.mark.slow
def test_on_four_ranks():
    run_cases(
        4,
        other_experts_from_the_first_call,
        with_replicas_and_secondary_shards,
        with_accumulation,
        setup=start_collectives_on_time,
        timeout=90,
    )


def a_rank_that_serves_sends_from_the_same_kind_of_memory():
    """The other sends its sum over microbatches from outside the arena. The emulated NCCL stops at such a mix."""
    routes = following(ALL, NO_TOWER)

    def step(model, rank, number):
        with no_sync(model):
            routes(model, rank, 2 * number)
        return routes(model, rank, 2 * number + 1)

    choose = Transport.choose
    with mock.patch.object(Transport, "choose", lambda *args: replace(choose(*args), packed_bytes=0)):
        assert_matches(Routed, step, lambda model: by_blocks(yafsdp.shard(model, mesh=new_mesh())))


@pytest.mark.long
def test_on_gpus():
    cases = a_missing_tower_by_surprise, with_accumulation, a_rank_that_serves_sends_from_the_same_kind_of_memory
    run_cases(2, *cases, device="cuda")
