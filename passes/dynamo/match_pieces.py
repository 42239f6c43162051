"""Finds the pieces that one compiled unit can serve.

The ends of a stack often differ a little. Its first block gets whole tensors where the others get slices, and Dynamo
drops a slice that the last one returns in vain.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes.dynamo.structural_keys import describe, structural_key
from yafsdp_compile.passes.nodes import example
from yafsdp_compile.passes.pieces import Piece
from yafsdp_compile.schedule.layout import Layout

_MOST_DROPPED, _MOST_KINDS = 2, 8


def match_pieces(module: GraphModule, pieces: Sequence[Piece], weights: Mapping[Node, Layout]) -> None:
    """Sets each piece's `like`."""
    kinds: dict[object, list[Piece]] = {}
    firsts: list[Piece] = []
    for piece in pieces:
        key = structural_key(module, piece.inputs, piece.body, weights), _setting(piece)
        near = (
            one for one in firsts[-_MOST_KINDS:] if _setting(one) == _setting(piece) and one.name == piece.name != ""
        )
        first = (
            kinds[key][0] if key in kinds else next((one for one in near if _adapt(module, piece, one, weights)), None)
        )
        if first is None:
            piece.like = kinds[key] = []
            firsts.append(piece)
        else:
            piece.like = first.like
        piece.like.append(piece)


def _setting(piece: Piece) -> object:
    return piece.grad_mode, piece.contexts


def _adapt(module: GraphModule, piece: Piece, first: Piece, weights: Mapping[Node, Layout]) -> bool:
    """Makes the piece a call of the first one's unit, if that computes all that it needs."""
    if not 0 <= (missing := len(first.body) - len(piece.body)) <= _MOST_DROPPED:
        return False
    pairs = [(own, other) for own, other in zip(piece.inputs, first.inputs) if not _lie_alike(own, other)]
    if not all(_can_copy(example(own), example(other)) for own, other in pairs):
        return False
    key, inside = structural_key(module, piece.inputs, piece.body, weights, strides=False), set(first.body)
    slices = [node for node in first.body if node.target is operator.getitem and inside.isdisjoint(node.users)]
    for dropped in itertools.combinations(slices, missing):
        rest = [node for node in first.body if node not in dropped]
        if structural_key(module, first.inputs, rest, weights, strides=False) != key:
            continue
        if all(_lie_alike(piece.body[place], rest[place]) for place in piece.results):
            own = dict(zip(rest, piece.body))
            piece.results = {first.body.index(rest[place]) for place in piece.results}
            piece.body, piece.copied = [own.get(node, node) for node in first.body], {node for node, _ in pairs}
            return True
    return False


def _lie_alike(one: Node, other: Node) -> bool:
    return describe(example(one)) == describe(example(other))


def _can_copy(value: object, wanted: object) -> bool:
    if not isinstance(value, Tensor) or not isinstance(wanted, Tensor) or not _torch.tensors.has_storage(value):
        return False
    is_whole = _torch.graphs.is_surely_contiguous(wanted) and repr(wanted.storage_offset()) == "0"
    return is_whole and not _torch.tensors.was_written(value) and not isinstance(value, nn.Parameter)
