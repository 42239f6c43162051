"""Finds attention that is written out as products and a softmax, and gives it to a kernel that keeps no scores.

    scores = tanh(q @ k.mT * scale / cap) * cap + where(mask, 0, lowest)
    y = softmax(cat([scores, sinks]))[..., :-1] @ v            ->    y = attend(q, k, v, ranges, sinks=sinks, cap=cap)

Every part but the products and the softmax is optional. Without a cap and sinks, the result is torch's own attention,
which the passes after this one simplify as they would the user's.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile._torch.graphs import is_surely
from yafsdp_compile.passes import attention_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.mask_formulas import Boundaries, Formulas
from yafsdp_compile.passes.dynamo.simplify_masks import add_ranges
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import arguments, asks_for_size, called, constant, example, named_arguments, users_line

# Any score vanishes in a sum with a number this low.
_LOW = -1e30
_CASTS = ("to", "type", "type_as", "float", "contiguous")


@dataclass
class _Found:
    """`nodes` are all between the two products. Where the boolean `mask` is false, the scores get the `fill`.

    If it `hides`, the mask is the other way round. A fill that `is_added` lets gradients through.
    """

    nodes: list[Node] = field(default_factory=list)
    operands: tuple[Node, ...] = ()
    scale: float = 1.0
    cap: float = 0.0
    sinks: Node | None = None
    mask: Node | None = None
    bias: list[Node] = field(default_factory=list)
    fill: float = -math.inf
    hides: bool = False
    is_added: bool = False

    def step(self, node: Node) -> Any:
        """Takes a node in, and gives its first argument."""
        self.nodes.append(node)
        return node.args[0]


def fuse_attention(graph: DynamoGraph) -> None:
    formulas, spent = Formulas(editor := Editor(graph.module)), list[Node]()
    ranges_of = functools.cache(lambda mask, seen: add_ranges(editor, mask, seen, [*example(mask).shape[-2:]]))
    for node in editor.in_their_modes():
        if not _is_product(node) or (found := _match(editor, node)) is None or not _is_private(found, node):
            continue
        tensors = (one for one in (*found.nodes, *found.operands, *found.bias) if isinstance(example(one), Tensor))
        if any(map(formulas.is_written, tensors)):
            continue
        if (new := _replace(formulas, node, found, ranges_of)) is None:
            note = f"The attention at {users_line(node)} keeps its scores, because no kernel is known to take its mask."
            graph.notes += [note] * (note not in graph.notes)
            continue
        node.replace_all_uses_with(new)
        editor.keep_order(new, example(node))
        spent += [node, *found.nodes, *found.bias]
    if spent:
        editor.finish([*spent, *formulas.known])


def _replace(formulas: Formulas, node: Node, found: _Found, ranges_of: Any) -> Node | None:
    editor, add = formulas.editor, functools.partial(formulas.editor.add, node)
    (query, keys, value), dtype = found.operands, example(node).dtype
    queries, count = example(query).shape[2], example(value).shape[2]
    mask = found.mask
    seen: Any = Boundaries()
    if mask is not None:
        mask = editor.outermost(mask)
        mask = editor.add_after(mask, "logical_not", mask) if found.hides else mask
        pairs = zip((0, 0, *example(mask).shape)[-2:], (queries, count))
        seen = formulas.boundaries(mask) if all(is_surely(a == b) for a, b in pairs) else None
    # With a finite fill, a query that sees no key weighs all keys alike. A kernel gives it zeros.
    is_even = found.fill > -math.inf and found.sinks is None and (seen is None or _may_be_blind(seen, queries, count))
    is_plain = not (found.cap or found.sinks or is_even)
    if not is_plain and (seen is None or attention_ops.why_unsupported(example(query), example(value), dtype)):
        return None
    if is_even and not found.is_added:
        return None
    is_turned = called(keys) == "transpose" and {one % 4 for one in arguments(keys)[1:]} == {2, 3}
    key = arguments(keys)[0] if is_turned else add("transpose", keys, 2, 3)
    found.bias += [keys] * is_turned
    if is_plain:
        return add(F.scaled_dot_product_attention, query, key, value, attn_mask=mask, scale=found.scale)
    if mask is None:
        ranges, keep = add(attention_ops.key_ranges, query, *map(editor.size, (queries, count)), None, None, None), None
    else:
        ranges, keep = ranges_of(mask, seen)
    sinks = found.sinks and add(operator.getitem, found.sinks, (0, slice(None), 0, 0))

    def attend(ranges: Node, keep: Node | None, is_flat: bool) -> Node:
        extras: Any = None, None, None, [], "", sinks, found.cap, is_flat
        return add(attention_ops.attend, query, key, value, ranges, keep, found.scale, dtype, *extras)

    if not is_even:
        return attend(ranges, keep, False)
    blind = add(attention_ops.blind_ranges, ranges, keep, editor.size(count))
    return add(operator.add, attend(ranges, keep, False), attend(blind, None, True))


def _may_be_blind(seen: Boundaries, queries: Any, keys: Any) -> bool:
    is_open = seen.before is None and seen.documents is None
    reaches = all(one is None or one >= 0 for one in (seen.before, seen.after))
    return seen.keep is not None or not reaches or not (is_open or is_surely(queries == keys))


def _is_product(node: Any) -> bool:
    values = list(map(example, node.args)) if isinstance(node, Node) and called(node) == "matmul" else []
    is_plain = all(isinstance(one, Tensor) and one.ndim == 4 and not _torch.tensors.wraps_others(one) for one in values)
    return len(values) == 2 and is_plain and all(map(is_surely, map(operator.eq, values[0].shape[:2], values[1].shape)))


def _match(editor: Editor, last: Node) -> _Found | None:
    """It goes from the second product back to the first."""
    found = _Found()
    node = _before_casts(found, last.args[0])
    has_sinks = node.target is operator.getitem and node.args[1] == (..., slice(None, -1))
    node = _before_casts(found, found.step(node)) if has_sinks else node
    if (node.target is not F.softmax and called(node) != "softmax") or not _is_along_keys(node):
        return None
    node = _before_casts(found, found.step(node))
    if called(node) == "sub" and not node.kwargs and (maxima := _maxima_of(*node.args)):
        found.nodes += maxima
        node = found.step(node)
    if has_sinks:
        if called(node) != "cat" or not _is_along_keys(node) or len(node.args[0]) != 2:
            return None
        node, found.sinks = found.step(node)
        sinks = example(found.sinks)
        if not all(is_surely(sinks.shape[dim] == 1) or is_surely(sinks.stride(dim) == 0) for dim in (0, 2)):
            return None
        if not is_surely(sinks.shape[3] == 1) or _torch.graphs.maybe_written(found.sinks):
            return None
    node = _before_factors(found, _before_mask(editor, found, _before_casts(found, node)))
    if not _is_product(node) or example(node).dtype != example(last).dtype or found.scale <= 0 or found.cap < 0:
        return None
    found.nodes.append(node)
    found.operands = (*arguments(node), arguments(last)[1])
    # A mask must not broadcast the scores.
    return found if all(map(is_surely, map(operator.eq, example(node).shape, example(last.args[0]).shape))) else None


def _before_casts(found: _Found, node: Any) -> Any:
    """Dropout that drops nothing counts as one."""
    while True:
        given = named_arguments(node) if node.target is F.dropout else None
        is_idle = given is not None and (given["training"] is False or constant(given["p"]) == 0)
        if not node.args or not (is_idle or (node.op == "call_method" and node.target in _CASTS)):
            return node
        old, new = example(node.args[0]), example(node)
        if not (isinstance(new, Tensor) and new.is_floating_point() and new.itemsize > 1 and new.device == old.device):
            return node
        node = found.step(node)


def _is_along_keys(node: Node) -> bool:
    return [*node.args[1:], node.kwargs.get("dim")][0] in (-1, 3)


def _maxima_of(scores: Any, node: Any) -> list[Node]:
    """The nodes that make `node` the largest score of each query, or none."""
    chain = [node]
    if isinstance(node, Node) and node.target in (getattr, operator.getitem) and node.args[1] in (0, "values"):
        chain.append(node := node.args[0])
    if not isinstance(node, Node) or called(node) != ("amax", "max")[len(chain) - 1] or node.args[0] is not scores:
        return []
    return [*chain, *node.users] if _is_along_keys(node) and example(chain[0]).ndim == 4 else []


def _before_mask(editor: Editor, found: _Found, node: Any) -> Any:
    if called(node) == "masked_fill" and len(node.args) == 3:
        mask, fill, found.hides = node.args[1], constant(node.args[2]), True
    elif called(node) == "add" and not node.kwargs and isinstance(example(bias := node.args[1]), Tensor):
        chain = [bias]
        if bias.target is operator.getitem and _torch.graphs.lie_alike(example(bias), example(bias.args[0])):
            chain.append(bias.args[0])
        chain.append(bias := editor.outermost(chain[-1]))
        if bias.target is not torch.where or len(bias.args) != 3 or not _is_zero(bias.args[1]):
            return node
        mask, fill, found.bias, found.is_added = bias.args[0], constant(bias.args[2]), chain, True
    else:
        return node
    if fill is None or fill > _LOW or _torch.graphs.maybe_written(mask):
        return node
    found.mask, found.fill = mask, fill
    return found.step(node)


def _is_zero(value: Any) -> bool:
    if not isinstance(example(value), Tensor):
        return constant(value) == 0
    is_zeros = called(value) == "zeros" or (called(value) == "tensor" and value.args == (0,))
    return is_zeros and not example(value).ndim and not _torch.graphs.maybe_written(value)


def _before_factors(found: _Found, node: Any) -> Any:
    """In the end the scores are `cap * tanh(scale * product / cap)`."""
    while True:
        node = _before_casts(found, node)
        factor = constant(node.args[1]) if len(node.args) == 2 and not node.kwargs else None
        if factor and called(node) in ("mul", "truediv", "div"):
            found.scale *= factor if called(node) == "mul" else 1 / factor
        elif called(node) == "tanh" and not found.cap and len(node.args) == 1:
            found.cap = found.scale
        else:
            return node
        node = found.step(node)


def _is_private(found: _Found, last: Node) -> bool:
    """Whether nothing else reads the scores, and gradients pass every step or none."""
    own = {*found.nodes, last}
    steps = [node for node in own if isinstance(value := example(node), Tensor) and value.is_floating_point()]
    sources = ([*_torch.operators.tensors_in([*map(example, node.all_input_nodes)])] for node in steps)
    passes = all(
        example(node).requires_grad == any(one.requires_grad for one in each) for node, each in zip(steps, sources)
    )
    return passes and all(user in own or asks_for_size(user) for node in found.nodes for user in node.users)
