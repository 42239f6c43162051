"""Finds a linear head and its cross-entropy in Dynamo's graph, and makes one operator of them.

    z = linear(h, w)
    y = tanh(z / 30) * 30                                   rows = h.reshape(-1, width)
    loss = cross_entropy(y.float().view(-1, V), t)    ->    loss = head_loss(rows, w, None, t, 1 / 30, 30, ...)
    return loss, y                                          return loss, h

Logits that the graph returned are then made from `h`, if anyone reads them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import loss_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.graphs import DynamoGraph, Logits
from yafsdp_compile.passes.loss_ops import LossRecipe
from yafsdp_compile.passes.markers import full_weight
from yafsdp_compile.passes.nodes import arguments, asks_for_size, called, calls_of, constant, example, named_arguments
from yafsdp_compile.schedule.layout import Layout

_CASTS = ("float", "double", "to", "type_as", "contiguous")
_RESHAPES = ("view", "reshape", "flatten")
_PRODUCTS, _QUOTIENTS = ("mul", "imul", "mul_"), ("truediv", "itruediv", "div", "div_")


@dataclass
class _Head:
    """`chain` leads from the product to the loss's input. `recipes` are for its nodes that still have all rows."""

    hidden: Node
    parameters: list[Node]
    chain: list[Node]
    recipes: dict[Node, LossRecipe]
    recipe: LossRecipe
    slices: list[tuple[Any, ...]]


def chunk_loss(dynamo: DynamoGraph) -> None:
    """Logits that leave the graph at a break stop this, since the code after it would read them at once."""
    if not dynamo.chunks_loss:
        return
    graph, weights, notes, may_defer = dynamo.module.graph, dynamo.parameters, dynamo.notes, not dynamo.ends_in_break
    for loss in calls_of(graph, F.cross_entropy):
        given = named_arguments(loss)
        head, trains = _find_head(given, weights), example(loss).requires_grad
        if head is None or trains != example(head.chain[0]).requires_grad:
            notes.append("A cross-entropy is not chunked: it is not one of class indices over a sharded linear head.")
            continue
        output, own = graph.output_node(), {*head.chain, loss}
        readers = [(node, user) for node in head.chain for user in node.users if user not in own]
        readers = [(node, user) for node, user in readers if not asks_for_size(user)]
        if not all(may_defer and user is output and node in head.recipes for node, user in readers):
            notes.append("The loss is not chunked, because the logits are used for something else, or cross a break.")
            continue
        inputs = graph.find_nodes(op="placeholder")
        sources = tuple(inputs.index(read.all_input_nodes[0]) for read in head.parameters)
        hidden = _replace_loss(editor := Editor(dynamo.module), loss, head, given)
        results = list(arguments(output)[0])
        for place, node in enumerate(results):
            if node in head.recipes:
                dynamo.logits.append(Logits(place, sources, head.recipes[node], example(node).dtype, trains))
                results[place] = hidden
        output.args = (tuple(results),)
        # Nodes whose sizes something still asks for stay, and die when the graph is traced.
        editor.finish([*head.chain, loss])


def modes_of(module: GraphModule) -> tuple[str | None, ...]:
    """The ways in which the fused heads in this graph can run."""
    heads = calls_of(module.graph, loss_ops.head_loss)
    # Gradients that are made before the loss is scaled would leave float16's range.
    is_late = any(node.args[-2] == "none" or example(node.args[0]).dtype == torch.float16 for node in heads)
    return (None,) if not heads else ("whole", "late") if is_late else ("whole", "early", "late")


def set_mode(module: GraphModule, mode: str | None) -> None:
    for node in calls_of(module.graph, loss_ops.head_loss):
        node.update_arg(len(node.args) - 1, mode or "whole")
        module.recompile()


def _find_head(given: Mapping[str, Any], weights: Mapping[Node, Layout]) -> _Head | None:
    if any(given[name] is not None for name in ("weight", "size_average", "reduce")):
        return None
    settings = [constant(given[name]) for name in ("ignore_index", "label_smoothing")]
    if None in settings or example(given["target"]).dtype != torch.int64:
        return None
    chain: list[Node] = [given["input"]]
    while (operands := _product(chain[0], weights)) is None:
        tensors = [arg for arg in chain[0].all_input_nodes if isinstance(example(arg), Tensor)]
        if not tensors or _torch.tensors.wraps_others(example(chain[0])):
            return None
        chain.insert(0, tensors[0])
    head = _Head(operands[0], operands[1:], chain, {}, LossRecipe(1.0, 0.0, settings[0], float(settings[1])), [])
    head.recipes[chain[0]] = head.recipe
    # With more than two dimensions, the loss takes its classes from the second.
    turned = example(chain[-1]).ndim > 2
    if turned and (len(chain) < 2 or not _moves_classes_forward(chain[-1])):
        return None
    # What writes in place changes every earlier name of the tensor too, and the hidden state must last.
    if any(_torch.tensors.was_written(example(node)) for node in chain):
        head.recipes.clear()
    if _is_written_after(head.hidden, chain[0]) or example(chain[-1]).ndim < 2:
        return None
    return head if all(_follow(head, *step) for step in pairwise(chain[: len(chain) - turned])) else None


