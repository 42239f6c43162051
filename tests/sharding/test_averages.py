"""Averages of the weights that are made before the model is sharded, against one process's."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim import swa_utils

import yafsdp_compile
from tests.harness import Stack, assert_same_weights, batch, compiled, plain_step, reference_step, run_cases, sgd


def torchs(**settings):
    def make(model):
        average = swa_utils.AveragedModel(model, **settings)
        return average.module, functools.partial(average.update_parameters, model)

    return make


def by_hand(update):
    def make(model):
        average = copy.deepcopy(model).requires_grad_(False)
        return average, torch.no_grad()(lambda: [*map(update, average.parameters(), model.parameters())])

    return make


def through_a_state_dict(model):
    average = copy.deepcopy(model)
    state = average.state_dict()
    return average, lambda: [state[name].lerp_(value, 0.3) for name, value in model.state_dict().items()]


AVERAGES = {
    "swa": torchs(),
    "ema": torchs(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7), use_buffers=True),
    "lerp": by_hand(lambda own, new: own.lerp_(new, 0.3)),
    "data": by_hand(lambda own, new: own.data.mul_(0.7).add_(new.data, alpha=0.3)),
    "formula": by_hand(lambda own, new: own.copy_(0.3 * new + 0.7 * own)),
    "a function": torchs(avg_fn=swa_utils.get_ema_avg_fn(0.7)),
    "copies": by_hand(lambda own, new: own.copy_(new)),
    "state": through_a_state_dict,
}


def follows(name, is_sharded=False, **settings):
    torch.manual_seed(0)
    make, model = AVERAGES[name], Stack()
    reference = copy.deepcopy(model)
    (average, update), (expected, update_expected) = make(model), make(reference)
    optimizers = sgd(model.parameters()), sgd(reference.parameters())
    # Compiling takes most of the time, and changes nothing for the average but when the model is sharded.
    run = compiled(model) if name == "ema" and not settings else yafsdp_compile.shard(model, **settings)
    if is_sharded:
        yafsdp_compile.shard(average, **settings)
    for step in range(3):
        plain_step(run, dist.get_rank(), step)
        reference_step(reference, plain_step, step)
        for action in (
            *(one.step for one in optimizers),
            *(one.zero_grad for one in optimizers),
            update,
            update_expected,
        ):
            action()
    assert_same_weights(average, expected)
    with torch.no_grad():
        torch.testing.assert_close(average(batch(0, 0)), expected(batch(0, 0)))
    assert isinstance(average.head.weight, DTensor) == is_sharded and not isinstance(expected.head.weight, DTensor)
    if dist.get_rank() == 0 and not is_sharded:
        torch.save(average.state_dict(), file := io.BytesIO())
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), expected.state_dict())
    with torch.no_grad():
        torch._foreach_copy_([*model.parameters()], [*average.parameters()])
    assert_same_weights(model, expected)


def one_rank_alone_is_refused():
    _, update = AVERAGES["lerp"](model := Stack())
    plain_step(run := yafsdp_compile.shard(model), 0, 0)
    with pytest.raises(yafsdp_compile.RankMismatchError, match="arithmetic with a plain tensor"):
        update() if dist.get_rank() == 0 else plain_step(run, 0, 0)


@pytest.mark.long
def test_an_average_follows_and_is_sharded_only_if_asked():
    cases = [functools.partial(follows, name) for name in AVERAGES]
    cases += [functools.partial(follows, name, True) for name in ("swa", "ema", "lerp", "formula")]
    for settings in ({"offload": True}, {"replicate": ["first"]}):
        cases += [functools.partial(follows, "ema", is_sharded, **settings) for is_sharded in (False, True)]
    run_cases(2, *cases, one_rank_alone_is_refused)
