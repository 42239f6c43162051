"""The kernels of the operators that `yafsdp_compile.passes.ops` declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.passes import ops
from yafsdp_compile.runtime.reduces import gradient_view
from yafsdp_compile.runtime.runtime import active

Indices = Sequence[int]


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    ops.library.impl(function.__name__, function, "CompositeExplicitAutograd")
    return function


@_kernel
def gather_start(arena: object, bucket: int, weights: Indices, offsets: Indices, kept: bool) -> None:
    call = active[-1]
    placed = call.gathering[bucket] = call.bound.place(weights, offsets, gradient=False)
    call.runtime.gather(call, placed)


@_kernel
def gather_wait(arena: object, bucket: int) -> None:
    call = active[-1]
    if call.check.doubtful:
        call.runtime.confirm(call)
    call.arena.contents[call.gathering.pop(bucket)].wait()


def _destinations(weights: Indices, offsets: Indices) -> list[Tensor]:
    call = active[-1]
    for index, offset in zip(weights, offsets):
        call.arena.claim(call.bound.place([index], [offset], gradient=True))
    return [gradient_view(call.arena, o, call.bound.program.weights[i]) for i, o in zip(weights, offsets)]


@_kernel
def write_gradients(arena: object, weights: Indices, offsets: Indices, gradients: Sequence[Tensor]) -> None:
    for destination, gradient in zip(_destinations(weights, offsets), gradients):
        destination.copy_(gradient)


@_kernel
def write_matmul(arena: object, weights: Indices, offsets: Indices, a: Tensor, b: Tensor, transposed: bool) -> None:
    if transposed:
        a, b = b.t(), a.t()
    torch.mm(a, b, out=_destinations(weights, offsets)[0].view(a.shape[0], b.shape[1]))


@_kernel
def write_rows(arena: object, weights: Indices, offsets: Indices, indices: Tensor, rows: Tensor) -> None:
    _destinations(weights, offsets)[0].zero_().index_put_((indices,), rows, accumulate=True)


@_kernel
def reduce_start(arena: object, bucket: int, weights: Indices, offsets: Indices) -> None:
    call = active[-1]
    placed = call.reducing[bucket] = call.bound.place(weights, offsets, gradient=True)
    call.runtime.reduce(call, placed)


@_kernel
def reduce_wait(arena: object, bucket: int) -> None:
    call = active[-1]
    call.arena.claim(call.reducing.pop(bucket))


@_kernel
def reduce_defer(arena: object, bucket: int) -> None:
    pass


@_kernel
def copy_out(weight: Tensor) -> Tensor:
    return weight.clone(memory_format=torch.contiguous_format)
