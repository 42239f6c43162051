"""Training loops may call the model, backward and the optimizer in any order."""

import contextlib
import copy
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import (
    WIDTH,
    Stack,
    Traffic,
    assert_matches,
    assert_same_gradients,
    assert_same_weights,
    batch,
    compile_blocks,
    compiled,
    plain_step,
    reference_step,
    run_cases,
    whole,
)
from yafsdp_compile.parameters.gradients import BackwardPass
from yafsdp_compile.passes import default_passes
from yafsdp_compile.runtime import runtime


def is_sharded(model):
    return hasattr(next(model.parameters()), "placements")


def no_sync(model):
    return yafsdp.no_sync(model) if is_sharded(model) else contextlib.nullcontext()


def sharded_and_compiled(model):
    return compiled(yafsdp.shard(model))


def by_blocks(model, **options):
    compile_blocks(yafsdp.shard(model).layers, **options)
    return model


def accumulation_stays_shard_sized():
    def step(model, rank, number):
        for micro in range(4):
            loss = model(batch(rank, number, micro=micro)).square().mean()
            loss.backward()
            for parameter in model.parameters() if is_sharded(model) else ():
                padded = -(-len(parameter) // 2) * parameter[0].numel()
                assert parameter.grad.to_local().untyped_storage().nbytes() <= 4 * padded
        return loss

    assert_matches(step=step)
    assert_matches(step=step, set_to_none=False)


class LateBranch(Stack):
    def forward(self, x, layer):
        return self.head(self.layers[layer](self.first(x)))


def no_sync_with_parameters_used_early_late_or_never():
    traffic = Traffic()

    def step(model, rank, number):
        traffic.clear()
        with no_sync(model):
            for micro in range(2):
                model(batch(rank, number, micro=micro), 0).square().mean().backward()
        assert not traffic.reduces
        loss = model(batch(rank, number), 1).square().mean()
        loss.backward()
        return loss

    for set_to_none in (True, False):
        model = assert_matches(lambda: LateBranch(3), step, sharded_and_compiled, set_to_none=set_to_none)
        assert model.layers[2].up.weight.grad is None


def deferred_gradients_are_ordinary_gradients():
    def step(model, rank, number):
        with no_sync(model):
            model(batch(rank, 99)).sum().backward()
        if is_sharded(model):
            model.zero_grad(set_to_none=bool(number % 2))
        else:
            for parameter, kept in zip(model.parameters(), before):
                parameter.grad = kept
        plain_step(model, rank, number)
        with no_sync(model):
            loss = plain_step(model, rank, number + 50)
        return loss

    def remembering(model, rank, number):
        before[:] = [None if is_sharded(model) else copy.deepcopy(p.grad) for p in model.parameters()]
        return step(model, rank, number)

    before = []
    assert_matches(step=remembering, prepare=sharded_and_compiled)


def a_backward_leaves_alone_what_another_model_has_deferred():
    torch.manual_seed(0)
    other = Stack()
    reference = copy.deepcopy(other)
    yafsdp.shard(other)
    with no_sync(other):
        plain_step(other, dist.get_rank(), 0)
    assert_matches()
    assert all(parameter.grad.placements[0].is_partial() for parameter in other.parameters())
    plain_step(other, dist.get_rank(), 1)
    reference_step(reference, lambda model, rank, _: [plain_step(model, rank, micro) for micro in range(2)], 0)
    assert_same_gradients(other, reference)


def a_model_with_deferred_gradients_is_deleted_on_one_rank_first():
    models = [yafsdp.shard(Stack())]
    with no_sync(models[0]):
        plain_step(models[0], dist.get_rank(), 0)
    if dist.get_rank():
        parameter = weakref.ref(models.pop().head.weight)
        gc.collect()
        assert parameter() is None
    assert_matches()


def several_forwards_and_backwards():
    def step(model, rank, number):
        first, second = (model(batch(rank, number, micro=micro)).square().mean() for micro in range(2))
        model(batch(rank, 7))
        with torch.no_grad():
            model(batch(rank, 8))
        with torch.inference_mode():
            model(batch(rank, 9))
        first.backward(retain_graph=True)
        (first + second).backward()
        return second

    assert_matches(step=step)
    assert_matches(step=step, prepare=by_blocks)


def first_call_in_inference_mode():
    def prepare(model):
        model = compiled(model)
        with torch.inference_mode():
            model.eval()(batch(0, 0))
        return model.train()

    assert_matches(prepare=prepare)


def autograd_grad_leaves_grads_alone():
    def step(model, rank, number):
        x = batch(rank, number).requires_grad_()
        (direction,) = torch.autograd.grad(model(x).square().mean(), x)
        model(x).sum().backward(inputs=[model.head.bias])
        loss = model((x + direction).detach().requires_grad_()).square().mean()
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        return loss

    assert_matches(step=step)


def gradient_hooks_see_the_averaged_gradient():
    seen = []

    def build():
        model = Stack()
        model.head.weight.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.clone()))
        return model

    model = assert_matches(build, steps=1, set_to_none=False, optimizer=functools.partial(torch.optim.SGD, lr=0))
    plain_step(model, dist.get_rank(), 0)
    assert len(seen) == 2
    torch.testing.assert_close(whole(seen[0]), whole(model.head.weight.grad))


