"""Averages the gradients in a range of the arena over the ranks."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.collectives.arena import Arena
from yafsdp_compile.collectives.embedding_rows import RowReduce, Tables
from yafsdp_compile.collectives.transport import Alone, Transport, average_replicas
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.distributed.streams import Copy, Job, Task, host_empty
from yafsdp_compile.distributed.watchdog import labelled
from yafsdp_compile.parameters.accumulation import Sum, defer, deferred_gradient, merged_dtype, sends_total
from yafsdp_compile.parameters.gradients import BackwardPass
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.schedule.calls import Call, Range
from yafsdp_compile.schedule.layout import Layout, cut_strides

_RIDING_SHARE = 16


class _Member(NamedTuple):
    record: Record
    layout: Layout
    rows: Tensor

    @property
    def gradient(self) -> Tensor:
        return self.layout.in_pieces(self.rows.view(-1))


class _Batch:
    """Gradients that share the dtype of their sum, their ranks and their home, and with them a collective."""

    def __init__(self, transport: Transport, arena: Arena, members: Sequence[_Member]) -> None:
        self.groups = groups = members[0].record.groups
        self.dtype, self.offload = members[0].record.dtype, members[0].record.offload
        # An expert's gradient is a sum over the tokens of this many ranks.
        self._terms = members[0].layout.expert_ranks
        self._is_reordered = any(member.layout.cut for member in members)
        self.reduce = transport.reducer(groups, arena, [one.rows for one in members], members[0].layout.sum_dtype)
        if isinstance(self.reduce, Alone) and self.reduce.factor.itemsize > 2:
            self.reduce.factor, self._terms = self.reduce.factor / self._terms, 1
        self._has_second_level = self.reduce.has_second_level
        self.scalars = [member.rows for member in members if not member.layout.shape]
        self.records = [members[position].record for chunk in self.reduce.chunks for position in chunk]
        # For each chunk of the result, the shapes, strides and offsets of its shards.
        self._views: list[list[tuple[tuple[int, ...], tuple[int, ...], int]]] = []
        for chunk in self.reduce.chunks:
            self._views.append([])
            offset = 0
            for layout in (members[position].layout for position in chunk):
                shape = layout.shard_shape(groups.rank)
                self._views[-1].append((shape, cut_strides(shape, layout.cut), offset))
                offset += layout.piece_numel

    def start(self) -> Task[list[Tensor]]:
        for rows in self.scalars:
            # Every rank holds a scalar whole, so every rank gets its mean.
            rows[1:] = rows[0]
        return self.groups.streams.run(self.reduce.start())

    def go_on(self, scatter: Task[list[Tensor]]) -> Task[list[Tensor]]:
        """Starts what crosses hosts and no longer needs the arena, if anything does."""
        if not self._has_second_level and self.groups.replica is None:
            return scatter
        return self.groups.streams.run(self._across_hosts(scatter.result), scatter)

    def _across_hosts(self, chunks: list[Tensor]) -> Job[list[Tensor]]:
        if self._has_second_level:
            chunks = yield from self.reduce.across_hosts(chunks)
        if self.groups.replica is not None:
            chunks = yield from average_replicas(self.groups.replica, chunks, self.groups.streams.queues)
        return chunks

    def download(self, task: Task[list[Tensor]]) -> Copy:
        """The task has a result, which the device may still be computing."""
        targets = [host_empty(chunk.shape, self.dtype, self.groups.device) for chunk in task.result]
        return self.groups.streams.downloads.copy(targets, task.result, task.event)

    def shards(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        shards = []
        for chunk, views in zip(chunks, self._views):
            chunk = chunk.to(self.dtype) if self._terms == 1 else chunk.to(self.dtype).div_(self._terms)
            base = chunk.storage_offset()
            found = [chunk.as_strided(shape, strides, base + offset) for shape, strides, offset in views]
            # With a message for each weight, each gets its own memory. A gradient must have its parameter's strides.
            if self._is_reordered or (self.reduce.transport.p2p and len(found) > 1):
                found = [shard.clone(memory_format=torch.contiguous_format) for shard in found]
            shards += found
        return shards


class _TableBatch(_Batch):
    """The gradient of a table that is looked up, which is some of its rows."""

    def __init__(self, record: Record, rows: RowReduce) -> None:
        self.groups, self.dtype, self.offload, self.records = record.groups, record.dtype, False, [record]
        self._rows, self._has_second_level = rows, False

    def start(self) -> Task[list[Tensor]]:
        return self._rows.start()

    def shards(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        return [chunks[0].view(self.records[0].shape[0], -1).to(self.dtype)]


class BoundReduce:
    """Every view that a reduce needs."""

    def __init__(self, transport: Transport, arena: Arena, part: Range) -> None:
        self.groups, self.transport, self._arena = arena.groups, transport, arena
        places = list(zip(part.instruction.weights, part.keys, part.layouts, part.instruction.offsets))
        self._tables = {index: record for index, record, layout, _ in places if layout.looked_up}
        self._members = {
            index: _Member(record, layout, arena.view(at, (layout.ranks, layout.piece_numel), layout.gradient_dtype))
            for index, record, layout, at in places
            if not layout.looked_up
        }
        self._usual: dict[int, list[_Batch]] = {}

    def start(
        self,
        call: Call,
        backward: BackwardPass | None,
        void: bool,
        written: dict[int, Sum],
        rows: Tables,
    ) -> Reducing:
        """If it is `void`, it sends zeros. Without a `backward`, the result is lost.

        The gradients that are `written` lie in their totals, and those of tables in `rows`, and not in the arena.
        """
        if void and self._members:
            _torch.tensors.foreach_zero_([member.rows for member in self._members.values()])
        tables: list[_Batch] = [
            _TableBatch(record, RowReduce(record, () if void else rows.gradients.pop(index), rows.longest))
            for index, record in self._tables.items()
            if not call.idle >> index & 1
        ]
        if not call.unsent and not call.merges:
            if call.idle not in self._usual:
                self._usual[call.idle] = self._batches([member for _, member in self._reached(call)])
            return Reducing(self.groups, self._usual[call.idle] + tables, backward, void)
        members, unsent, merged, scale = [], [], [], 1 / self.groups.mesh.size()
        for index, member in self._reached(call):
            record, layout = member.record, member.layout
            direct = written.pop(index, None)
            if call.unsent >> index & 1:
                unsent.append(record)
                if not void and direct is None and record.live.requires_grad:
                    defer(record).add_(member.gradient, alpha=scale)
                continue
            if direct is not None:
                members.append(member._replace(rows=direct.total.view(member.rows.shape)))
                continue
            if call.merges:
                # NCCL needs all ranks of a collective to pass registered memory, or none.
                leaves_arena = self._arena.is_registered and sends_total(record, layout)
                member = member._replace(rows=member.rows.to(merged_dtype(layout), copy=leaves_arena))
            merges = call.merges and backward is not None
            if merges and (earlier := deferred_gradient(record)) is not None and record.live.requires_grad:
                member.gradient.add_(earlier, alpha=1 / scale)
                record.live.grad = None
                merged.append(record)
            members.append(member)
        return Reducing(self.groups, self._batches(members) + tables, backward, void, unsent, merged)

    def _reached(self, call: Call) -> list[tuple[int, _Member]]:
        return [(index, member) for index, member in self._members.items() if not call.idle >> index & 1]

    def _batches(self, members: Sequence[_Member]) -> list[_Batch]:
        alike: dict[tuple[object, ...], list[_Member]] = {}
        for member in members:
            record = member.record
            alike.setdefault((member.layout.sum_dtype, record.dtype, record.offload, record.groups), []).append(member)
        return [_Batch(self.transport, self._arena, part) for batch in alike.values() for part in self._by_wire(batch)]

    def _by_wire(self, members: list[_Member]) -> list[list[_Member]]:
        """Wide gradients travel apart from narrow ones, unless they are so few bytes that a launch costs more."""
        wide = [member for member in members if member.rows.dtype == member.layout.sum_dtype]
        if sum(one.rows.nbytes for one in wide) * _RIDING_SHARE <= sum(one.rows.nbytes for one in members):
            return [members]
        return [part for part in (wide, [one for one in members if one.rows.dtype != one.layout.sum_dtype]) if part]


class Reducing:
    """A `void` one keeps its result until it is known whether any rank computed it."""

    def __init__(
        self,
        groups: Groups,
        batches: list[_Batch],
        backward: BackwardPass | None,
        void: bool,
        unsent: Sequence[Record] = (),
        merged: Collection[Record] = (),
    ) -> None:
        self._groups, self._batches, self._unsent, self._merged = groups, batches, unsent, merged
        self._counts: bool | None = None if void else True
        self._results: list[tuple[list[Record], list[Tensor]]] = []
        self._downloads: dict[_Batch, Copy] = {}
        # Weak, so that a backward that raised cannot add to the gradients of the next step.
        self._backward = None if backward is None else weakref.ref(backward)
        self._scatters = self._tasks = [labelled("reduce_start", batch.records, batch.start) for batch in batches]
        if groups.streams.queues:
            self._go_on()

    def wait(self) -> None:
        for batch, task in zip(self._batches, self._scatters):
            labelled("reduce_wait", batch.records, task.wait)
        if not self._groups.streams.queues:
            self._go_on()

    def download(self) -> None:
        """gloo has a result only once it is waited for, so there `finish` starts the copies."""
        for batch, task in zip(self._batches, self._tasks) if self._groups.streams.queues else ():
            if batch.offload:
                self._downloads[batch] = batch.download(task)

    def finish(self) -> None:
        for batch, scatter, task in zip(self._batches, self._scatters, self._tasks):
            chunks: Sequence[Tensor] = (
                task.result if task is scatter else labelled("all_reduce_wait", batch.records, task.wait)
            )
            if batch.offload:
                copy = self._downloads.pop(batch, None) or batch.download(task)
                labelled("download_wait", batch.records, copy.finish)
                chunks = copy.targets
            self._results += [(batch.records, batch.shards(chunks))]
        # A void one may wait long for its verdict, and must not hold the device's memory meanwhile.
        self._scatters = self._tasks = []
        if self._counts is not None:
            self._deliver()

    def decide(self, counts: bool) -> None:
        """Says whether any rank computed this void one. What `no_sync` had held back counts in any case."""
        self._counts = counts
        if counts and (backward := self._receiver()):
            backward.served.update(record for batch in self._batches for record in batch.records)
            for record in self._unsent:
                # It holds zeros, so that all ranks' `.grad` is alike.
                if record.live.requires_grad:
                    defer(record)
        self._deliver()

    def _receiver(self) -> BackwardPass | None:
        backward = None if self._backward is None else self._backward()
        return None if backward is None or backward.is_abandoned else backward

    def _deliver(self) -> None:
        results, self._results = self._results, []
        if backward := self._receiver():
            for records, shards in results:
                if not self._counts:
                    shards = [shard for record, shard in zip(records, shards) if record in self._merged]
                    records = [record for record in records if record in self._merged]
                backward.deliver(records, shards)

    def _go_on(self) -> None:
        self._tasks = [batch.go_on(scatter) for batch, scatter in zip(self._batches, self._scatters)]
