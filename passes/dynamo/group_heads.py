"""Gives attention its keys and values as they were before they were repeated for each head of the queries.

    k = k[:, :, None].expand(b, 8, 4, t, d).reshape(b, 32, t, d)
    y = attention(q, k, v)                                         ->    y = attention(q, k, v, enable_gqa=True)

transformers repeats them whenever there is a mask, and while it is traced there always is one. torch itself says
whether the kernel that it would run takes grouped heads. One that does not would give way to the slow math kernel.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import asks_for_size, called, example

_ALL = slice(None)


def group_heads(graph: DynamoGraph) -> None:
    editor, spent = Editor(graph.module), list[Node]()
    if any(map(_torch.graphs.chooses_attention_kernels, editor.nodes)):
        return
    for node in editor.nodes:
        is_ours = node.target is attention_ops.attend
        is_torchs = node.target is F.scaled_dot_product_attention and len(node.args) == 3
        if is_ours or (is_torchs and not node.kwargs.get("enable_gqa")):
            key, value = (_unrepeated(arg, node) for arg in node.args[1:3])
            heads = [example(chain[-1]).shape[1] for chain in (key, value) if chain]
            are_alike = len(heads) == 2 and _torch.graphs.is_surely(heads[0] == heads[1])
            if are_alike and (is_ours or _keeps_kernel(node, key[-1], value[-1])):
                node.args = (node.args[0], key[-1], value[-1], *node.args[3:])
                node.kwargs = {} if is_ours else {**node.kwargs, "enable_gqa": True}
                spent += key[:-1] + value[:-1]
    if spent:
        editor.finish(spent)


def _unrepeated(node: Any, attention: Node) -> list[Node]:
    """The nodes from a repeated tensor back to its source, or none."""
    chain = [node]
    if called(node) == "repeat_interleave":
        given = dict(zip(("input", "repeats", "dim"), node.args)) | node.kwargs
        chain += [given["input"]] if type(given.get("repeats")) is int and given.get("dim") in (1, -3) else []
    elif called(node) in ("reshape", "flatten") and called(wide := node.args[0]) == "expand":
        chain += [wide, wide.args[0], wide.args[0].args[0]] if _adds_group(wide.args[0]) else []
    values = list(map(example, chain))
    if len(chain) == 1 or values[0].ndim != 4 or values[-1].ndim != 4 or values[1].ndim > 5:
        return []
    (batch, heads, *rest), (source_batch, source_heads, *source_rest) = values[0].shape, values[-1].shape
    pairs = [(batch, source_batch), *zip(rest, source_rest)]
    if len(chain) > 2:
        pairs += [(values[1].shape[1], source_heads), (heads, source_heads * values[1].shape[2])]
    is_repeat = all(_torch.graphs.is_surely(a == b) for a, b in pairs)
    # A hook on the way to the repeated tensor, or a write to either, would tell them apart.
    users = (user for one in chain[:-1] for user in one.users)
    is_private = all(user is attention or user in chain or asks_for_size(user) for user in users)
    is_same = values[0].requires_grad == values[-1].requires_grad and not any(map(_torch.graphs.maybe_written, chain))
    return chain if is_repeat and is_private and is_same else []


def _adds_group(node: Any) -> bool:
    if node.target is operator.getitem and isinstance(index := node.args[1], tuple):
        return index[:3] == (_ALL, _ALL, None) and all(part == _ALL or part is ... for part in index[3:])
    return called(node) == "unsqueeze" and node.args[1:] == (2,)


def _keeps_kernel(node: Node, key: Node, value: Node) -> bool:
    values: Any = torch.fx.node.map_arg((node.args, node.kwargs), example)
    operands, options = values
    is_whole = operands[0].ndim == 4 and _torch.graphs.is_surely(operands[0].shape[1] == operands[1].shape[1])
    if not is_whole or any(map(_torch.tensors.wraps_others, _torch.operators.tensors_in(values))):
        return False
    # Under autocast, the result alone shows which dtype the kernel computes in.
    dtype = example(node).dtype
    kernel = _torch.graphs.attention_kernel(operands, options, dtype)
    grouped = (operands[0], example(key), example(value)), {**options, "enable_gqa": True}
    return kernel is not None and kernel is _torch.graphs.attention_kernel(*grouped, dtype)
