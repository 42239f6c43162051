"""Triton's interpreter pays for each operation, and hardly for its size. These make it take fewer and larger ones."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

_BLOCK_ELEMENTS = 2**17


def install() -> None:
    builder = interpreter.interpreter_builder
    # It does each integer operation again in 64 bits, for an assertion that is off.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter.ReduceOps.generic_reduce, interpreter.ScanOps.generic_scan = _reduce, _scan
    _patch_once_for_each_kernel()
    _widen_blocks()


def _patch_once_for_each_kernel() -> None:
    """It replaces all of `triton.language` for a kernel, and would look through it again for each function called."""
    InterpretedFunction.__call__ = lambda function, *args, **kwargs: function.rewrite()(*args, **kwargs)
    # It takes the modules to patch from the globals of what it is given.
    patch, all_modules = interpreter._patch_lang, SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    interpreter._patch_lang = lambda kernel: patch(all_modules)


def _widen_blocks() -> None:
    """Inductor's own kernels are right for any block up to a limit, and it would take the smallest."""
    run = CachingAutotuner.run

    def widened(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        blocks, hints = tuner.configs[0].kwargs, tuner.size_hints or {}
        is_plain = tuner.inductor_meta.get("grid_type") in ("Grid1D", "Grid2D") and not tuner.custom_kernel
        if is_plain and "XBLOCK" in blocks and blocks.keys() <= {"XBLOCK", "YBLOCK", "R0_BLOCK"} and "x" in hints:
            others = math.prod(blocks.get(f"{axis.upper()}BLOCK", size) for axis, size in hints.items() if axis != "x")
            tuner.configs = [config := copy.copy(tuner.configs[0])]
            widest = min(hints["x"], TRITON_MAX_BLOCK["X"], _BLOCK_ELEMENTS // others)
            config.kwargs = blocks | {"XBLOCK": max(blocks["XBLOCK"], widest)}
        return run(tuner, *args, **kwargs)

    CachingAutotuner.run = widened


def _combined(operation: Any, like: Sequence[Any], left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> Any:
    """The sides have any shape, but a block must be a power of two."""
    shape, count = left[0].shape, left[0].size
    flat = (np.resize(one, max(1 << (count - 1).bit_length(), 2)) for one in (*left, *right))
    results = operation.combine_fn(*(operation.to_tensor(data, one.dtype) for data, one in zip(flat, [*like, *like])))
    results = results if isinstance(results, tuple | tl.tuple) else [results]
    return [one.handle.data[:count].reshape(shape) for one in results]


def _reduce(operation: Any, tensors: Sequence[Any]) -> list[Any]:
    """In pairs of neighbours."""
    dims = len(tensors[0].shape)
    tensors, axis = operation.unravel(tensors, operation.axis)
    values = [np.moveaxis(one.handle.data, axis, 0) for one in tensors]
    while len(values[0]) > 1:
        values = _combined(operation, tensors, [one[::2] for one in values], [one[1::2] for one in values])
    values = [np.moveaxis(one, 0, axis) if operation.keep_dims else one[0] for one in values]
    if operation.keep_dims and operation.axis is None:
        values = [one.reshape((1,) * dims) for one in values]
    return [operation.to_tensor(data, one.dtype) for data, one in zip(values, tensors)]


def _scan(operation: Any, tensors: Sequence[Any]) -> list[Any]:
    """Each round doubles how far back an element reaches."""
    values, reach = [np.moveaxis(one.handle.data, operation.axis, 0) for one in tensors], 1
    while reach < len(values[0]):
        ends = _combined(operation, tensors, [one[:-reach] for one in values], [one[reach:] for one in values])
        values, reach = [np.concatenate([one[:reach], end]) for one, end in zip(values, ends)], 2 * reach
    moved = (np.ascontiguousarray(np.moveaxis(one, 0, operation.axis)) for one in values)
    return [operation.to_tensor(data, one.dtype) for data, one in zip(moved, tensors)]
