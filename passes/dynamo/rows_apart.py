"""Proves that a row gives the same in any batch: beside other rows, at another index, and padded to another length."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops, loss_ops, padding_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.find_tokens import name_of, tensor_inputs
from yafsdp_compile.passes.dynamo.token_rewriter import SHAPING, TokenRewriter
from yafsdp_compile.passes.nodes import arguments, called, example, users_line
from yafsdp_compile.passes.tokens import Grid, are_equal


def why_rows_matter(packer: TokenRewriter[Grid], mask: Node) -> str:
    """Nothing, if it is proved. `packer` has rewritten the graph, so only what it has not seen is left to look at."""
    editor = Editor(packer.editor.module)
    if not _torch.graphs.is_free(example(mask).shape[1]):
        return "the model's code asks how long the batch is"
    # Every column of a batch has a length that varies.
    of_batch = set[Node]()
    for node in editor.nodes:
        sizes = getattr(example(node), "shape", [example(node)])
        is_given = node.op == "placeholder" and any(isinstance(size, torch.SymInt) for size in sizes)
        if is_given or of_batch.intersection(map(editor.source, node.all_input_nodes)):
            of_batch.add(node)

    @functools.cache
    def is_own(node: Node, grid: Grid | None) -> bool:
        """Whether each token's part of a whole tensor comes from that token and its position alone."""
        if (node := editor.source(node)) not in of_batch or grid is None:
            return node not in of_batch and (grid is None or grid.rows is None)
        if _torch.graphs.maybe_written(node):
            return False
        if node.op == "placeholder":
            return grid.dims == (0, 1)
        if _counts_from_zero(node, of_batch):
            return grid.rows is None
        inputs, proof = tensor_inputs(node), packer.records.get(node)
        numbers = {*map(editor.source, node.all_input_nodes)} - {*map(editor.source, inputs)}
        if not proof or proof.draws or (numbers & of_batch and called(node) not in SHAPING):
            return False
        if called(node).startswith("expand") and grid.rows and are_equal(example(inputs[0]).shape[0], 1):
            grid = Grid(None, grid.length) if grid.rows.dim == 0 and grid.rows.is_alone else grid
        found = Grid.follow(proof, {len(inputs): grid}) if isinstance(example(node), Tensor) else None
        return found is not None and all(map(is_own, inputs, found))

    parts = {part: is_own(*whole) for part, whole in packer.taken.items()}
    for node in editor.nodes:
        operands = [one for one in map(editor.source, node.all_input_nodes) if one not in packer.labels]
        if node.target is loss_ops.head_loss:
            is_proved = _is_only_divided(node, of_batch)
        elif node in packer.labels and node not in packer.spent and called(node) not in SHAPING:
            # Attention's boundaries are ours, and experts take any rows.
            skips = node.target is attention_ops.attend or packer.local.intersection(operands)
            is_proved = all(parts.get(one, bool(skips) or one not in of_batch) for one in operands)
        else:
            is_proved = parts.get(node, True) or node.target is not padding_ops.unpad
        if not is_proved:
            return f"{name_of(node)} at {users_line(node)} may depend on the whole batch"
    return ""


def _counts_from_zero(node: Node, of_batch: set[Node]) -> bool:
    """`arange(length)`, or `table[:, :length]`."""
    args: Any = node.args
    if called(node) == "arange":
        return len(args) == 1 or (len(args) == 2 and args[0] == 0)
    index = args[1] if node.target is operator.getitem and isinstance(args[1], tuple) else ()
    is_prefix = all(isinstance(part, slice) and not part.start and part.step is None for part in index)
    return bool(index) and is_prefix and args[0] not in of_batch


def _is_only_divided(head: Node, of_batch: set[Node]) -> bool:
    """Whether the loss is a sum over tokens, divided by something that the batch has no say in."""

    def is_linear(node: Node) -> bool:
        return all(
            called(one) in ("to", "truediv") and of_batch.isdisjoint(one.args[1:]) and is_linear(one)
            for one in node.users
            if one.op != "output"
        )

    return arguments(head)[-2] == "sum" and is_linear(head)
