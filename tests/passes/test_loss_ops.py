"""Each mode of the fused head against `F.cross_entropy`, in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from yafsdp_compile.kernels import loss as kernels  # noqa: F401  (importing registers them)
from yafsdp_compile.passes import loss_ops

MODES = ("whole", "early", "late")


def both(mode, rows, classes, reduction, cap=0.0, scale=1.0, smoothing=0.0, trained=(1, 1, 1), ignored=0.3, dtype=None):
    torch.manual_seed(rows * classes)
    shapes = (rows, 5), (classes, 5), (classes,)
    leaves = [torch.randn(shape, dtype=torch.float64).to(dtype or torch.float64) for shape in shapes]
    target = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    upstream = torch.randn(rows if reduction == "none" else (), dtype=torch.float64)

    def plain(hidden, weight, bias):
        logits = F.linear(hidden.double(), weight.double(), bias.double()) * scale
        logits = logits.tanh() * cap if cap else logits
        return F.cross_entropy(logits, target, reduction=reduction, label_smoothing=smoothing)

    def fused(*operands):
        return loss_ops.head_loss(*operands, target, scale, cap, -100, smoothing, reduction, mode).double()

    results = []
    for function in (fused, plain):
        copies = [leaf.clone().requires_grad_(bool(flag)) for leaf, flag in zip(leaves, trained)]
        loss = function(*copies)
        if any(trained):
            loss.backward(upstream)
        results.append([loss.detach(), *(copy.grad for copy in copies)])
    return results


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.sampled_from(MODES),
    st.sampled_from([0, 1, 255, 256, 257, 700]),
    st.sampled_from([1, 7, 512, 513, 1100]),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([0.0, 3.0]),
    st.sampled_from([1.0, 0.25]),
    st.sampled_from([0.0, 0.1]),
    st.tuples(*[st.booleans()] * 3),
)
def test_losses_and_gradients(mode, rows, classes, reduction, cap, scale, smoothing, trained):
    mode = "late" if (mode, reduction) == ("early", "none") else mode
    ours, theirs = both(mode, rows, classes, reduction, cap, scale, smoothing, trained, ignored=0.3 * (rows > 1))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_with_no_target_has_zero_gradients(mode):
    ours, theirs = both(mode, 300, 20, "mean", ignored=1)
    assert not ours[2].any()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("mode", ["early", "late"])
def test_bfloat16_is_as_exact_as_without_chunks(mode):
    def errors(mode):
        ours, theirs = both(mode, 2000, 1100, "mean", dtype=torch.bfloat16)
        return torch.tensor([(a.double() - b.double()).norm() / b.double().norm() for a, b in zip(ours, theirs)])

    assert (errors(mode) < 2 * errors("whole") + 1e-4).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrong", [-3, 9])
def test_a_target_out_of_range_raises(mode, wrong):
    hidden, weight = torch.randn(2, 4, requires_grad=True), torch.randn(9, 4)
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        loss_ops.head_loss(hidden, weight, None, torch.tensor([1, wrong]), 1.0, 0.0, -100, 0.0, "mean", mode)
