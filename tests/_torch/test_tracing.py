import functools

import pytest
import torch

from yafsdp_compile._torch import dry_runs, dynamo, tracing

X = torch.arange(3.0)


@pytest.fixture
def compile_counting():
    """It also gives the names of what each graph calls."""
    graphs = []

    def backend(module, _):
        graphs.append([getattr(one.target, "__name__", one.target) for one in module.graph.nodes if "call" in one.op])
        return module

    torch.compiler.reset()
    yield lambda function: (torch.compile(function, backend=backend), graphs)
    torch.compiler.reset()


@torch.compiler.disable
def hidden(x, factor):
    return x * factor


def _times(factor, x):
    return x.mul(factor)


def test_a_disabled_function_can_be_replaced(compile_counting):
    def replace(function, given):
        assert function is hidden and given[0].shape == (3,)
        return functools.partial(_times, given["factor"]) if given["factor"] == 2 else None

    run, graphs = compile_counting(lambda x, factor: hidden(x.sin(), factor=factor).cos())
    with tracing.replacing_disabled(replace):
        for factor in (2, 3):
            assert torch.equal(run(X, factor), (X.sin() * factor).cos())
    assert graphs == [["sin", "mul", "cos"], ["sin"], ["cos"]]


def test_a_long_loop_is_given_up_and_the_break_is_noted(compile_counting):
    def loop(x):
        for _ in range(40):
            x = x.sin()
        return x

    (run, graphs), notes = compile_counting(lambda x: loop(x).cos()), []
    with (
        tracing.ending_loops(lambda turns, nodes: len([*nodes]) > 9),
        tracing.noting_breaks(lambda *x: notes.append(x)),
    ):
        assert torch.equal(run(X), loop(X).cos())
    ((message, lines),) = notes
    assert graphs == [["cos"]] and "A long loop" in message and __file__ in lines[-1]


def test_no_graph_starts_in_a_function_that_is_still_traced_with_its_caller(compile_counting):
    def decorator(function):
        return functools.wraps(function)(lambda x: function(x.tan()))

    def below(x):
        return x.cos()

    def caller(x):
        return helper(x)

    for or_below, expected in ((False, [["cos"]]), (True, [])):
        torch.compiler.reset()
        helper = decorator(lambda x: below(x.sin()))
        dynamo.start_no_graph_in(helper, or_below)
        dynamo.skip_code(caller.__code__)
        run, graphs = compile_counting(caller)
        graphs.clear()
        run(X)
        assert graphs == expected
        compile_counting(lambda x: caller(x))[0](X)
        assert graphs[-1] == ["tan", "sin", "cos"]


def test_a_selection_by_a_mask_can_be_traced(compile_counting):
    run, graphs = compile_counting(lambda x: x[x > 0].sin())
    with dynamo.tracing_selections():
        assert torch.equal(run(X), X[1:].sin()) and len(graphs) == 1


def test_integers_are_guessed_and_draws_refused():
    with dry_runs.fake_mode():
        counts = torch.ones(2, dtype=torch.long)
    with dry_runs.guessing(counts, 5):
        assert counts.sum().item() == len(counts.repeat_interleave(counts)) == 5
        with pytest.raises(NotImplementedError):
            torch.rand(2)
