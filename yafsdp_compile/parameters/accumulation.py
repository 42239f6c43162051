"""The full gradients that `no_sync` defers. A graph's writes go straight to them, past the arena.

Such a gradient is a `DTensor` with `Partial` placement, in `.grad` itself. Nothing is hidden, so `zero_grad` discards
it like any other.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from yafsdp_compile import _torch
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.schedule.calls import Call
from yafsdp_compile.schedule.layout import Layout

# For each mesh and model, the parameters that may have such a gradient.
deferred: defaultdict[Groups, dict[int, set[Record]]] = defaultdict(dict)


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
        total, ranks = deferred_gradient(record), record.mesh_groups.mesh.size()
        if total is not None and not total.is_contiguous():
            return None
        if call.unsent >> index & 1:
            is_first = record.live.grad is None
            found = Sum(defer(record, zeroed=not is_first), int(not is_first), 1 / ranks)
        elif call.merges and total is not None and sends_total(record, call.binding.program.layouts[index]):
            # The total is a term of the mean, and the reduce divides again.
            found, record.live.grad = Sum(total, ranks, 1), None
        else:
            return None
        self.written[index] = found._replace(beta=1)
        return found


def merged_dtype(layout: Layout) -> torch.dtype:
    """What a sum over microbatches travels in. It has more digits than the dtype that one gradient was computed in."""
    return layout.sum_dtype if layout.may_narrow else layout.gradient_dtype


def sends_total(record: Record, layout: Layout) -> bool:
    """Whether a rank that has a deferred gradient sends it from where it lies, which NCCL has not registered."""
    return record.dtype == merged_dtype(layout) and layout.numel == layout.padded_numel and not layout.cut


def deferred_gradient(record: Record) -> Tensor | None:
    """This rank's term of the gradient, if `no_sync` has left one."""
    parameter = record.reference()
    gradient = parameter.grad if parameter is not None and parameter.is_leaf else None
    if isinstance(gradient, DTensor) and gradient.placements[0].is_partial():
        return _torch.distributed.local_tensor(gradient)
    return None


def no_term(record: Record) -> Tensor | None:
    """Zeros that add to a deferred gradient with no collective, for a caller that insists on getting a gradient."""
    if (total := deferred_gradient(record)) is None:
        return None
    like: Any = record.live.grad
    return _torch.distributed.wrap_as(total.new_zeros(()).expand_as(total), like, like.placements)


def defer(record: Record, zeroed: bool = True) -> Tensor:
    """This rank's term of the full gradient, which is made if `.grad` is not one yet. Terms add up to the mean.

    Unless a new one is `zeroed`, the caller must fill it, and `.grad` must have been `None`.
    """
    parameter, earlier = record.live, record.live.grad
    assert isinstance(parameter, DTensor)
    deferred[record.mesh_groups].setdefault(record.model, set()).add(record)
    if (total := deferred_gradient(record)) is not None:
        return total
    total = record.shard.new_zeros(record.shape) if zeroed else record.shard.new_empty(record.shape)
    dims = record.mesh_groups.mesh.ndim
    placements = (Partial(),) * dims + parameter.placements[dims:]
    parameter.grad = _torch.distributed.wrap_as(total, parameter, placements)
    if isinstance(earlier, DTensor):
        add_shard_to_deferred(record, _torch.distributed.local_as(earlier, parameter.placements))
    return total


def add_shard_to_deferred(record: Record, shard: Tensor) -> None:
    groups, total = record.groups, deferred_gradient(record)
    assert total is not None
    # Every rank that holds this shard adds it, and the terms will be summed.
    scale = 1 / groups.topology.replicas
    if total.ndim == 0:
        total.add_(shard, alpha=scale / groups.ranks)
    else:
        record.layout.own_part(total, groups.rank).add_(shard, alpha=scale)