def an_optimizer_in_backward_steps_each_block_before_the_end():
    """A weight that two graphs read waits for both."""

    def update(parameter):
        order.append(names[parameter])
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    for options in ({}, {"passes": default_passes(), "memory_budget": "1GiB"}):
        torch.manual_seed(0)
        model, order = Stack(depth=5), []
        model.last = nn.Linear(WIDTH, WIDTH)
        model.last.weight = model.first.weight
        model.head = nn.Sequential(model.last, model.head)
        reference, ours = copy.deepcopy(model), compiled(yafsdp.shard(model), options=options)
        names = {one: name for name, one in model.named_parameters()}
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        for number in range(4):
            order.clear()
            x = batch(dist.get_rank(), number).requires_grad_()
            x.register_hook(lambda _, order=order: order.append("the input"))
            ours(x).square().mean().backward()
            assert sorted(order) == sorted([*names.values(), "the input"])
            early = order[: order.index("the input")]
            assert {name[:8] for name in early} == {f"layers.{number}" for number in range(1, 5)}
            for rank in range(2):
                reference(batch(rank, number)).square().mean().backward()
            torch.optim.SGD(reference.parameters(), lr=0.05).step()
            reference.zero_grad()
            assert_same_weights(model, reference)


def weights_change_behind_our_back():
    """With room for everything, weights stay gathered between calls; no way of changing them may go unseen."""
    traffic = Traffic()
    for prepare in (compiled, by_blocks):
        torch.manual_seed(0)
        model = Stack()
        reference = copy.deepcopy(model)
        options = {"passes": default_passes(), "memory_budget": "1GiB"}
        model = compiled(model, options=options) if prepare is compiled else by_blocks(model, **options)
        for number in range(6):
            if number == 3:
                for one in (model, reference):
                    one.layers[0].up.weight.data.mul_(2)
            if number == 4:
                reference.layers[1].down.weight.data[-1] += 1
                if dist.get_rank() == 1:
                    model.layers[1].down.weight.to_local().data[-1] += 1
            if number == 5:
                model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()}, assign=True)
                reference.load_state_dict({name: value * 0.5 for name, value in reference.state_dict().items()})
            traffic.clear()
            expected = reference_step(reference, plain_step, number)
            torch.testing.assert_close(plain_step(model, dist.get_rank(), number), expected)
            assert_same_gradients(model, reference)
            if prepare is compiled:
                assert bool(traffic.gathers) == (number not in (1, 2))
            model.zero_grad()
            reference.zero_grad()


def weights_that_backward_gathered_from_what_forward_kept_change_too():
    def step(model, rank, number):
        for parameter in model.parameters() if is_sharded(model) or rank == 0 else ():
            parameter.data.mul_(0.9)
        return plain_step(model, rank, number)

    def prepare(model):
        return compiled(yafsdp.shard(model, secondary_ranks=1), options={"memory_budget": "1MiB"})

    # An optimizer that steps nothing leaves no version behind.
    idle = lambda parameters: mock.Mock(zero_grad=torch.optim.SGD(parameters).zero_grad)  # noqa: E731
    assert_matches(Stack, step, prepare, optimizer=idle, steps=4)


class MovingAverage(Stack):
    def forward(self, x):
        x = self.layers[0](self.first(x))
        for parameter in self.layers[1].parameters():
            parameter.data.mul_(self.decay)
        return self.head(self.layers[1](x))


def weights_change_after_their_prefetch():
    def step(model, rank, number):
        model.decay = 0.5 if is_sharded(model) or rank == 0 else 1.0
        return plain_step(model, rank, number)

    assert_matches(MovingAverage, step, by_blocks, steps=5)


