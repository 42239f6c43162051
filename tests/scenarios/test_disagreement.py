"""Ranks that cannot go on together get an error that names the parameters, or a word while they wait."""

import contextlib
import os
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import Stack, assert_matches, batch, compiled, plain_step, run_cases
from yafsdp_compile.collectives import transport
from yafsdp_compile.distributed import watchdog
from yafsdp_compile.testing import RankFailure, run_ranks


def evaluation_on_one_rank_in_the_whole_model():
    def evaluate(model):
        with torch.no_grad():
            return [model(batch(dist.get_rank(), number)) for number in range(3 * dist.get_rank())]

    def evaluate_whole(model):
        if not hasattr(model, "_orig_mod"):
            return evaluate(model)
        with yafsdp.unsharded(model):
            outputs = evaluate(model)
            dist.barrier()
            return outputs

    assert_matches(between=evaluate_whole)


def one_rank_changes_weights_that_another_still_reads():
    model = compiled(yafsdp.shard(Stack()))
    with torch.no_grad():
        model(batch(0, 0))
        if dist.get_rank() == 0:
            model.head.weight.data.mul_(2)
        with pytest.raises(yafsdp.RankMismatchError, match=r"(?s)changes to parameters.*rank 0: 1.*rank 1: 0"):
            model.layers[dist.get_rank()](batch(0, 0))


def only_one_rank_is_inside_no_sync():
    model = compiled(yafsdp.shard(Stack()))
    context = yafsdp.no_sync(model) if dist.get_rank() else contextlib.nullcontext()
    with context, pytest.raises(yafsdp.RankMismatchError, match=r"(?s)inside no_sync.*rank 0: False"):
        plain_step(model, dist.get_rank(), 0)


def autograd_grad_of_weights_that_one_rank_skipped():
    model = yafsdp.shard(Stack())
    loss = model.head(model.layers[dist.get_rank()](batch(0, 0))).sum()
    with pytest.raises(yafsdp.RankMismatchError, match="plain backward"):
        torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def a_slow_rank_is_reported():
    model = yafsdp.shard(Stack())
    with mock.patch.object(watchdog.log, "warning") as warning:
        time.sleep(1 - dist.get_rank())
        model(batch(0, 0))
    if dist.get_rank() == 1:
        message, *values = warning.call_args.args
        assert re.search(r"rank 1 has waited.*first\.weight.*collective of your own", message % tuple(values))


def a_rank_that_another_waits_for_in_a_barrier_is_told():
    model = yafsdp.shard(Stack())
    with torch.no_grad():
        with yafsdp.uneven(model):
            [model(batch(0, 0)) for _ in range(1 + dist.get_rank())]
        for work in (lambda: model.head.weight.median(), lambda: model(batch(0, 0))):
            if dist.get_rank() == 1:
                with pytest.raises(yafsdp.RankMismatchError, match=r"waits for rank 1 in barrier\(\).*uneven"):
                    work()
            dist.barrier()


def impatient():
    watchdog.PATIENCE_SECONDS = watchdog._SECONDS = 0.2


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


def test_ranks_that_cannot_take_turns():
    run_cases(
        2,
        evaluation_on_one_rank_in_the_whole_model,
        one_rank_skips_its_backward,
        one_rank_changes_weights_that_another_still_reads,
        only_one_rank_is_inside_no_sync,
        autograd_grad_of_weights_that_one_rank_skipped,
    )


def test_a_long_wait():
    assert 2 * watchdog.PATIENCE_SECONDS < 60
    run_cases(
        2, a_slow_rank_is_reported, a_rank_that_another_waits_for_in_a_barrier_is_told, setup=impatient, timeout=60
    )


def test_settings():
    run_cases(2, different_models, different_options, the_check_can_be_turned_off)


def dies(where):
    model = compiled(Stack())
    plain_step(model, dist.get_rank(), 0)
    if dist.get_rank() == 1:
        if where == "between steps":
            os._exit(1)
        transport.Direct.start = lambda self: os._exit(1)
    plain_step(model, dist.get_rank(), 1)


@pytest.mark.parametrize("where", ["between steps", "in backward"])
def test_a_dead_rank_fails_the_others_with_the_name_of_the_bucket(where):
    with pytest.raises(RankFailure, match=r"Rank 0 failed in \w+ of the bucket \[[^\]]*(weight|bias)"):
        run_ranks(dies, 2, where)
