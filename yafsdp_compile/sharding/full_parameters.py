"""Gathers parameters outside any call, one after another, while the next ones are already on their way."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from yafsdp_compile.collectives.transport import Gather
from yafsdp_compile.distributed.watchdog import labelled
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime.runtime import runtime_of
from yafsdp_compile.sharding import host_meshes, registry


class Wanted(NamedTuple):
    tensor: Tensor
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.tensor.numel() * self.dtype.itemsize


def gathered(wanted: Sequence[Wanted], bucket_bytes: int) -> Iterator[Tensor]:
    """Each is whole, in memory of its own. With the one that the caller still holds, two buckets are alive at most."""
    bucket_bytes = max(bucket_bytes, *(one.nbytes for one in wanted), 0)
    waiting, arriving, held = deque(wanted), deque[tuple[int, Iterator[Tensor]]](), 0
    while waiting or arriving:
        # The room of the tensor that was handed out last is free only once the caller has the next.
        while waiting and held + sum(size for size, _ in arriving) + waiting[0].nbytes <= 2 * bucket_bytes:
            room = min(bucket_bytes, 2 * bucket_bytes - held - sum(size for size, _ in arriving))
            if arriving and room < bucket_bytes // 2:
                break
            batch = [waiting.popleft()]
            room -= batch[0].nbytes
            while waiting and (room := room - waiting[0].nbytes) >= 0:
                batch.append(waiting.popleft())
            results = _start(batch)
            arriving.extend((one.nbytes, results) for one in batch)
        held = arriving[0][0]
        yield next(arriving.popleft()[1])


@torch.no_grad()
def _start(batch: Sequence[Wanted]) -> Iterator[Tensor]:
    wholes, rows, records = deque[Tensor](), [], list[Record]()
    for tensor, dtype in batch:
        record = registry.record_of(tensor)
        is_direct = record is not None and record.shape == tensor.shape and record.groups is record.mesh_groups
        if record is None or not is_direct or (records and record.groups is not records[0].groups):
            whole = tensor.detach().to(dtype)
            wholes.append(host_meshes.on_device(whole).full_tensor() if isinstance(whole, DTensor) else whole.clone())
            continue
        layout, rank = record.layout, record.groups.rank
        pieces = torch.empty(layout.ranks, layout.piece_numel, dtype=dtype, device=record.groups.device)
        layout.in_pieces(pieces[rank], rank).copy_(record.shard)
        wholes.append(layout.in_pieces(pieces.view(-1)))
        rows.append(pieces.view(torch.uint8))
        records.append(record)
    if not records:
        return (wholes.popleft() for _ in batch)
    groups, transport = records[0].groups, runtime_of(records[0]).player.transport
    job = Gather(transport, groups.shard, rows).start()
    task = labelled("gather_start", records, lambda: groups.streams.run(job))

    def finish() -> Iterator[Tensor]:
        labelled("gather_wait", records, task.wait)
        while wholes:
            yield wholes.popleft().contiguous()

    return finish()
