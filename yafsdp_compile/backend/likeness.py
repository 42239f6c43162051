"""A key that is equal for two parts of Dynamo's graph only if one's compiled code can serve the other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.schedule.layout import Layout

# What AOTAutograd or Inductor acts on, of a node's or a subgraph's notes.
_NOTES = ("custom", "recompute", "_checkpoint_context_fn")
_LITERALS = (
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


def likeness(
    module: GraphModule, inputs: Sequence[Node], body: Iterable[Node], weights: Mapping[Node, Layout]
) -> object:
    numbers = {node: number for number, node in enumerate(inputs)}

    def key(value: Any) -> object:
        if isinstance(value, Node):
            return numbers[value]
        if isinstance(value, (tuple, list)):
            return type(value), *map(key, value)
        if isinstance(value, dict):
            return dict, *map(key, value.items())
        if isinstance(value, slice):
            return slice, *map(key, (value.start, value.stop, value.step))
        if isinstance(value, GraphModule):
            nodes = [node for node in value.graph.nodes if node.op != "placeholder"]
            return likeness(value, value.graph.find_nodes(op="placeholder"), nodes, {}), notes(value.meta)
        # By text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        return (type(value), repr(value)) if isinstance(value, _LITERALS) else _Object(value)

    def notes(meta: Mapping[str, Any]) -> object:
        return key([meta.get(name) for name in _NOTES])

    steps = []
    for node in body:
        target = getattr(module, str(node.target)) if node.op == "get_attr" else node.target
        # An assertion's message names its block's own symbols.
        args = node.args[:1] if target is torch.ops.aten._assert_scalar.default else node.args
        steps.append((node.op, key(target), key(args), key(_torch.graphs.keywords(node)), notes(node.meta)))
        numbers[node] = len(numbers)
    return tuple((weights.get(node), _describe(node.meta.get("example_value"))) for node in inputs), tuple(steps)


class _Object:
    """Equal by identity, or as bound methods and process groups are."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Object) or type(other.value) is not type(self.value):
            return False
        return self.value is other.value or (not isinstance(self.value, Tensor) and (self.value == other.value) is True)


def _describe(value: Any) -> object:
    """Sizes count by their symbols, because compiling one part adds guards on its own only."""
    if not isinstance(value, Tensor):
        return (
            repr(value) if isinstance(value, (*_LITERALS, torch.SymInt, torch.SymFloat, torch.SymBool)) else type(value)
        )
    strides = (value.stride(), value.storage_offset()) if value.layout == torch.strided else value.layout
    placements = (value.placements, value.device_mesh) if isinstance(value, DTensor) else None
    return type(value), repr((value.shape, strides)), value.dtype, value.device, value.requires_grad, placements
