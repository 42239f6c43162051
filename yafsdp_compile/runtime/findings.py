"""Notices writes that would be lost or come too late, without making the host wait for the device."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError, lost_write_message
from yafsdp_compile.names import listing
from yafsdp_compile.runtime.device import Device, Reading
from yafsdp_compile.runtime.gathers import as_integers
from yafsdp_compile.runtime.records import Record

Message = Callable[[], str]
# A prime, so that the columns of a checksum are not those of the weight.
_COLUMNS = 1021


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


class Findings:
    """A suspicion is a flag on the device. It is posted to the host, and read once it has arrived."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lent: list[_Lent] = []
        self._suspicions: list[tuple[Message, Tensor]] = []
        self._posted: deque[tuple[Sequence[Message], Reading, bool]] = deque()

    def watch(self, name: str, tensor: Tensor) -> None:
        """User code has got hold of this full weight. A write to it would never reach the shard."""
        self._lent.append(_Lent(name, tensor, _torch.tensors.storage_id(tensor), _version(tensor), checksum(tensor)))

    def suspect_stale(self, records: Sequence[Record], differs: Tensor) -> None:
        self.suspect(lambda: _late_write_message(records), differs)

    def suspect(self, message: Message, flag: Tensor) -> None:
        self._suspicions.append((message, flag))

    def release_unused(self) -> None:
        """Checks the weights that only we still hold, and lets them go."""
        lent, self._lent = self._lent, []
        for item in lent:
            # One reference is ours and one is the argument's.
            if sys.getrefcount(item.tensor) > 2 or _torch.tensors.has_aliases(item.tensor):
                self._lent.append(item)
            else:
                self._suspect_lost(item)

    def after_forward(self) -> str | None:
        """A message if a weight was written to. Only a write that has left a version is worth a wait for the device."""
        written = [item for item in self._lent if _version(item.tensor) != item.version]
        for item in written if self._device.lags else self._lent:
            if Reading(self._device, [_was_written(item)]).values()[0]:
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
            self._posted.append((messages, Reading(self._device, flags), before_step))
            self._suspicions = []

    def _suspect_lost(self, item: _Lent) -> None:
        name = item.name
        self._suspicions.append((lambda: lost_write_message(name), _was_written(item)))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.tensors.versions([tensor])[0]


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
