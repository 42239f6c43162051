"""Triton's own interpreter runs its kernels. This adds what it lacks: bfloat16, libdevice, and what libraries use."""

from __future__ import annotations

import ast
import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.language.extra import libdevice
from triton.runtime import JITFunction, interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from benchmarks.hollow.emulated import take_turn

_FUNCTIONS = (
    "abs ceil cos erf exp exp2 expm1 floor fmod isinf isnan log log1p log2 pow rsqrt signbit sin sqrt tanh trunc"
)


def install() -> None:
    convert, atomic = interpreter._implicit_cvt, InterpreterBuilder.create_atomic_rmw
    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def cast_any(builder: Any, x: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return cast(builder, _widened(x), dtype)
        return TensorHandle(torch.tensor(_widened(x).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def binary_any(builder: Any, a: Any, b: Any, operation: Any) -> Any:
        result = binary(builder, _widened(a), _widened(b), operation)
        is_narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return cast_any(builder, result, tl.bfloat16) if is_narrow else result

    def atomic_any(builder: Any, operation: Any, at: Any, x: Any, mask: Any, *rest: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16 or operation.name != "FADD":
            return atomic(builder, operation, at, x, mask, *rest)
        before = np.zeros_like(x.data)
        for place in map(tuple, np.argwhere(mask.data)):
            cell, term = ctypes.c_uint16.from_address(int(at.data[place])), TensorHandle(x.data[place][None], x.dtype)
            before[place] = cell.value
            cell.value = binary_any(builder, TensorHandle(before[place][None], x.dtype), term, np.add).data[0]
        return TensorHandle(before, tl.bfloat16)

    def in_place(executor: Any, args: Any, kwargs: Any) -> Any:
        take_turn()
        return args, kwargs

    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = cast_any, binary_any
    InterpreterBuilder.create_atomic_rmw = atomic_any
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, _widened(a), _widened(b), *rest)
    # It gives a flag and a vector of flags the dtype of the numbers that they came from.
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    InterpreterBuilder.create_masked_load = lambda builder, at, mask, *rest: load(builder, at, _flags(mask), *rest)
    InterpreterBuilder.create_masked_store = lambda builder, at, x, mask, *rest: store(
        builder, at, x, _flags(mask), *rest
    )
    options = interpreter.interpreter_builder.options
    object.__setattr__(options, "allowed_dot_input_precisions", (*options.allowed_dot_input_precisions, "bf16x3"))
    for name in _FUNCTIONS.split():
        setattr(libdevice, name, functools.wraps(getattr(libdevice, name))(_elementwise(getattr(torch, name))))
    # It would copy the operands to the host and back.
    GridExecutor._init_args_hst, GridExecutor._restore_args_dev = in_place, lambda *_: None
    interpreter._implicit_cvt = lambda x: _float32(x) if isinstance(x, float) else convert(x)
    interpreter.ASTTransformer.visit_For = _count_in_tensors
    interpreter.InterpretedFunction = _Kernels("InterpretedFunction", (), {})
    _launch_users_kernels()
    # Triton's own functions, which those kernels call.
    for module in [one for name, one in sys.modules.items() if name.startswith("triton.language")]:
        for name, kernel in [*vars(module).items()]:
            if type(kernel) is InterpretedFunction:
                setattr(module, name, _Traceable(kernel.fn, **kernel.kwargs))


def _flags(mask: Any) -> Any:
    return TensorHandle(mask.data.astype(bool), tl.int1)


class _Traceable(InterpretedFunction, JITFunction):
    """It is interpreted, and torch can still see what it writes to, as it must to put it into a graph."""

    def __init__(self, function: Any, **options: Any) -> None:
        JITFunction.__init__(self, function, **options)
        InterpretedFunction.__init__(self, function, **options)

    __name__ = ""
    cache_key = property(lambda kernel: kernel.src)


class _Kernels(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, InterpretedFunction)

    def __call__(cls, function: Any, **options: Any) -> Any:
        is_traced = function.__module__.startswith("liger_kernel.")
        return (_Traceable if is_traced else InterpretedFunction)(function, **options)


def _launch_users_kernels() -> None:
    """Inductor passes them no constants, which only a compiled kernel has by itself. The grid comes last."""
    run = CachingAutotuner.run

    def launch(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if not tuner.custom_kernel:
            return run(tuner, *args, **kwargs)
        parameters = inspect.signature(tuner.fn.fn).parameters.values()
        given = dict(zip((one.name for one in parameters if "constexpr" not in str(one.annotation)), args))
        return tuner.fn[args[-3:]](**tuner.triton_meta["constants"] | tuner.configs[0].kwargs | given)

    CachingAutotuner.run = launch


def _count_in_tensors(transformer: Any, loop: ast.For) -> ast.AST:
    """In a compiled kernel, `range` counts in tensors. The interpreter converts what is assigned."""
    if ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
        loop.body.insert(0, ast.copy_location(ast.parse("{0} = {0}".format(ast.unparse(loop.target))).body[0], loop))
    return transformer.generic_visit(loop)


def _float32(number: float) -> Any:
    return tl.tensor(TensorHandle(np.array([number], np.float32), tl.float32), tl.float32)


def _widened(x: Any) -> Any:
    """The interpreter holds a bfloat16 as its bits."""
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        values = (x.handle.data if isinstance(x, tl.tensor) else getattr(x, "value", x) for x in args)
        result = function(*map(torch.tensor, values))
        like = max((x for x in args if isinstance(x, tl.tensor)), key=lambda x: x.handle.data.size)
        dtype = tl.int1 if result.dtype == torch.bool else like.dtype
        kind = tl.block_type(dtype, list(result.shape)) if like.type.is_block() else dtype
        return tl.tensor(TensorHandle(result.numpy().astype(interpreter._get_np_dtype(dtype)), dtype), kind)

    return call
