"""The kernels of the operators that `yafsdp_compile.passes.loss_ops` declares. None makes the host wait."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.passes import loss_ops
from yafsdp_compile.passes.loss_ops import LossRecipe, wide


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    def without_autocast(*args: Any) -> Any:
        with torch.autocast(args[1].device.type, enabled=False):
            return function(*args)

    loss_ops.library.impl(function.__name__, without_autocast, "CompositeExplicitAutograd")
    return function


class _Chunk:
    """Some rows or columns of the logits. Each step reuses the memory of the one before."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, recipe: LossRecipe) -> None:
        self.recipe = recipe
        self.product = torch.nn.functional.linear(hidden, weight, bias)
        self.values = self.product.to(wide(hidden.dtype))
        if recipe.inner != 1:
            self.values.mul_(recipe.inner)
        self.tanh = self.values.tanh() if recipe.outer else None
        if self.tanh is not None:
            torch.mul(self.tanh, recipe.outer, out=self.values)

    def losses(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Needs whole rows, and leaves their log-probabilities. Also returns what it subtracted for that."""
        counts, smoothing = target != self.recipe.ignored, self.recipe.smoothing
        columns = torch.where(counts, target, 0)[:, None]
        before = self.values.gather(1, columns)
        torch.log_softmax(self.values, 1, out=self.values)  # type: ignore[call-overload]
        chosen = self.values.gather(1, columns)
        mixed = chosen[:, 0] * (1 - smoothing) + self.values.mean(1) * smoothing if smoothing else chosen[:, 0]
        return torch.where(counts, -mixed, 0), torch.where(counts, (before - chosen)[:, 0], torch.inf)

    def gradient(self, target: Tensor, first: int, classes: int, upstream: Tensor | None = None) -> Tensor:
        """Of the product, from the log-probabilities of the columns from `first` on."""
        recipe, values = self.recipe, self.values.exp_()
        columns = (target - first)[:, None]
        inside = columns.clamp(0, values.shape[1] - 1)
        values.scatter_add_(1, inside, (inside == columns).to(values.dtype) * (recipe.smoothing - 1))
        if recipe.smoothing:
            values.sub_(recipe.smoothing / classes)
        if self.tanh is not None:
            values.addcmul_(values, self.tanh.square_(), value=-1)
        factors = values.new_ones(len(values)) if upstream is None else upstream
        factors = torch.where(target != recipe.ignored, factors * (recipe.inner * (recipe.outer or 1)), 0)
        return torch.mul(values, factors[:, None], out=self.product)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.add_(torch.mm(a, b))


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


@_kernel
def row_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *recipe: Any) -> Any:
    losses, norms = (hidden.new_empty(len(hidden), dtype=wide(hidden.dtype)) for _ in range(2))
    for rows in _slices(len(hidden), loss_ops.chunk_rows(weight.shape, False)):
        losses[rows], norms[rows] = _Chunk(hidden[rows], weight, bias, LossRecipe(*recipe)).losses(target[rows])
    return losses, norms


@_kernel
def row_gradients(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> Any:
    *recipe, upstream, norms, wanted = rest
    for_hidden, for_weight, for_bias = loss_ops.empty_gradients(hidden, weight, wanted)
    for_hidden = torch.zeros_like(for_hidden, dtype=wide(hidden.dtype))
    for columns in _slices(len(weight), loss_ops.chunk_columns(weight.shape)):
        chunk = _Chunk(hidden, weight[columns], None if bias is None else bias[columns], LossRecipe(*recipe))
        chunk.values.sub_(norms[:, None])
        gradient = chunk.gradient(target, columns.start, len(weight), upstream)
        if wanted[0]:
            _add_product(for_hidden, gradient, weight[columns])
        if wanted[1]:
            torch.mm(gradient.t(), hidden, out=for_weight[columns])
        if wanted[2]:
            for_bias[columns] = gradient.sum(0)
        del chunk, gradient
    return for_hidden.to(hidden.dtype), for_weight, for_bias


@_kernel
def summed_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> Any:
    *recipe, wanted = rest
    total = hidden.new_zeros((), dtype=wide(hidden.dtype))
    for_hidden = hidden.new_empty(hidden.shape if wanted[0] else 0)
    for_weight, for_bias = (total.new_zeros(weight.shape[:dims] if wanted[3 - dims] else 0) for dims in (2, 1))
    for rows in _slices(len(hidden), loss_ops.chunk_rows(weight.shape, True)):
        chunk = _Chunk(hidden[rows], weight, bias, LossRecipe(*recipe))
        total += chunk.losses(target[rows])[0].sum()
        gradient = chunk.gradient(target[rows], 0, len(weight))
        if wanted[0]:
            torch.mm(gradient, weight, out=for_hidden[rows])
        if wanted[1]:
            _add_product(for_weight, gradient.t(), hidden[rows])
        if wanted[2]:
            for_bias += gradient.sum(0, dtype=total.dtype)
        del chunk, gradient
    return total, for_hidden, for_weight.to(hidden.dtype), for_bias.to(hidden.dtype)


@_kernel
def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    result = a.new_zeros(len(a), b.shape[1], dtype=wide(a.dtype)) if total is None else total.clone()
    _add_product(result, a, b)
    return result


@_kernel
def reading(value: Tensor, *head: Any) -> Tensor:
    return value.clone()
