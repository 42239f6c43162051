"""Block by block, once the order of graphs is known and ranks check in the background that they keep to it."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, Hostile, Stack, Traffic, assert_matches, compile_blocks, plain_step, run_cases
from tests.scenarios.test_loops import by_blocks, is_sharded
from yafsdp_compile.passes import default_passes, schedule


class Wayward(Stack):
    whim = None

    def __init__(self):
        super().__init__(depth=4)

    def forward(self, x):
        x = self.first(x)
        for number, layer in enumerate(self.layers):
            whim = self.whim if number == 2 else None
            if callable(whim):
                whim(next(layer.down.parameters()).data)
            if whim != "forward":
                x = (x + (layer(x).detach() if whim == "backward" else layer(x))) / 2
        return self.head(x)


def one_rank_skips_a_block_and_then_all_go_on():
    def step(model, rank, number):
        if is_sharded(model) and number in (2, 4):
            direction = "forward" if number == 2 else "backward"
            model.whim = direction if rank == 1 else None
            with pytest.raises(
                yafsdp.RankMismatchError, match=r"(?s)rank 0\S* ?2?: layers\.2\..*rank 1: layers\.[13]\."
            ):
                plain_step(model, rank, number)
            model.whim = None
            model.zero_grad()
        return plain_step(model, rank, number)

    # Collectives that are put off until their wait need ranks to wait in one order, which these do not.
    with mock.patch.object(Hostile, "is_late", lambda: False):
        assert_matches(Wayward, step, by_blocks, steps=6)


def one_shard_changes_after_its_prefetch():
    def step(model, rank, number):
        def change(weight):
            if rank == 0 or not is_sharded(model):
                (weight.to_local() if is_sharded(model) else weight)[0] = 0.5

        model.whim = change if number == 2 else None
        return plain_step(model, rank, number)

    assert_matches(Wayward, step, by_blocks, steps=4)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_surprises(ranks):
    run_cases(ranks, one_rank_skips_a_block_and_then_all_go_on, one_shard_changes_after_its_prefetch)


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
    # Forward fetches a block at once. Backward finds two blocks gathered, and fetches the others among its reduces.
    assert order == "g1 " * 4 + "g4 " * 3 + "r1 " * 4 + "g2 r1 r1 " * 4 + "r1 " * 4, order


def test_the_next_blocks_gathers_take_turns_with_reduces():
    run_cases(2, order_of_collectives)
