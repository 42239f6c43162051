"""Fills a range of the arena with full weights."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from yafsdp_compile.runtime.arena import Arena, Content
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.libc import libc
from yafsdp_compile.runtime.program import Placed
from yafsdp_compile.runtime.transport import Transfer, Transport
from yafsdp_compile.runtime.waiting import labelled
from yafsdp_compile.schedule.layout import Layout


def start_gather(
    groups: Groups, transport: Transport, arena: Arena, buckets: Sequence[Placed], epoch: int, backward: bool
) -> None:
    """The `buckets` travel as one collective."""
    members = [member for placed in buckets for member in zip(placed.records, placed.weights, placed.offsets)]
    within_host = backward and all(record.secondary_epoch == epoch for record, _, _ in members)
    group = groups.secondary if groups.secondary is not None and within_host else groups.shard
    rows = [_rows(arena, offset, weight, group.size()) for _, weight, offset in members]

    def names() -> list[str]:
        return [name for placed in buckets for name in placed.names]

    def start() -> Transfer[None]:
        for (record, weight, offset), full in zip(members, rows):
            if group is groups.secondary:
                assert record.secondary is not None
                full[group.rank()].copy_(record.secondary)
            elif record.parameter is not None:
                shard = record.shard
                _own_part(arena, offset, weight, groups.rank, shard).copy_(shard)
        return transport.gather(group, [full for full in rows if full.numel()])

    def wait() -> None:
        if transfers:
            labelled("gather_wait", names, transfers.pop().wait)
            for placed in buckets if group is groups.shard else ():
                _keep_secondary(groups, arena, placed, epoch)

    for placed in buckets:
        arena.claim(placed)
    transfers = [labelled("gather_start", names, start)]
    arena.contents.update({placed: Content(wait, epoch) for placed in buckets})


def differs_from_shards(groups: Groups, arena: Arena, placed: Placed) -> bool | Tensor:
    """Compares this rank's part of gathered weights with their shards. Off the CPU it does not synchronise."""
    answer: bool | Tensor = False
    for record, weight, offset in zip(placed.records, placed.weights, placed.offsets):
        if record.parameter is None:
            continue
        shard = record.shard
        answer = answer | _bits_differ(_own_part(arena, offset, weight, groups.rank, shard), shard)
    return answer


def _bits_differ(old: Tensor, shard: Tensor) -> bool | Tensor:
    new = shard.to(old)
    if not old.is_cpu:
        return torch.ne(*as_integers(old, new)).any()
    if os.name != "posix":
        return not torch.equal(*as_integers(old, new))
    # `torch.equal` takes half as long again.
    new = new.contiguous()
    return libc().memcmp(*(ctypes.c_void_p(one.data_ptr()) for one in (old, new)), ctypes.c_size_t(old.nbytes)) != 0


def as_integers(*tensors: Tensor) -> list[Tensor]:
    """The tensors' bits, in the widest integers that fit them all. Unlike floats, a NaN equals itself."""
    raws = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors]
    wide = all(raw.numel() and raw.numel() % 8 == raw.storage_offset() % 8 == 0 for raw in raws)
    return [raw.view(torch.int64) if wide else raw for raw in raws]


def _rows(arena: Arena, offset: int, weight: Layout, ranks: int) -> Tensor:
    return arena.view(offset, weight.nbytes, torch.uint8, (ranks, weight.nbytes // ranks))


def _own_part(arena: Arena, offset: int, weight: Layout, rank: int, shard: Tensor) -> Tensor:
    start = offset + rank * weight.nbytes // weight.ranks
    return arena.view(start, shard.numel() * weight.dtype.itemsize, weight.dtype, shard.shape)


def _keep_secondary(groups: Groups, arena: Arena, placed: Placed, epoch: int) -> None:
    if groups.secondary is None:
        return
    for record, weight, offset in zip(placed.records, placed.weights, placed.offsets):
        part = _rows(arena, offset, weight, groups.secondary.size())[groups.secondary.rank()]
        if record.secondary is None or record.secondary.shape != part.shape:
            with torch.inference_mode(False):
                record.secondary = torch.empty_like(part)
        record.secondary.copy_(part)
        record.secondary_epoch = epoch
