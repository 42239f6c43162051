"""An output that the loss does not use adds nothing to backward: no NaN, no zeros and no second compilation."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.harness import (
    WIDTH,
    Block,
    Stack,
    assert_matches,
    batch,
    compiled,
    run_cases,
    start_collectives_on_time,
)
from yafsdp_compile import _torch
from yafsdp_compile.backend import backwards, lowering
from yafsdp_compile.passes import default_passes


def decaying(parameters):
    """It moves a weight whose gradient is zeros, and leaves one that has none."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5, weight_decay=0.1)


def entropy(x):
    """Its slope is infinite where the mask hides a score."""
    hidden = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
    return torch.special.entr((x @ x.T).masked_fill(hidden, -torch.inf).softmax(-1)).sum()


class Logging(Stack):
    def __init__(self):
        super().__init__(1)
        self.side = nn.Linear(WIDTH, 2)

    def forward(self, x):
        x = self.layers[0](self.first(x))
        return self.head(x), self.side(x), entropy(x)


class LoggingBlock(Block):
    def forward(self, x):
        x = super().forward(x)
        return x, entropy(x)


class LoggingTower(Stack):
    def __init__(self):
        super().__init__(4, LoggingBlock)

    def forward(self, x):
        x, logged = self.first(x), []
        for layer in self.layers:
            x, value = layer(x)
            logged.append(value.detach())
        return self.head(x), logged


def using(choose, length=lambda number: 4):
    def step(model, rank, number):
        outputs = model(batch(rank, number, length(number)))
        loss = sum(outputs[place].square().mean() for place in choose(rank, number))
        loss.backward()
        return loss

    return step


FIRST = using(lambda rank, number: [0])


@contextlib.contextmanager
def compiled_backwards():
    """Lists the number of tangents that each backward takes, as it is compiled."""
    counts, drop = [], backwards.drop_unused_gradients

    def counting(graph, *rest):
        drop(graph, *rest)
        counts.append(len(_torch.autograd.tangent_inputs(graph)))

    with mock.patch.object(backwards, "drop_unused_gradients", counting):
        yield counts


def an_infinite_slope_behind_an_unused_output_is_harmless():
    assert_matches(Logging, FIRST, optimizer=decaying)


def blocks_may_return_what_is_only_logged(inductor=False):
    with compiled_backwards() as counts:
        assert_matches(LoggingTower, FIRST, lambda model: compiled(model, inductor), decaying)
    assert counts == [1, 1, 1]


def the_used_outputs_change():
    with compiled_backwards() as counts:
        step = using(lambda rank, number: [[0], [1], [0, 1]][number % 3])
        assert_matches(Logging, step, optimizer=decaying, steps=6)
    assert counts == [1, 1, 2]


def each_output_has_a_backward_of_its_own():
    def step(model, rank, number):
        first, second, _ = model(batch(rank, number))
        first.square().mean().backward(retain_graph=True)
        second.square().mean().backward()
        return first

    assert_matches(Logging, step, optimizer=decaying)


class Steep(torch.autograd.Function):
    """For the output that is left unused, its backward makes something of zeros."""

    @staticmethod
    def forward(ctx, x):
        return x.clone(), x.clone()

    @staticmethod
    def backward(ctx, first, second):
        return first * second.exp() + first * torch.ones_like(second)


class Forked(Stack):
    def forward(self, x):
        first, second = Steep.apply(self.first(x))
        return self.head(first), second * 2


def a_custom_function_still_gets_its_zeros():
    assert_matches(Forked, FIRST, optimizer=decaying)


def ranks_use_different_outputs():
    start_collectives_on_time()
    assert_matches(Logging, using(lambda rank, number: [(rank + number // 2) % 2]), optimizer=decaying, steps=4)


def test_unused_outputs():
    run_cases(
        2,
        an_infinite_slope_behind_an_unused_output_is_harmless,
        blocks_may_return_what_is_only_logged,
        the_used_outputs_change,
        each_output_has_a_backward_of_its_own,
        a_custom_function_still_gets_its_zeros,
        ranks_use_different_outputs,
    )


class Labelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 32, bias=False)

    def forward(self, x):
        logits = self.head(x)
        return F.cross_entropy(logits, x.argmax(1)), logits


def with_inductor(model, **compiling):
    return compiled(model, True, {"passes": default_passes()}, **compiling)


def logits_are_written_over_only_if_nobody_holds_them():
    copies = []

    def step(model, rank, number):
        loss, logits = model(batch(rank, number))
        held = [None, logits, logits[1:].detach(), logits.untyped_storage()][number]
        del logits
        with mock.patch("torch._inductor.utils.clone_preserve_strides", wraps=torch.clone) as copy:
            loss.backward()
        copies.extend([copy.call_count] * hasattr(model, "_orig_mod"))
        return loss, torch.empty(0).set_(held) if number == 3 else held

    with compiled_backwards() as counts:
        assert_matches(Labelled, step, with_inductor, steps=4)
    assert counts in ([], [1]) and copies == [0, 1, 1, 1]


def another_backward_is_compiled_after_a_hit_and_for_any_size():
    step = using(lambda rank, number: [[0], [0, 1], [0, 1], [1]][number], lambda number: [5, 7, 4, 9][number])
    for is_warm in (False, True):
        torch.compiler.reset()
        dist.barrier()
        with (
            compiled_backwards() as counts,
            mock.patch.object(lowering, "run_passes", wraps=lowering.run_passes) as run,
        ):
            assert_matches(Labelled, step, functools.partial(with_inductor, dynamic=True), steps=4)
        assert not is_warm or (len(counts) == 2 and not run.called)


def a_graph_without_weights():
    def function(x):
        return x.tanh(), entropy(x)

    x, y = (batch(0, 0).requires_grad_() for _ in range(2))
    torch.compile(function, backend="yafsdp")(x)[0].sum().backward()
    function(y)[0].sum().backward()
    torch.testing.assert_close(x.grad, y.grad)


@pytest.mark.inductor
def test_unused_outputs_with_inductor():
    run_cases(
        2,
        logits_are_written_over_only_if_nobody_holds_them,
        another_backward_is_compiled_after_a_hit_and_for_any_size,
        a_graph_without_weights,
        timeout=400,
    )
