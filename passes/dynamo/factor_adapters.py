"""Applies an adapter's two factors to the tokens, so that no sum as large as a stack of experts exists.

y = grouped_mm(x, adapted(w, a, b, scale))    ->    y = grouped_mm(x, w) + scale * grouped_mm(grouped_mm(x, a), b)
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from yafsdp_compile.passes import expert_ops
from yafsdp_compile.passes.dynamo.cast_grouped_products import is_grouped
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import arguments, called, example, nodes_of

# The kernels want rows of a multiple of 16 bytes.
_ALIGNED = 8


def factor_adapters(graph: DynamoGraph) -> None:
    """Applies LoRA's factors to the tokens of a grouped product. It precedes `cast_grouped_products`."""
    sums = [node for node in nodes_of(graph.module) if node.target is expert_ops.adapted]
    if sums:
        turned = [user for node in sums for user in node.users if _is_turn(user)]
        cast = [user for node in (*sums, *turned) for user in node.users if _is_cast(user)]
        Editor(graph.module).replace_each(_factor)
        Editor(graph.module).finish([*sums, *turned, *cast])


def _is_turn(node: Any) -> bool:
    return called(node) == "transpose" and {one % 3 for one in node.args[1:]} == {1, 2}


def _is_cast(node: Any) -> bool:
    return called(node) == "to" and [*map(type, node.args[1:])] == [torch.dtype] and not node.kwargs


def _factor(editor: Editor, node: Node) -> Node | None:
    if not is_grouped(node) or len(node.args) < 2:
        return None
    x, stack, *rest = arguments(node)
    dtype, stack = example(stack).dtype, stack.args[0] if _is_cast(stack) else stack
    stack, add = stack.args[0] if (is_turned := _is_turn(stack)) else stack, functools.partial(editor.add, node)
    given = [*rest, *(value for name, value in node.kwargs.items() if name == "offs")]
    if (
        stack.target is not expert_ops.adapted
        or len(given) != 1
        or any(value is not None for name, value in node.kwargs.items() if name != "offs")
        or example(x).ndim != 2
    ):
        return None

    def turned(one: Node) -> Node:
        one = one if example(one).dtype == dtype else add("to", one, dtype)
        return add("transpose", one, 1, 2) if is_turned else one

    def product(rows: Node, matrices: Node) -> Node:
        return add(node.target, rows, matrices, *rest, **node.kwargs)

    def dense(factor: Node, padding: tuple[int, ...]) -> Node:
        return add(expert_ops.in_rows, add(F.pad, factor, padding))

    terms = []
    while stack.target is expert_ops.adapted:
        stack, left, right, scale = arguments(stack)
        first, second = map(turned, (right, left) if is_turned else (left, right))
        more = -int(example(first).shape[2]) % _ALIGNED
        first, second = dense(first, (0, more)), dense(second, (0, 0, 0, more))
        terms.append(product(add("mul", product(x, first), scale), second))
    return functools.reduce(functools.partial(add, "add"), terms, product(x, turned(stack)))
