"""Keeps what a piece has saved for backward in pinned host memory.

    forward     | piece 0 | piece 1 | piece 2 |        backward    | piece 2 | piece 1 | piece 0 |
    to the host           | 0       | 1       |        back        | 1       | 0       |

Pieces 0 and 1 run in `saved_to_host`, and piece 2 in `saved_on_device`. The device holds the saved tensors of at most
two offloaded pieces. Only streams wait for the copies, never the host.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.streams import Copy, HostLink, host_empty
from yafsdp_compile.schedule.layout import ALIGNMENT, align

# A tensor that spans fewer bytes stays where it is.
SMALLEST_BYTES = 2**12
# Pinning is slow and stalls the device, so host memory is kept. Pages of one size serve batches of any shape, and
# torch's allocator rounds no power of two up.
PAGE_BYTES = 2**25


@contextlib.contextmanager
def saved_to_host(but: Iterable[object] = ()) -> Iterator[None]:
    """What autograd saves in this context goes to the host, `but` for these tensors and all that shares their memory.

    The device's copies are released at the end of the next piece, or when backward starts. They come back when the
    backward of the next piece starts. Under the user's own hooks, as in checkpointing, this does nothing.
    """
    with _saving({_torch.tensors.storage_id(one) for one in but if isinstance(one, Tensor) and _is_dense(one)}):
        yield


@contextlib.contextmanager
def saved_on_device() -> Iterator[None]:
    """Goes around a piece that is not offloaded, so that an offloaded one just before it overlaps with it."""
    last = None if _Order.last is None else _Order.last()
    with _saving(None) if last is not None and last.blocks else contextlib.nullcontext():
        yield


def begin_backward() -> None:
    """Releases what forward has left on the device, unless backward has asked for it already."""
    for piece in list(_Order.resident):
        if not piece.is_wanted:
            piece.release()


class _Order:
    """Weak, so that a forward whose backward never comes leaves nothing behind."""

    last: weakref.ref[_Piece] | None = None
    resident: weakref.WeakSet[_Piece] = weakref.WeakSet()


@_torch.dynamo.never_traced
def _release_all(but: tuple[_Piece | None, ...] = ()) -> None:
    for piece in list(_Order.resident):
        if piece not in but:
            piece.release()


@contextlib.contextmanager
def _saving(skipped: set[int] | None) -> Iterator[None]:
    if not torch.is_grad_enabled() or not _torch.autograd.may_hook_saved_tensors():
        yield
        return
    piece = _Piece()
    with torch.autograd.graph.saved_tensors_hooks(piece.pack, _unpack):
        yield
    if piece.saved:
        if skipped is not None:
            piece.send(skipped)
        piece.previous, _Order.last = _Order.last, weakref.ref(piece)
        _release_all(but=(piece,))


class _Store:
    """One stream serves both directions, so a page that is handed back can be written to at once."""

    def __init__(self, device: torch.device) -> None:
        self.link = HostLink(device)
        self.free: list[Tensor] = []

    def take(self, nbytes: int) -> list[Tensor]:
        return [
            self.free.pop() if self.free else host_empty([PAGE_BYTES], torch.uint8, self.link.device)
            for _ in range(0, nbytes, PAGE_BYTES)
        ]


_store = functools.cache(_Store)


class _Saved:
    """Autograd checks no version under hooks, so this does."""

    def __init__(self, tensor: Tensor) -> None:
        # A saved output would otherwise refer to the node that holds it.
        self.tensor: Tensor | None = tensor.detach()
        self.may_move = type(tensor) is Tensor and _is_dense(tensor) and not tensor.is_conj() and not tensor.is_neg()
        self.counter = self.tensor
        (self.version,) = _torch.tensors.versions([tensor])


class _View(NamedTuple):
    saved: _Saved
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _Block(NamedTuple):
    """Bytes of one storage, which lie `start` bytes into the piece's pages."""

    start: int
    nbytes: int
    views: list[_View]


