"""A compiled model means what eager code means, whole and by shared blocks."""

import contextlib
import copy
import functools
from dataclasses import dataclass

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, Stack, assert_matches, batch, compiled, plain_step, run_cases
from yafsdp_compile.testing import run_ranks


def without_gradients(x):
    with torch.no_grad():
        return x.flatten().view_as(x)


def masked_entropy(x):
    """Its slope is infinite where the mask is."""
    return torch.special.entr(x.masked_fill(torch.arange(WIDTH) > 2, -torch.inf).softmax(-1)).sum()


# What is put aside before the blocks, and subtracted after them.
TARGETS = {
    "nothing": lambda x: 0.0,
    "a view": lambda x: x.t().t()[:1],
    "detached": lambda x: x.detach(),
    "a view under no_grad": without_gradients,
    "data": lambda x: x.data,
}
# What each block also returns.
EXTRAS = {"nothing": lambda x: None, "entropy": masked_entropy, "a view": lambda x: x[0], "no_grad": without_gradients}


@dataclass(frozen=True)
class Recipe:
    target: str = "nothing"
    extra: str = "nothing"
    # What the model does with the extras, and whether the loss takes them.
    detaches_extras: bool = False
    learns_extras: bool = False
    # The loop turns autocast on, and the layers turn it off.
    island: bool = False
    frozen_start: bool = False
    hook_from: int | None = None
    shared: bool = True


class Block(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.up, self.down, self.extra = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), EXTRAS[recipe.extra]

    def forward(self, x):
        x = x + self.down(self.up(x).tanh())
        return x, self.extra(x)


class Tower(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.first = recipe, nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(recipe) for _ in range(3))

    def forward(self, x):
        recipe, extras = self.recipe, []
        with torch.autocast("cpu", enabled=False) if recipe.island else contextlib.nullcontext():
            with torch.set_grad_enabled(not recipe.frozen_start):
                x = self.first(x)
            target = TARGETS[recipe.target](x)
            for block in self.blocks:
                x, extra = block(x)
                extras += [] if extra is None else [extra.detach() if recipe.detaches_extras else extra]
            return x - target, extras


def step(recipe, model, rank, number):
    """A hook collects features for one step, and is then removed."""
    features = []
    with contextlib.ExitStack() as stack:
        if number == recipe.hook_from:
            stack.enter_context(model.blocks[1].up.register_forward_hook(lambda *call: features.append(call[2])))
        with torch.autocast("cpu", enabled=recipe.island):
            y, extras = model(batch(rank, number))
    learnt = extras if recipe.learns_extras and (recipe.extra != "entropy" or recipe.detaches_extras) else []
    loss = sum(one.square().mean() for one in (y, *features, *learnt))
    loss.backward()
    return loss


def matches(recipe):
    prepare = functools.partial(compiled, options={"share_blocks": recipe.shared})
    assert_matches(lambda: Tower(recipe), functools.partial(step, recipe), prepare)


CASES = [
    Recipe(target="a view under no_grad"),
    Recipe(extra="entropy", detaches_extras=True),
    Recipe(extra="entropy", shared=False),
    Recipe(island=True),
    Recipe(hook_from=1),
]


def test_the_smallest_cases():
    run_cases(2, *(functools.partial(matches, recipe) for recipe in CASES))


recipes = st.builds(
    Recipe,
    st.sampled_from([*TARGETS]),
    st.sampled_from([*EXTRAS]),
    *[st.booleans()] * 4,
    st.sampled_from([None, 0, 1]),
    st.booleans(),
)


@pytest.mark.long
@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.sweep)])
def test_generated_models(examples):
    """Each example has its own ranks, so hypothesis can shrink a failure."""

    @hypothesis.settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @hypothesis.given(recipes)
    def check(recipe):
        run_ranks(matches, 2, recipe)

    check()


def factor(weight):
    return 1.0 if weight.grad is None else 0.5


def factor_after_a_break(weight):
    torch._dynamo.graph_break()
    return factor(weight)


class Peeking(Stack):
    def __init__(self, peek):
        super().__init__(1)
        self.peek = peek

    def forward(self, x):
        return super().forward(x) * self.peek(self.head)


def a_gradient_that_forward_reads():
    def accumulate(model):
        return [plain_step(model, 0, number).detach() for number in range(3)]

    peeks = (
        lambda head: 1.0 if head.weight.grad is None else 0.5,
        lambda head: factor(head.weight),
        lambda head: factor_after_a_break(head.weight),
    )
    for peek, dtype in [*zip(peeks, [None] * 3), (peeks[1], torch.float64)]:
        torch.manual_seed(0)
        torch.compiler.reset()
        plain = Peeking(peek)
        ours = compiled(yafsdp.shard(copy.deepcopy(plain), param_dtype=dtype))
        torch.testing.assert_close(accumulate(ours), accumulate(plain))


def penalty_step(model, rank, number):
    x = batch(rank, number).requires_grad_()
    loss = model(x).square().mean()
    loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].norm()
    loss.backward()
    return loss


def a_gradient_penalty_is_refused_and_matches_eagerly():
    model = compiled(Stack())
    with pytest.raises(yafsdp.ShardingError, match="force_eager"):
        penalty_step(model, dist.get_rank(), 0)
    with torch.compiler.set_stance("force_eager"):
        assert_matches(step=penalty_step, prepare=lambda model: compiled(yafsdp.shard(model)))


def test_gradients_inside_the_step():
    run_cases(2, a_gradient_that_forward_reads, a_gradient_penalty_is_refused_and_matches_eagerly)
