"""Finds the embeddings whose rows are cheaper to exchange than their tables."""

from __future__ import annotations

import torch
from torch.fx import Node

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import CASTS, arguments

aten = torch.ops.aten

# What an embedding's gradient is made by, with Inductor's decompositions and without.
_SCATTERS = (
    aten.embedding_dense_backward.default,
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten._unsafe_masked_index_put_accumulate.default,
)


def find_tables(graphs: Graphs) -> set[int]:
    """The weights that are only looked up in, and whose gradient, if they have one, is the rows of one lookup."""
    found = {index for index, weight in enumerate(graphs.weights) if weight.suits_lookups}
    for module in graphs.modules.values() if found else ():
        for read in module.graph.find_nodes(op="call_function", target=ops.unshard):
            if any(user.target is not aten.embedding.default or user.args[0] is not read for user in read.users):
                found.discard(arguments(read)[2])
        for marker in module.graph.find_nodes(op="call_function", target=ops.reduce_grad):
            _, gradient, index = arguments(marker)
            if _before_casts(gradient).target not in _SCATTERS:
                found.discard(index)
    return found


def _before_casts(node: Node) -> Node:
    return _before_casts(node.all_input_nodes[0]) if node.target in CASTS else node
