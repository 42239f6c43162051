"""How autograd reaches the parameters of a graph that holds none."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime.runtime import runtime_of


class Anchor(torch.autograd.Function):
    """A scalar that stands for a graph's parameters in autograd, and hands over their pending gradients.

    Its backward runs after every other node that is ready, so reduces outlive the graph that started them. If hooks
    step its parameters and free their gradients, `BackwardPass.hasten` has it run one graph after its own.
    """

    @staticmethod
    def forward(ctx: Any, records: Sequence[Record], *parameters: Tensor) -> Tensor:
        ctx.records, ctx.parameters, ctx.number, ctx.is_early = records, parameters, None, False
        runtime_of(records[0]).anchors += [weakref.ref(ctx)]
        return torch.empty((), dtype=torch.float32, device=records[0].mesh_groups.device)

    @staticmethod
    @_torch.dynamo.never_traced
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        backward = runtime_of(ctx.records[0]).collect_gradients(ctx.records if ctx.is_early else None)
        if backward is None or (backward.fills_grads and not backward.pending):
            return (None,) * (1 + len(ctx.records))
        return None, *map(backward.take, ctx.records, ctx.parameters)


def make_anchor(records: Sequence[Record], is_compiled: bool = False) -> Tensor:
    if not torch.is_grad_enabled():
        # A weight that is read under no_grad may still be used with gradients later, like any parameter.
        with torch.enable_grad():
            return make_anchor(records, is_compiled)
    anchor = Anchor.apply(records, *[record.reference() for record in records])
    node: Any = anchor.grad_fn
    node.number = _torch.autograd.next_node_number() - 1 if is_compiled else None
    _torch.autograd.run_as_number(node, 0)
    return anchor
