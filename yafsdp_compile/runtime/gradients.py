"""Brings gradients to `.grad`: reduced ones as shards, and those deferred by `no_sync` in full.

A deferred gradient is a `DTensor` with `Partial` placement, in `.grad` itself. Nothing is hidden, so
`zero_grad` discards it like any other gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from yafsdp_compile import _torch
from yafsdp_compile.runtime.records import Record


class BackwardPass:
    """One run of autograd. Only the engine holds it, so it dies when the run ends or raises."""

    def __init__(self) -> None:
        self.fills_grads = _torch.autograd.backward_fills_grads()
        self.has_reduced = False
        self.pending: dict[Record, Tensor] = {}

    def writes_grad(self, record: Record) -> bool:
        """Whether we may write `.grad` ourselves, which spares holding a second set of shards."""
        return self.fills_grads and not _torch.tensors.has_hooks(record.live)

    def deliver(self, record: Record, total: Tensor, scale: float) -> None:
        """`total` times `scale` is the padded shard of the mean gradient. We may keep it unless it is a view."""
        parameter, shape = record.live, record.shard.shape
        owned = not _torch.tensors.is_view(total) and total.dtype == parameter.dtype
        shard = total[: shape.numel()].view(shape)
        direct = self.writes_grad(record)
        if self.fills_grads and deferred_gradient(record) is not None:
            _add_shard_to_deferred(record, shard, scale)
        elif direct and parameter.grad is not None and _same_layout(parameter.grad, parameter):
            _torch.distributed.local_tensor(parameter.grad).add_(shard, alpha=scale)
        elif record in self.pending:
            self.pending[record].add_(shard, alpha=scale)
        else:
            shard = shard if owned else shard.to(parameter.dtype, copy=True)
            shard = (shard if scale == 1 else shard.mul_(scale)).detach()
            if direct and parameter.grad is None:
                parameter.grad = _torch.distributed.wrap_like(shard, parameter)
            else:
                self.pending[record] = shard


class Anchor(torch.autograd.Function):
    """A scalar that stands for a graph's parameters in autograd, and hands over their pending gradients.

    Its backward runs after every other node that is ready, so reduces outlive the graph that started them.
    """

    @staticmethod
    def forward(ctx: Any, records: list[Record], *parameters: Tensor) -> Tensor:
        ctx.records, ctx.parameters = records, parameters
        return torch.zeros((), dtype=torch.float32, device=records[0].runtime.groups.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        pending = ctx.records[0].runtime.collect_gradients()
        shards = [pending.pop(record, None) for record in ctx.records]
        return None, *(s if s is None else _torch.distributed.wrap_like(s, p) for s, p in zip(shards, ctx.parameters))


def make_anchor(records: list[Record]) -> Tensor:
    # A weight that is read under no_grad may still be used with gradients later, like any parameter.
    with torch.enable_grad():
        anchor = Anchor.apply(records, *(record.live for record in records))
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
            record, _torch.distributed.local_tensor(earlier.redistribute(None, parameter.placements)), 1
        )


def _add_shard_to_deferred(record: Record, shard: Tensor, scale: float) -> None:
    groups, total = record.runtime.groups, deferred_gradient(record)
    assert total is not None
    # Every rank that holds this shard adds it, and the terms will be summed.
    scale /= groups.topology.replicas
    if total.ndim == 0:
        total.add_(shard, alpha=scale / groups.ranks)
    else:
        first = groups.rank * -(-len(total) // groups.ranks)
        total[first : first + len(shard)].add_(shard, alpha=scale)


def _same_layout(gradient: Tensor, parameter: Any) -> bool:
    return isinstance(gradient, DTensor) and gradient.placements == parameter.placements
