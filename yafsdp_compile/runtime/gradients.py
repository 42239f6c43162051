"""Brings gradients to `.grad`: reduced ones as shards, and those deferred by `no_sync` in full.

A deferred gradient is a `DTensor` with `Partial` placement, in `.grad` itself. Nothing is hidden, so
`zero_grad` discards it like any other gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from yafsdp_compile import _torch
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.schedule.layout import own_rows


class BackwardPass:
    """One run of autograd. Only the engine holds it, so it dies when the run ends or raises."""

    def __init__(self) -> None:
        self.fills_grads = _torch.autograd.backward_fills_grads()
        self.has_reduced = False
        self.pending: dict[Record, Tensor] = {}

    def writes_grad(self, record: Record) -> bool:
        """Whether we may write `.grad` ourselves, which spares holding a second set of shards."""
        return self.fills_grads and not _torch.tensors.have_hooks([record.live])[0]

    def deliver(self, records: Sequence[Record], shards: Sequence[Tensor]) -> None:
        """`shards` are of the mean gradients, and ours to keep."""
        sums, parameters = [], [record.live if record.parameter is None else record.parameter for record in records]
        for record, shard, parameter, hooked in zip(records, shards, parameters, _torch.tensors.have_hooks(parameters)):
            earlier, direct = parameter.grad, self.fills_grads and not hooked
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
        return torch.empty((), dtype=torch.float32, device=records[0].runtime.groups.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        pending = ctx.records[0].runtime.collect_gradients()
        if not pending:
            return (None,) * (1 + len(ctx.records))
        shards = [pending.pop(record, None) for record in ctx.records]
        return None, *(s if s is None else _torch.distributed.wrap_like(s, p) for s, p in zip(shards, ctx.parameters))


def make_anchor(records: Sequence[Record]) -> Tensor:
    if not torch.is_grad_enabled():
        # A weight that is read under no_grad may still be used with gradients later, like any parameter.
        with torch.enable_grad():
            return make_anchor(records)
    anchor = Anchor.apply(records, *[record.parameter for record in records])
    _torch.autograd.run_last_in_backward(anchor)
    return anchor


def deferred_gradient(record: Record) -> Tensor | None:
    """This rank's term of the gradient, if `no_sync` has left one."""
    gradient = None if record.parameter is None else record.parameter.grad
    if isinstance(gradient, DTensor) and gradient.placements[0].is_partial():
        return _torch.distributed.local_tensor(gradient)
    return None


def defer(record: Record, gradient: Tensor, scale: float) -> None:
    if (total := deferred_gradient(record)) is not None:
        total.add_(gradient, alpha=scale)
        return
    parameter, earlier = record.live, record.live.grad
    assert isinstance(parameter, DTensor)
    dims = record.runtime.groups.mesh.ndim
    parameter.grad = DTensor.from_local(
        gradient.to(parameter.dtype, copy=True).mul_(scale),
        parameter.device_mesh,
        (Partial(),) * dims + parameter.placements[dims:],
        shape=parameter.shape,
        stride=parameter.stride(),
    )
    if isinstance(earlier, DTensor):
        _add_shard_to_deferred(
            record, _torch.distributed.local_tensor(earlier.redistribute(None, parameter.placements))
        )


def _add_shard_to_deferred(record: Record, shard: Tensor) -> None:
    groups, total = record.runtime.groups, deferred_gradient(record)
    assert total is not None
    # Every rank that holds this shard adds it, and the terms will be summed.
    scale = 1 / groups.topology.replicas
    if total.ndim == 0:
        total.add_(shard, alpha=scale / groups.ranks)
    else:
        total[own_rows(len(total), groups.ranks, groups.rank)].add_(shard, alpha=scale)


def _same_layout(gradient: Tensor | None, parameter: Any) -> bool:
    return isinstance(gradient, DTensor) and gradient.placements == parameter.placements
