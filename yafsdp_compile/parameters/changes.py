"""Notices changes to shards and to copies of them, without making the host wait for the device.

Operators on shards and optimizers' steps are counted, and raise versions. A write through `.data` shows only in values.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.memory_limits import libc
from yafsdp_compile.distributed.streams import HostFlags, Streams
from yafsdp_compile.errors import ShardingError, lost_write_message
from yafsdp_compile.names import listing
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.schedule.calls import Range

Message = Callable[[], str]
# A prime, so that the columns of a checksum are not those of the weight.
_COLUMNS = 1021


class Writes:
    """Counts changes to parameters. Ranks may serve each other only while they have made equally many."""

    count = 0
    # To any sharded tensor, gradients included.
    to_any = 0


def versions(records: Sequence[Record]) -> list[int]:
    return _torch.tensors.versions([record.reference() for record in records])


def refuse_changed(records: Sequence[Record], saved: Sequence[int], gathered: Iterable[int]) -> None:
    """Backward is about to gather some of `records` again. `saved` are the versions that forward saw."""
    now = versions(records)
    # `live` raises for a model that has been deleted.
    if changed := [records[i].name for i in gathered if now[i] != saved[i] and records[i].live is not None]:
        raise ShardingError(
            f"{listing(changed)} changed between a forward and its backward, which needs the old values. Finish "
            f"every backward before the optimizer steps."
        )


def stamp(tensors: Sequence[Tensor | None]) -> object:
    """It changes with any counted write to a parameter, and with the versions of these tensors."""
    return Writes.count, _torch.tensors.versions(one for one in tensors if one is None or not one.is_inference())


def differ(copies: Sequence[Tensor], shards: Sequence[Tensor], streams: Streams, offloaded: bool) -> bool | Tensor:
    """Whether any copy is no longer the cast of its shard. Where the device lags, the answer stays on it."""
    if not streams.lags and os.name == "posix" and all(map(_comparable, copies, shards)):
        return any(map(_memory_differs, copies, shards))
    answer: bool | Tensor = False
    for dtype in {copy.dtype for copy in copies}:
        alike = [copy for copy in copies if copy.dtype == dtype]
        new = torch.empty_like(old := _torch.tensors.flatten(alike))
        sources = [shard for copy, shard in zip(copies, shards) if copy.dtype == dtype]
        if offloaded:
            streams.reading.append(streams.uploads.copy(_torch.tensors.unflatten(new, alike), sources))
            streams.reading[-1].wait()
        else:
            _torch.tensors.foreach_copy_(_torch.tensors.unflatten(new, alike), sources)
        differs = torch.ne(*as_integers(old, new)).any()
        answer = differs if answer is False else answer | differs
    return answer if streams.lags else bool(answer)


def _comparable(cast: Tensor, shard: Tensor) -> bool:
    return cast.dtype == shard.dtype and shard.is_contiguous() and cast.is_contiguous()


def _memory_differs(old: Tensor, new: Tensor) -> bool:
    # `torch.equal` takes half as long again.
    return (
        libc().memcmp(ctypes.c_void_p(old.data_ptr()), ctypes.c_void_p(new.data_ptr()), ctypes.c_size_t(old.nbytes))
        != 0
    )


def as_integers(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors' bits, in the widest integers that fit them all. Unlike floats, a NaN equals itself."""
    raws = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors]
    wide = all(raw.nbytes and raw.nbytes % 8 == raw.storage_offset() % 8 == 0 for raw in raws)
    return [raw.view(torch.int64) if wide else raw for raw in raws]


def _late_write_message(records: Sequence[Record]) -> str:
    return (
        f"One of [{listing(record.name for record in records)}] was changed through `.data` during a forward, after "
        f"it had been prefetched, so that forward used the old values. Discard its gradients, and change the "
        f"parameter itself, under torch.no_grad(), or between calls."
    )


@dataclass
class _Lent:
    name: str
    tensor: Tensor
    storage: int
    version: int
    checksum: Tensor