def weights_change_between_two_calls_of_one_forward():
    """The first call leaves old weights in the arena, by another plan, where backward must not find them."""

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*(one for _ in range(3) for one in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
            self.call = [self.net]

        def forward(self, x):
            with torch.no_grad():
                self.call[0](x)
            for parameter in self.parameters():
                parameter.data.mul_(self.decay)
            return self.call[0](x.requires_grad_())

    def step(model, rank, number):
        model.decay = 0.5 if is_sharded(model) or rank == 0 else 1.0
        return plain_step(model, rank, number)

    def prepare(model):
        model.call = [compiled(yafsdp.shard(model).net, options={"passes": default_passes()})]
        return model

    assert_matches(Twice, step, prepare, steps=5)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise KeyboardInterrupt


class Fragile(Stack):
    fail = None

    def forward(self, x):
        x = self.layers[0](self.first(x))
        if self.fail == "forward":
            raise KeyboardInterrupt
        return self.head(self.layers[1](Fails.apply(x) if self.fail == "backward" else x))


def an_exception_leaves_the_next_step_correct():
    def step(model, rank, number):
        if is_sharded(model) and number:
            model.fail = ("forward", "backward")[number % 2]
            with pytest.raises(KeyboardInterrupt):
                plain_step(model, rank, 77)
            model.fail = None
            model.zero_grad(set_to_none=False)
        return plain_step(model, rank, number)

    assert_matches(Fragile, step, by_blocks, steps=4)


def a_backward_that_raised_may_be_let_go_of_late():
    """As by autograd's thread for a GPU."""
    held = []
    with mock.patch.object(runtime, "BackwardPass", lambda *args: held.append(BackwardPass(*args)) or held[-1]):
        an_exception_leaves_the_next_step_correct()


def stepping_before_backward_is_refused():
    model = compiled(Stack())
    loss = model(batch(0, 0)).sum()
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(yafsdp.ShardingError, match=r"head\.weight changed between"):
        loss.backward()


def clipping_uses_the_global_norm():
    def build():
        model = Stack()
        model.head.weight.data[0] *= 100
        return model

    assert_matches(build, between=lambda model: whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))


class Matrices(nn.Module):
    def __init__(self, scalar):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, 7, bias=False), nn.Linear(7, 3, bias=False)
        self.scale = nn.Parameter(torch.tensor(1.5)) if scalar else 1.5

    def forward(self, x):
        return self.b(self.a(x).tanh()) * self.scale


def optimizer_variants():
    for optimizer in (
        functools.partial(torch.optim.SGD, lr=0.1),
        functools.partial(torch.optim.AdamW, foreach=True),
        functools.partial(torch.optim.AdamW, fused=True),
    ):
        assert_matches(lambda: Matrices(scalar=True), optimizer=optimizer)
    # Muon orthogonalises in bfloat16.
    assert_matches(lambda: Matrices(scalar=False), optimizer=torch.optim.Muon, rtol=1e-2, atol=1e-3)


def freezing_and_thawing_between_steps():
    def step(model, rank, number):
        model.layers[0].requires_grad_(number != 1)
        return plain_step(model, rank, number)

    assert_matches(step=step)


def a_copy_of_the_model_is_its_own_model():
    teachers = {}

    def step(model, rank, number):
        if is_sharded(model) not in teachers:
            teachers[is_sharded(model)] = copy.deepcopy(model).requires_grad_(False)
        x = batch(rank, number)
        loss = (model(x) - 2 * teachers[is_sharded(model)](x)).square().mean()
        loss.backward()
        return loss

    assert_matches(step=step, prepare=lambda model: sharded_and_compiled(model))


GROUPS = {
    "accumulation": [
        no_sync_with_parameters_used_early_late_or_never,
        accumulation_stays_shard_sized,
        deferred_gradients_are_ordinary_gradients,
        a_model_with_deferred_gradients_is_deleted_on_one_rank_first,
        a_backward_leaves_alone_what_another_model_has_deferred,
    ],
    "order of calls": [
        first_call_in_inference_mode,
        several_forwards_and_backwards,
        autograd_grad_leaves_grads_alone,
        gradient_hooks_see_the_averaged_gradient,
        an_exception_leaves_the_next_step_correct,
        a_backward_that_raised_may_be_let_go_of_late,
    ],
    "changing weights": [
        weights_change_behind_our_back,
        weights_that_backward_gathered_from_what_forward_kept_change_too,
        weights_change_after_their_prefetch,
        weights_change_between_two_calls_of_one_forward,
        freezing_and_thawing_between_steps,
        stepping_before_backward_is_refused,
    ],
    "updates": [
        an_optimizer_in_backward_steps_each_block_before_the_end,
        clipping_uses_the_global_norm,
        optimizer_variants,
        a_copy_of_the_model_is_its_own_model,
    ],
}


@pytest.mark.parametrize("group", GROUPS)
def test_loop(group):
    run_cases(2, *GROUPS[group])
