"""Block by block, once the order of graphs is known and ranks meet only at the ends of forward and backward."""

import functools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, Hostile, Stack, Traffic, assert_matches, batch, compile_blocks, plain_step, run_cases
from tests.scenarios.test_loops import by_blocks, is_sharded
from yafsdp_compile.passes import default_passes, schedule


class Wayward(Stack):
    whim = None

    def __init__(self):
        super().__init__(depth=4)

    def forward(self, x):
        x = self.first(x).detach() if self.whim == "tail" else self.first(x)
        x.requires_grad_()
        for number, layer in enumerate(self.layers):
            whim = self.whim if number == 2 else None
            if callable(whim):
                whim(next(layer.down.parameters()).data)
            if whim != "forward":
                x = (x + (layer(x).detach() if whim == "backward" else layer(x))) / 2
        return self.head(x)


def on_time(case):
    """Collectives that are put off until their wait need ranks to wait in one order, which these do not."""
    return functools.wraps(case)(mock.patch.object(Hostile, "is_late", lambda: False)(case))


def one_rank_skips_a_block():
    # The second step after any start is checked call by call, and later ones are trusted.
    whims = {1: "forward", 4: "forward", 5: "tail", 9: "backward", 15: "tail"}

    def step(model, rank, number):
        model.whim = whims.get(number) if rank == 1 else None
        return plain_step(model, rank, number)

    assert_matches(Wayward, step, by_blocks, steps=17, rtol=1e-3, atol=1e-4)


def all_ranks_change_their_path_alike():
    whims = {3: "forward", 7: "backward", 8: "forward", 16: "tail"}

    def step(model, rank, number):
        model.whim = whims.get(number)
        return plain_step(model, rank, number)

    assert_matches(Wayward, step, by_blocks, steps=18, rtol=1e-3, atol=1e-4)


def change_on_rank_0(model, rank):
    def change(weight):
        if rank == 0 or not is_sharded(model):
            (weight.to_local() if is_sharded(model) else weight)[0] = 0.5

    return change


def one_shard_changes_after_its_prefetch_from_the_start():
    def step(model, rank, number):
        model.whim = change_on_rank_0(model, rank) if number else None
        return plain_step(model, rank, number)

    assert_matches(Wayward, step, by_blocks, steps=6)


def all_shards_change_after_their_prefetch_by_surprise():
    def step(model, rank, number):
        model.whim = (lambda weight: weight.mul_(0.5)) if number == 4 and (is_sharded(model) or rank == 0) else None
        return plain_step(model, rank, number)

    assert_matches(Wayward, step, by_blocks, steps=7)


@on_time
def one_shard_changes_after_its_prefetch_by_surprise():
    model = assert_matches(Wayward, prepare=by_blocks)
    model.whim = change_on_rank_0(model, dist.get_rank())
    with pytest.raises(yafsdp.RankMismatchError, match=r"(?s)changed after it was gathered.*rank 0: layers\.2\."):
        model(batch(0, 0))


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_other_paths(ranks):
    run_cases(ranks, one_rank_skips_a_block, all_ranks_change_their_path_alike)


def test_writes_in_forward():
    run_cases(
        2,
        one_shard_changes_after_its_prefetch_from_the_start,
        all_shards_change_after_their_prefetch_by_surprise,
        one_shard_changes_after_its_prefetch_by_surprise,
    )


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.eye(WIDTH) for _ in range(4))

    def forward(self, x):
        for weight in self.weights:
            x = x @ weight
        return x


def order_of_collectives():
    unpooled = functools.partial(schedule, bucket_bytes=1, pool=False)
    model = yafsdp.shard(nn.Sequential(*(Products() for _ in range(4))))
    compile_blocks(model, passes=[unpooled if step is schedule else step for step in default_passes()])
    traffic, optimizer = Traffic(), torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.step()
        traffic.clear()
        model(torch.ones(4, WIDTH, requires_grad=True)).sum().backward()
    order = "".join(f"{kind[0]}{nbytes // (4 * WIDTH**2)} " for kind, nbytes in traffic.order)
    # Backward finds the last blocks gathered, and fetches the others among its reduces.
    assert re.fullmatch(r"(g1 ){16}(r1 ){4,}(g1 r1 ){4,8}(r1 ){4}", order), order


def test_the_next_blocks_gathers_take_turns_with_reduces():
    run_cases(2, order_of_collectives)
