"""Notices writes that would be lost or come too late, without making the host wait for the device."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.runtime.device import Device, Reading
from yafsdp_compile.runtime.gathers import as_integers
from yafsdp_compile.runtime.records import Record

Message = Callable[[], str]


def lost_write_message(name: str) -> str:
    return (
        f"The model writes to its parameter {name} while it runs, but that is a gathered copy, so the write "
        f"would be lost. Compute a new tensor instead (weight * mask), change the parameter between calls, or "
        f"leave it unsharded with shard(model, ignore=[...])."
    )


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
        self._lent.append(_Lent(name, tensor, _torch.tensors.storage_id(tensor), _checksum(tensor)))

    def suspect_stale(self, records: Sequence[Record], differs: Tensor) -> None:
        self._suspicions.append((lambda: _late_write_message(records), differs))

    def release_unused(self) -> None:
        """Checks the weights that only we still hold, and lets them go."""
        lent, self._lent = self._lent, []
        for item in lent:
            # One reference is ours and one is the argument's.
            if sys.getrefcount(item.tensor) > 2 or _torch.tensors.has_aliases(item.tensor):
                self._lent.append(item)
            else:
                self._suspect_lost(item)

    def post(self, before_step: bool = False) -> None:
        """What is posted `before_step` is read by the time that the optimizer steps."""
        for item in self._lent:
            self._suspect_lost(item)
        if self._suspicions:
            messages, flags = zip(*self._suspicions)
            self._posted.append((messages, Reading(self._device, flags), before_step))
            self._suspicions = []

    def settle(self, stepping: bool = False) -> str | None:
        """Checks everything, and returns a message if one of the answers that have arrived is bad."""
        self.post()
        self._lent.clear()
        found, posted = None, self._posted
        while posted and (posted[0][1].has_arrived() or (stepping and any(urgent for *_, urgent in posted))):
            messages, reading, _ = posted.popleft()
            found = found or next((message() for message, bad in zip(messages, reading.values()) if bad), None)
        return found

    def check(self, stepping: bool = False) -> None:
        if (message := self.settle(stepping)) is not None:
            raise ShardingError(message)

    def _suspect_lost(self, item: _Lent) -> None:
        name, replaced = item.name, _torch.tensors.storage_id(item.tensor) != item.storage
        self._suspicions.append(
            (lambda: lost_write_message(name), (_checksum(item.tensor) != item.checksum) | replaced)
        )


def _checksum(tensor: Tensor) -> Tensor:
    # `.data` bypasses the version counter, so only the values can tell.
    (bits,) = as_integers(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
    return bits.sum(dtype=torch.int64)
