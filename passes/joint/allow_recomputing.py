"""Lets the partitioner recompute what reads weights, in a way that leaves the order of gathers as it is."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops, context_ops, expert_ops, loss_ops, opaque_ops, ops, row_ops
from yafsdp_compile.passes.graphs import JointGraph
from yafsdp_compile.passes.joint.save_or_recompute import READS, RECOMPUTED, WEIGHTS_REGION, forward_nodes
from yafsdp_compile.passes.nodes import (
    arguments,
    calls_of,
    is_number,
    is_random,
    named_arguments,
    reads_data,
    view_chain,
)

# Notes on nodes: the weights that backward holds whenever it reads this one, and a reader that it may run again.
HELD, OPTIONAL = "yafsdp_held", "yafsdp_optional"
# torch takes these to cost nothing. So they are saved, unless the share is about that of their output or less.
_ATTENTION, _SHARE_OF_ATTENTION = (_torch.attention.cpu_forward, attention_ops.attention), 0.1
# The ranks of a context group have one batch and one plan, so they repeat the same exchanges.
_EXCHANGES = context_ops.all_to_all, context_ops.own_places, context_ops.resize
_ON_ROWS = expert_ops.in_rows, row_ops.take_rows, row_ops.sum_rows, row_ops.add_rows, row_ops.gate_rows
_REPEATABLE = (*_ON_ROWS, attention_ops.attention, opaque_ops.kernel, *_EXCHANGES)


def relax_checkpoints(joint: JointGraph) -> None:
    """Under `peak_memory`, takes a block's checkpoint as permission to recompute, and lets the plan choose.

        a = mm(x, w)    MUST_SAVE    as if there were no checkpoint. `allow_recomputing` then frees it
        y = sin(a)      free

    It does so only where the plan can go as low as the checkpoint did: the block has one, which is not selective, and
    whose operators can all be repeated from weights that backward reads anyway.
    """
    if not (joint.fits_peak and joint.is_block) or joint.share is None:
        return
    in_forward, markers = forward_nodes(joint), calls_of(joint.module.graph, ops.unshard)
    region = [
        node for node in joint.module.graph.nodes if node.meta.get("ac_graph_id", WEIGHTS_REGION) != WEIGHTS_REGION
    ]
    tagged = [node.meta for node in region if "recompute" in node.meta]
    is_one = len({meta["ac_graph_id"] for meta in tagged}) == 1
    is_selective = any(meta["recompute"] != CheckpointPolicy.PREFER_RECOMPUTE for meta in tagged)
    if not is_one or is_selective or not all(map(_can_repeat, region)):
        return
    read = _matrices(markers) & set[int]().union(*(node.meta.get(READS, ()) for node in region))
    if not read or not read <= _read_in_backward(markers, in_forward):
        return
    for node in region:
        del node.meta["ac_graph_id"]
        node.meta.pop("recompute", None)
        if READS in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def allow_recomputing(joint: JointGraph) -> None:
    """Follows `recompute_weights`, if only a share of the activations is to be saved. It may find that all must be.

        a = mm(x, w0)       free             HELD of w0 and w1 is {0, 1}
        b = mm(a, w1)       free
        y = add(x, b)       MUST_SAVE        it leaves its segment

    Forward is cut into segments, and nothing is recomputed across a cut. While backward is in a segment it holds all
    of its weights, so the plan is the same whatever a rank chooses to recompute. A block is one segment.
    """
    if (share := joint.share) is None:
        return
    in_forward, graph = forward_nodes(joint), joint.module.graph
    nodes = [node for node in graph.nodes if node in in_forward and node.op == "call_function"]
    readers = {
        node: node.meta[READS] for node in nodes if READS in node.meta and node.meta["recompute"] not in RECOMPUTED
    }
    markers = calls_of(graph, ops.unshard)
    matrices = _matrices(markers)
    heads = set[int]().union(*(reads for node, reads in readers.items() if node.target is loss_ops.reading))
    again = _read_in_backward(markers, in_forward) - heads
    for node in nodes:
        if not _can_repeat(node) or (node.target in _ATTENTION and share > _SHARE_OF_ATTENTION):
            _save(node)
    free = {node for node, reads in readers.items() if reads & matrices <= again and _can_repeat(node)}
    free = {node for node in free if readers[node].isdisjoint(heads)}
    if not any(readers[node] & matrices for node in free):
        joint.share = None
        return

    segments = [nodes] if joint.is_block else _segments(nodes, [node for node in readers if readers[node] & matrices])
    # Nor may a choice move a gather past an exchange of tokens.
    parts = (itertools.groupby(segment, lambda node: node.target is expert_ops.exchange) for segment in segments)
    segments = [list(run) for runs in parts for _, run in runs]
    groups: list[set[int]] = []
    crossing = []
    for segment in segments:
        own = set(segment)
        weights = set[int]().union(*(readers[node] for node in own & free))
        # Backward gathers nothing in a segment whose matrices it does not read anyway.
        if not weights & matrices:
            free -= own
        else:
            shared = [group for group in groups if group & weights]
            groups = [*(group for group in groups if group not in shared), weights.union(*shared)]
        crossing += [node for node in segment if any(user in in_forward and user not in own for user in node.users)]
    for node in free:
        del node.meta["recompute"]
        node.meta[OPTIONAL] = True
    for node in crossing:
        _save(node)
    held = {index: frozenset(group) for group in groups for index in group}
    for node in markers:
        if arguments(node)[2] in held:
            node.meta[HELD] = held[arguments(node)[2]]


def _matrices(markers: Sequence[Node]) -> set[int]:
    return {arguments(node)[2] for node in markers if len(arguments(node)[3]) > 1}


def _read_in_backward(markers: Sequence[Node], in_forward: set[Node]) -> set[int]:
    found = set()
    for marker in markers:
        pending = [marker]
        for node in pending:
            for user in node.users:
                if user.meta.get("ac_graph_id") == marker.meta["ac_graph_id"]:
                    pending.append(user)
                elif user not in in_forward and reads_data(user):
                    found.add(arguments(marker)[2])
    return found


def _segments(nodes: Sequence[Node], products: Sequence[Node]) -> list[Sequence[Node]]:
    """Cuts where fewer activations are alive than between the neighbouring products, as on a residual stream."""
    position = {node: place for place, node in enumerate(nodes)}
    active, changes = set(products), [0] * (len(nodes) + 1)
    for node in nodes:
        if (node in active or active.intersection(node.all_input_nodes)) and not is_number(node):
            active.add(node)
            changes[position[node]] += 1
            changes[max(position.get(user, position[node]) for user in (node, *node.users))] -= 1
    alive = list(itertools.accumulate(changes))
    # The last of the narrowest places between each two products.
    places = [position[node] for node in products]
    gaps = [min(range(b - 1, a - 1, -1), key=alive.__getitem__) for a, b in itertools.pairwise(places)]
    cuts, since = [0], 0
    for number, place in enumerate(gaps):
        since += 1
        if since > 1 and alive[place] <= min(alive[other] for other in gaps[max(number - 1, 0) : number + 2]):
            cuts.append(place + 1)
            since = 0
    return [nodes[start:end] for start, end in itertools.pairwise([*cuts, len(nodes)])]


def _can_repeat(node: Node) -> bool:
    """Inductor's random numbers follow from seeds that are saved. An operator that we do not know may do anything."""
    target = node.target
    if (namespace := getattr(target, "namespace", None)) is None or target in _REPEATABLE:
        return True
    return named_arguments(node).get("dropout_p") == 0 if is_random(node) else namespace in ("aten", "prims")


def _save(node: Node) -> None:
    """Only what computes a value can be barred from recomputing it."""
    node = view_chain(node)[0]
    node = node.all_input_nodes[0] if node.target is operator.getitem else node
    if node.op == "call_function" and not is_number(node) and node.meta.get("recompute") not in RECOMPUTED:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
