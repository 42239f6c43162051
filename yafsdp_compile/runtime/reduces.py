"""Averages the gradients in a range of the arena over the ranks."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yafsdp_compile.runtime.arena import Arena
from yafsdp_compile.runtime.device import Task
from yafsdp_compile.runtime.gradients import BackwardPass, defer, deferred_gradient
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.runtime.transport import Transport, average_replicas
from yafsdp_compile.runtime.waiting import labelled
from yafsdp_compile.schedule.calls import Call, Range
from yafsdp_compile.schedule.layout import Layout


class _Member(NamedTuple):
    record: Record
    layout: Layout
    rows: Tensor

    @property
    def gradient(self) -> Tensor:
        return self.rows.view(-1)[: self.layout.numel].view(self.layout.shape)


class _Batch:
    """Gradients that share their dtypes, and with them a collective."""

    def __init__(self, groups: Groups, transport: Transport, members: Sequence[_Member]) -> None:
        self.groups, self.dtype = groups, members[0].record.dtype
        self.reduce = transport.reducer(groups, [member.rows for member in members], members[0].layout.sum_dtype)
        self.scalars = [member.rows for member in members if not member.layout.shape]
        self.records = [members[position].record for chunk in self.reduce.chunks for position in chunk]
        # For each chunk of the result, the shapes, strides and offsets of its shards.
        self._views: list[list[tuple[tuple[int, ...], tuple[int, ...], int]]] = []
        for chunk in self.reduce.chunks:
            self._views.append([])
            offset = 0
            for layout in (members[position].layout for position in chunk):
                shape = layout.shard_shape(groups.rank)
                self._views[-1].append((shape, torch.empty(shape, device="meta").stride(), offset))
                offset += layout.piece_numel

    def start(self) -> Task[list[Tensor]]:
        for rows in self.scalars:
            # Every rank holds a scalar whole, so every rank gets its mean.
            rows[1:] = rows[0]
        return self.groups.runner.run(self.reduce.start())

    def shards(self, chunks: list[Tensor]) -> list[Tensor]:
        shards = []
        for chunk, views in zip(chunks, self._views):
            chunk = chunk.to(self.dtype)
            base = chunk.storage_offset()
            found = [chunk.as_strided(shape, strides, base + offset) for shape, strides, offset in views]
            # With a message for each weight, each gets its own memory.
            shards += [shard.clone() for shard in found] if self.reduce.transport.p2p and len(found) > 1 else found
        return shards


class BoundReduce:
    """Every view that a reduce needs."""

    def __init__(self, groups: Groups, transport: Transport, arena: Arena, part: Range) -> None:
        self.groups, self.transport, self._indices = groups, transport, part.instruction.weights
        self._members = [
            _Member(record, layout, arena.view(offset, (layout.ranks, layout.piece_numel), layout.gradient_dtype))
            for record, layout, offset in zip(part.keys, part.layouts, part.instruction.offsets)
        ]
        self._usual = self._batches(self._members)

    def start(self, call: Call, backward: BackwardPass | None) -> Reducing:
        """Without a `backward` to deliver to, it sends zeros."""
        if backward is None:
            torch._foreach_zero_([member.rows for member in self._members])
        if not call.unsent and not call.merges:
            return Reducing(self.groups, self._usual, backward)
        members, scale = [], 1 / self.groups.mesh.size()
        for index, member in zip(self._indices, self._members):
            record, layout = member.record, member.layout
            if call.unsent >> index & 1:
                if backward is not None:
                    defer(record, member.gradient, scale)
                continue
            if call.merges and layout.may_narrow:
                # A sum over microbatches has more digits than the dtype that one gradient was computed in.
                member = member._replace(rows=member.rows.to(layout.sum_dtype))
            if call.merges and backward is not None and (earlier := deferred_gradient(record)) is not None:
                member.gradient.add_(earlier, alpha=1 / scale)
                record.live.grad = None
            members.append(member)
        return Reducing(self.groups, self._batches(members), backward)

    def _batches(self, members: Sequence[_Member]) -> list[_Batch]:
        alike: dict[tuple[torch.dtype, ...], list[_Member]] = {}
        for member in members:
            alike.setdefault((member.rows.dtype, member.layout.sum_dtype, member.record.dtype), []).append(member)
        return [_Batch(self.groups, self.transport, batch) for batch in alike.values()]


class Reducing:
    def __init__(self, groups: Groups, batches: list[_Batch], backward: BackwardPass | None) -> None:
        self._groups, self._batches = groups, batches
        # Weak, so that a backward that raised cannot add to the gradients of the next step.
        self._backward = backward and weakref.ref(backward)
        self._scatters = self._tasks = [labelled("reduce_start", batch.records, batch.start) for batch in batches]
        if groups.runner.queues:
            self._join_replicas()

    def wait(self) -> None:
        for batch, task in zip(self._batches, self._scatters):
            labelled("reduce_wait", batch.records, task.wait)
        if not self._groups.runner.queues:
            self._join_replicas()

    def finish(self) -> None:
        for batch, task in zip(self._batches, self._tasks):
            chunks = (
                task.result if self._tasks is self._scatters else labelled("all_reduce_wait", batch.records, task.wait)
            )
            if backward := self._backward and self._backward():
                backward.deliver(batch.records, batch.shards(chunks))

    def _join_replicas(self) -> None:
        if (group := self._groups.replica) is not None:
            runner = self._groups.runner
            self._tasks = [
                runner.run(average_replicas(group, one.result, runner.queues), one) for one in self._scatters
            ]
