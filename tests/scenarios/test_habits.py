"""What people do to a model between its calls has the effect that it has without sharding."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.func import functional_call

import yafsdp_compile as yafsdp
from tests.harness import (
    WIDTH,
    Block,
    Stack,
    assert_matches,
    assert_same_weights,
    batch,
    compiled,
    plain_step,
    run_cases,
    whole,
)
from tests.scenarios.test_loops import by_blocks, is_sharded, no_sync, sharded_and_compiled
from tests.scenarios.test_taking_turns import TwoHeads
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.sharding import registry

WAYS = sharded_and_compiled, by_blocks, yafsdp.shard


def decaying(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5, weight_decay=0.1)


def derived_weights():
    def step(model, rank, number):
        x = batch(rank, number).requires_grad_()
        halves = functional_call(model, {name: p * 0.5 for name, p in model.named_parameters()}, x)
        frozen = functional_call(model, {name: p.detach() + 1 for name, p in model.named_parameters()}, x)
        gc.collect()
        loss = (halves + frozen / 100 + model(x)).square().mean()
        loss.backward()
        return loss + x.grad.sum()

    for prepare in WAYS:
        assert_matches(step=step, prepare=prepare, rtol=1e-3, atol=1e-4)
    gc.collect()
    assert len(registry._records) <= 3 * len(list(Stack().parameters()))
    assert all(len(region._numbers) <= 6 for region in compiled_units)


def freezing_between_forward_and_backward():
    def step(model, rank, number):
        loss = model(batch(rank, number)).square().mean()
        model.layers[0].requires_grad_(False)
        loss.backward()
        model.layers[0].requires_grad_(True)
        return loss

    for prepare in WAYS:
        assert_matches(step=step, prepare=prepare, optimizer=decaying)


class Interrupted(TwoHeads):
    def forward(self, x):
        first, second, third = super().forward(x)
        torch._dynamo.graph_break()
        first, second = first.tanh(), second[:, :3].tanh()
        torch._dynamo.graph_break()
        return self.head(first), second * self.head.bias, third.view(-1)


def first_output_only_after_step_1(model, rank, number):
    loss = sum(output.square().mean() for output in model(batch(rank, number))[: 1 if number else 3])
    loss.backward()
    return loss


def weights_behind_an_unused_output_rest(inductor=False):
    for build in (TwoHeads, Interrupted):
        assert_matches(build, first_output_only_after_step_1, lambda model: compiled(model, inductor), decaying)


class AuxiliaryLoss(torch.autograd.Function):
    """As in Megatron's routers: the loss gets a gradient although nothing is computed from it."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Balanced(Stack):
    def forward(self, x):
        scores = self.layers[0](x)
        return AuxiliaryLoss.apply(self.first(x), scores.square().mean()), scores, self.head(x)


def a_gradient_that_needs_no_output_still_arrives():
    assert_matches(Balanced, first_output_only_after_step_1, optimizer=decaying)


def hooks_on_the_accumulator():
    for before_sharding in (True, False):
        held = []

        def hook(model):
            held.append(torch.autograd.graph.get_gradient_edge(model.head.weight).node)  # noqa: B023
            held[-1].register_prehook(lambda gradients: (gradients[0] * 3,))  # noqa: B023

        def prepare(model):
            if before_sharding:  # noqa: B023
                hook(model)
            return sharded_and_compiled(model)

        def step(model, rank, number):
            if number == 0 and (not before_sharding if is_sharded(model) else rank == 0):  # noqa: B023
                hook(model)
            return plain_step(model, rank, number)

        assert_matches(step=step, prepare=prepare)


def a_hook_on_an_accumulator_that_only_the_graph_holds():
    def step(model, rank, number):
        loss = model(batch(rank, number)).square().mean()
        torch.autograd.graph.get_gradient_edge(model.head.weight).node.register_prehook(lambda given: (given[0] / 2,))
        loss.backward()
        return loss.detach()

    for prepare in WAYS:
        assert_matches(step=step, prepare=prepare)


def backward_hooks_see_the_gradient():
    for prepare in WAYS:
        model, seen = Stack(), []
        model.layers[0].up.register_full_backward_hook(lambda module, *_: seen.append(module.weight.grad.clone()))  # noqa: B023
        plain_step(prepare(model), dist.get_rank(), 0)
        torch.testing.assert_close(whole(seen[0]), whole(model.layers[0].up.weight.grad))


class Writes(Stack):
    def __init__(self, write, width):
        super().__init__()
        self.write, self.table = write, nn.Parameter(torch.eye(width))

    @torch.compiler.disable
    def scribble(self):
        with torch.no_grad():
            self.write(self.table)

    def forward(self, x):
        x = super().forward(x)
        self.scribble()
        return x


