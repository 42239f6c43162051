"""Triton kernels that read on the device how many rows there are, so that empty room costs no time."""

# Triton reads annotations as types of its own.
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each program takes every so-manieth row, in blocks of columns.
_PROGRAMS, _BLOCK = 4096, 1024


@triton.jit
def _take(x, sources, count, out, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, end = tl.program_id(0).to(tl.int64), tl.load(count)
    while row < end:
        source = tl.load(sources + row).to(tl.int64)
        tl.store(out + row * WIDTH + columns, tl.load(x + source * stride + columns, columns < WIDTH), columns < WIDTH)
        row += tl.num_programs(0)


@triton.jit
def _sum(x, places, out, stride, EACH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(EACH):
        row = tl.load(places + token * EACH + choice).to(tl.int64)
        total += tl.load(x + row * stride + columns, columns < tl.where(row < 0, 0, WIDTH), 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)


@triton.jit
def _add(a, b, count, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, end = tl.program_id(0).to(tl.int64), tl.load(count)
    while row < end:
        at, inside = row * WIDTH + columns, columns < WIDTH
        total = tl.load(a + at, inside).to(tl.float32) + tl.load(b + at, inside).to(tl.float32)
        tl.store(out + at, total.to(out.dtype.element_ty), inside)
        row += tl.num_programs(0)


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """The value and the slope. tanh(z) is 2 sigmoid(2 z) - 1."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        value, slope = x * share, share * (1 + x * (1 - share))
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        value, slope = x * share, share * (1 + x * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x))
    else:
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def _gate(
    x, weights, count, out, ACTIVATION: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, end = tl.program_id(0).to(tl.int64), tl.load(count)
    while row < end:
        at, inside = row * (1 + GATED) * WIDTH + columns, columns < WIDTH
        value, _ = _activate(tl.load(x + at, inside, 0.0).to(tl.float32), ACTIVATION)
        if GATED:
            value *= tl.load(x + at + WIDTH, inside, 0.0).to(tl.float32)
        value *= tl.load(weights + row).to(tl.float32)
        tl.store(out + row * WIDTH + columns, value.to(out.dtype.element_ty), inside)
        row += tl.num_programs(0)


@triton.jit
def _gate_backward(
    upstream,
    x,
    weights,
    count,
    for_x,
    for_weights,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, end = tl.program_id(0).to(tl.int64), tl.load(count)
    while row < end:
        weight, total = tl.load(weights + row).to(tl.float32), tl.zeros([BLOCK], tl.float32)
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            at, inside = row * (1 + GATED) * WIDTH + columns, columns < WIDTH
            given = tl.load(upstream + row * WIDTH + columns, inside, 0.0).to(tl.float32)
            value, slope = _activate(tl.load(x + at, inside, 0.0).to(tl.float32), ACTIVATION)
            if GATED:
                tl.store(for_x + at + WIDTH, (given * weight * value).to(for_x.dtype.element_ty), inside)
                given *= tl.load(x + at + WIDTH, inside, 0.0).to(tl.float32)
            tl.store(for_x + at, (given * weight * slope).to(for_x.dtype.element_ty), inside)
            total += given * value
        tl.store(for_weights + row, tl.sum(total).to(for_weights.dtype.element_ty))
        row += tl.num_programs(0)


def _launch(kernel: Any, rows: int, width: int, *args: Any, loops: bool = False) -> None:
    """A kernel that `loops` over a row's blocks gets one program for all of them."""
    block = min(triton.next_power_of_2(width), _BLOCK)
    with torch.cuda.device(args[0].device):
        kernel[rows, 1 if loops else triton.cdiv(width, block)](*args, width, block)


def _in_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def take_rows(x: Tensor, sources: Tensor, ends: Tensor) -> Tensor:
    x, out = _in_rows(x), x.new_empty(len(sources), x.shape[1])
    _launch(_take, min(len(out), _PROGRAMS), x.shape[1], x, sources.contiguous(), ends[-1:], out, x.stride(0))
    return out


def sum_rows(x: Tensor, places: Tensor) -> Tensor:
    x, out = _in_rows(x), x.new_empty(len(places), x.shape[1])
    _launch(_sum, len(out), x.shape[1], x, places.contiguous(), out, x.stride(0), places.shape[1])
    return out


def add_rows(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    out = a.new_empty(a.shape)
    _launch(_add, min(len(a), _PROGRAMS), a.shape[1], a.contiguous(), b.contiguous(), ends[-1:], out)
    return out


def gate_rows(x: Tensor, weights: Tensor, ends: Tensor, activation: str, is_gated: bool) -> Tensor:
    out, given = x.new_empty(len(x), x.shape[1] // (1 + is_gated)), (x.contiguous(), weights.contiguous(), ends[-1:])
    _launch(_gate, min(len(x), _PROGRAMS), out.shape[1], *given, out, activation, int(is_gated))
    return out


def gate_rows_backward(
    upstream: Tensor, x: Tensor, weights: Tensor, ends: Tensor, activation: str, is_gated: bool
) -> tuple[Tensor, Tensor]:
    given = upstream.contiguous(), x.contiguous(), weights.contiguous(), ends[-1:]
    results, programs = (x.new_empty(x.shape), weights.new_empty(weights.shape)), min(len(x), _PROGRAMS)
    _launch(_gate_backward, programs, upstream.shape[1], *given, *results, activation, int(is_gated), loops=True)
    return results
