"""The memory that full weights and gradients live in."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import mmap
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import agree
from yafsdp_compile.distributed.memory_limits import libc
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.schedule.layout import ALIGNMENT, Layout

log = logging.getLogger("yafsdp_compile")


class Arena:
    """One allocation, which all ranks make at the same point."""

    def __init__(self, nbytes: int, groups: Groups) -> None:
        self.groups = groups
        self._pool: Any = None
        self._registered_with: list[dist.ProcessGroup] = []
        self._windows: dict[tuple[object, ...], Tensor] = {}
        with torch.inference_mode(False):
            memory = self._registered(nbytes) if nbytes and groups.backend == "nccl" else None
            self.memory = torch.empty(nbytes, dtype=torch.uint8, device=groups.device) if memory is None else memory
        if self.memory.is_cpu:
            _use_huge_pages(self.memory)

    @property
    def is_registered(self) -> bool:
        return self._pool is not None

    def view(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.memory[offset : offset + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)

    def full(self, offset: int, layout: Layout, gradient: bool) -> Tensor:
        """A full weight or gradient. Of an encoded weight, the bytes, and of a table that is looked up, nothing."""
        if layout.looked_up or (layout.encoded and not gradient):
            return self.view(offset, (layout.nbytes,), torch.uint8)
        return layout.in_pieces(self.view(offset, (layout.numel,), layout.gradient_dtype if gradient else layout.dtype))

    def window(self, offset: int, nbytes: int, dtype: torch.dtype) -> Tensor:
        """What a graph takes for the arena. It has a storage of its own, from whose start `as_strided` counts."""
        offset, nbytes = (offset, nbytes) if nbytes else (0, ALIGNMENT)
        key = offset, nbytes, dtype
        if key not in self._windows:
            with torch.inference_mode(False):
                storage = self.memory.untyped_storage()[offset : offset + nbytes]
                self._windows[key] = self.memory.new_empty(0, dtype=dtype).set_(storage)
        return self._windows[key]

    def register(self, group: dist.ProcessGroup) -> None:
        """Lets this group's collectives use the arena in place, if it is NCCL's memory."""
        if self._pool is not None and group not in self._registered_with:
            _torch.collectives.register_pool(group, self.groups.device, self._pool)
            self._registered_with.append(group)

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For one collective. NCCL works in place only if its source and its destination are both registered."""
        with contextlib.nullcontext() if self._pool is None else torch.cuda.use_mem_pool(self._pool):
            return torch.empty(shape, dtype=dtype, device=self.groups.device)

    def close(self) -> None:
        while self._registered_with:
            _torch.collectives.deregister_pool(self._registered_with.pop(), self.groups.device, self._pool)
        # A pool gives its memory back only if its tensors go first.
        self._windows.clear()
        self.memory, self._pool = torch.empty(0), None

    def _registered(self, nbytes: int) -> Tensor | None:
        """Memory that NCCL uses in place, with fewer multiprocessors. All ranks must have it, or none."""
        groups, memory = self.groups, None
        try:
            self._pool = _torch.collectives.nccl_pool(groups.shard, groups.device)
            if self._pool is not None:
                memory = self.scratch((nbytes,), torch.uint8)
                self.register(groups.shard)
        except (RuntimeError, AttributeError) as error:
            memory = None
            log.info("yafsdp: the arena is not registered with NCCL: %s", error)
        intent = {"about to run": "an allocation of the arena"}
        if not agree(groups.side, nbytes, intent.copy, "Pass every rank the same options.", [memory is None])[0]:
            return memory
        del memory
        with contextlib.suppress(RuntimeError):
            self.close()
        self._pool = None
        return None


def _use_huge_pages(memory: Tensor) -> None:
    """Every weight and gradient streams through this memory, so on Linux spare it the misses of the TLB."""
    page = 2**21
    skipped = -memory.data_ptr() % page
    length = (memory.nbytes - skipped) // page * page
    if hasattr(mmap, "MADV_HUGEPAGE") and length > 0:
        # Pages that the allocator has used before would stay small, so give those back.
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED):
            libc().madvise(ctypes.c_void_p(memory.data_ptr() + skipped), ctypes.c_size_t(length), advice)
