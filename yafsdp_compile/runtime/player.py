"""Plays a step on the device. The executor decides what is done, and the player does it.

It holds the arena, and collectives that are bound once to each range of that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.collectives.all_gather import BoundGather, BoundUpload, Gathering
from yafsdp_compile.collectives.arena import Arena
from yafsdp_compile.collectives.embedding_rows import Tables, look_up
from yafsdp_compile.collectives.reduce_scatter import BoundReduce, Reducing
from yafsdp_compile.collectives.subclass_encoder import Encoder
from yafsdp_compile.collectives.tokens import Journal, TokenExchange
from yafsdp_compile.collectives.transport import Transport
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.distributed.streams import Copy
from yafsdp_compile.parameters.accumulation import Accumulation
from yafsdp_compile.parameters.changes import ChangeDetector
from yafsdp_compile.parameters.gradients import BackwardPass
from yafsdp_compile.schedule.calls import Call, Range
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.executor import Executor

# The players of the calls in progress, innermost last. The kernels find theirs here.
active: list[Player] = []


class Player:
    def __init__(
        self, groups: Groups, encoder: Encoder, changes: ChangeDetector, backward: Callable[[], BackwardPass | None]
    ) -> None:
        self.groups, self.encoder, self.changes, self._backward = groups, encoder, changes, backward
        self.executor: Executor[Gathering] = Executor(self, groups.topology)
        self.transport = Transport.choose("auto", groups.backend, Costs(groups.hardware, groups.topology))
        self.arena = Arena(0, groups)
        self.accumulation = Accumulation()
        self.tables, self.journal = Tables(), Journal(groups, lambda: self.executor.collectives)
        self._upload: Copy | None = None
        self._bound: dict[tuple[object, ...], Any] = {}
        # The void reduces since the last meeting.
        self.undecided: list[Reducing] = []

    def use(self, transport: Transport) -> None:
        if transport != self.transport:
            self.transport = transport
            self.unbind()

    def allocate(self, nbytes: int) -> None:
        self.unbind()
        # Those copies hold views of the arena.
        self.groups.streams.finish_reading()
        self.arena.close()
        self.arena = Arena(nbytes, self.groups)

    def unbind(self) -> None:
        self._bound.clear()

    def upload(self, part: Range) -> None:
        if (key := (part, "upload")) not in self._bound:
            self._bind(key, BoundUpload, self.arena, part)
        self._upload = self._bound[key].start()

    def gather(self, part: Range, from_kept: bool, keep: bool) -> Gathering:
        upload, self._upload = self._upload, None
        return Gathering(self._bound_gather(part, from_kept, keep), self.changes.user_code_runs, upload)

    def gather_members(self, part: Range) -> list[Gathering]:
        whole = self.gather(part, False, False)
        return [whole.member(self._bound_gather(member, False, False)) for member in part.members]

    def look_up(self, call: Call, table: int, indices: Tensor | None) -> Tensor:
        return look_up(
            call.binding.keys[table], call.binding.program.layouts[table].dtype, indices, self.tables.longest
        )

    def exchange(self, tokens: TokenExchange) -> None:
        self.journal.run(tokens)

    def write(self, weights: Sequence[int], offsets: Sequence[int]) -> list[Tensor]:
        """The places of these gradients, which are then free to be written to."""
        return self.slots(self.executor.write(weights, offsets))

    def reduce(self, part: Range, call: Call, void: bool) -> Reducing:
        if (key := (part,)) not in self._bound:
            self._bind(key, BoundReduce, self.transport, self.arena, part)
        reducing = self._bound[key].start(call, self._backward(), void, self.accumulation.written, self.tables)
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
            self._bind(key, _slots, self.arena, *key)
        return self._bound[key]

    def _bound_gather(self, *key: Any) -> BoundGather:
        if key not in self._bound:
            self._bind(key, BoundGather, self.encoder, self.transport, self.arena, *key)
        return self._bound[key]

    def _bind(self, key: tuple[object, ...], make: Callable[..., Any], *args: Any) -> None:
        with torch.inference_mode(False):
            self._bound[key] = make(*args)


def _slots(arena: Arena, part: Range, gradients: bool) -> list[Tensor]:
    return [arena.full(offset, layout, gradients) for layout, offset in zip(part.layouts, part.instruction.offsets)]
