"""Lets a graph's writes go straight to the full gradients that `no_sync` leaves in `.grad`, past the arena."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from yafsdp_compile.runtime.gradients import defer, deferred_gradient
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.schedule.calls import Call
from yafsdp_compile.schedule.layout import Layout


class Sum(NamedTuple):
    """A write must leave `beta * total + alpha * gradient` in `total`. With a `beta` of 0, it holds anything."""

    total: Tensor
    beta: float
    alpha: float

    def prepare(self) -> Tensor:
        """For a write that can only add."""
        return self.total if self.beta == 1 else self.total.mul_(self.beta) if self.beta else self.total.zero_()

    def add(self, gradient: Tensor) -> None:
        if self.alpha == 1 and self.beta:
            torch.add(gradient, self.total, alpha=self.beta, out=self.total)
        else:
            # Scaling the gradient by itself would round it in its own dtype.
            self.prepare().add_(gradient, alpha=self.alpha)


class Accumulation:
    """`written` holds the totals that the running call has written to, by their weights' indices."""

    def __init__(self) -> None:
        self.written: dict[int, Sum] = {}

    def sum_for(self, call: Call, index: int) -> Sum | None:
        """Where this weight's gradient goes, unless that is its place in the arena."""
        record: Record = call.binding.keys[index]
        if call.idle >> index & 1 or not record.live.requires_grad:
            return None
        total, ranks = deferred_gradient(record), record.runtime.groups.mesh.size()
        if total is not None and not total.is_contiguous():
            return None
        if call.unsent >> index & 1:
            is_first = record.live.grad is None
            found = Sum(defer(record, zeroed=not is_first), int(not is_first), 1 / ranks)
        elif call.merges and total is not None and _can_travel(total, call.binding.program.layouts[index]):
            # The total is a term of the mean, and the reduce divides again. Other ranks may send from their arenas.
            found, record.live.grad = Sum(total, ranks, 1), None
        else:
            return None
        self.written[index] = found._replace(beta=1)
        return found


def merged_dtype(layout: Layout) -> torch.dtype:
    """What a sum over microbatches travels in. It has more digits than the dtype that one gradient was computed in."""
    return layout.sum_dtype if layout.may_narrow else layout.gradient_dtype


def _can_travel(total: Tensor, layout: Layout) -> bool:
    return total.dtype == merged_dtype(layout) and layout.numel == layout.padded_numel and not layout.cut
