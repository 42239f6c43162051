"""The memory that full weights and gradients live in."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from yafsdp_compile.runtime.libc import libc
from yafsdp_compile.runtime.program import Placed
from yafsdp_compile.runtime.records import Record


@dataclass
class Content:
    """What a range holds. `wait` completes the collective that is using it, and is safe to call again.

    `epoch` says when gathered weights were last known to equal their shards. Gradients have none.
    """

    wait: Callable[[], None]
    epoch: int | None = None


class Arena:
    """One allocation. A graph's plan fixes the offsets; this tracks what lies at them between graphs."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes
        self.contents: dict[Placed, Content] = {}
        self._views: dict[tuple[object, ...], Tensor] = {}
        with torch.inference_mode(False):
            self.memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        if self.memory.is_cpu:
            _use_huge_pages(self.memory)

    def view(self, offset: int, nbytes: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        key = (offset, nbytes, dtype, shape)
        if key not in self._views:
            with torch.inference_mode(False):
                self._views[key] = self.memory[offset : offset + nbytes].view(dtype).view(shape)
        return self._views[key]

    def claim(self, placed: Placed) -> None:
        """Makes a range safe to write to."""
        self.drop([old for old in self.contents if old.start < placed.end and placed.start < old.end])

    def drop(self, ranges: Sequence[Placed]) -> None:
        for placed in ranges:
            self.contents.pop(placed).wait()

    def clear(self) -> None:
        self.drop(list(self.contents))

    def forget(self, records: Collection[Record]) -> None:
        self.drop([placed for placed in self.weights() if any(record in records for record in placed.records)])

    def holds(self, placed: Placed) -> bool:
        return (content := self.contents.get(placed)) is not None and content.epoch is not None

    def weights(self) -> list[Placed]:
        return [placed for placed, content in self.contents.items() if content.epoch is not None]


def _use_huge_pages(memory: Tensor) -> None:
    """Every weight and gradient streams through this memory, so on Linux spare it the misses of the TLB."""
    page = 2**21
    skipped = -memory.data_ptr() % page
    length = (memory.nbytes - skipped) // page * page
    if hasattr(mmap, "MADV_HUGEPAGE") and length > 0:
        # Pages that the allocator has used before would stay small, so give those back.
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED):
            libc().madvise(ctypes.c_void_p(memory.data_ptr() + skipped), ctypes.c_size_t(length), advice)
