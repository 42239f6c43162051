"""What stays whole is kept equal on all ranks, as DDP keeps it."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.distributed.tensor import DTensor

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, Stack, assert_matches, batch, compiled, plain_step, run_cases, sgd, whole
from tests.scenarios.test_loops import by_blocks, no_sync
from tests.scenarios.test_taking_turns import ALL, EXPERTS, Routed, following
from tests.sharding.test_sharded_tensor import needs_operators


def replicating(*names, then=compiled, **settings):
    return lambda model: then(yafsdp.shard(model, replicate=names, **settings))


def with_any_optimizer():
    def clip(model):
        return whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach))

    for foreach, settings in ((None, {"foreach": True}), (False, {"fused": True})):  # noqa: B007
        optimizer = functools.partial(torch.optim.AdamW, **settings)
        model = assert_matches(prepare=replicating("first", "head.bias"), optimizer=optimizer, between=clip)
        assert type(model.first.weight) is nn.Parameter and isinstance(model.head.weight, DTensor)


def with_accumulation_and_other_routes():
    routes = following(ALL, EXPERTS, [(1,)])

    def step(model, rank, number):
        with no_sync(model):
            routes(model, rank, number)
        return routes(model, rank, number + 1)

    assert_matches(Routed, step, replicating("layers.0", "layers.3", then=by_blocks), steps=4)


def when_nothing_else_trains():
    def build():
        model = Stack().requires_grad_(False)
        model.head.requires_grad_(True)
        return model

    assert_matches(build, prepare=replicating("head"))


def from_rank_0_and_after_a_replacement_or_a_copy():
    torch.manual_seed(dist.get_rank())
    model = yafsdp.shard(Stack(), replicate=["head"])
    model.load_state_dict({"head.bias": torch.zeros(3)}, strict=False, assign=True)
    for one in (model, copy.deepcopy(model)):
        plain_step(one, dist.get_rank(), 0)
        sgd(one.parameters()).step()
        each = [None] * dist.get_world_size()
        dist.all_gather_object(each, [p.tolist() for p in one.head.parameters()])
        assert each[0] == each[1] and any(each[0][1])


class Renormalised(Stack):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, WIDTH, max_norm=1.0)

    def forward(self, x):
        return super().forward(x + self.table(torch.arange(4)))


def a_weight_that_forward_writes_to():
    assert_matches(Renormalised, prepare=replicating("table"))
    for then in (compiled, lambda model: model):
        model = replicating("table", then=then, param_dtype=torch.bfloat16)(Renormalised())
        with pytest.raises((yafsdp.ShardingError, BackendCompilerFailed), match="in the dtype that the model computes"):
            model(batch(0, 0))


def with_mixed_precision():
    def step(model, rank, number):
        return plain_step(model, rank, number).float()

    assert_matches(step=step, prepare=replicating("first", param_dtype=torch.bfloat16), rtol=0.1, atol=0.02)


def ignoring_what_trains_is_warned_of():
    with pytest.warns(UserWarning, match=r"head\.weight, head\.bias.*replicate=") as caught:
        model = compiled(yafsdp.shard(Stack(), ignore=["head"]))
        yafsdp.shard(model, ignore=["head"])
        for number in range(2):
            plain_step(model, dist.get_rank(), number)
            torch.optim.AdamW(model.parameters(), foreach=True).step()
    assert sum("replicate=" in str(warning.message) for warning in caught) == 1
    with warnings.catch_warnings(action="error", category=UserWarning):
        yafsdp.shard(Stack().requires_grad_(False), ignore=["head"])
    with pytest.raises(ValueError, match="Both ignore and replicate"):
        yafsdp.shard(Stack(), ignore=["head"], replicate=["head.bias"])
    with pytest.raises(yafsdp.ShardingError, match="sharded already"):
        yafsdp.shard(model, replicate=["first"])


def buffers_follow_ddp():
    for broadcast in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2))
        theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(model), broadcast_buffers=broadcast)
        model.register_buffer("cache", torch.zeros(1))
        ours = compiled(yafsdp.shard(model, broadcast_buffers=broadcast))
        model.cache = torch.zeros(2 + dist.get_rank())
        for number in range(4):
            for one in (ours, theirs):
                plain_step(one, dist.get_rank(), number)
            torch.testing.assert_close(list(model[1].buffers()), list(theirs.buffers()))
        with torch.inference_mode():
            torch.testing.assert_close(ours.eval()(batch(0, 0)), theirs.eval()(batch(0, 0)))


def test_replicated_parameters():
    cases = with_accumulation_and_other_routes, when_nothing_else_trains, from_rank_0_and_after_a_replacement_or_a_copy
    run_cases(2, *cases, a_weight_that_forward_writes_to, with_mixed_precision, buffers_follow_ddp)


@needs_operators
def test_optimizers_take_whole_parameters_beside_shards():
    run_cases(2, with_any_optimizer, ignoring_what_trains_is_warned_of)
