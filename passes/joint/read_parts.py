"""Reads of the plain tensors that a quantized weight travels as."""

from __future__ import annotations

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import JointGraph
from yafsdp_compile.passes.nodes import arguments, calls_of, view_chain

# The note on an `unshard` that reads a part.
PART = "yafsdp_part"


def read_parts(joint: JointGraph) -> None:
    """Has each part read from the arena by itself, which needs no view of another dtype and so no copy.

    w = unshard(0)
    scale = part(w, [], float32, 4096)    ->    scale = unshard(0, [], float32, 4096)
    """
    for node in calls_of(graph := joint.module.graph, ops.part):
        weight, *place = arguments(node)
        chain = view_chain(weight)
        with graph.inserting_before(node):
            read = graph.call_function(ops.unshard, (*arguments(chain[0])[:3], *place))
        read.meta = {**chain[0].meta, "val": node.meta["val"], PART: True}
        read.meta.pop("tensor_meta", None)
        node.replace_all_uses_with(read)
        for unused in (node, *reversed(chain)):
            if not unused.users:
                graph.erase_node(unused)
