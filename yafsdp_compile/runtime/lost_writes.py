"""Notices writes to full weights that user code got hold of. Such a write never reaches the shard."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.runtime.gathers import as_integers


def lost_write_message(name: str) -> str:
    return (
        f"The model writes to its parameter {name} while it runs, but that is a gathered copy, so the write "
        f"would be lost. Compute a new tensor instead (weight * mask), change the parameter between calls, or "
        f"leave it unsharded with shard(model, ignore=[...])."
    )


@dataclass
class _Lent:
    name: str
    tensor: Tensor
    storage: int
    checksum: Tensor


class LostWrites:
    """Findings stay on the device until `settle`, so that watching never synchronises in mid-step."""

    def __init__(self) -> None:
        self._lent: list[_Lent] = []
        self._suspects: list[tuple[str, Tensor | bool]] = []

    def watch(self, name: str, tensor: Tensor) -> None:
        self._lent.append(_Lent(name, tensor, _torch.tensors.storage_id(tensor), _checksum(tensor)))

    def suspect(self, message: str, guilty: Tensor | bool) -> None:
        self._suspects.append((message, guilty))

    def release_unused(self) -> None:
        """Checks the weights that only we still hold, and lets them go."""
        lent, self._lent = self._lent, []
        for item in lent:
            # One reference is ours and one is the argument's.
            if sys.getrefcount(item.tensor) > 2 or _torch.tensors.has_aliases(item.tensor):
                self._lent.append(item)
            else:
                self._check(item)

    def settle(self) -> str | None:
        """Checks everything, and returns a message if a write was lost."""
        while self._lent:
            self._check(self._lent.pop())
        suspects, self._suspects = self._suspects, []
        return next((message for message, guilty in suspects if guilty), None)

    def _check(self, item: _Lent) -> None:
        replaced = _torch.tensors.storage_id(item.tensor) != item.storage
        self.suspect(lost_write_message(item.name), replaced or _checksum(item.tensor) != item.checksum)


def _checksum(tensor: Tensor) -> Tensor:
    # `.data` bypasses the version counter, so only the values can tell.
    (bits,) = as_integers(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
    return bits.sum(dtype=torch.int64)
