"""The operators of a linear head with its cross-entropy, which need never hold all logits at once.

    logits = outer * tanh(inner * linear(hidden, weight, bias)),  or without the tanh if `outer` is 0

`head_loss` takes rows of `hidden`, and becomes the other operators when it is traced. Its `mode` is one of:

    "whole"   plain operators, which Inductor fuses. The logits are saved for backward.
    "early"   forward goes through chunks of rows, and makes the gradients too. Backward only scales them.
    "late"    forward keeps one number for each row. Backward computes the logits again, in chunks of columns.

All three read the weight in forward and in backward, so ranks that choose apart still gather alike.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile.passes.ops import composite, define, library

_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor target"
_RECIPE = "float inner, float outer, int ignored, float smoothing"
_GRADIENTS = "Tensor, Tensor, Tensor"
# Fewer rows or columns than these would leave a matrix product waiting for memory.
_LEAST_ROWS, _LEAST_COLUMNS = 256, 512


class LossRecipe(NamedTuple):
    inner: float = 1.0
    outer: float = 0.0
    ignored: int = -100
    smoothing: float = 0.0

    def finish(self, logits: Tensor) -> Tensor:
        logits = logits if self.inner == 1 else logits * self.inner
        return logits.tanh() * self.outer if self.outer else logits


_ANY_STRIDES = torch.Tag.flexible_layout
# Each row's loss, and the logarithm of its softmax's denominator.
row_losses = define(f"row_losses({_OPERANDS}, {_RECIPE}) -> (Tensor, Tensor)", _ANY_STRIDES)
# A gradient that is not `wanted` is empty.
row_gradients = define(
    f"row_gradients({_OPERANDS}, {_RECIPE}, Tensor upstream, Tensor norms, bool[] wanted) -> ({_GRADIENTS})",
    _ANY_STRIDES,
)
summed_loss = define(f"summed_loss({_OPERANDS}, {_RECIPE}, bool[] wanted) -> (Tensor, {_GRADIENTS})", _ANY_STRIDES)
# A copy of `value` that counts as a read of the head, and so does its derivative.
reading = define("reading(Tensor value, Tensor weight, Tensor? bias) -> Tensor", _ANY_STRIDES)
# `total + a @ b`, in at least float32.
add_product = define("add_product(Tensor? total, Tensor a, Tensor b) -> Tensor", _ANY_STRIDES)

CHUNKED = row_losses, row_gradients, summed_loss


def chunk_rows(weight_shape: Any, with_gradients: bool) -> int:
    """With gradients, each chunk is one more pass over the weight's, so chunks are larger."""
    return max(_LEAST_ROWS, weight_shape[1] // (2 if with_gradients else 8))


def chunk_columns(weight_shape: Any) -> int:
    return max(_LEAST_COLUMNS, weight_shape[1])


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@composite(f"({_OPERANDS}, {_RECIPE}, str reduction, str mode) -> Tensor")
def head_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> Tensor:
    *settings, reduction, mode = rest
    recipe, operands = LossRecipe(*settings), (hidden, weight, bias, target)
    wanted = [torch.is_grad_enabled() and one is not None and one.requires_grad for one in operands[:3]]
    if mode == "whole":
        with torch.autocast(hidden.device.type, enabled=False):
            logits = recipe.finish(F.linear(hidden, weight, bias).to(wide(hidden.dtype)))
        total = F.cross_entropy(
            logits, target, ignore_index=recipe.ignored, reduction=reduction, label_smoothing=recipe.smoothing
        )
    else:
        is_early = mode == "early" and any(wanted)
        total = (summed_loss(*operands, *recipe, wanted) if is_early else row_losses(*operands, *recipe))[0]
        total = total if reduction == "none" else total.sum()
        total = total / (target != recipe.ignored).sum() if reduction == "mean" else total
    return reading(total, weight.detach(), None if bias is None else bias.detach())


def empty_gradients(hidden: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    shapes = hidden.shape, weight.shape, weight.shape[:1]
    return tuple(hidden.new_empty(shape if is_wanted else 0) for shape, is_wanted in zip(shapes, wanted))


@torch.library.register_fake(row_losses, lib=library)
def _(hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty(hidden.shape[0], dtype=wide(hidden.dtype)) for _ in range(2))


@torch.library.register_fake(row_gradients, lib=library)
def _(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return empty_gradients(hidden, weight, rest[-1])


@torch.library.register_fake(summed_loss, lib=library)
def _(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return hidden.new_empty((), dtype=wide(hidden.dtype)), *empty_gradients(hidden, weight, rest[-1])


@torch.library.register_fake(add_product, lib=library)
def _(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=wide(a.dtype))


@torch.library.register_fake(reading, lib=library)
def _(value: Tensor, *head: Any) -> Tensor:
    return torch.empty_like(value)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.recipe = inputs[4:]


def _differentiate_rows(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *operands, norms = ctx.saved_tensors
    wanted = [one is not None and needed for one, needed in zip(operands[:3], ctx.needs_input_grad)]
    gradients = row_gradients(*operands, *ctx.recipe, upstream, norms, wanted)
    return *(one if is_wanted else None for one, is_wanted in zip(gradients, wanted)), *[None] * 5


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.wanted = inputs[-1]


def _differentiate_sum(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    # A mean over no targets has an infinite `upstream`, and zeros for gradients.
    scaled = (
        torch.where(one == 0, one, (one.to(upstream.dtype) * upstream).to(one.dtype)) if is_wanted else None
        for one, is_wanted in zip(ctx.saved_tensors, ctx.wanted)
    )
    return *scaled, *[None] * 6


def _save_head(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _read_again(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return reading(upstream, *ctx.saved_tensors), None, None


torch.library.register_autograd(reading, _read_again, setup_context=_save_head, lib=library)
torch.library.register_autograd(row_losses, _differentiate_rows, setup_context=_save_operands, lib=library)
torch.library.register_autograd(summed_loss, _differentiate_sum, setup_context=_save_gradients, lib=library)
