"""Keeps the room that a rank's experts have for any routing from costing time, or memory between layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from yafsdp_compile import _torch
from yafsdp_compile.passes import row_ops
from yafsdp_compile.passes.graphs import JointGraph
from yafsdp_compile.passes.joint.save_or_recompute import WEIGHTS_REGION, forward_nodes
from yafsdp_compile.passes.nodes import arguments, calls_of


def bound_rows(joint: JointGraph) -> None:
    """Has backward compute again whatever is as large as that room, and adds only the rows that are filled.

    x = take_rows(tokens, ends)                                     MUST_RECOMPUTE
    y = add(grouped_mm(x, w), z)    ->    y = add_rows(..., ends)   MUST_RECOMPUTE
    """
    gates = calls_of(joint.module.graph, row_ops.gate_rows)
    ends = {_room(node): arguments(node)[2] for node in gates}
    in_forward = forward_nodes(joint) if gates else set()
    for node in joint.module.graph.nodes if gates else ():
        if node.op != "call_function" or (room := _room(node)) not in ends:
            continue
        is_sum = node.target is torch.ops.aten.add.Tensor and len(node.all_input_nodes) == 2 and not node.kwargs
        if is_sum and all(_is_like(one.meta["val"], node.meta["val"]) for one in node.all_input_nodes):
            node.target, node.args = row_ops.add_rows, (*node.args, ends[room])
        if node in in_forward:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.setdefault("ac_graph_id", WEIGHTS_REGION - 1)


def _room(node: Node) -> Any:
    """The number of rows, if it is a matrix."""
    value = node.meta.get("val")
    return _torch.graphs.expression(value.shape[0]) if isinstance(value, Tensor) and value.ndim == 2 else None


def _is_like(term: Any, total: Tensor) -> bool:
    is_narrow = isinstance(term, Tensor) and term.dtype == total.dtype == torch.bfloat16
    return is_narrow and _torch.graphs.lie_alike(term, total) and _torch.graphs.is_surely_contiguous(total)
