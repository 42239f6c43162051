"""Averages gradients over the ranks, first in and first out."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile.passes.across_graphs import ALL_REDUCES_IN_FLIGHT, REDUCES_AHEAD_OF_ALL_REDUCE
from yafsdp_compile.runtime.arena import Arena, Content
from yafsdp_compile.runtime.gradients import BackwardPass, defer, deferred_gradient
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.program import Placed
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.runtime.transport import Transfer, Transport
from yafsdp_compile.runtime.waiting import labelled
from yafsdp_compile.schedule.layout import Layout


@dataclass(eq=False)
class _Reduce:
    records: list[Record]
    transfer: Transfer[list[Tensor]]
    # Weak, so that a backward that raised cannot add to the gradients of the next step.
    backward: weakref.ref[BackwardPass]

    def wait(self, action: str) -> list[Tensor]:
        return labelled(action, lambda: [record.name for record in self.records], self.transfer.wait)


def gradient_view(arena: Arena, offset: int, weight: Layout) -> Tensor:
    return arena.view(offset, weight.numel * weight.gradient_dtype.itemsize, weight.gradient_dtype, weight.shape)


class Reduces:
    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.scale = 1 / groups.mesh.size()
        self.deferred: dict[Record, None] = {}
        self._scattering: deque[_Reduce] = deque()
        self._joining: deque[_Reduce] = deque()

    def start(
        self, transport: Transport, arena: Arena, placed: Placed, backward: BackwardPass, deferring: bool
    ) -> None:
        batches: dict[tuple[torch.dtype, torch.dtype], list[tuple[Record, Tensor]]] = {}
        for record, weight, offset in zip(placed.records, placed.weights, placed.offsets):
            gradient = gradient_view(arena, offset, weight)
            if deferring and backward.writes_grad(record):
                defer(record, gradient, self.scale)
                self.deferred[record] = None
                continue
            if backward.fills_grads and (earlier := deferred_gradient(record)) is not None:
                gradient.add_(earlier, alpha=1 / self.scale)
                record.live.grad = None
            shape = (weight.ranks, weight.padded_numel // weight.ranks)
            rows = arena.view(offset, weight.gradient_nbytes, weight.gradient_dtype, shape)
            if not weight.shape:
                # Every rank holds a scalar whole, so every rank gets its mean.
                rows[1:] = gradient
            _, reduce_dtype, _ = record.precision.resolve(record.live.dtype)
            batches.setdefault((rows.dtype, reduce_dtype), []).append((record, rows))
        backward.has_reduced |= not deferring
        for (_, dtype), batch in batches.items():
            self._start_batch(transport, batch, dtype, backward)
        if batches:
            last = weakref.ref(self._scattering[-1])
            arena.contents[placed] = Content(lambda: self._finish_through(last()))
        while self.groups.replica is not None and len(self._scattering) > REDUCES_AHEAD_OF_ALL_REDUCE:
            self._finish_through(self._scattering[0])

    def _start_batch(
        self,
        transport: Transport,
        batch: list[tuple[Record, Tensor]],
        dtype: torch.dtype,
        backward: BackwardPass,
    ) -> None:
        records = [record for record, _ in batch]
        transfer = labelled(
            "reduce_start",
            lambda: [record.name for record in records],
            lambda: transport.reduce(self.groups.shard, [rows for _, rows in batch], dtype),
        )
        self._scattering.append(_Reduce(records, transfer, weakref.ref(backward)))

    def finish_all(self) -> None:
        while self._scattering:
            self._finish_through(self._scattering[-1])
        while self._joining:
            self._deliver(self._joining.popleft(), "all_reduce_wait")

    def _finish_through(self, last: _Reduce | None) -> None:
        while last in self._scattering:
            reduce = self._scattering.popleft()
            if self.groups.replica is None:
                self._deliver(reduce, "reduce_wait")
            else:
                self._join_replicas(reduce)

    def _join_replicas(self, reduce: _Reduce) -> None:
        sums = reduce.wait("reduce_wait")
        flat, sizes = torch.cat(sums), [len(total) for total in sums]
        work = dist.all_reduce(flat, group=self.groups.replica, async_op=True)
        transfer = Transfer([work], lambda: list(flat.split(sizes)))
        self._joining.append(_Reduce(reduce.records, transfer, reduce.backward))
        if len(self._joining) > ALL_REDUCES_IN_FLIGHT:
            self._deliver(self._joining.popleft(), "all_reduce_wait")

    def _deliver(self, reduce: _Reduce, action: str) -> None:
        sums = reduce.wait(action)
        if (backward := reduce.backward()) is not None:
            for record, total in zip(reduce.records, sums):
                backward.deliver(record, total, 1 / self.groups.topology.replicas)
