"""Tells the partitioner not to save what was only blown up for an attention kernel."""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from yafsdp_compile.passes.graphs import JointGraph
from yafsdp_compile.passes.nodes import viewed

aten = torch.ops.aten

_COPIES = (
    aten._to_copy.default,
    aten.clone.default,
    aten.constant_pad_nd.default,
    torch.ops.prims.convert_element_type.default,
)
_CONSTANTS = (aten.full.default, aten.scalar_tensor.default)


def recompute_expansions(joint: JointGraph) -> None:
    """Tags the joint graph, before it is cut into forward and backward.

        r = view(clone(expand(k)))          MUST_RECOMPUTE   keys or values, once for each head of the queries
        b = expand(where(mask, 0, -inf))    MUST_RECOMPUTE   each layer's copy of a mask that all layers share
        y = attention(q, r, v, b)

    By itself the partitioner saves whatever a kernel of backward reads from memory.
    """
    for node in joint.module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name.startswith("_scaled_dot_product") and "backward" not in name:
            for operand in node.all_input_nodes:
                for step in _expansion(operand):
                    if step.meta.get("recompute") is None:
                        step.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                        # The partitioner saves whatever passes from one checkpointed region to a later one.
                        step.meta["ac_graph_id"] = 0


def _expansion(node: Node) -> list[Node]:
    """The views and copies that lead to `node` from a repeat of heads, or from a mask of booleans. Or none."""
    chain = [node]
    while (node.target in _COPIES or viewed(node) is not None) and isinstance(node.meta.get("val"), torch.Tensor):
        source = node.all_input_nodes[0]
        if node.target is aten.clone.default and source.target is aten.expand.default:
            return [*chain, source]
        chain.append(node := source)
    if node.target is aten.where.self and all(arg.target in _CONSTANTS for arg in node.all_input_nodes[1:]):
        return [*chain, *node.all_input_nodes[1:]]
    return []