class ChangeDetector:
    """A suspicion is a flag on the device. It is posted to the host, and read once it has arrived."""

    def __init__(self, device: Streams) -> None:
        self._device = device
        # How often the user's code has run before a forward call.
        self.user_code_runs = 0
        self._lent: list[_Lent] = []
        self._suspicions: list[tuple[Message, Tensor]] = []
        self._posted: deque[tuple[Sequence[Message], HostFlags, bool]] = deque()

    def watch(self, name: str, tensor: Tensor) -> None:
        """User code has got hold of this full weight. A write to it would never reach the shard."""
        self._lent.append(
            _Lent(name, tensor, _torch.tensors.storage_id(tensor), _torch.tensors.version(tensor), checksum(tensor))
        )

    def find_stale(
        self, parts: Iterable[Range], weights: Mapping[Range, Any], in_backward: bool, may_wait: bool
    ) -> list[Range]:
        """The gathered ranges whose shards the user's code has changed since.

        If only the device knows, and the host may not wait, a change becomes an error before the optimizer steps.
        """
        stale, flags = [], {}
        for part in filter(weights.__contains__, parts):
            if weights[part].user_code_runs == self.user_code_runs and not in_backward:
                continue
            if versions(part.keys) != weights[part].versions:
                stale.append(part)
            elif in_backward or (differs := weights[part].differs()) is False:
                continue
            elif differs is True:
                stale.append(part)
            elif may_wait:
                flags[part] = differs
            else:
                self.suspect(functools.partial(_late_write_message, part.keys), differs)
        answers = HostFlags(self._device, [*flags.values()]).values() if flags else ()
        return [*stale, *itertools.compress(flags, answers)]

    def suspect(self, message: Message, flag: Tensor) -> None:
        self._suspicions.append((message, flag))

    def release_unused(self) -> None:
        """Checks the weights that only we still hold, and lets them go."""
        lent, self._lent = self._lent, []
        for item in lent:
            if _torch.tensors.is_held_elsewhere(item):
                self._lent.append(item)
            else:
                self._suspect_lost(item)

    def after_forward(self) -> str | None:
        """A message if a weight was written to. Only a write that has left a version is worth a wait for the device."""
        written = [item for item in self._lent if _torch.tensors.version(item.tensor) != item.version]
        for item in written if self._device.lags else self._lent:
            if HostFlags(self._device, [_was_written(item)]).values()[0]:
                self._lent.clear()
                return lost_write_message(item.name)
        return None if self._device.lags else self._read(False)

    def post(self, before_step: bool = False) -> None:
        """What is posted `before_step` is read by the time that the optimizer steps."""
        for item in self._lent:
            self._suspect_lost(item)
        self._send(before_step)

    def settle(self, stepping: bool = False) -> str | None:
        """Checks everything, and returns a message if one of the answers that have arrived is bad."""
        self.post()
        self._lent.clear()
        return self._read(stepping)

    def check(self, stepping: bool = False) -> None:
        if (message := self.settle(stepping)) is not None:
            raise ShardingError(message)

    def _read(self, stepping: bool) -> str | None:
        self._send(False)
        found, posted = None, self._posted
        while posted and (posted[0][1].has_arrived() or (stepping and any(urgent for *_, urgent in posted))):
            messages, reading, _ = posted.popleft()
            found = found or next((message() for message, bad in zip(messages, reading.values()) if bad), None)
        return found

    def _send(self, before_step: bool) -> None:
        if self._suspicions:
            messages, flags = zip(*self._suspicions)
            self._posted.append((messages, HostFlags(self._device, flags), before_step))
            self._suspicions = []

    def _suspect_lost(self, item: _Lent) -> None:
        name = item.name
        self._suspicions.append((lambda: lost_write_message(name), _was_written(item)))


def _was_written(item: _Lent) -> Tensor:
    if _torch.tensors.storage_id(item.tensor) != item.storage:
        return item.checksum.new_ones((), dtype=torch.bool)
    return (checksum(item.tensor) != item.checksum).any()


def checksum(tensor: Tensor) -> Tensor:
    """The sums of rows and of columns, so that a value cannot move unseen. `.data` bypasses the version counter."""
    (bits,) = as_integers(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
    if len(bits) < 16 * _COLUMNS:
        return bits.clone()
    grid = bits[: len(bits) // _COLUMNS * _COLUMNS].view(-1, _COLUMNS)
    return torch.cat([grid.sum(0), grid.sum(1), bits[grid.numel() :]])
