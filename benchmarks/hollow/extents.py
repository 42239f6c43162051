"""Adds to the log which memory the kernels touch, for the order check.

An operator's or a Triton kernel's calls of the device lie between `enter` and `leave`, after lines that say what it
`reads`, `writes` and `allocates`, each with an address, the bytes and the kind of memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.hollow.building import TORCH, cached, compile_library
from benchmarks.hollow.log import Log, library, recording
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
        lines = [f"enter 0 triton {kernel.fn.__name__}", *_lines(*describe(kernel, args, options))]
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


def _lines(tensors: dict[str, torch.Tensor], found: Iterable[Reach]) -> Iterator[str]:
    for pointer, writes, first, last in dict.fromkeys(found):
        tensor = tensors[pointer]
        # Inductor may index past a view's end, but not past its storage's.
        room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        first, end = max(first, 0), min(last + 1, room)
        if end > first:
            start, nbytes = tensor.data_ptr() + first * tensor.itemsize, (end - first) * tensor.itemsize
            yield f"{'writes' if writes else 'reads'} 0 {start} {nbytes} device"
