import re
from dataclasses import replace

import pytest
import torch
from expecttest import assert_expected_inline

from tests.passes.models import Function, applied, chain, traced, up_to
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.passes import apply_plan, default_passes, ops, run_passes, write_gradients_in_place
from yafsdp_compile.passes.nodes import reads_data
from yafsdp_compile.schedule.hardware import PROFILES
from yafsdp_compile.simulation.sizes import tensors_of
from yafsdp_compile.testing import assert_equivalent, graph_text, trace

BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
ROUNDED = {"rtol": 2e-2, "atol": 2e-2}


def rewritten(graphs, **tolerance):
    """Checks the numbers, and returns the lines that make or write a gradient, before and after the pass."""
    before = applied(graphs, *up_to(apply_plan))
    after = applied(before, write_gradients_in_place)
    run_passes(graphs.copy(), up_to(write_gradients_in_place))
    assert_equivalent(before, after, **tolerance)
    # The offsets are the planner's business.
    texts = (re.sub(r"@\d+", "", graph_text(one)) for one in (before, after))
    return ["\n".join(re.findall(r"(?:d\(\w+\) = |write_).*", text)) for text in texts]


def test_a_product_lands_in_the_arena():
    before, after = rewritten(chain("ab"))
    assert_expected_inline(
        before,
        """\
d(b) = mm(_, _)
write_gradients(b)
d(a) = mm(_, _)
write_gradients(a)""",
    )
    assert_expected_inline(
        after,
        """\
write_matmul(b)
write_matmul(a)""",
    )


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda m, x: x @ m.w, (8, 5), "write_matmul(w)"),
        (lambda m, x: x @ m.w.t().contiguous(), (5, 8), "write_matmul(w, transposed)"),
        (lambda m, x: x @ m.w.view(8, 6), (2, 4, 6), "write_matmul(w)"),
        (lambda m, x: x @ m.w.permute(1, 0, 2).reshape(8, 6), (2, 4, 6), "write_gradients(w)"),
        (lambda m, x: (x @ m.w) @ m.w, (8, 8), "write_gradients(w)"),
        (lambda m, x: x * m.w, (8,), "write_gradients(w)"),
    ],
    ids=["plain", "transposed", "reshaped", "permuted", "used twice", "no product"],
)
def test_only_a_product_in_the_weights_layout_is_merged(function, shape, expected):
    assert rewritten(traced(Function(function, w=shape)))[1].splitlines()[-1] == expected


def test_a_gradient_that_two_weights_share_is_copied():
    after = rewritten(traced(Function(lambda m, x: x @ (m.v + m.w), v=(8, 8), w=(8, 8))))[1]
    assert "write_matmul" not in after


def test_a_product_of_another_weight_is_copied():
    # By the time of the write, `v` may have left the arena.
    after = rewritten(traced(Function(lambda m, x: x @ (m.v @ m.w), v=(8, 8), w=(8, 8))))[1]
    assert "write_matmul" not in after


@pytest.mark.parametrize("world_size", [2, 64], ids=["narrow", "wide"])
def test_a_product_lands_in_a_slot_of_either_dtype(world_size):
    graphs = traced(Function(lambda m, x: x @ m.w, w=(8, 8)), world_size=world_size, **BF16)
    graphs.hardware, graphs.topology = PROFILES["h100-80gb"], replace(graphs.topology, concurrent=False)
    assert rewritten(graphs, **ROUNDED)[1] == "write_matmul(w)"
    assert applied(graphs, *up_to(apply_plan)).weights[0].gradient_dtype.itemsize == (2 if world_size == 2 else 4)


@pytest.mark.parametrize("inductor", [False, True])
def test_the_cast_after_a_product_under_autocast_goes(inductor):
    with torch.autocast("cpu", torch.bfloat16):
        graphs = traced(Function(lambda m, x: torch.nn.functional.linear(x, m.w), w=(5, 8)), inductor=inductor)
    assert rewritten(graphs, **ROUNDED)[1] == "write_matmul(w)"


@pytest.mark.parametrize("precision", [{}, BF16])
@pytest.mark.parametrize("padding", [None, 1])
def test_an_embeddings_rows_are_added_up_in_the_arena(padding, precision):
    # Only Inductor's decompositions turn an embedding's backward into the scatter that the pass knows.
    model = Function(lambda m, x: torch.nn.functional.embedding(x, m.w, padding), w=(5, 8))
    graphs = traced(model, torch.zeros(2, 3, dtype=torch.long), inductor=True, **precision)
    assert rewritten(graphs)[1] == "write_rows(w)"


@pytest.mark.parametrize("precision", [{}, BF16])
def test_a_tied_embeddings_rows_are_added_to_the_heads_gradient(precision):
    model = Function(lambda m, x: torch.nn.functional.embedding(x, m.w).tanh() @ m.w.t(), w=(5, 8))
    graphs = traced(model, torch.zeros(2, 3, dtype=torch.long), inductor=True, **precision)
    after = rewritten(graphs, **ROUNDED if precision else {})[1]
    assert after.splitlines()[-2:] == ["write_gradients(w)", "write_rows(w, added)"]


@pytest.mark.parametrize("world_size", [8, 64])
def test_only_products_and_lookups_touch_a_llamas_full_matrices(world_size):
    """No other size in this model equals a matrix's, so any other pass over one would show."""
    with torch.device("meta"):
        model, tokens = Llama(LlamaShape(128, 2, 2, 320, 704, kv_heads=1)), torch.zeros(1, 7, dtype=torch.long)
    options = {"hardware": "h100-80gb"}
    graphs = trace(model, tokens, tokens, world_size=world_size, options=options, **BF16)
    run_passes(graphs, default_passes())
    sizes = {weight.numel for weight in graphs.weights if len(weight.shape) == 2}

    def is_full(node):
        return node.op != "placeholder" and any(tensor.numel() in sizes for tensor in tensors_of(node))

    nodes = [node for module in graphs.modules.values() for node in module.graph.nodes if reads_data(node)]
    assert not [node for node in nodes if is_full(node)]
    readers = {str(node.target) for node in nodes if any(map(is_full, node.all_input_nodes))}
    assert readers <= {"aten.mm.default", "aten.addmm.default", "aten.embedding.default"}
    assert sum(node.target is ops.write_matmul for node in nodes) == 2 * 7 + 1


def test_inference_is_left_alone():
    with torch.no_grad():
        assert rewritten(traced(Function(lambda m, x: x @ m.w, w=(8, 8)))) == ["", ""]
