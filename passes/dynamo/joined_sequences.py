"""Finds where sequences are joined and taken apart again, as a diffusion transformer's text and patches are."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import tensors_in
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.token_rules import Recording
from yafsdp_compile.passes.nodes import arguments, called, example
from yafsdp_compile.passes.tokens import Tokens, are_equal


def joined(node: Node) -> list[Node]:
    is_cat = called(node) in ("cat", "concat") and bool(node.args) and "out" not in node.kwargs
    return [*arguments(node)[0]] if is_cat and isinstance(node.args[0], (list, tuple)) else []


def without_broadcasts(proof: Recording, given: Mapping[int, Tokens]) -> list[Tokens | None] | None:
    """What all heads share, such as rotations, stays whole. Joined sequences reach attention cut by heads."""
    found, sizes = (
        proof.follow(given),
        [_torch.dry_runs.size_hint(one.numel()) for one in (*proof.inputs, *tensors_in(proof.result))],
    )
    is_shared = [
        1 in one.shape[1:] and size < max(sizes[: len(proof.inputs)]) for one, size in zip(proof.inputs, sizes)
    ]
    return found and [None if shared else one for one, shared in itertools.zip_longest(found, is_shared)]


def pieces_of(node: Node, tokens: Tokens) -> list[tuple[Node, Tokens]]:
    """Such as the text and the patches of a diffusion transformer."""
    pieces = [one for one in joined(node) if example(one).ndim == example(node).ndim and tokens.is_alone]
    sizes = [(one, example(one).shape[tokens.dim]) for one in pieces]
    return [(one, Tokens.whole(tokens.dim, size)) for one, size in sizes if _torch.dry_runs.size_hint(size) > 1]


def find_pieces(editor: Editor, lengths: Collection[Any]) -> set[Node]:
    """What is joined to a sequence with one of these lengths."""
    found = set[Node]()
    for node, piece in [(one, piece) for one in editor.nodes for piece in joined(one)]:
        sizes = (size for size, own in zip(example(node).shape, example(piece).shape) if not are_equal(size, own))
        found.update(editor.source(piece) for size in sizes if _torch.graphs.expression(size) in lengths)
    return found


def splits_as_slices(editor: Editor) -> None:
    """a, b = x.split([3, 5])    ->    a = x[:3]; b = x[3:]

    It does so if they are joined again, or if only one has elements, as in transformers' recurrent layers.
    """
    again, spent = [[*map(editor.source, joined(node))] for node in editor.nodes if joined(node)], []
    for node in editor.nodes:
        is_split = called(node) in ("split", "split_with_sizes", "tensor_split") and bool(node.args)
        if not is_split or not all(one.target is operator.getitem and type(one.args[1]) is int for one in node.users):
            continue
        x, items = arguments(node)[0], sorted(node.users, key=lambda one: arguments(one)[1])
        shape, shapes = example(x).shape, [one.shape for one in example(node)]
        dims = {dim for own in shapes for dim, size in enumerate(own) if not are_equal(size, shape[dim])}
        used = [one for one in items if one.users]
        if all(all(map(are_equal, example(one).shape, shape)) for one in used):
            for item in used:
                item.replace_all_uses_with(editor.add(node, torch.ops.aten.alias.default, x))
        elif len(dims) == 1 and len(items) == len(shapes) and items in again and not _torch.graphs.maybe_written(x):
            (dim,) = dims
            edges = [None, *map(editor.size, itertools.accumulate(one[dim] for one in shapes[:-1])), None]
            for item, pair in zip(items, itertools.pairwise(edges)):
                item.replace_all_uses_with(editor.add(node, operator.getitem, x, (*[slice(None)] * dim, slice(*pair))))
        else:
            continue
        spent += [node, *items]
    editor.finish(spent)
