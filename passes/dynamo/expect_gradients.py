"""Guesses which outputs will get no gradient, so that the first backward that is compiled is the one that runs."""

from __future__ import annotations

from torch import Tensor
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes.graphs import DynamoGraph

# A note on Dynamo's nodes: how many readers are expected to give this one a gradient.
_READERS = "yafsdp_readers"


def expect_gradients(graph: DynamoGraph) -> None:
    """Notes a guess on Dynamo's graph, before it is cut. A wrong one costs only the compiling of another backward.

    A graph that returns a scalar is taken to return the loss. What that is computed from, such as logits or cached
    keys, is then taken to be returned only for reading.
    """
    module = graph.module
    nodes = {node for node in module.graph.nodes if node.op != "output" and _has_gradient(node)}
    returned = nodes.intersection(module.graph.output_node().all_input_nodes)
    losses = {node for node in returned if getattr(node.meta["example_value"], "ndim", None) == 0}
    sources = set[Node]()
    for node in () if graph.ends_in_break else reversed(module.graph.nodes):
        if node in nodes and (node in losses or node in sources):
            sources.update(node.all_input_nodes)
    for node in nodes:
        node.meta[_READERS] = len(nodes.intersection(node.users)) + (node in returned and node not in sources)


def unused_outputs(module: GraphModule) -> tuple[int, ...]:
    """The outputs of a piece or a whole graph that no reader outside it is expected to give a gradient."""
    places = []
    for place, node in enumerate(_torch.tensors.tree_leaves(module.graph.output_node().args)):
        if isinstance(node, Node) and _READERS not in node.meta and node.target == "contiguous":
            node = node.args[0]
        if isinstance(node, Node) and node.meta.get(_READERS) == sum(_READERS in user.meta for user in node.users):
            places.append(place)
    return tuple(places)


def _has_gradient(node: Node) -> bool:
    values = _torch.tensors.tree_leaves(node.meta.get("example_value"))
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)
