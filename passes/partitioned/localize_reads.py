"""Gives every reader of a weight its own short-lived view."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import call, view_chain, viewed

aten = torch.ops.aten

# The offset of `as_strided` counts from the start of the storage, which would be the arena's. Through a view
# of another dtype, Inductor loses sight of the arena, and fuses reads across its reuse.
UNSAFE_VIEWS = (aten.as_strided.default, aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default)


def localize_reads(graphs: Graphs) -> None:
    """Repeats `unshard` and its views just before each reader, and copies what would outlive the graph.

        w = unshard(0)                  w = unshard(0); t = permute(w)
        t = permute(w)                  y = mm(x, t)
        y = mm(x, t)           ->       w = unshard(0); c = copy_out(w); t = permute(c)
        return y, t                     return y, t

    A weight is then alive only at its readers, and the plan may move or drop it in between.
    """
    for module in graphs.modules.values():
        graph = module.graph
        for reader in [node for node in graph.nodes if viewed(node) is None]:
            copies: dict[Node, Node] = {}
            for argument in reader.all_input_nodes:
                chain = view_chain(argument)
                if chain[0].target is ops.unshard:
                    reader.replace_input_with(argument, _repeat(graph, chain, reader, copies))
        graph.eliminate_dead_code(lambda node: view_chain(node)[0].target is not ops.unshard)


def _repeat(graph: Graph, chain: list[Node], reader: Node, copies: dict[Node, Node]) -> Node:
    # A subgraph, such as a branch of torch.cond, may hand back its input.
    has_subgraph = getattr(reader.target, "namespace", None) == "higher_order" and any(
        node.op == "get_attr" for node in reader.all_input_nodes
    )
    chains = (other for other in map(view_chain, reader.all_input_nodes) if other[0] is chain[0])
    unsafe = any(view.target in UNSAFE_VIEWS for other in chains for view in other)
    escapes = reader.op == "output" or reader.target is ops.reduce_grad or has_subgraph or unsafe
    with graph.inserting_before(reader):
        for node in chain:
            if node not in copies:
                copies[node] = graph.node_copy(node, lambda arg: copies.get(arg, arg))
                if escapes and node is chain[0]:
                    copies[node] = call(graph, ops.copy_out, copies[node])
    return copies[chain[-1]]
