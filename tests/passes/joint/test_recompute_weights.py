import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

from tests.passes.models import Function, traced
from yafsdp_compile.passes import ops
from yafsdp_compile.testing import graph_text
from yafsdp_compile.testing.equivalence import evaluate, saved_positions

# The pass runs on the joint graph, so its work shows in the graphs that the first of the other passes receives.
READS = {
    "view": lambda m, x: x @ m.w.t(),
    "cast": lambda m, x: (x.double() @ m.w.double()).float(),
    "elementwise": lambda m, x: x @ (m.w.tanh() + 1),
    "concatenation": lambda m, x: x @ torch.cat([m.w, m.w], dim=1),
    "chunks": lambda m, x: x @ m.w.chunk(2, dim=1)[1],
    "checkpoints": lambda m, x: checkpoint(
        lambda y: (y @ m.w).sin(), checkpoint(lambda y: (y @ m.w).sin(), x, use_reentrant=False), use_reentrant=False
    ),
}


def test_backward_gathers_the_weight_again():
    graphs = traced(Function(READS["view"], w=(8, 8)), torch.randn(4, 8, requires_grad=True))
    lines = graph_text(graphs).splitlines()
    # The order within backward is the partitioner's.
    assert_expected_inline(
        "\n".join(lines[:4] + sorted(lines[4:])),
        """\
forward:
  unshard(w)
  mm(_, w)
backward:
  d(w) = mm(_, _)
  mm(_, w)
  reduce_grad(w)
  unshard(w)""",
    )


@pytest.mark.parametrize("kind", READS)
def test_nothing_of_a_weights_size_is_saved_and_gradients_match_autograd(kind):
    model, x = Function(READS[kind], w=(8, 8)), torch.randn(3, 8, requires_grad=True)
    graphs = traced(model, x)
    inputs = {node.name: node.meta["val"] for node in graphs.backward.graph.find_nodes(op="placeholder")}
    assert all(3 in value.shape for value in inputs.values() if value.ndim == 2)
    assert len(graphs.backward.graph.find_nodes(op="call_function", target=ops.unshard)) == 1

    output = model(x)
    tangent = torch.randn_like(output)
    output.backward(tangent)
    token, anchor, data = (node.name for node in graphs.forward.graph.find_nodes(op="placeholder"))
    values = {**dict.fromkeys(inputs, tangent), token: torch.zeros(3), anchor: torch.zeros(()), data: x.detach()}
    results = evaluate(graphs, [model.w.detach()], values, saved_positions(graphs))
    torch.testing.assert_close(results["output 0 of forward"], output)
    torch.testing.assert_close(results["gradient of w"], model.w.grad)


def test_what_backward_gathers_does_not_depend_on_the_batch():
    # Recomputing `x + w` saves memory for some batches only, and would take a gather of `w`.
    model = Function(lambda m, x: (x + m.w).sin().sum(0) * x.cos().sum(0), w=(8,))
    texts = {graph_text(traced(model, torch.randn(rows, 8, requires_grad=True))) for rows in (2, 4096)}
    assert len(texts) == 1
    assert "unshard" not in texts.pop().partition("backward:")[2]


def test_a_random_function_of_a_weight_is_not_drawn_again():
    model = Function(lambda m, x: x @ torch.nn.functional.dropout(m.w, 0.5), w=(8, 8))
    graphs = traced(model, torch.randn(4, 8, requires_grad=True))

    def draws(module):
        return sum(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in module.graph.nodes)

    assert (draws(graphs.forward), draws(graphs.backward)) == (1, 0)
