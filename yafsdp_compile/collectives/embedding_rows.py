"""Exchanges an embedding's rows in place of its table.

A rank holds some columns of every row. It gets all ranks' indices, and sends each rank its columns of their rows.
Gradients go the other way. The ranks' hosts agree on the longest list of indices at the call's meeting, so no size is
read from the device, and a rank that only serves the others takes part with none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import agree, digest
from yafsdp_compile.distributed.streams import Job, Task
from yafsdp_compile.distributed.watchdog import labelled
from yafsdp_compile.parameters.records import Record

_REMEDY = "Call the embedding equally often on every rank, or leave the option check_ranks on."
# In place of the longest list, if some rank cannot tell before the call. Each exchange then has a meeting of its own.
UNKNOWN_ROWS = 2**60


class Rows(NamedTuple):
    """A rank's part of a table's gradient. `columns[rank]` are that rank's columns of the rows, as terms of a mean."""

    indices: Tensor
    columns: Tensor

    @classmethod
    def of(cls, record: Record, indices: Tensor, rows: Tensor) -> Rows:
        """It holds copies, since a graph reuses its buffers."""
        ranks, count, width = record.groups.ranks, indices.numel(), record.shape[1]
        rows = rows.expand(*indices.shape, width).reshape(count, ranks, width // ranks).transpose(0, 1)
        columns = rows.new_empty(rows.shape, dtype=_sum_dtype(record)).copy_(rows).div_(ranks)
        return cls(indices.to(torch.int64, copy=True, memory_format=torch.contiguous_format).view(-1), columns)


@dataclass
class Tables:
    """Of the running call: the `longest` list of indices that any rank has, and its `gradients` by weights' indices."""

    longest: int = UNKNOWN_ROWS
    gradients: dict[int, list[Rows]] = field(default_factory=dict)


def look_up(record: Record, dtype: torch.dtype, indices: Tensor | None, longest: int) -> Tensor:
    groups, width = record.groups, record.shape[1]
    if indices is None:
        indices = torch.empty(0, dtype=torch.int64, device=groups.device)
    own = _padded(indices.reshape(-1).long(), 0, longest := _longest(record, indices.numel(), longest))
    received = own.new_empty((groups.ranks, longest, width // groups.ranks), dtype=dtype)

    def job() -> Job[None]:
        wanted = own.new_empty(groups.ranks * longest)
        yield [_gather(record, wanted, own)]
        yield [_exchange(record, received, F.embedding(wanted, record.shard).to(dtype).view(received.shape))]

    if longest:
        labelled("lookup", [record], lambda: groups.streams.run(job()).wait())
    rows = received.new_empty((*indices.shape, width))
    rows.view(indices.numel(), groups.ranks, width // groups.ranks).copy_(
        received[:, : indices.numel()].transpose(0, 1)
    )
    return rows


class RowReduce:
    """Averages a table's gradient, of which this rank's is the sum of `parts`. It holds what is in flight."""

    def __init__(self, record: Record, parts: Sequence[Rows], longest: int) -> None:
        groups = record.groups
        nothing = torch.empty(0, dtype=torch.int64, device=groups.device)
        parts = parts or [Rows.of(record, nothing, nothing.new_empty(0, record.shape[1]))]
        indices, columns = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts), (0, 1))
        longest = _longest(record, len(indices), longest)
        self._record, self._own = record, Rows(_padded(indices, 0, longest), _padded(columns, 1, longest))

    def start(self) -> Task[list[Tensor]]:
        return self._record.groups.streams.run(self._job())

    def _job(self) -> Job[list[Tensor]]:
        record, (own, columns) = self._record, self._own
        indices, terms = own.new_empty(record.groups.ranks * len(own)), torch.empty_like(columns)
        yield [_gather(record, indices, own), _exchange(record, terms, columns)] if len(own) else []
        sums = torch.ops.aten.embedding_dense_backward(terms.flatten(0, 1), indices, record.shape[0], -1, False)
        return [sums.view(-1)]


def _sum_dtype(record: Record) -> torch.dtype:
    return torch.promote_types(record.dtype, torch.float32)


def _longest(record: Record, count: int, agreed: int) -> int:
    if agreed != UNKNOWN_ROWS:
        assert count <= agreed
        return agreed
    intent = {"about to run": f"an exchange of the rows of {record.name}"}
    side = record.mesh_groups.side
    return labelled("rank_check", [record], lambda: agree(side, digest(intent), intent.copy, _REMEDY, [count]))[0]


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Index 0 is in every table, and a row of zeros adds nothing."""
    missing = length - tensor.shape[dim]
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, missing)) if missing else tensor.contiguous()


def _gather(record: Record, whole: Tensor, own: Tensor) -> Any:
    return _torch.collectives.all_gather(record.groups.shard, [whole], [own], not record.groups.streams.queues)


def _exchange(record: Record, received: Tensor, sent: Tensor) -> Any:
    return dist.all_to_all_single(received, sent, group=record.groups.shard, async_op=not record.groups.streams.queues)
