"""Brings gradients to `.grad`: reduced ones as shards, and those deferred by `no_sync` in full.

A deferred gradient is a `DTensor` with `Partial` placement, in `.grad` itself. Nothing is hidden, so
`zero_grad` discards it like any other gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from yafsdp_compile import _torch
from yafsdp_compile.runtime.records import Record


class BackwardPass:
    """One run of autograd. Only the engine holds it, so it dies when the run ends or raises."""

    def __init__(self, anchors: Sequence[Any]) -> None:
        """`anchors` are the nodes of all that are alive."""
        self.fills_grads = _torch.autograd.backward_fills_grads()
        self.has_ended = False
        self.reduced_models: set[int] = set()
        self.pending: dict[Record, Tensor] = {}
        self.anchors = list(filter(_torch.autograd.will_run, anchors))
        # The weights whose gradients this rank got by serving others, and those with hooks on their accumulators.
        self.served: set[Record] = set()
        self._hooked = {node.records[i] for node in self.anchors for i in _torch.autograd.hooked_successors(node)}

    def writes_grad(self, record: Record) -> bool:
        """Whether we may write `.grad` ourselves, which spares holding a second set of shards."""
        return self.fills_grads and record not in self._hooked and not _torch.tensors.are_watched([record.live])[0]

    def has_orphans(self) -> bool:
        """Whether another rank's `autograd.grad` or `backward(inputs=...)` may take what nothing here asks for."""
        own = {record for node in self.anchors for record in node.records}
        return not self.fills_grads and bool(own) and not self.served <= own

    def hand_over_rest(self) -> None:
        """Gives autograd what no anchor took, because only other ranks used those weights."""
        if self.pending and self.fills_grads:
            parameters = [record.live for record in self.pending]
            gradients = map(_torch.distributed.wrap_like, self.pending.values(), parameters)
            torch.autograd.backward(parameters, list(gradients))
        self.pending.clear()

    def take(self, record: Record, parameter: Tensor) -> Tensor | None:
        if (shard := self.pending.pop(record, None)) is None:
            return None
        gradient: Any = _torch.distributed.wrap_like(shard, parameter)
        if not self.fills_grads and _torch.autograd.is_returned(parameter):
            gradient._mean_for = weakref.ref(parameter)
        return gradient

    def deliver(self, records: Sequence[Record], shards: Sequence[Tensor]) -> None:
        """`shards` are of the mean gradients, and ours to keep."""
        # As in torch, a parameter that was frozen after the forward gets nothing.
        found = [(r, s, p) for r, s in zip(records, shards) if (p := r.reference()) is not None and p.requires_grad]
        sums = []
        for (record, shard, parameter), watched in zip(found, _torch.tensors.are_watched([p for *_, p in found])):
            direct = self.fills_grads and not watched and record not in self._hooked
            earlier = parameter.grad if direct else None
            if direct and earlier is None and record not in self.pending:
                parameter.grad = _torch.distributed.wrap_like(shard, parameter)
            elif direct and _same_layout(earlier, parameter):
                sums.append((earlier, shard))
            elif self.fills_grads and deferred_gradient(record) is not None:
                _add_shard_to_deferred(record, shard)
            elif record in self.pending:
                self.pending[record].add_(shard)
            else:
                self.pending[record] = shard
        if sums:
            totals, terms = zip(*sums)
            torch._foreach_add_(_torch.distributed.local_tensors(totals), terms)


class Anchor(torch.autograd.Function):
    """A scalar that stands for a graph's parameters in autograd, and hands over their pending gradients.

    Its backward runs after every other node that is ready, so reduces outlive the graph that started them.
    """

    @staticmethod
    def forward(ctx: Any, records: Sequence[Record], *parameters: Tensor) -> Tensor:
        ctx.records, ctx.parameters = records, parameters
        records[0].runtime.anchors += [weakref.ref(ctx)]
        return torch.empty((), dtype=torch.float32, device=records[0].runtime.groups.device)

    @staticmethod
    @_torch.dynamo.never_traced
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        backward = ctx.records[0].runtime.collect_gradients()
        if not backward.pending:
            return (None,) * (1 + len(ctx.records))
        return None, *map(backward.take, ctx.records, ctx.parameters)


def make_anchor(records: Sequence[Record]) -> Tensor:
    if not torch.is_grad_enabled():
        # A weight that is read under no_grad may still be used with gradients later, like any parameter.
        with torch.enable_grad():
            return make_anchor(records)
    anchor = Anchor.apply(records, *[record.reference() for record in records])
    _torch.autograd.run_last_in_backward(anchor)
    return anchor


def deferred_gradient(record: Record) -> Tensor | None:
    """This rank's term of the gradient, if `no_sync` has left one."""
    parameter = record.reference()
    gradient = parameter.grad if parameter is not None and parameter.is_leaf else None
    if isinstance(gradient, DTensor) and gradient.placements[0].is_partial():
        return _torch.distributed.local_tensor(gradient)
    return None


def defer(record: Record, zeroed: bool = True) -> Tensor:
    """This rank's term of the full gradient, which is made if `.grad` is not one yet. Terms add up to the mean.

    Unless a new one is `zeroed`, the caller must fill it, and `.grad` must have been `None`.
    """
    parameter, earlier = record.live, record.live.grad
    assert isinstance(parameter, DTensor)
    record.runtime.deferred.setdefault(record.model, set()).add(record)
    if (total := deferred_gradient(record)) is not None:
        return total
    total = record.shard.new_zeros(record.shape) if zeroed else record.shard.new_empty(record.shape)
    dims = record.runtime.groups.mesh.ndim
    placements = (Partial(),) * dims + parameter.placements[dims:]
    parameter.grad = _torch.distributed.wrap_as(total, parameter, placements)
    if isinstance(earlier, DTensor):
        _add_shard_to_deferred(record, _torch.distributed.local_as(earlier, parameter.placements))
    return total


def _add_shard_to_deferred(record: Record, shard: Tensor) -> None:
    groups, total = record.groups, deferred_gradient(record)
    assert total is not None
    # Every rank that holds this shard adds it, and the terms will be summed.
    scale = 1 / groups.topology.replicas
    if total.ndim == 0:
        total.add_(shard, alpha=scale / groups.ranks)
    else:
        record.layout.own_part(total, groups.rank).add_(shard, alpha=scale)


def _same_layout(gradient: Tensor | None, parameter: Any) -> bool:
    return isinstance(gradient, DTensor) and gradient.placements == parameter.placements
