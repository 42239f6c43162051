"""Has other work run while tokens travel to their experts or back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch.fx import Graph, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import context_ops, expert_ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments, call, calls_of, is_random

_COLLECTIVES = (*expert_ops.EXCHANGES, *context_ops.EXCHANGES)


def overlap_exchanges(graphs: Graphs) -> None:
    """Starts each exchange as soon as its rows exist, and waits only when nothing else is left to do.

        a = mm(x, shared)                   handle = exchange_start(rows)
        y = exchange(rows)          ->      a = mm(x, shared)
                                            y = exchange_wait(handle, rows)

    That may be a shared expert, recomputing, or weights' gradients. Nothing moves past another collective, a random
    draw or a write.
    """
    for module in graphs.modules.values():
        for node in calls_of(module.graph, expert_ops.exchange):
            _overlap(module.graph, node)


def _overlap(graph: Graph, exchange: Node) -> None:
    nodes = [*graph.nodes]
    place = nodes.index(exchange)
    sizes = arguments(exchange)[1]
    routing = sizes.all_input_nodes if sizes else []
    before = [*itertools.takewhile(lambda node: _may_move(node) or node in routing, reversed(nodes[:place]))]
    needed, waiting = {*exchange.all_input_nodes}, {exchange}
    for node in before:
        needed.update(node.all_input_nodes if node in needed else ())
    free = [node for node in reversed(before) if node not in needed]
    for node in itertools.takewhile(_may_move, nodes[place + 1 :]):
        free.append(node) if waiting.isdisjoint(node.all_input_nodes) else waiting.add(node)
    if not _has_products(free):
        return
    rows, _, _, count, *_ = arguments(exchange)
    with graph.inserting_before(exchange):
        handle = call(graph, expert_ops.exchange_start, *exchange.args)
    for node in free:
        exchange.prepend(node)
    exchange.target, exchange.args = expert_ops.exchange_wait, (handle, rows, count)


def _may_move(node: Node) -> bool:
    if node.op != "call_function" or node.target in (*_COLLECTIVES, expert_ops.exchange_wait) or is_random(node):
        return False
    if not _torch.tensors.is_operator(node.target):
        return getattr(node.target, "namespace", None) != "higher_order"
    is_known = getattr(node.target, "namespace", None) in ("aten", "prims", "yafsdp", "transformers")
    return is_known and not _torch.tensors.schema(node.target).is_mutable


def _has_products(nodes: Sequence[Node]) -> bool:
    return any("mm" in getattr(node.target, "__name__", "") for node in nodes)