def _product(node: Node, weights: Mapping[Node, Layout]) -> list[Node] | None:
    """The hidden state, and the reads of the weight and of any bias."""
    operands: list[Any] = [arg for arg in (*node.args, *node.kwargs.values()) if arg is not None]
    if called(node) == "matmul" and len(operands) == 2 and _is_transposed(operands[1]):
        operands[1] = operands[1].args[0]
    elif node.target is not F.linear or node.kwargs.keys() - {"bias"}:
        return None
    is_read = all(read.target is full_weight and read.args[0] in weights for read in operands[1:])
    return operands if is_read and [example(read).ndim for read in operands[1:]] in ([2], [2, 1]) else None


def _follow(head: _Head, source: Node, node: Node) -> bool:
    """Takes one step of the chain into account, if it is one that we know."""
    name, before, after, recipe = called(node), example(source), example(node), head.recipe
    if not isinstance(after, Tensor) or after.device != before.device or not after.is_floating_point():
        return False
    if after.requires_grad != before.requires_grad:
        return False
    others = [arg for arg in node.args if arg is not source]
    factor = constant(others[0]) if len(others) == 1 and not node.kwargs else None
    if factor and (name in _PRODUCTS or (name in _QUOTIENTS and node.args[0] is source)):
        factor = factor if name in _PRODUCTS else 1 / factor
        key = "outer" if recipe.outer else "inner"
        head.recipe = recipe._replace(**{key: getattr(recipe, key) * factor})
    elif name == "tanh" and not recipe.outer:
        head.recipe = recipe._replace(outer=1.0)
    elif name in _RESHAPES:
        return after.dtype == before.dtype and after.ndim > 1 and bool(after.shape[-1] == before.shape[-1])
    elif name == "getitem" and not {*map(called, head.chain[: head.chain.index(node)])} & {*_RESHAPES}:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        head.slices.append(index)
        reaches_classes = len(index) == before.ndim or any(part is ... for part in index)
        keeps_classes = not reaches_classes or index[-1] is ... or index[-1] == slice(None)
        return keeps_classes and all(part is ... or isinstance(part, slice) for part in index)
    elif name not in _CASTS or node.all_input_nodes != [source] or after.itemsize < before.itemsize:
        return False
    if source in head.recipes:
        head.recipes[node] = head.recipe
    return True


def _replace_loss(editor: Editor, loss: Node, head: _Head, given: Mapping[str, Any]) -> Node:
    """Returns the hidden state, in the dtype that the head computes in."""
    add, product = functools.partial(editor.add, loss), example(head.chain[0])
    with torch.set_grad_enabled(product.requires_grad):
        given_to_head = (
            node if product.requires_grad else add("detach", node) for node in (head.hidden, *head.parameters)
        )
        hidden, weight, *bias = (add("to", node, product.dtype) for node in given_to_head)
        rows = hidden
        for index in head.slices:
            rows = add(operator.getitem, rows, index)
        operands = add("flatten", rows, 0, -2), weight, bias[0] if bias else None, add("flatten", given["target"])
        result = add(loss_ops.head_loss, *operands, *head.recipe, given["reduction"], "whole")
        if given["reduction"] == "none":
            result = add("view_as", result, given["target"])
        loss.replace_all_uses_with(add("to", result, example(loss).dtype))
    return hidden


def _is_written_after(hidden: Node, product: Node) -> bool:
    """It errs towards yes: the hidden state has been written to at some time, and a later node can reach it."""
    if not _torch.tensors.was_written(example(hidden)):
        return False
    storage, node = _torch.tensors.storage_id(example(hidden)), product.next
    while node.op != "output":
        values = (value for value in map(example, node.all_input_nodes) if isinstance(value, Tensor))
        if any(_torch.tensors.has_storage(one) and _torch.tensors.storage_id(one) == storage for one in values):
            return True
        node = node.next
    return False


def _moves_classes_forward(node: Node) -> bool:
    dims = _torch.tensors.tree_leaves(node.args[1:])
    if example(node).ndim != 3 or node.kwargs or not all(isinstance(dim, int) for dim in dims):
        return False
    dims = [dim % 3 for dim in dims]
    return (called(node), dims) in (("transpose", [1, 2]), ("transpose", [2, 1]), ("permute", [0, 2, 1]))


def _is_transposed(node: Any) -> bool:
    if not isinstance(node, Node):
        return False
    is_attribute = node.target is getattr and node.args[1] in ("T", "mT")
    return is_attribute or called(node) == "t" or node.target in (torch.ops.aten.numpy_T, torch.ops.aten.mT)
