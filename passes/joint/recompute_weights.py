"""Tells the partitioner to gather weights again in backward rather than save them."""

from __future__ import annotations

import operator

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import JointGraph
from yafsdp_compile.passes.joint.read_parts import PART
from yafsdp_compile.passes.nodes import arguments, viewed

aten = torch.ops.aten

_COPIES = (
    aten._to_copy.default,
    aten.cat.default,
    aten.clone.default,
    aten.constant_pad_nd.default,
    torch.ops.prims.convert_element_type.default,
    operator.getitem,
)
# What a cast to float8 finds its scale with.
_MAXIMA = (aten.amax.default, aten.max.default)
# A note on a node: the weights that it reads.
READS = "yafsdp_reads"
RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def recompute_weights(joint: JointGraph) -> None:
    """Tags the joint graph, before it is cut into forward and backward.

        w = unshard(0)      MUST_RECOMPUTE
        t = permute(w)      MUST_RECOMPUTE   as is any view, cast or elementwise function of weights alone,
                                             and anything that is computed from quantized weights alone
        y = add(x, t)       MUST_SAVE        unless the user checkpoints it

    The last tag only forbids recomputing `y`. The partitioner would decide that by batch shapes, and ranks
    with different batches would then gather different weights in backward.

    Each node that is tagged so also gets the note `READS`.
    """
    in_forward, decoded = forward_nodes(joint), _decoding(joint.module)
    derived: dict[Node, set[int]] = {}
    for node in joint.module.graph.nodes:
        inputs = [derived.get(arg, set()) for arg in node.all_input_nodes if not is_number(arg)]
        if node.target is ops.unshard or node in decoded or (inputs and all(inputs) and _is_cheap(node)):
            derived[node] = {arguments(node)[2]} if node.target is ops.unshard else set().union(*inputs)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            # The partitioner saves whatever passes from one checkpointed region to the next.
            node.meta["ac_graph_id"] = 1 << 30
        elif any(inputs) and node in in_forward and node.meta.get("recompute") not in RECOMPUTED:
            if node.meta.get("recompute") is None:
                node.meta[READS] = set().union(*inputs)
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _decoding(joint: GraphModule) -> set[Node]:
    """The parts of quantized weights, and whatever follows from those and from constants alone."""
    decoded, constants = set[Node](), set[Node]()
    for node in joint.graph.nodes:
        sources = [arg for arg in node.all_input_nodes if not is_number(arg) and arg not in constants]
        if PART in node.meta:
            decoded.add(node)
        elif node.op in ("call_function", "get_attr") and not _is_random(node) and decoded.issuperset(sources):
            (decoded if sources else constants).add(node)
    return decoded


def forward_nodes(joint: JointGraph) -> set[Node]:
    outputs = arguments(joint.module.graph.output_node())[0][: joint.forward_outputs]
    found = {node for node in outputs if isinstance(node, Node)}
    for node in reversed(joint.module.graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool))


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_cheap(node: Node) -> bool:
    elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not _is_random(node)
    return elementwise or viewed(node) is not None or node.target in (*_COPIES, *_MAXIMA)
