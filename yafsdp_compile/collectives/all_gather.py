"""Fills a range of the arena with full weights, and finds out whether they still equal their shards."""

from __future__ import annotations

import copy

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.collectives.arena import Arena
from yafsdp_compile.collectives.subclass_encoder import Encoder
from yafsdp_compile.collectives.transport import Gather, Transport
from yafsdp_compile.distributed.streams import Copy, Job, together
from yafsdp_compile.distributed.watchdog import labelled
from yafsdp_compile.parameters.changes import differ, versions
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.schedule.calls import Range
from yafsdp_compile.schedule.layout import Layout


class BoundGather:
    """Every view that a gather needs. What a rank keeps for backward is its secondary or its offloaded shard."""

    def __init__(
        self, encoder: Encoder, transport: Transport, arena: Arena, part: Range, from_kept: bool, keep: bool
    ) -> None:
        self.groups, self.records, self._encoder = arena.groups, part.keys, encoder
        # This rank's part of each full weight, those of them to cast the shard into, and the kept copies.
        self._own: list[tuple[Record, Tensor]] = []
        self._casts: dict[object, list[tuple[Record, Tensor]]] = {}
        self._keeps: list[tuple[Tensor, Tensor]] = []
        self._restores: list[tuple[Tensor, Tensor]] = []
        # For each weight that travels encoded, this rank's piece of each part.
        self.encoded: dict[Record, list[Tensor]] = {}
        transfers: dict[dist.ProcessGroup, list[Tensor]] = {}
        for record, layout, offset in zip(part.keys, part.layouts, part.instruction.offsets):
            shard, secondary = record.groups.shard, record.groups.secondary
            if layout.looked_up:
                continue
            if layout.encoded:
                places = zip(layout.part_offsets, layout.encoded)
                parts = [arena.view(offset + start, (layout.ranks, size), torch.uint8) for start, size in places]
                self.encoded[record] = [rows[shard.rank()] for rows in parts]
                transfers.setdefault(shard, []).extend(parts)
                continue
            group, holders = secondary if secondary is not None and from_kept else shard, secondary or shard
            rows = arena.view(offset, (group.size(), layout.nbytes // group.size()), torch.uint8)
            is_kept = secondary is not None or record.offload
            share = rows.view(holders.size(), layout.nbytes // holders.size())[holders.rank()]
            transfers.setdefault(group, []).append(rows)
            if is_kept and (keep or from_kept):
                (self._keeps if keep else self._restores).append((record.kept_like(share, layout.dtype), share))
            if (own := _own_part(record, arena, layout, offset)) is not None:
                self._own.append((record, own))
                if not record.offload and not (is_kept and from_kept):
                    # torch copies a list in one kernel only if its dtypes and layouts are alike.
                    self._casts.setdefault((record.dtype, own.dtype, own.is_contiguous()), []).append((record, own))
        self._offloaded = part.offloaded
        self._gathers = [Gather(transport, group, rows) for group, rows in transfers.items()]
        for group in transfers:
            arena.register(group)

    def job(self, upload: Copy | None) -> Job[None]:
        for casts, shards in map(_with_shards, self._casts.values()):
            if casts:
                _torch.tensors.foreach_copy_(casts, shards)
        if self._restores:
            _torch.tensors.foreach_copy_([own for _, own in self._restores], [kept for kept, _ in self._restores])
        if self.encoded:
            self._encoder.fill(self.encoded)
        is_simple = len(self._gathers) == 1 and not self._keeps and not upload
        return self._gathers[0].start() if is_simple else self._whole_job(upload)

    def differs(self) -> bool | Tensor:
        """Compares what was sent with the shards. Where the device lags, the answer stays on it."""
        if self.encoded and self._encoder.is_behind(self.encoded):
            return True
        return differ(*_with_shards(self._own), self.groups.streams, self._offloaded)

    def _whole_job(self, upload: Copy | None) -> Job[None]:
        if upload is not None:
            # Where jobs are queued, this runs on the stream of the collectives, so compute does not wait.
            upload.wait()
        yield from together([gather.start() for gather in self._gathers])
        if self._keeps:
            _torch.tensors.foreach_copy_([kept for kept, _ in self._keeps], [own for _, own in self._keeps])


class BoundUpload:
    """This rank's parts of the offloaded weights in a range."""

    def __init__(self, arena: Arena, part: Range) -> None:
        self._link, members = arena.groups.streams.uploads, zip(part.keys, part.layouts, part.instruction.offsets)
        places = [
            (record, _own_part(record, arena, layout, offset))
            for record, layout, offset in members
            if record.offload and not layout.encoded
        ]
        self._places = [(record, rows) for record, rows in places if rows is not None]

    def start(self) -> Copy:
        return self._link.copy(*_with_shards(self._places))


class Gathering:
    def __init__(self, bound: BoundGather, user_code_runs: int, upload: Copy | None) -> None:
        self._upload = upload
        self.bound, self.versions, self.user_code_runs = bound, versions(bound.records), user_code_runs
        self._task = labelled("gather_start", bound.records, lambda: bound.groups.streams.run(bound.job(upload)))

    def member(self, bound: BoundGather) -> Gathering:
        """Some of its weights, which are checked for changes by themselves."""
        part = copy.copy(self)
        part.bound, part.versions = bound, versions(bound.records)
        return part

    def wait(self) -> None:
        if self._task.job is not None or self._task.event is not None:
            labelled("gather_wait", self.bound.records, self._task.wait)
        if self._upload is not None:
            self.bound.groups.streams.reading.append(self._upload)
            self._upload = None

    def differs(self) -> bool | Tensor:
        if self._upload is not None:
            self._upload.wait()
        return self.bound.differs()


def _own_part(record: Record, arena: Arena, layout: Layout, offset: int) -> Tensor | None:
    rank = record.groups.rank
    piece = arena.view(offset + rank * layout.nbytes // layout.ranks, (layout.piece_numel,), layout.dtype)
    return None if 0 in layout.shard_shape(rank) else layout.in_pieces(piece, rank)


def _with_shards(places: list[tuple[Record, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    """A gather may start early for a model that has since been deleted."""
    live = [(place, shard) for record, place in places if (shard := record.reference()) is not None]
    return [place for place, _ in live], _torch.distributed.local_tensors([parameter for _, parameter in live])
