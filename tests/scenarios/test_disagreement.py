"""Ranks that part ways get an error that names the parameters, and the recipes of docs/training.md work."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import Block, Stack, Traffic, assert_matches, batch, compiled, plain_step, run_cases
from yafsdp_compile.testing import RankFailure, run_ranks


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([Block(), Block()])

    def forward(self, x, choice):
        if isinstance(choice, int):
            return self.experts[choice](x)
        return sum(expert(x) * (choice == number) for number, expert in enumerate(self.experts))


def different_experts_of_one_size():
    traffic = Traffic()
    for prepare in (compiled, yafsdp.shard):
        model = prepare(Experts())
        traffic.clear()
        with pytest.raises(yafsdp.RankMismatchError, match=r"(?s)rank 0: experts\.0\.norm.*rank 1: experts\.1\.norm"):
            model(batch(0, 0), dist.get_rank())
        assert not traffic.gathers


def masking_makes_experts_work():
    def step(model, rank, number):
        loss = model(batch(rank, number), torch.tensor(rank)).square().mean()
        loss.backward()
        return loss

    assert_matches(Experts, step)


class Tower(Stack):
    def forward(self, x, image):
        return self.head(self.first(x) + (0 if image is None else image[0] * self.layers[0](image[1])))


def only_rank_0_calls_a_tower_and_then_both_do():
    def step(model, rank, number):
        x = batch(rank, number)
        if hasattr(model, "_orig_mod") and number == 1:
            with pytest.raises(yafsdp.RankMismatchError, match=r"rank 0: layers\.0\.norm\.weight"):
                model(x, None if rank else (torch.tensor(1.0), x))
        loss = model(x, (torch.tensor(0.0 if rank else 1.0), x)).square().mean()
        loss.backward()
        return loss

    assert_matches(Tower, step)


def ranks_evaluate_3_and_4_batches():
    def evaluate(model):
        with torch.no_grad():
            return [model(batch(dist.get_rank(), number)) for number in range(3 + dist.get_rank())]

    def evaluate_whole(model):
        if not hasattr(model, "_orig_mod"):
            return evaluate(model)
        with yafsdp.unsharded(model):
            return evaluate(model)

    model = assert_matches(between=evaluate_whole)
    with pytest.raises(yafsdp.RankMismatchError, match=r"(?s)\.weight.*unsharded\(model\)"):
        evaluate(model)
        plain_step(model, dist.get_rank(), 0)


def one_rank_skips_its_backward():
    model = compiled(Stack())
    loss = model(batch(0, 0)).sum()
    with pytest.raises(yafsdp.RankMismatchError, match=r"(?s)rank 0: backward.*rank 1: forward.*head\.weight"):
        model(batch(0, 1)) if dist.get_rank() else loss.backward()


def different_models():
    model = Stack(2 + dist.get_rank())
    with pytest.raises(yafsdp.RankMismatchError, match=r"rank 1: layers\.2\.norm\.weight"):
        yafsdp.shard(model)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def different_options():
    model = compiled(Stack(), options={"transport": ("p2p", "collective")[dist.get_rank()]})
    with pytest.raises(yafsdp.RankMismatchError, match=r"(?s)transport=p2p.*transport=collective"):
        model(batch(0, 0))


def the_check_can_be_turned_off():
    assert_matches(prepare=lambda model: compiled(model, options={"check_ranks": False}))


def test_branches():
    cases = different_experts_of_one_size, masking_makes_experts_work, only_rank_0_calls_a_tower_and_then_both_do
    run_cases(2, *cases)


def test_numbers_of_calls():
    run_cases(2, ranks_evaluate_3_and_4_batches, one_rank_skips_its_backward)


def test_settings():
    run_cases(2, different_models, different_options, the_check_can_be_turned_off)


def dies(where):
    model = compiled(Stack())
    plain_step(model, dist.get_rank(), 0)
    if dist.get_rank() == 1:
        if where == "between steps":
            os._exit(1)
        yafsdp.runtime.transport.Direct.start = lambda self: os._exit(1)
    plain_step(model, dist.get_rank(), 1)


@pytest.mark.parametrize("where", ["between steps", "in backward"])
def test_a_dead_rank_fails_the_others_with_the_name_of_the_bucket(where):
    with pytest.raises(RankFailure, match=r"Rank 0 failed in \w+ of the bucket \[[^\]]*(weight|bias)"):
        run_ranks(dies, 2, where)