def a_write_in_forward_is_refused_before_the_call_returns():
    writes = [
        lambda w: w.copy_(w.flip(0)),
        lambda w: w.data.copy_(w.flip(1)),
        lambda w: w.data.copy_(w.roll(2, 0)),
        lambda w: w.mul_(2) if dist.get_rank() else None,
    ]
    for write in writes:
        for prepare, width in ((compiled, 4), (yafsdp.shard, 256)):
            with (
                torch.no_grad(),
                pytest.raises(yafsdp.ShardingError, match=r"writes to its parameter table|wrote to a"),
            ):
                prepare(Writes(write, width))(batch(0, 0))


def a_closure_makes_the_first_call():
    for keyword in (False, True):
        torch.manual_seed(0)
        model = Stack()
        reference = copy.deepcopy(model)
        for one in (compiled(model), reference):
            optimizer, closure = decaying(one.parameters()), functools.partial(plain_step, one, 0, 0)
            optimizer.step(closure=closure) if keyword else optimizer.step(closure)
        assert_same_weights(model, reference)


def converting_after_a_step():
    def step(model, rank, number):
        dtype = torch.float64 if number == 2 else torch.float32
        if is_sharded(model) or rank == 0:
            model.cpu().to(dtype)
        loss = model(batch(rank, number).to(dtype)).square().mean()
        loss.backward()
        model.cpu()
        return loss

    for prepare in WAYS:
        assert_matches(step=step, prepare=prepare, optimizer=functools.partial(torch.optim.SGD, lr=0.1), steps=4)


def accumulating_with_inputs_or_a_penalty():
    def step(model, rank, number):
        def backward(micro):
            loss = model(batch(rank, number, micro=micro)).square().mean()
            if number % 2:
                loss = loss + sum(p.square().sum() for p in model.parameters()) / 100
            loss.backward(inputs=list(model.layers.parameters()) if micro == number // 2 + 1 else None)
            return loss

        with no_sync(model):
            backward(0)
            backward(1)
        return backward(2)

    for optimizer in (decaying, functools.partial(torch.optim.AdamW, foreach=True)):
        assert_matches(step=step, prepare=sharded_and_compiled, optimizer=optimizer, steps=6)


class Lookup(Stack):
    def __init__(self):
        super().__init__()
        self.table, self.bags = nn.Embedding(96, WIDTH, sparse=True), nn.EmbeddingBag(9, WIDTH, sparse=True)

    def forward(self, x):
        indices = (x.abs() * 3).long() % 9
        return super().forward(self.table(indices[:, 0]) + self.bags(indices))


def sparse_embeddings():
    def step(model, rank, number):
        loss = plain_step(model, rank, number)
        for parameter in model.parameters():
            parameter.grad = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
        return loss

    for prepare in (compiled, yafsdp.shard):
        assert_matches(Lookup, step, prepare)


def torchs_composable_checkpoint():
    def checkpointed(model):
        for layer in model.layers:
            composable_checkpoint(layer)
        return model

    for prepare in (by_blocks, yafsdp.shard):
        assert_matches(prepare=lambda model: prepare(checkpointed(model)))  # noqa: B023
    torch.compiler.reset()
    with pytest.raises(BackendCompilerFailed, match=r"ShardingError: .*Use torch\.utils\.checkpoint"):
        assert_matches(prepare=lambda model: compiled(checkpointed(model)))


def mistakes_name_their_remedy():
    model = Stack()
    call, kept = compiled(model), copy.deepcopy(model)
    call(batch(0, 0))
    with torch.no_grad(), pytest.raises(yafsdp.ShardingError, match=r"tensor\.full_tensor\(\)"):
        kept.head.weight.mul_(model.head.weight)
    with pytest.raises(yafsdp.ShardingError, match=r"wrapped in DDP.*Remove that wrapper"):
        nn.parallel.DistributedDataParallel(model)
    with pytest.raises(BackendCompilerFailed, match=r"shard\(model, param_dtype=\.\.\.\)") as caught:
        compiled(Block(), options={"param_dtype": torch.bfloat16})(batch(0, 0))
    assert isinstance(caught.value.inner_exception, yafsdp.ShardingError)


GROUPS = {
    "stand-ins": [derived_weights, converting_after_a_step, sparse_embeddings],
    "no gradient": [
        freezing_between_forward_and_backward,
        weights_behind_an_unused_output_rest,
        a_gradient_that_needs_no_output_still_arrives,
    ],
    "hooks": [
        hooks_on_the_accumulator,
        a_hook_on_an_accumulator_that_only_the_graph_holds,
        backward_hooks_see_the_gradient,
        torchs_composable_checkpoint,
    ],
    "steps": [a_closure_makes_the_first_call, accumulating_with_inputs_or_a_penalty],
    "refusals": [a_write_in_forward_is_refused_before_the_call_returns, mistakes_name_their_remedy],
}


@pytest.mark.long
@pytest.mark.parametrize("group", GROUPS)
def test_habit(group):
    run_cases(2, *GROUPS[group])


@pytest.mark.inductor
@pytest.mark.slow
def test_unused_outputs_with_inductor():
    run_cases(2, functools.partial(weights_behind_an_unused_output_rest, True), timeout=400)
