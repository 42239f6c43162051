"""The executor's real effects: an arena on the device, and collectives that are bound once to each range of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.runtime.arena import Arena
from yafsdp_compile.runtime.gathers import BoundGather, Gathering
from yafsdp_compile.runtime.gradients import BackwardPass
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.reduces import BoundReduce, Reducing
from yafsdp_compile.runtime.transport import Transport
from yafsdp_compile.schedule.calls import Call, Range


class RealEffects:
    def __init__(self, groups: Groups, transport: Transport, backward: Callable[[], BackwardPass]) -> None:
        self.groups, self.transport, self._backward = groups, transport, backward
        self.arena = Arena(0, groups)
        self._bound: weakref.WeakKeyDictionary[Range, dict[object, Any]] = weakref.WeakKeyDictionary()

    def use(self, transport: Transport) -> None:
        if transport != self.transport:
            self.transport = transport
            self._bound.clear()

    def allocate(self, nbytes: int) -> None:
        self._bound.clear()
        self.arena.close()
        self.arena = Arena(nbytes, self.groups)

    def gather(self, part: Range, from_kept: bool, keep: bool) -> Gathering:
        return Gathering(self._bind(part, BoundGather, from_kept, keep))

    def reduce(self, part: Range, call: Call, void: bool) -> Reducing:
        return self._bind(part, BoundReduce).start(call, None if void else self._backward())

    def slots(self, part: Range) -> list[Tensor]:
        """The full weights or gradients in a range."""
        return self._bind(part, _slots)

    def _bind(self, part: Range, make: Callable[..., Any], *how: bool) -> Any:
        try:
            return self._bound[part][make, how]
        except KeyError:
            with torch.inference_mode(False):
                bound = make(self.groups, self.transport, self.arena, part, *how)
            self._bound.setdefault(part, {})[make, how] = bound
            return bound


def _slots(groups: Groups, transport: Transport, arena: Arena, part: Range) -> list[Tensor]:
    return [
        arena.view(offset, layout.shape, layout.gradient_dtype if part.instruction.gradients else layout.dtype)
        for layout, offset in zip(part.layouts, part.instruction.offsets)
    ]
