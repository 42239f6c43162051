"""A large embedding exchanges rows, and trains like one process's whatever else goes on."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import yafsdp_compile as yafsdp
from tests.harness import (
    Block,
    Traffic,
    assert_matches,
    compiled,
    device,
    new_mesh,
    run_cases,
    start_collectives_on_time,
)
from tests.scenarios.test_loops import by_blocks, no_sync
from yafsdp_compile.collectives import embedding_rows
from yafsdp_compile.passes import default_passes, write_gradients_in_place

ROWS, WIDTH = 30_000, 32
WAYS = compiled, by_blocks


class Decoder(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH, padding_idx=7)
        self.layers = nn.ModuleList(Block(WIDTH) for _ in range(depth))

    def forward(self, ids, skips=False):
        x = torch.ones(*ids.shape, WIDTH, device=ids.device) if skips else self.table(ids)
        for layer in self.layers:
            x = layer(x)
        return x


def tokens(rank, step, length=5):
    """Ranks share some, repeat some, and have the padding and the last row among them."""
    ids = torch.randint(ROWS, (2, length), generator=torch.Generator().manual_seed(100 * rank + step))
    ids[0, :3], ids[1, :1] = torch.tensor([7, ROWS - 1, 0])[:length], 0
    return ids.to(device())


def step(model, rank, number, length=5, **arguments):
    loss = model(tokens(rank, number, length), **arguments).float().square().sum() / 50
    loss.backward()
    return loss


def only_rows_travel():
    traffic = Traffic()
    for prepare in (compiled, functools.partial(compiled, options={"share_blocks": False}), by_blocks):
        model = assert_matches(lambda: Decoder(3), step, prepare)
        assert next(model.parameters()).placements == (Shard(1),)
    assert 0 < max(traffic.gathers + traffic.reduces) < ROWS * WIDTH


def ranks_have_different_lengths():
    for prepare in WAYS:
        assert_matches(Decoder, lambda model, rank, number: step(model, rank, number, 3 + 2 * rank + number), prepare)
    assert_matches(Decoder, lambda model, rank, number: step(model, rank, number, rank * number), by_blocks)


def with_accumulation():
    def accumulate(model, rank, number):
        with no_sync(model):
            step(model, rank, number + 50)
        return step(model, rank, number)

    for prepare in WAYS:
        assert_matches(Decoder, accumulate, prepare)


def frozen():
    def build():
        model = Decoder()
        model.table.requires_grad_(False)
        return model

    assert_matches(build, step)


def with_a_pass_that_leaves_a_whole_gradient():
    passes = [one for one in default_passes() if one is not write_gradients_in_place]
    assert_matches(Decoder, step, functools.partial(compiled, options={"passes": passes}))


def with_a_penalty_on_the_whole_table():
    class Penalized(Decoder):
        def forward(self, ids):
            return super().forward(ids) + self.table.weight[:9].mean()

    for prepare in WAYS:
        assert_matches(Penalized, step, prepare)


def a_rank_skips_the_table_by_surprise():
    def skipping(model, rank, number):
        return step(model, rank, number, skips=(rank, number) == (1, 3))

    for prepare in WAYS:
        assert_matches(Decoder, skipping, prepare, steps=5)


def ranks_evaluate_unequally_often():
    torch.manual_seed(0)
    model = yafsdp.shard(Decoder(), mesh=new_mesh())
    torch.manual_seed(0)
    reference, call = Decoder(), compiled(model)
    with torch.no_grad(), yafsdp.uneven(model):
        for number in range(3 + 2 * dist.get_rank()):
            ids = tokens(dist.get_rank(), number)
            torch.testing.assert_close(call(ids), reference(ids))


def test_on_two_ranks():
    cases = only_rows_travel, ranks_have_different_lengths, with_accumulation, frozen
    run_cases(2, *cases, with_a_pass_that_leaves_a_whole_gradient, with_a_penalty_on_the_whole_table)


def test_ranks_that_part_ways():
    run_cases(2, a_rank_skips_the_table_by_surprise, ranks_evaluate_unequally_often, setup=start_collectives_on_time)


def with_replicas():
    assert_matches(Decoder, step, lambda model: compiled(yafsdp.shard(model, mesh=init_device_mesh(device(), (2, 2)))))


def rows_are_exchanged():
    with mock.patch.object(embedding_rows, "_exchange", wraps=embedding_rows._exchange) as exchange:
        assert_matches(Decoder, step)
    assert exchange.call_count == 2 * 3


@pytest.mark.long
def test_rows_travel_on_gpus():
    run_cases(2, rows_are_exchanged, device="cuda")


@pytest.mark.long
def test_on_gpus():
    run_cases(2, ranks_have_different_lengths, with_accumulation, a_rank_skips_the_table_by_surprise, device="cuda")
    run_cases(4, with_replicas, device="cuda")


def autocast_changes_no_number(inductor):
    """Each rank's gradient is one process's, to the bit, and so is the mean of two."""
    torch.manual_seed(0)
    reference = Decoder()
    ways = [functools.partial(compiled, inductor=inductor, options={"passes": default_passes()})]
    for prepare in ways + [yafsdp.shard] * (not inductor):
        model, traffic = prepare(copy.deepcopy(reference)), Traffic()
        reference.zero_grad()
        for each, rank in ((model, dist.get_rank()), (reference, 0), (reference, 1)):
            with torch.autocast("cpu", torch.bfloat16):
                loss = each(tokens(rank, 0)).square().sum()
            (loss if each is model else loss / 2).backward()
        tolerance = {"rtol": 0.02, "atol": 0.05} if inductor else {"rtol": 1e-6, "atol": 1e-6}
        actual = [parameter.grad.full_tensor() for parameter in model.parameters()]
        torch.testing.assert_close(actual, [parameter.grad for parameter in reference.parameters()], **tolerance)
        matrices = sum(parameter.nbytes for parameter in reference.layers.parameters())
        assert sum(traffic.reduces) < 0.6 * matrices and sum(traffic.gathers) < 1.2 * matrices


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.inductor)])
def test_under_autocast(inductor):
    run_cases(2, functools.partial(autocast_changes_no_number, inductor))
