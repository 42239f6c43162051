import pytest
import torch
from torch._dynamo.utils import counters, graph_break_reasons
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint

from yafsdp_compile._torch import dry_runs


@pytest.fixture
def graphs():
    """A backend that keeps the graphs that it gets."""

    class Graphs(list):
        def __call__(self, module, inputs):
            self.append(module)
            return module

    torch.compiler.reset()
    found = Graphs()
    found.compile = lambda function, **settings: torch.compile(function, backend=lambda *x: found(*x), **settings)
    yield found
    torch.compiler.reset()


def test_a_value_is_guessed_only_if_that_is_asked_for():
    with dry_runs.fake_mode(guesses := []):
        values = [torch.ones((), dtype=dtype).item() for dtype in (torch.float32, torch.int64, torch.bool)]
        with pytest.raises(dry_runs.NEEDS_VALUES) as caught:
            torch.ones(3).nonzero()
    assert [repr(value) for value in values] == ["0.0", "0", "False"] and len(guesses) == 3
    assert "nonzero" in str(caught.value.func)
    with dry_runs.fake_mode(), pytest.raises(dry_runs.NEEDS_VALUES) as caught:
        torch.ones(()).item()
    assert "scalar" in str(caught.value.func)


def test_a_size_hint_adds_no_guard():
    env = ShapeEnv()
    size = torch._subclasses.FakeTensorMode(shape_env=env).from_tensor(torch.ones(5)).shape[0]
    assert isinstance(size, torch.SymInt)
    assert [dry_runs.size_hint(one) for one in (2 * size, env.create_unbacked_symint(), 7)] == [10, 1, 7]
    assert not env.guards and not env.replacements


def test_dynamo_forgets_code_and_shapes_and_keeps_what_it_had(graphs):
    old = graphs.compile(lambda x: x.sin())
    new = graphs.compile(lambda x: x.cos())
    old(torch.ones(3))
    with dry_runs.scratch_dynamo():
        new(torch.ones(3))
        new(torch.ones(4))
    old(torch.ones(3))
    assert len(graphs) == 3
    new(torch.ones(5))
    inputs = [len(module.graph.find_nodes(op="placeholder")) for module in graphs]
    # A size that has varied is an input too.
    assert inputs == [1, 1, 2, 1]


def broken(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def test_a_break_is_listed_with_its_line_and_ends_a_graph(graphs):
    place, before = f"{__file__}:{broken.__code__.co_firstlineno + 2}", (dict(counters), len(graph_break_reasons))
    with dry_runs.scratch_dynamo() as breaks:
        graphs.compile(broken)(torch.ones(3))
        ((message, where),) = [one for one in breaks() if one[1]]
    assert "graph_break" in message and where == place
    assert [(dry_runs.break_reason(one), dry_runs.break_place(one)) for one in graphs] == [(message, place), ("", "")]
    assert (dict(counters), len(graph_break_reasons)) == before


def test_a_break_that_skips_its_frame_is_listed_too(graphs):
    def looping(x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    with dry_runs.scratch_dynamo() as breaks:
        graphs.compile(looping)(torch.ones(3))
        assert not graphs and any("graph_break" in message for message, _ in breaks())


def test_a_backends_error_comes_as_itself(graphs):
    with pytest.raises(ZeroDivisionError), dry_runs.scratch_dynamo():
        torch.compile(lambda x: x.sin(), backend=lambda *_: 1 / 0)(torch.ones(3))


def test_patience_covers_recompiles_and_side_effects_under_a_checkpoint(graphs):
    calls = []

    def block(x):
        calls.append(None)
        return x.sin()

    compiled = graphs.compile(lambda x: checkpoint(block, x, use_reentrant=False), dynamic=False, fullgraph=True)
    with dry_runs.patient_dynamo(recompiles := torch._dynamo.config.recompile_limit + 1):
        for size in range(recompiles):
            compiled(torch.ones(size + 1, requires_grad=True))
    assert len(graphs) == recompiles
