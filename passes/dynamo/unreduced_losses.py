"""Spells a loss out as one for each token and a sum, which ranks can then share."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from yafsdp_compile.passes import loss_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.nodes import arguments, example, named_arguments

_OF_CLASSES = (F.cross_entropy, F.nll_loss)
_OF_ELEMENTS = (F.binary_cross_entropy_with_logits, F.huber_loss, F.l1_loss, F.mse_loss, F.smooth_l1_loss)


def unreduce_loss(editor: Editor, node: Node) -> Node | None:
    """cross_entropy(z, t)    ->    cross_entropy(z, t, reduction="none").sum() / (t != ignored).sum()"""
    new = _torchs(editor, node) if node.target in (*_OF_CLASSES, *_OF_ELEMENTS) else _head(editor, node)
    return new and editor.add(node, "to", new, example(node).dtype)


def _head(editor: Editor, node: Node) -> Node | None:
    if node.target is not loss_ops.head_loss or node.args[-2] != "mean":
        return None
    *operands, _, mode = arguments(node)
    total = editor.add(node, loss_ops.head_loss, *operands, "sum", mode)
    return editor.add(node, "div", total, _count(editor, node, operands[3], loss_ops.LossRecipe(*operands[4:]).ignored))


def _torchs(editor: Editor, node: Node) -> Node | None:
    given, add = named_arguments(node), editor.add
    is_usual = given.get("size_average") is None and given.get("reduce") is None
    has_weights = node.target in (F.l1_loss, F.mse_loss) and given.get("weight") is not None
    if not is_usual or has_weights or given["reduction"] not in ("mean", "sum"):
        return None
    losses, target = add(node, node.target, **{**given, "reduction": "none"}), given["target"]
    counts = node.target in _OF_CLASSES and given["reduction"] == "mean" and not example(target).is_floating_point()
    total = add(node, "sum" if counts else given["reduction"], losses, dtype=loss_ops.wide(example(node).dtype))
    if not counts:
        return total
    return add(node, "div", total, _count(editor, node, target, given["ignore_index"], given["weight"]))


def _count(editor: Editor, node: Node, target: Node, ignored: Any, weights: Node | None = None) -> Node:
    counted = editor.add(node, "ne", target, ignored)
    if weights is not None:
        chosen = editor.add(node, torch.take, weights, editor.add(node, "mul", target, counted))
        counted = editor.add(node, "mul", chosen, counted)
    return editor.add(node, "sum", counted)
