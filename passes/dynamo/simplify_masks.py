"""The passes that spare attention its mask. All know of a mask only what `Formulas` proves.

With a mask, attention cannot use the flash kernel, computes the hidden part too, and keeps a square of the length in
each layer.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.mask_formulas import Boundaries, Formulas
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import arguments, constant, example, users_line

_POSITIONS = 4


def share_sequences(graph: DynamoGraph) -> None:
    """Finds flash attention's sequences once, ahead of the layers, and without positions that only count up.

                                                          found = find_sequences(positions)
        y = attend(x, *find_sequences(positions))         y = attend(x, *found)
        z = attend(y, *find_sequences(positions))   ->    z = attend(y, *found)

    To read documents from positions, the host waits for the device.
    """
    formulas = Formulas(editor := Editor(graph.module))
    made, spent = dict[str, list[Node]](), list[Node]()

    def outermost(node: Node) -> Any:
        return editor.outermost(node) if isinstance(example(node), Tensor) else example(node)

    for node in (one for one in editor.nodes if one.target is attention_ops.find_sequences):
        if (positions := arguments(node)[_POSITIONS]) is not None and formulas.counts_up(positions):
            node.update_arg(_POSITIONS, None)
        tensors = [outermost(one) for one in node.all_input_nodes if isinstance(example(one), Tensor)]
        if not tensors or any(map(formulas.is_written, tensors)):
            continue
        if (key := repr([*map(id, tensors), map_arg(node.args, outermost)])) not in made:
            device, rows, length, *described, longest = map_arg(node.args, outermost)  # type: ignore[misc]
            rows, length, longest = map(editor.size, (rows, length, longest))
            last = max(tensors, key=editor.nodes.index)
            both = editor.add_after(last, attention_ops.find_sequences, device, rows, length, *described, longest)
            made[key] = [editor.add_after(both, operator.getitem, both, place) for place in (0, 1)]
        spent += [node, *node.users, *(one for one in node.all_input_nodes if not isinstance(example(one), Tensor))]
        for item in node.users:
            item.replace_all_uses_with(editor.within(item.graph, made[key][arguments(item)[1]]))
    if spent or formulas.known:
        editor.finish(spent)


def drop_plain_masks(graph: DynamoGraph) -> None:
    """Takes away a mask that is causal or hides nothing. transformers builds those only while it is traced.

    y = attention(q, k, v, attn_mask=columns <= rows)    ->    y = attention(q, k, v, is_causal=True)
    """
    formulas = Formulas(editor := Editor(graph.module))
    for node, given, found in formulas.masked_attentions():
        if found in (Boundaries(), Boundaries(after=0)):
            passed = [*list(given)[: len(node.args)], *node.kwargs]
            node.args = tuple(given.pop(name) for name in ("query", "key", "value"))
            kept = {name: value for name, value in given.items() if name in passed}
            node.kwargs = {**kept, "attn_mask": None, "is_causal": found != Boundaries()}
            # Another kernel may run now.
            old = example(node)
            editor.evaluate(node)
            editor.keep_order(node, old).meta["example_value"] = old
    if formulas.known:
        editor.finish(formulas.known)


def replace_masks(graph: DynamoGraph) -> None:
    """Gives attention the boundaries of a padded, packed or sliding-window mask, in place of the mask.

        mask = (k <= q) & (documents[q] == documents[k]) & keep[k]      ranges = key_ranges(..., documents)
        y = attention(q, k, v, attn_mask=mask)                    ->    y = attend(q, k, v, ranges, keep)

    The boundaries are tensors of the sequence's length that stay on the device, so new ones compile nothing. If the
    host knows how many sequences there can be, and nothing is padded, `attend` also gets those, for a flash kernel.
    """
    formulas = Formulas(editor := Editor(graph.module))
    is_chosen = any(map(_torch.graphs.chooses_attention_kernels, editor.nodes))
    spent = [node for node in editor.nodes if node.target is attention_ops.bound_documents]
    bounds = {editor.outermost(arguments(node)[0]): list(map(example, node.args[1:])) for node in spent}
    made = dict[object, Any]()

    def once(describe: Any, mask: Node, *facts: Any) -> Any:
        if (key := (describe, mask, repr(facts))) not in made:
            made[key] = describe(editor, mask, *facts)
        return made[key]

    for node, given, found in formulas.masked_attentions():
        # The mask of a single query is no square.
        if _torch.graphs.is_surely(example(node).shape[-2] == 1):
            continue
        mask, operands = editor.outermost(given["attn_mask"]), [given[name] for name in ("query", "key", "value")]
        (query, key, value), dtype = map(example, operands), example(node).dtype
        reason = "the model chooses its attention kernels" if is_chosen else _why_not(node, given, found)
        if reason or found is None:
            note = f"The attention at {users_line(node)} keeps its mask of tokens x tokens, because {reason}."
            graph.notes += [note] * (note not in graph.notes)
            continue
        scale = given["scale"] and float(constant(given["scale"]))
        (ranges, keep), more = once(add_ranges, mask, found, [query.shape[-2], key.shape[-2]]), []
        is_flash = attention_ops.has_flash_kernel(query, value, dtype) and (scale is None or scale > 0)
        if is_flash and _torch.graphs.is_surely(query.shape[-2] == key.shape[-2]):
            more = once(_sequences, mask, found, [query.shape[0], query.shape[-2]], bounds.get(mask))
        if query.is_cuda:
            more = [None, *more] if more else [once(Editor.add, mask, attention_ops.new_cache, ranges, keep)]
        new = editor.add(node, attention_ops.attend, *operands, ranges, keep, scale, dtype, *more)
        node.replace_all_uses_with(new)
        editor.keep_order(new, example(node))
        spent.append(node)
    if spent:
        sizes = (one for node in spent for one in node.all_input_nodes if isinstance(example(one), torch.SymInt))
        editor.finish([*spent, *formulas.known, *sizes])


def _why_not(node: Node, given: dict[str, Any], found: Boundaries | None) -> str:
    if found is None:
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


def add_ranges(editor: Editor, mask: Node, found: Boundaries, sizes: list[Any]) -> tuple[Node, Node | None]:
    """They take the mask's place in the graph, so all layers share them."""
    queries, keys = map(editor.size, sizes)

    def in_rows(node: Node | None) -> Node | None:
        return node and editor.add(mask, "reshape", node, -1, keys)

    like = editor.add(mask, torch.empty, 0, device=example(mask).device)
    reach = found.before, found.after, in_rows(found.documents)
    keep = found.keep and editor.add(mask, "bool", in_rows(found.keep))
    return editor.add(mask, attention_ops.key_ranges, like, queries, keys, *reach), keep


def _sequences(editor: Editor, mask: Node, found: Boundaries, sizes: list[Any], bounds: list[Any] | None) -> list[Any]:
    """The edges, their extent and the window, or nothing. A padded query sees keys, which no sequence can say."""
    reach, add = (found.before, found.after), functools.partial(editor.add, mask)
    if found.keep is not None or any(one is not None and one < 0 for one in reach):
        return []
    if found.documents is None:
        rows, length = map(editor.size, sizes)
        both = add(attention_ops.find_sequences, example(mask).device, rows, length, None, None, [], length)
    elif bounds is not None and _torch.graphs.is_surely(example(found.documents).numel() == sizes[0] * sizes[1]):
        documents = add("reshape", found.documents, *map(editor.size, sizes))
        both = add(attention_ops.find_documents, documents, *map(editor.size, bounds))
    else:
        return []
    return [*(add(operator.getitem, both, place) for place in (0, 1)), [-1 if one is None else one for one in reach]]
