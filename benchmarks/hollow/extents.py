"""Adds to the log which memory the kernels touch, for the order check and the clock.

An operator's or a Triton kernel's calls of the device lie between `enter` and `leave`, after lines that say what it
`reads`, `writes` and `allocates`, each with an address, the bytes and the kind of memory. For the clock, they also say
how many bytes each tensor `holds`, what a product or attention is `given`, and what a Triton kernel `moves`.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.hollow.building import TORCH, cached, compile_library
from benchmarks.hollow.log import Log, filled, library, recording
from benchmarks.hollow.triton_extents import ANYTHING, Reach, reaches


@contextlib.contextmanager
def observing() -> Iterator[Log]:
    """Like `recording`, and slower. Work that was queued before it is taken to be done."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime.jit import JITFunction

    torch.cuda.init()
    observer = _observer()
    with (
        mock.patch.object(CachingAutotuner, "run", _marked(CachingAutotuner.run, _generated)),
        mock.patch.object(JITFunction, "run", _marked(JITFunction.run, _hand_written)),
        recording() as log,
    ):
        observer.observer_start()
        try:
            yield log
        finally:
            observer.observer_stop()


@functools.cache
def _observer() -> ctypes.CDLL:
    source = Path(__file__).with_name("observer.cpp")

    def build(folder: Path) -> None:
        libraries = [TORCH / "lib" / f"lib{name}.so" for name in ("c10", "c10_cuda", "torch_cpu")]
        compile_library(folder / "observer.so", "-std=c++20", f"-I{TORCH / 'include'}", source, *libraries)

    return ctypes.CDLL(str(cached([source, source.parent / "stand_in/state.h"], build) / "observer.so"))


def _marked(run: Any, describe: Any) -> Any:
    def marked(kernel: Any, *args: Any, **options: Any) -> Any:
        tensors, found = describe(kernel, args, options)
        is_bounded = getattr(kernel.fn, "__module__", "") == "yafsdp_compile.kernels.rows.bounded"
        moved = sum(filled(one) * one.itemsize for one in tensors.values()) if is_bounded else _moved(tensors, found)
        lines = [f"enter 0 triton {kernel.fn.__name__}", f"moves 0 {moved}", *_lines(tensors, found)]
        lines += _flex_sizes(kernel, args)
        library().hollow_note("\n".join(lines).encode())
        try:
            return run(kernel, *args, **options)
        finally:
            library().hollow_note(b"leave 0")

    return marked


def _generated(kernel: Any, args: Any, options: Any) -> tuple[dict[str, Any], list[Reach]]:
    names = [name for name, kind in kernel.triton_meta["signature"].items() if kind != "constexpr"]
    tensors = {name: value for name, value in zip(names, args) if isinstance(value, torch.Tensor)}
    if len(tensors) != sum(isinstance(value, torch.Tensor) for value in args):
        return _hand_written(kernel, args, options)
    numbers = {name: value for name, value in zip(names, args) if isinstance(value, int)}
    return tensors, reaches(kernel.fn.src, set(tensors), numbers)


def _hand_written(kernel: Any, args: Any, options: Any) -> tuple[dict[str, Any], list[Reach]]:
    tensors = {str(i): value for i, value in enumerate((*args, *options.values())) if isinstance(value, torch.Tensor)}
    return tensors, [Reach(name, True, *ANYTHING) for name in tensors]


def _moved(tensors: dict[str, torch.Tensor], found: Iterable[Reach]) -> int:
    """What is both read and written counts twice."""
    spans = collections.defaultdict(list)
    for pointer, writes, first, last in found:
        spans[pointer, writes].append(
            (first, last + 1) if math.isfinite(last - first) else (0, tensors[pointer].numel())
        )
    total = 0
    for (pointer, _), each in spans.items():
        end, count = -math.inf, 0
        for first, stop in sorted(each):
            count, end = count + max(stop - max(first, end), 0), max(end, stop)
        total += min(count * tensors[pointer].itemsize, tensors[pointer].untyped_storage().nbytes())
    return int(total)


def _flex_sizes(kernel: Any, args: Any) -> list[str]:
    """No kernel here computes a block mask, so flex attention counts as one causal document."""
    if not (sizes := _flex_constants(kernel.fn.src if hasattr(kernel, "triton_meta") else "")):
        return []
    numbers = dict(zip(kernel.triton_meta["signature"], args))
    rows, heads, queries, keys, width, values = (eval(one, {}, numbers) for one in sizes)
    shapes = {"query": (queries, width), "key": (keys, width), "value": (keys, values)}
    lines = [f"given 0 {name} 2 {rows} {length} {heads} {last}" for name, (length, last) in shapes.items()]
    return [*lines, "given 0 is_causal 1", *["given 0 grad_out"] * ("arg_DO" in numbers)]


@functools.cache
def _flex_constants(source: str) -> list[str]:
    names = "ZQ", "HQ", "Q_LEN", "KV_LEN", "QK_HEAD_DIM", "V_HEAD_DIM"
    found = [re.search(rf"^ +{name}(?: ?: tl.constexpr)? = (.+)$", source, re.MULTILINE) for name in names]
    return [one[1] for one in found] if all(found) else []


def _lines(tensors: dict[str, torch.Tensor], found: Iterable[Reach]) -> Iterator[str]:
    for pointer, writes, first, last in dict.fromkeys(found):
        tensor = tensors[pointer]
        # Inductor may index past a view's end, but not past its storage's.
        room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        first, end = max(first, 0), min(last + 1, room)
        if end > first:
            start, nbytes = tensor.data_ptr() + first * tensor.itemsize, (end - first) * tensor.itemsize
            yield f"{'writes' if writes else 'reads'} 0 {start} {nbytes} device"
