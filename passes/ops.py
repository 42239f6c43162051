"""The operators in our graphs. This file gives their signatures; the runtime gives their kernels.

Before `apply_plan`, a graph holds two markers that never run:

    unshard       the full weight with this index; of a quantized one, the tensor that lies at an offset in its bytes
    reduce_grad   its derivative: this tensor is the weight's gradient

Afterwards it holds the other operators. Each declares that it mutates the arena, which stops Inductor
from moving a read of a weight across it. `arena` lists one view of the same memory for each dtype, and
offsets are in bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

library = torch.library.Library("yafsdp", "DEF")


def define(schema: str, *tags: torch.Tag) -> Any:
    return getattr(torch.ops.yafsdp, library.define(schema, tags=tags)).default


def composite(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function one node of Dynamo's graph, which becomes the operators that it calls when it is traced."""

    def register(function: Callable[..., Any]) -> Any:
        operator = define(function.__name__ + signature)
        library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return operator

    return register


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function the kernel of the operator with its name, on every device."""
    library.impl(function.__name__, function, "CompositeExplicitAutograd")
    return function


def _define(schema: str) -> Any:
    # The kernels take any strides, so Inductor need not copy an input to restride it.
    return define(schema, torch.Tag.flexible_layout)


def _define_on_arena(name: str, arguments: str) -> Any:
    op = _define(f"{name}(Tensor(a!)[] arena, {arguments}) -> ()")
    torch.library.register_fake(op, lambda *args: None, lib=library)
    return op


# `token` tells the runtime whose parameters a call reads. `anchor` is the scalar through which autograd
# reaches them.
unshard = _define(
    "unshard(Tensor token, Tensor anchor, int weight, int[] shape, ScalarType dtype, int offset=0) -> Tensor"
)
reduce_grad = _define("reduce_grad(Tensor token, Tensor gradient, int weight) -> Tensor")
# The tensor at an offset in the bytes that are gathered for a weight. `read_parts` replaces it.
part = define("part(Tensor weight, int[] shape, ScalarType dtype, int offset) -> Tensor")
copy_out = _define("copy_out(Tensor weight) -> Tensor")

gather_start = _define_on_arena("gather_start", "int bucket, int[] weights, int[] offsets, bool kept")
gather_wait = _define_on_arena("gather_wait", "int bucket")
# The rows of a table that is `looked_up`. They come from all ranks, and not from the arena.
look_up = _define("look_up(Tensor(a!)[] arena, int weight, Tensor indices, int width, ScalarType dtype) -> Tensor")
write_gradients = _define_on_arena("write_gradients", "int[] weights, int[] offsets, Tensor[] gradients")
write_matmul = _define_on_arena("write_matmul", "int[] weights, int[] offsets, Tensor a, Tensor b, bool transposed")
# With `add`, it adds the rows to the gradient that has been written at the offset.
write_rows = _define_on_arena("write_rows", "int[] weights, int[] offsets, Tensor indices, Tensor rows, bool add=False")
reduce_start = _define_on_arena("reduce_start", "int bucket, int[] weights, int[] offsets")
reduce_wait = _define_on_arena("reduce_wait", "int bucket")
# Leaves the wait to the runtime, which waits before it reuses the memory and before backward returns.
reduce_defer = _define_on_arena("reduce_defer", "int bucket")

GRADIENT_WRITES = (write_gradients, write_matmul, write_rows)
ARENA_OPS = (gather_start, gather_wait, look_up, *GRADIENT_WRITES, reduce_start, reduce_wait, reduce_defer)


@torch.library.register_fake(unshard, lib=library)
def _(token: Tensor, anchor: Tensor, weight: int, shape: list[int], dtype: torch.dtype, offset: int = 0) -> Tensor:
    return anchor.new_empty(shape, dtype=dtype)


@torch.library.register_fake(reduce_grad, lib=library)
def _(token: Tensor, gradient: Tensor, weight: int) -> Tensor:
    return gradient.new_empty((), dtype=torch.float32)


@torch.library.register_fake(look_up, lib=library)
def _(arena: object, weight: int, indices: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, width), dtype=dtype)


@torch.library.register_fake(copy_out, lib=library)
def _(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.shape)


def _save_token(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.weight = inputs[2]


def _differentiate_unshard(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return None, reduce_grad(ctx.saved_tensors[0], gradient, ctx.weight), None, None, None


torch.library.register_autograd(unshard, _differentiate_unshard, setup_context=_save_token, lib=library)


@torch.library.register_fake(part, lib=library)
def _(weight: Tensor, shape: list[int], dtype: torch.dtype, offset: int) -> Tensor:
    return weight.new_empty(shape, dtype=dtype)


def part_of(raw: Tensor, shape: Sequence[int], dtype: torch.dtype, offset: int) -> Tensor:
    """What `part` stands for, given the bytes."""
    return raw[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
