"""The one-time conversion, and the uses of a model that it must refuse."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import yafsdp_compile as yafsdp
from tests.harness import (
    Block,
    Stack,
    Traffic,
    assert_same_weights,
    batch,
    compile_blocks,
    compiled,
    plain_step,
    reference_step,
    run_cases,
    whole,
)
from yafsdp_compile import backend


def seeded(seed):
    torch.manual_seed(seed)
    model = Stack(1)
    model.register_buffer("noise", torch.randn(3))
    return model


def train_both(model, reference, optimizer, reference_optimizer):
    for number in range(3):
        reference_step(reference, plain_step, number)
        plain_step(model, dist.get_rank(), number)
        for one in (optimizer, reference_optimizer):
            one.step()
            one.zero_grad()
    assert_same_weights(model, reference, rtol=1e-4, atol=1e-5)


def every_rank_holds_its_share_of_rank_0s_model():
    model, reference = yafsdp.shard(seeded(dist.get_rank())), seeded(0)
    optimizer = torch.optim.AdamW(model.parameters())
    train_both(compiled(model), reference, optimizer, torch.optim.AdamW(reference.parameters()))
    assert torch.equal(model.noise, reference.noise)
    assert model.state_dict().keys() == reference.state_dict().keys()
    plain_step(model, 0, 0)
    for parameter in model.parameters():
        share = math.ceil(len(parameter) / dist.get_world_size()) * math.prod(parameter.shape[1:]) * 4
        for tensor in (parameter, parameter.grad, optimizer.state[parameter]["exp_avg"]):
            assert tensor.to_local().untyped_storage().nbytes() <= share


def an_optimizer_made_after_a_forward_or_with_state_keeps_working():
    model, reference = compiled(seeded(0)), seeded(0)
    model(batch(0, 0))
    train_both(model, reference, *(torch.optim.AdamW(one.parameters()) for one in (model, reference)))

    model, reference = seeded(0), seeded(0)
    optimizers = [torch.optim.AdamW(one.parameters()) for one in (model, reference)]
    for one, optimizer in zip((model, reference), optimizers):
        plain_step(one, 0, 9)
        optimizer.step()
        optimizer.zero_grad()
    train_both(compiled(model), reference, *optimizers)


def an_old_parameter_fails_loudly():
    model = Stack(1)
    old = list(model.parameters())
    early = model(batch(0, 0)).sum()
    plain_step(compiled(model), 0, 0)
    for use in (lambda: nn.utils.clip_grad_norm_(old, 1.0), lambda: torch.optim.SGD(old).step(), lambda: old[0] + 1):
        with pytest.raises(yafsdp.ShardingError, match=r"first\.weight from before the model was sharded"):
            use()
    with pytest.raises(RuntimeError):
        early.backward()


def reading_a_weight_outside_a_call_moves_nothing():
    model, traffic = yafsdp.shard(Stack(1)), Traffic()
    if dist.get_rank() == 0:
        assert isinstance(model.head.weight, DTensor)
        assert "Linear" in repr(model)
    assert not traffic.gathers


def ignored_parameters_are_the_users():
    model, reference = seeded(0), seeded(0)
    head = model.head.weight
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        yafsdp.shard(model, ignore=["haed"])
    model = compiled(yafsdp.shard(model, ignore=["head"]))
    for one in (model, reference):
        plain_step(one, dist.get_rank(), 0)
    torch.optim.SGD(model.parameters()).step()
    assert model.head.weight is head
    torch.testing.assert_close(head.grad, reference.head.weight.grad)


def unsharded_keeps_changes_and_refuses_training():
    model, reference = compiled(seeded(0)), seeded(0)
    with yafsdp.unsharded(model):
        assert not isinstance(model.head.weight, DTensor)
        with pytest.raises(yafsdp.ShardingError, match="Train outside unsharded"):
            plain_step(model, 0, 0)
        for one in (model, reference):
            one.head.weight.data.mul_(3)
    train_both(model, reference, *(torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, reference)))


def test_sharding():
    run_cases(
        3,
        every_rank_holds_its_share_of_rank_0s_model,
        reading_a_weight_outside_a_call_moves_nothing,
        ignored_parameters_are_the_users,
    )


def test_old_parameters():
    run_cases(2, an_optimizer_made_after_a_forward_or_with_state_keeps_working, an_old_parameter_fails_loudly)


def wrapped_models_are_left_as_they_are():
    for wrap, name in (
        (nn.parallel.DistributedDataParallel, "DDP"),
        (lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")), "FSDP"),
        (lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))), "FSDP2"),
    ):
        model = wrap(Stack(1))
        before = list(map(id, model.parameters()))
        with pytest.raises(yafsdp.ShardingError, match=f"already wrapped in {name}"):
            yafsdp.shard(model)
        assert list(map(id, model.parameters())) == before
        torch.compiler.reset()
        with pytest.raises(Exception, match=f"already wrapped in {name}"):
            model = compiled(model)
            plain_step(model, 0, 0)
            torch.optim.SGD(model.parameters()).step()
        assert not any(yafsdp.sharding.registry.mark_of(module) for module in model.modules())
    with pytest.raises(Exception, match="already wrapped in DDP"):
        nn.parallel.DistributedDataParallel(compiled(Stack(1)))(batch(0, 0))


def the_one_liner_asks_for_shard_where_it_cannot_be_sure():
    model = Stack(1)
    with pytest.raises(Exception, match=r"Call yafsdp_compile\.shard\(model\)"):
        compiled(lambda x: model(x))(batch(0, 0))
    compile_blocks(model.layers)
    with pytest.raises(Exception, match=r"one part of a Stack.*head\.weight"):
        model(batch(0, 0))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


class Clamps(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def a_write_to_a_gathered_weight_is_an_error():
    for prepare in (compiled, yafsdp.shard):
        with pytest.raises(Exception, match=r"writes to its parameter up\.weight"):
            plain_step(prepare(Clamps()), 0, 0)


def a_parameter_that_was_never_sharded_is_not_stepped():
    model = yafsdp.shard(Stack(1))
    model.head = nn.Linear(model.head.in_features, 2)
    optimizer = torch.optim.SGD(model.parameters())
    plain_step(model, dist.get_rank(), 0)
    with pytest.raises(yafsdp.ShardingError, match=r"head\.weight, head\.bias, whose gradients were not averaged"):
        optimizer.step()
    model.zero_grad()
    plain_step(yafsdp.shard(model), dist.get_rank(), 0)
    before = whole(model.head.bias).clone()
    optimizer.step()
    assert not torch.equal(whole(model.head.bias), before)


def a_model_that_dynamo_skips_is_not_stepped():
    model = compiled(Stack(1))
    with torch.compiler.set_stance("force_eager"):
        plain_step(model, dist.get_rank(), 0)
    with pytest.raises(yafsdp.ShardingError, match=r"update first\.weight.*never sharded"):
        torch.optim.SGD(model.parameters()).step()


def no_other_backend_can_call_this_one():
    """Dynamo would have traced the weights without their parameters' attributes."""
    model = torch.compile(yafsdp.shard(Stack(1)), backend=lambda module, inputs: backend.yafsdp(module, inputs))
    with pytest.raises(Exception, match=r"to torch\.compile itself"):
        model(batch(0, 0))


def test_refusals():
    run_cases(
        2,
        wrapped_models_are_left_as_they_are,
        the_one_liner_asks_for_shard_where_it_cannot_be_sure,
        a_model_that_dynamo_skips_is_not_stepped,
        no_other_backend_can_call_this_one,
        unsharded_keeps_changes_and_refuses_training,
        a_write_to_a_gathered_weight_is_an_error,
        a_parameter_that_was_never_sharded_is_not_stepped,
    )
