"""The executor's real effects: an arena on the device, and collectives that are bound once to each range of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.runtime.accumulation import Accumulation
from yafsdp_compile.runtime.arena import Arena
from yafsdp_compile.runtime.gathers import BoundGather, BoundUpload, Gathering
from yafsdp_compile.runtime.gradients import BackwardPass
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.host import Copy
from yafsdp_compile.runtime.lookups import Rows, look_up
from yafsdp_compile.runtime.reduces import BoundReduce, Reducing
from yafsdp_compile.runtime.transport import Transport
from yafsdp_compile.schedule.calls import Call, Range


class RealEffects:
    def __init__(self, groups: Groups, transport: Transport, backward: Callable[[], BackwardPass | None]) -> None:
        self.groups, self.transport, self._backward = groups, transport, backward
        self.arena = Arena(0, groups)
        self.accumulation = Accumulation()
        # The running call's gradients of tables that are looked up, by their weights' indices.
        self.rows: dict[int, list[Rows]] = {}
        self._upload: Copy | None = None
        self._bound: dict[tuple[object, ...], Any] = {}
        # How often the user's code has run before a forward call.
        self.interludes = 0
        # The void reduces since the last meeting.
        self.undecided: list[Reducing] = []

    def use(self, transport: Transport) -> None:
        if transport != self.transport:
            self.transport = transport
            self.unbind()

    def allocate(self, nbytes: int) -> None:
        self.unbind()
        # Those copies hold views of the arena.
        self.groups.runner.finish_reading()
        self.arena.close()
        self.arena = Arena(nbytes, self.groups)

    def unbind(self) -> None:
        self._bound.clear()

    def upload(self, part: Range) -> None:
        if (key := (part, "upload")) not in self._bound:
            self._bind(key, BoundUpload)
        self._upload = self._bound[key].start()

    def gather(self, part: Range, from_kept: bool, keep: bool) -> Gathering:
        if (key := (part, from_kept, keep)) not in self._bound:
            self._bind(key, BoundGather)
        upload, self._upload = self._upload, None
        return Gathering(self._bound[key], self.interludes, upload)

    def look_up(self, call: Call, table: int, indices: Tensor | None) -> Tensor:
        return look_up(call.binding.keys[table], call.binding.program.layouts[table].dtype, indices)

    def reduce(self, part: Range, call: Call, void: bool) -> Reducing:
        if (key := (part,)) not in self._bound:
            self._bind(key, BoundReduce)
        reducing = self._bound[key].start(call, self._backward(), void, self.accumulation.written, self.rows)
        if void:
            self.undecided.append(reducing)
        return reducing

    def decide(self, computed: int) -> None:
        """Some rank has `computed` so many of the void reduces, from the first on."""
        undecided, self.undecided = self.undecided, []
        for position, reducing in enumerate(undecided):
            reducing.decide(position < computed)

    def slots(self, part: Range) -> list[Tensor]:
        """The full weights or gradients in a range."""
        if (key := (part, part.instruction.gradients)) not in self._bound:
            self._bind(key, _slots)
        return self._bound[key]

    def _bind(self, key: tuple[object, ...], make: Callable[..., Any]) -> None:
        with torch.inference_mode(False):
            self._bound[key] = make(self.groups, self.transport, self.arena, *key)


def _slots(groups: Groups, transport: Transport, arena: Arena, part: Range, gradients: bool) -> list[Tensor]:
    return [arena.full(offset, layout, gradients) for layout, offset in zip(part.layouts, part.instruction.offsets)]
