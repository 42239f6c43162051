"""The passes that tag what the partitioner must always save for backward, and what it must never save."""

from __future__ import annotations

import operator

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from yafsdp_compile.passes import expert_ops, ops
from yafsdp_compile.passes.graphs import JointGraph
from yafsdp_compile.passes.joint.read_parts import PART
from yafsdp_compile.passes.nodes import CASTS, arguments, calls_of, is_number, is_random, viewed

aten = torch.ops.aten

_COPIES = (*CASTS, aten.clone.default, aten.constant_pad_nd.default)
_PARTS = (aten.cat.default, operator.getitem)
_CONSTANTS = (aten.full.default, aten.scalar_tensor.default)
# What a cast to float8 finds its scale with.
_MAXIMA = (aten.amax.default, aten.max.default)
# A note on a node: the weights that it reads.
READS = "yafsdp_reads"
WEIGHTS_REGION = 1 << 30
RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def recompute_weights(joint: JointGraph) -> None:
    """Has backward gather weights again, and not save them.

        w = unshard(0)      MUST_RECOMPUTE
        t = permute(w)      MUST_RECOMPUTE   as is any view, cast or elementwise function of weights alone,
                                             and anything that is computed from quantized weights alone
        y = add(x, t)       MUST_SAVE        unless the user checkpoints it

    The last tag only forbids recomputing `y`. The partitioner would decide that by batch shapes, and ranks
    with different batches would then gather different weights in backward.

    Such a node also gets the note `READS`, unless the user has said that it must be saved or recomputed.
    """
    in_forward, decoded = forward_nodes(joint), _decoding(joint.module)
    derived: dict[Node, set[int]] = {}
    for node in joint.module.graph.nodes:
        inputs = [derived.get(arg, set()) for arg in node.all_input_nodes if not is_number(arg)]
        if node.target is ops.unshard or node in decoded or (inputs and all(inputs) and _is_cheap(node)):
            derived[node] = {arguments(node)[2]} if node.target is ops.unshard else set().union(*inputs)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            # The partitioner saves whatever passes from one checkpointed region to the next.
            node.meta["ac_graph_id"] = WEIGHTS_REGION
        elif any(inputs) and node in in_forward:
            if (policy := node.meta.get("recompute")) in (None, CheckpointPolicy.PREFER_RECOMPUTE):
                node.meta[READS] = set().union(*inputs)
            if policy not in RECOMPUTED:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _decoding(joint: GraphModule) -> set[Node]:
    """The parts of quantized weights, and whatever follows from those and from constants alone."""
    decoded, constants = set[Node](), set[Node]()
    for node in joint.graph.nodes:
        sources = [arg for arg in node.all_input_nodes if not is_number(arg) and arg not in constants]
        if PART in node.meta:
            decoded.add(node)
        elif node.op in ("call_function", "get_attr") and not is_random(node) and decoded.issuperset(sources):
            (decoded if sources else constants).add(node)
    return decoded


def forward_nodes(joint: JointGraph) -> set[Node]:
    outputs = arguments(joint.module.graph.output_node())[0][: joint.forward_outputs]
    found = {node for node in outputs if isinstance(node, Node)}
    for node in reversed(joint.module.graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def _is_cheap(node: Node) -> bool:
    elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not is_random(node)
    return elementwise or viewed(node) is not None or node.target in (*_COPIES, *_PARTS, *_MAXIMA)


def save_exchanges(joint: JointGraph) -> None:
    """Keeps backward from exchanging tokens again, even in a checkpointed block.

    Otherwise each rank would decide by its own batch, and wait for the others.

    sizes = route(chosen)            MUST_SAVE
    rows = exchange(rows, sizes)     MUST_SAVE
    order = sort_choices(rows)       MUST_SAVE
    """
    for target in (expert_ops.route, expert_ops.exchange, expert_ops.sort_choices):
        for node in calls_of(joint.module.graph, target):
            if node.meta.get("partitioner_tag") != "is_backward":
                for one in (node, *(() if target is expert_ops.exchange else node.users)):
                    one.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def recompute_expansions(joint: JointGraph) -> None:
    """Keeps what was only blown up for an attention kernel from being saved.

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