class _Piece:
    """Only autograd holds it, through what `pack` returns."""

    def __init__(self) -> None:
        self.saved: list[_Saved] = []
        self.blocks: list[_Block] = []
        self.previous: weakref.ref[_Piece] | None = None
        self.is_wanted = self._has_begun = False
        self._pages: list[Tensor] = []
        self._copy: Copy | None = None

    def __del__(self) -> None:
        if self._pages:
            self._wait()
            self._store.free += self._pages

    @_torch.dynamo.never_traced
    def pack(self, tensor: Tensor) -> tuple[_Piece, _Saved]:
        self.saved.append(_Saved(tensor))
        return self, self.saved[-1]

    def send(self, skipped: set[int]) -> None:
        storages = _by_storage(self.saved, skipped)
        if not storages:
            return
        sources, end = [], 0
        for members in storages:
            memory, views = _cover(members)
            sources.append(memory)
            self.blocks.append(_Block(end, len(memory), views))
            end += align(len(memory))
            for saved, tensor in members:
                saved.counter = _torch.tensors.version_counter(tensor)
        self._store = store = _store(sources[0].device)
        self._stream = store.link.module.current_stream(store.link.device)
        self._pages = store.take(end)
        on_device, on_host = self._cuts(sources)
        self._copy = store.link.copy(on_host, on_device)
        _Order.resident.add(self)

    def release(self) -> None:
        self._wait()
        for block in self.blocks:
            for view in block.views:
                view.saved.tensor = None
        self.is_wanted = self._has_begun = False
        _Order.resident.discard(self)

    def take(self, saved: _Saved) -> Tensor:
        if not self._has_begun or saved.tensor is None:
            self._begin(again=saved.tensor is None)
        tensor = saved.tensor
        assert tensor is not None
        if saved.counter is not tensor:
            # Backward frees each tensor after its last use. Another backward fetches it again.
            saved.tensor = None
        return tensor

    def _begin(self, again: bool) -> None:
        previous = None if self.previous is None else self.previous()
        in_backward = _torch.autograd.backward_id() is not None
        if again:
            self.release()
        if in_backward:
            _release_all(but=(self, previous))
            # The piece before may belong to a forward that this backward does not reach.
            _torch.autograd.after_backward(_release_all)
        self._fetch()
        self._wait()
        self._has_begun = True
        if in_backward and previous is not None:
            previous._fetch()

    def _fetch(self) -> None:
        self.is_wanted = True
        if self.blocks and self not in _Order.resident:
            link = self._store.link
            # Autograd runs this piece's backward on its forward's stream, so the memory must be that stream's.
            with link.module.stream(self._stream):
                targets = [torch.empty(block.nbytes, dtype=torch.uint8, device=link.device) for block in self.blocks]
                self._copy = link.copy(*self._cuts(targets))
            for block, memory in zip(self.blocks, targets):
                for saved, dtype, shape, strides, offset in block.views:
                    saved.tensor = memory.new_empty(0, dtype=dtype).set_(
                        memory.untyped_storage(), offset, shape, strides
                    )
        _Order.resident.add(self)

    def _wait(self) -> None:
        if self._copy is not None:
            self._copy.wait(self._stream)
            self._copy = None

    def _cuts(self, memories: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The blocks' bytes on the device and on the host, cut where a page ends."""
        on_device, on_host = [], []
        for block, memory in zip(self.blocks, memories):
            done = 0
            while done < block.nbytes:
                page, offset = divmod(block.start + done, PAGE_BYTES)
                count = min(block.nbytes - done, PAGE_BYTES - offset)
                on_device.append(memory[done : done + count])
                on_host.append(self._pages[page][offset : offset + count])
                done += count
        return on_device, on_host


@_torch.dynamo.never_traced
def _unpack(packed: Any) -> Tensor:
    piece, saved = packed
    if (now := _torch.tensors.versions([saved.counter])[0]) != saved.version:
        raise RuntimeError(
            f"A tensor that backward needs has been modified by an inplace operation: it is at version {now}, and "
            f"forward saved version {saved.version}. Compute a new tensor in place of changing that one."
        )
    return piece.take(saved)


def _is_dense(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return is_plain and not _torch.tensors.wraps_others(tensor) and _torch.tensors.has_storage(tensor)


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that a tensor reads, and the one after its last."""
    first = int(tensor.storage_offset())
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    return first * tensor.itemsize, (first + count) * tensor.itemsize


def _by_storage(everything: list[_Saved], skipped: set[int]) -> list[list[tuple[_Saved, Tensor]]]:
    """What is worth moving. A small view goes with a large one, or it would keep their storage on the device."""
    storages: dict[int, list[tuple[_Saved, Tensor]]] = {}
    for saved in everything:
        if saved.may_move and saved.tensor is not None:
            storages.setdefault(_torch.tensors.storage_id(saved.tensor), []).append((saved, saved.tensor))
    large = [
        members
        for key, members in storages.items()
        if key not in skipped and any(end - start >= SMALLEST_BYTES for start, end in (_extent(t) for _, t in members))
    ]
    devices = [members[0][1].device for members in large]
    device = next((one for one in devices if one.type != "cpu"), torch.device("cpu"))
    return [members for members, own in zip(large, devices) if own == device]


def _cover(members: list[tuple[_Saved, Tensor]]) -> tuple[Tensor, list[_View]]:
    """The bytes to move, and the views of them. Only a small part of a storage moves alone, as aligned as it was."""
    storage, extents = members[0][1].untyped_storage(), [_extent(tensor) for _, tensor in members]
    start, end = min(start for start, _ in extents) // ALIGNMENT * ALIGNMENT, max(end for _, end in extents)
    if 2 * (end - start) > storage.nbytes():
        start, end = 0, storage.nbytes()
    memory = members[0][1].new_empty(0, dtype=torch.uint8).set_(storage)[start:end]
    return memory, [
        _View(saved, tensor.dtype, tensor.shape, tensor.stride(), (first - start) // tensor.itemsize)
        for (saved, tensor), (first, _) in zip(members, extents)
    ]
