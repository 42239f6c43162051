"""Reads of the plain tensors that a quantized weight travels as."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.nodes import arguments, view_chain

# The note on an `unshard` that reads a part.
PART = "yafsdp_part"

ops.library.define("part(Tensor weight, int[] shape, ScalarType dtype, int offset) -> Tensor")
# The tensor at an offset in the bytes that are gathered for a weight. It is gone before any pass runs.
part = torch.ops.yafsdp.part.default


@torch.library.register_fake(part, lib=ops.library)
def _(weight: Tensor, shape: list[int], dtype: torch.dtype, offset: int) -> Tensor:
    return weight.new_empty(shape, dtype=dtype)


def part_of(raw: Tensor, shape: Sequence[int], dtype: torch.dtype, offset: int) -> Tensor:
    """What the operator stands for, given the bytes."""
    return raw[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def read_parts(graph: Graph) -> None:
    """Has each part read from the arena by itself, which needs no view of another dtype and so no copy.

    w = unshard(0)
    scale = part(w, [], float32, 4096)    ->    scale = unshard(0, [], float32, 4096)
    """
    for node in graph.find_nodes(op="call_function", target=part):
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
