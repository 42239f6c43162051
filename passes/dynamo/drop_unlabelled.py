"""Gives the head only the tokens whose labels count.

                                                places, targets = labelled_targets(shifted, labelled)
loss = head_loss(rows, w, shifted)        ->    loss = head_loss(rows.index_select(0, places), w, targets)
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import loss_ops, padding_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import arguments, called, calls_of, example, named_arguments
from yafsdp_compile.passes.tokens import are_equal

_SAME_ELEMENTS = ("view", "reshape", "flatten", "contiguous", "to", "bool")


def drop_unlabelled(graph: DynamoGraph) -> None:
    """Gives a fused head only the tokens whose labels count. It follows `chunk_loss`."""
    marks = calls_of(graph.module.graph, padding_ops.real_tokens)
    if len(marks) != 1 or (given := named_arguments(marks[0]))["labels"] is None:
        return
    editor = Editor(graph.module)
    for head in calls_of(graph.module.graph, loss_ops.head_loss):
        rows, weight, bias, target, *recipe, reduction, mode = arguments(head)
        shift = _shift(editor, target, given["labels"])
        if shift is None or reduction == "none" or loss_ops.LossRecipe(*recipe).ignored != padding_ops.IGNORED:
            continue
        add, length = functools.partial(editor.add, head), editor.size(example(given["labels"]).shape[1])
        both = add(padding_ops.labelled_targets, target, given["labelled"], length, shift)
        places, target = (add(operator.getitem, both, place) for place in (0, 1))
        head.args = add("index_select", rows, 0, places), weight, bias, target, *recipe, reduction, mode
        graph.notes.append("The head computes only the tokens that have a label.")
    editor.finish()


def origin(editor: Editor, node: Any) -> Any:
    """The node whose elements this one has, in the same order, or as flags. Nothing, if one of them is written to."""
    while isinstance(node, Node) and not _torch.graphs.maybe_written(node := editor.outermost(node)):
        source: Any = node.args[0] if node.args else None
        is_slice = node.target is operator.getitem and all(
            part is ... or (isinstance(part, slice) and part.step is None)
            for part in (node.args[1] if isinstance(node.args[1], tuple) else node.args[1:])
        )
        if not (is_slice or called(node) in _SAME_ELEMENTS):
            return node
        old, new = example(source), example(node)
        if not are_equal(old.numel(), new.numel()) or new.dtype not in (old.dtype, torch.bool):
            return node
        node = source
    return None


def _shift(editor: Editor, target: Node, labels: Node) -> int | None:
    """How many places on each target stands among the labels."""
    if (node := origin(editor, target)) is labels:
        return 0
    is_tail = node and node.target is operator.getitem and node.args[1] == (..., slice(1, None))
    if not is_tail or (padded := node.args[0]).target not in (F.pad, _torch.tensors.pad):
        return None
    given = dict(zip(("input", "pad", "mode", "value"), padded.args)) | padded.kwargs
    how = tuple(given["pad"]), given.get("mode", "constant"), given.get("value")
    is_labels = origin(editor, given["input"]) is labels and example(given["input"]).shape == example(labels).shape
    return 1 if is_labels and how == ((0, 1), "constant", padding_ops.IGNORED) else None
