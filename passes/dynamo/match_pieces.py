"""Finds the pieces that one compiled unit can serve.

The ends of a stack often differ a little. Its first block gets whole tensors where the others get slices, and Dynamo
drops a slice that the last one returns in vain.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node
from torch.fx.node import base_types

from yafsdp_compile import _torch
from yafsdp_compile.passes.nodes import example
from yafsdp_compile.passes.pieces import Piece, is_size
from yafsdp_compile.schedule.layout import Layout

_MOST_DROPPED, _MOST_KINDS = 2, 8
# What AOTAutograd or Inductor acts on, of a node's or a subgraph's notes.
_NOTES = ("custom", "recompute", "_checkpoint_context_fn")


def match_pieces(module: GraphModule, pieces: Sequence[Piece], weights: Mapping[Node, Layout]) -> None:
    """Sets each piece's `like`."""
    kinds: dict[object, Piece] = {}
    for piece in pieces:
        key = _structural_key(module, piece.inputs, piece.body, weights), piece.modes
        recent = (one for one in [*kinds.values()][-_MOST_KINDS:] if piece.name and one.name == piece.name)
        near = (one for one in recent if one.modes == piece.modes and _adapt(module, piece, one, weights))
        if (first := kinds.get(key) or next(near, None)) is None:
            first = kinds[key] = piece
        piece.like = first.like
        piece.like.append(piece)


def _adapt(module: GraphModule, piece: Piece, first: Piece, weights: Mapping[Node, Layout]) -> bool:
    """Makes the piece a call of the first one's unit, if that computes all that it needs."""
    if not 0 <= (missing := len(first.body) - len(piece.body)) <= _MOST_DROPPED:
        return False
    pairs = [(own, other) for own, other in zip(piece.inputs, first.inputs) if not _lie_alike(own, other)]
    pairs = [(own, other) for own, other in pairs if not _only_start_apart(example(own), example(other))]
    if not all(_can_copy(example(own), example(other)) for own, other in pairs):
        return False
    key, inside = _structural_key(module, piece.inputs, piece.body, weights, strides=False), set(first.body)
    slices = [node for node in first.body if node.target is operator.getitem and inside.isdisjoint(node.users)]
    for dropped in itertools.combinations(slices, missing):
        rest = [node for node in first.body if node not in dropped]
        if _structural_key(module, first.inputs, rest, weights, strides=False) != key:
            continue
        if all(_lie_alike(piece.body[place], rest[place]) for place in piece.results):
            own = dict(zip(rest, piece.body))
            piece.results = {first.body.index(rest[place]) for place in piece.results}
            piece.body, piece.copied = [own.get(node, node) for node in first.body], {node for node, _ in pairs}
            return True
    return False


def _lie_alike(one: Node, other: Node) -> bool:
    return _describe(example(one)) == _describe(example(other))


def _only_start_apart(*values: Any) -> bool:
    """Whether these are like slices, which are aligned as kernels assume and which nothing writes to."""
    if not all(isinstance(one, Tensor) and _torch.tensors.has_storage(one) for one in values):
        return False
    are_aligned = all(_torch.graphs.is_surely(one.storage_offset() * one.itemsize % 16 == 0) for one in values)
    return are_aligned and _torch.graphs.lie_alike(*values) and not any(map(_torch.tensors.was_written, values))


def _can_copy(value: object, wanted: object) -> bool:
    if not isinstance(value, Tensor) or not isinstance(wanted, Tensor) or not _torch.tensors.has_storage(value):
        return False
    is_whole = _torch.graphs.is_surely_contiguous(wanted) and repr(wanted.storage_offset()) == "0"
    return is_whole and not _torch.tensors.was_written(value) and not isinstance(value, nn.Parameter)


def _structural_key(
    module: GraphModule,
    inputs: Sequence[Node],
    body: Iterable[Node],
    weights: Mapping[Node, Layout],
    strides: bool = True,
) -> object:
    """It is equal for two parts of Dynamo's graph only if one's compiled code can serve the other.

    Without `strides`, inputs may lie in memory in any way, unless an operator could tell.
    """
    numbers = {node: number for number, node in enumerate(inputs)}

    def key(value: Any) -> object:
        if isinstance(value, Node):
            return numbers[value] if value in numbers else _describe(value.meta["example_value"], strides)
        if isinstance(value, (tuple, list)):
            return type(value), *map(key, value)
        if isinstance(value, dict):
            return dict, *map(key, value.items())
        if isinstance(value, slice):
            return slice, *map(key, (value.start, value.stop, value.step))
        if isinstance(value, GraphModule):
            return subgraph(value, value.graph.find_nodes(op="placeholder"))
        # By text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        return (type(value), repr(value)) if isinstance(value, (int, float, complex, str)) else _Object(value)

    def subgraph(inner: GraphModule, given: Sequence[Node]) -> object:
        nodes = [node for node in inner.graph.nodes if node.op != "placeholder"]
        return _structural_key(inner, given, nodes, {}, strides), notes(inner.meta)

    def notes(meta: Mapping[str, Any]) -> object:
        return key([_spelled_out(meta.get(name)) for name in _NOTES])

    steps = []
    for node in body:
        target = getattr(module, str(node.target)) if node.op == "get_attr" else node.target
        if not strides and any(word in str(target) for word in ("stride", "storage")):
            return object()
        # An assertion's message names its block's own symbols.
        args = node.args[:1] if target is torch.ops.aten._assert_scalar.default else node.args
        # Dynamo passes a checkpoint its sizes as it meets them, and twice if it has yet to learn that two are equal.
        # So they count by their symbols, where they are used.
        if isinstance(target, GraphModule) and all(map(_torch.graphs.is_checkpoint, node.users)):
            called = subgraph(target, _without_sizes(target.graph.find_nodes(op="placeholder")))
        else:
            called, args = key(target), _without_sizes(args) if _torch.graphs.is_checkpoint(node) else args
        steps.append((node.op, called, key(args), key(_torch.graphs.keywords(node)), notes(node.meta)))
        numbers[node] = len(numbers)
    return tuple((weights.get(node), _describe(example(node), strides)) for node in inputs), tuple(steps)


def _without_sizes(args: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(arg for arg in args if not (isinstance(arg, Node) and is_size(arg)))


def _spelled_out(value: Any, within: tuple[int, ...] = ()) -> Any:
    """What a policy of selective checkpointing is made of. Dynamo builds a new `partial` of it for each block."""
    if id(value) in within:
        return value
    spell = functools.partial(_spelled_out, within=(*within, id(value)))
    if type(value) is functools.partial:
        return functools.partial, *map(spell, (value.func, value.args, value.keywords))
    if type(value) is FunctionType:
        cells = [spell(_contents(cell)) for cell in value.__closure__ or ()]
        return value.__code__, id(value.__globals__), cells, spell(value.__defaults__), spell(value.__kwdefaults__)
    if type(value) in (tuple, list):
        return type(value)(map(spell, value))
    return {name: spell(one) for name, one in value.items()} if type(value) is dict else value


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return cell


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


def _describe(value: Any, strides: bool = True) -> object:
    """Sizes count by their symbols, because compiling one part adds guards on its own only."""
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, (*base_types, bytes)) else type(value)
    layout = (value.stride(), value.storage_offset()) * strides if value.layout == torch.strided else value.layout
    placements = (value.placements, value.device_mesh) if isinstance(value, DTensor) else None
    return type(value), repr((value.shape, layout)), value.dtype, value.device, value.requires_grad, placements
