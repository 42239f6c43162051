"""Decides which buffers take rank 0's values before a model's first forward after a backward.

DDP shares them all. That would undo a count that each rank keeps for itself, and cost a collective for constants.
"""

from __future__ import annotations

import enum
import functools
import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.names import listing
from yafsdp_compile.parameters.changes import ChangeDetector, checksum


class Use(enum.Flag):
    """What compiled graphs do with a buffer. To add to it is not to read it."""

    ADDS = enum.auto()
    READS = enum.auto()
    WRITES = enum.auto()


class Vote(enum.IntEnum):
    """The highest of any rank holds."""

    CONSTANT = 0
    SHARED = 1
    OWN = 2


# By a module's class and the buffer's name, since modules that are alike share their graphs.
uses: dict[tuple[type, str], Use] = {}


def key_of(module: nn.Module, name: str) -> tuple[type, str]:
    return getattr(type(module), "_yafsdp_base", type(module)), name


class Buffers:
    """Those of one model. With `share_all` they are treated as under DDP."""

    def __init__(self, root: nn.Module, device: torch.device, share_all: bool) -> None:
        self._device, self._share_all = device, share_all
        self._modules = [(path, weakref.ref(module)) for path, module in root.named_modules()]
        self._tables = [_torch.tensors.own_buffers(module) for module in root.modules()]
        self._stamps: dict[tuple[str, str], tuple[weakref.ref[Tensor], int]] = {}
        # Of the constants, and the names of those that have turned out not to be.
        self._checksums: dict[tuple[str, str], Tensor] = {}
        self._written: set[tuple[str, str]] = set()
        self.note_equal()

    def votes(self) -> dict[tuple[object, ...], tuple[Tensor, Vote]]:
        """By each buffer's name and form."""
        return {
            (path, name, tuple(buffer.shape), str(buffer.dtype)): (buffer, self._vote(path, module, name, buffer))
            for path, module, name, buffer in self._all()
            if buffer.device == self._device
        }

    def wants_sharing(self, changes: ChangeDetector, may_wait: bool) -> bool:
        """A write through `.data` shows only in the values. If the host cannot wait for those, it becomes an error."""
        flags = {
            (path, name): (checksum(buffer) != self._checksums[path, name]).any()
            for path, module, name, buffer in self._all()
            if (path, name) in self._checksums and self._vote(path, module, name, buffer) is Vote.CONSTANT
        }
        if flags and (may_wait or self._device.type == "cpu"):
            self._written.update(itertools.compress(flags, torch.stack([*flags.values()]).tolist()))
        elif flags:
            changes.suspect(functools.partial(_late_write_message, [*flags]), torch.stack([*flags.values()]).any())
        return any(self._vote(*each) is Vote.SHARED for each in self._all())

    def note_equal(self) -> None:
        self._stamps = {
            (path, name): (weakref.ref(one), _torch.tensors.version(one)) for path, _, name, one in self._all()
        }
        constants = (
            each for each in self._all() if each[3].device == self._device and self._vote(*each) is Vote.CONSTANT
        )
        self._checksums = {(path, name): checksum(buffer) for path, _, name, buffer in constants}

    def _all(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        for (path, reference), table in zip(self._modules, self._tables):
            if table and (module := reference()) is not None:
                for name, buffer in table.items():
                    if type(buffer) is Tensor and buffer.layout == torch.strided:
                        yield path, module, name, buffer

    def _vote(self, path: str, module: nn.Module, name: str, buffer: Tensor) -> Vote:
        use = uses.get(key_of(module, name), Use.READS)
        if self._share_all:
            return Vote.SHARED
        if use is Use.ADDS:
            return Vote.OWN
        # A write through `.data`, or by BatchNorm's kernel, leaves no trace. So all that is part of the state counts.
        if use is not Use.READS or _torch.tensors.is_persistent(module, name) or (path, name) in self._written:
            return Vote.SHARED
        reference, version = self._stamps.get((path, name), (lambda: None, 0))
        return Vote.CONSTANT if reference() is buffer and version == _torch.tensors.version(buffer) else Vote.SHARED


def _late_write_message(keys: list[tuple[str, str]]) -> str:
    return (
        f"One of the buffers [{listing('.'.join(filter(None, key)) for key in keys)}] was taken for a constant, and "
        f"was changed through `.data`, so ranks may have computed with different values. Discard this step, and "
        f"pass shard() broadcast_buffers=True."
    )
