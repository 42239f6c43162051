import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.passes.models import Function, applied, pinned, traced
from yafsdp_compile.passes import gather_casts, ops, run_passes
from yafsdp_compile.testing import assert_equivalent, graph_text

BF16, FP32 = torch.bfloat16, torch.float32


def under_autocast(function, **settings):
    with torch.autocast("cpu", BF16):
        return traced(Function(function, w=(8, 8), v=(8,)), **settings)


def test_the_cast_is_gathered_and_the_norm_is_not():
    before = under_autocast(lambda m, x: F.linear(x * m.v, m.w))
    after = applied(before, gather_casts)
    assert [(one.name, one.dtype, one.gradient_dtype) for one in after.weights] == [
        ("v", FP32, FP32),
        ("w", BF16, FP32),
    ]
    assert_expected_inline(
        graph_text(after),
        """\
forward:
  unshard(v)
  mul(_, v)
  unshard(w)
  mm(_, w)
backward:
  d(w) = mm(_, _)
  unshard(w)
  mm(_, w)
  d(v) = sum(_)
  reduce_grad(w)
  reduce_grad(v)""",
    )
    assert_equivalent(before, after, rtol=0, atol=0)


# The dtype in which `w` is gathered, and that of its gradient.
CASES = {
    "with a bias": (lambda m, x: F.linear(x, m.w, m.v), BF16, BF16),
    "transposed first": (lambda m, x: x @ m.w.t(), BF16, BF16),
    "in chunks of rows": (lambda m, x: sum(F.linear(x, part) for part in m.w.chunk(2)), BF16, FP32),
    "twice": (lambda m, x: x @ m.w @ m.w, BF16, FP32),
    "returned": (lambda m, x: (x @ m.w.detach(), m.w.bfloat16()), BF16, BF16),
    "also in float32": (lambda m, x: x @ m.w + m.w.sum(), FP32, FP32),
    "to two dtypes": (lambda m, x: x @ m.w + m.w.half().sum(), FP32, FP32),
    "some columns": (lambda m, x: x @ m.w[:, :4], FP32, FP32),
    "restrided": (lambda m, x: x @ m.w[4:].bfloat16().as_strided((8, 4), (4, 1), 0), FP32, FP32),
}


@pytest.mark.parametrize(("name", "inductor"), [*((name, False) for name in CASES), ("with a bias", True)])
def test_no_number_changes(name, inductor):
    function, gathered, gradient = CASES[name]
    before = under_autocast(function, inductor=inductor)
    after = applied(before, gather_casts)
    index = [weight.name for weight in after.weights].index("w")
    markers = after.backward.graph.find_nodes(op="call_function", target=ops.reduce_grad)
    (value,) = (node.args[1].meta["val"] for node in markers if node.args[2] == index)
    assert (after.weights[index].dtype, value.dtype) == (gathered, gradient)
    assert_equivalent(before, after, rtol=0, atol=0)
    run_passes(after, pinned())
    assert after.weights[index].sum_dtype == FP32
    assert after.weights[index].gradient_dtype in (gradient, FP32)
