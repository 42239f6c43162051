"""Gives attention the boundaries of a padded, packed or sliding-window mask, in place of the mask.

    mask = (k <= q) & (documents[q] == documents[k]) & keep[k]      ranges = key_ranges(..., documents)
    y = attention(q, k, v, attn_mask=mask)                    ->    y = attend(q, k, v, ranges, keep)

The boundaries are tensors of the sequence's length that stay on the device, so new ones compile nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.mask_formulas import Boundaries, Formulas
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import attention_arguments, constant, example, users_line


def replace_masks(graph: DynamoGraph) -> None:
    formulas, made = Formulas(editor := Editor(graph.module)), dict[object, tuple[Node, Node | None]]()
    is_chosen, spent = any(map(_torch.graphs.chooses_attention_kernels, editor.nodes)), list[Node]()
    for node in editor.nodes:
        given = attention_arguments(node)
        # The mask of a single query is no square.
        if not isinstance(given.get("attn_mask"), Node) or _torch.graphs.is_surely(example(node).shape[-2] == 1):
            continue
        mask, operands = editor.outermost(given["attn_mask"]), [given[name] for name in ("query", "key", "value")]
        found, sizes = formulas.boundaries(mask), [example(one).shape[-2] for one in operands[:2]]
        reason = "the model chooses its attention kernels" if is_chosen else _why_not(node, given, found)
        if reason or found is None:
            note = f"The attention at {users_line(node)} keeps its mask of tokens x tokens, because {reason}."
            graph.notes += [note] * (note not in graph.notes)
            continue
        if (key := (mask, repr(sizes))) not in made:
            made[key] = _describe(editor, mask, found, sizes)
        scale = given["scale"] and float(constant(given["scale"]))
        node.replace_all_uses_with(
            editor.add(node, attention_ops.attend, *operands, *made[key], scale, example(node).dtype)
        )
        spent.append(node)
    if spent:
        editor.finish([*spent, *formulas.known])


def _why_not(node: Node, given: dict[str, Any], found: Boundaries | None) -> str:
    if found is None or given["is_causal"] is not False:
        return "that cannot be proved to be causal, padded, packed or a sliding window"
    if constant(given["dropout_p"]) != 0:
        return "it has dropout"
    query, key, value = values = [example(given[name]) for name in ("query", "key", "value")]
    if any(one.ndim != 4 or _torch.tensors.wraps_others(one) for one in values):
        return "its operands are not plain tensors of four dimensions"
    pairs = [(query.shape[0], key.shape[0]), *zip(key.shape[:2], value.shape)]
    pairs += [] if given["enable_gqa"] else [(query.shape[1], key.shape[1])]
    pairs += zip((1, 1, *example(given["attn_mask"]).shape)[-1:], key.shape[-2:-1])
    if found.before is not None or found.after is not None or found.documents is not None:
        pairs += zip((1, 1, *example(given["attn_mask"]).shape)[-2:-1], query.shape[-2:-1])
    if not all(_torch.graphs.is_surely(a == b) for a, b in pairs):
        return "its operands are broadcast"
    if given["scale"] is not None and constant(given["scale"]) is None:
        return "its scale is computed"
    return attention_ops.why_unsupported(query, value, example(node).dtype)


def _describe(editor: Editor, mask: Node, found: Boundaries, sizes: list[Any]) -> tuple[Node, Node | None]:
    """They take the mask's place in the graph, so all layers share them."""
    queries, keys = map(editor.size, sizes)

    def in_rows(node: Node | None) -> Node | None:
        return node and editor.add(mask, "reshape", node, -1, keys)

    value: Tensor = example(mask)
    like = editor.add(mask, torch.empty, 0, device=value.device)
    reach = found.before, found.after, in_rows(found.documents)
    keep = in_rows(found.keep)
    return editor.add(mask, attention_ops.key_ranges, like, queries, keys, *reach), keep and editor.add(
        mask, "bool", keep
    )
