"""Runs an MLP on one tile of the tokens after another, so that its wide activations never exist whole.

    a = mm(x, w0); b = mm(x, w1)                for each tile t of x:
    y = mm(silu(a) * b, w2)             ->          y[t] = mm(silu(mm(x[t], w0)) * mm(x[t], w1), w2)

That needs a backward which computes them again, and there the weights' gradients add up over the tiles. It follows the
plan and moves no collective, so ranks that choose apart still gather alike.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from yafsdp_compile import _torch
from yafsdp_compile.passes import loss_ops, ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import CASTS, arguments, call, calls_of, is_random, view_chain, viewed

aten = torch.ops.aten

TILES = 8
# With fewer tokens for each column of the weights, the gradients' sums would take more than the tiles save.
_LEAST_ROWS_PER_COLUMN = 2
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_ELEMENTWISE = (aten._to_copy.default, aten.clone.default, aten.detach.default, aten.alias.default)
_ALONG_LAST = (aten.split.Tensor, aten.split_with_sizes.default, aten.slice.Tensor, aten.cat.default)
_TRANSPOSES = (aten.permute.default, aten.t.default)


def tile_mlps(graphs: Graphs) -> None:
    """It does nothing unless `peak_memory` has chosen `graphs.tiled`."""
    for module in graphs.modules.values() if graphs.tiled else ():
        seen: set[Node] = set()
        for node in list(module.graph.nodes):
            if node not in seen and _widens(node) and (members := _wide_nodes(node)):
                seen.update(members)
                _tile(module.graph, members)


def can_tile(graphs: Graphs) -> bool:
    """Whether forward has an MLP over many tokens, and saves none of its wide activations."""
    return any(_widens(node) and _wide_nodes(node) for node in graphs.forward.graph.nodes)


def _widens(node: Node) -> bool:
    """Whether it is the product of many tokens with a weight that gives each more numbers than it had."""
    if node.target not in _PRODUCTS or not _is_weight(arguments(node)[-1]) or node.kwargs:
        return False
    if node.target is aten.addmm.default and _value(node.args[0]).ndim != 1:
        return False
    (rows, narrow), wide = map(_torch.dry_runs.size_hint, _value(arguments(node)[-2]).shape), _value(node).shape[1]
    return bool(wide > narrow and rows >= max(_LEAST_ROWS_PER_COLUMN * narrow, 2 * TILES))


def _value(node: Any) -> Any:
    return node.meta.get("val")


def _is_weight(node: Node) -> bool:
    source = view_chain(node)[0]
    if source.target in CASTS:
        return _is_weight(source.all_input_nodes[0])
    return source.target is ops.copy_out or bool(source.meta.get("yafsdp_arena"))


def _is_like(node: Node, rows: Any) -> bool:
    """Whether it has so many rows of numbers, in whatever shape."""
    value = _value(node)[0] if isinstance(_value(node), (list, tuple)) else _value(node)
    return isinstance(value, Tensor) and value.ndim > 1 and _torch.graphs.is_surely(math.prod(value.shape[:-1]) == rows)


def _keeps_rows(node: Node, rows: Any) -> bool:
    if node.target in _ALONG_LAST:
        dim = [*node.args[2 if "split" in str(node.target) else 1 :], 0][0]
        return _is_like(node, rows) and dim in (-1, _value(node.all_input_nodes[0]).ndim - 1)
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _ELEMENTWISE
    if not (is_elementwise or node.target in _RESHAPES or node.target is operator.getitem) or not _is_like(node, rows):
        return False
    if node.target in _RESHAPES:
        return _is_like(node.all_input_nodes[0], rows)
    return not is_random(node)


def _is_known_product(product: Node, wide: Node) -> bool:
    """Of tokens with a weight, or of two tensors over the tokens."""
    *bias, left, right = arguments(product)
    is_turned = wide.target in _TRANSPOSES
    if _is_weight(right):
        return wide is left and not is_turned and all(_value(one).ndim == 1 for one in bias) and not product.kwargs
    return not bias and not _is_weight(left) and (wide is left) == is_turned


def _wide_nodes(first: Node) -> list[Node]:
    """The nodes from the widening products to what reads their results, in order. None, if a wide result is kept."""
    rows, found = _value(first).shape[0], [first]
    for node in found:
        if node.target is aten.sum.dim_IntList or (node.target in _PRODUCTS and not _widens(node)):
            continue
        for user in node.users:
            is_bias = user.target is aten.sum.dim_IntList and user.args[1] == [0] and _value(node).ndim == 2
            is_matrix = user.target in _TRANSPOSES and _value(node).ndim == 2 and user.args[1:] in ((), ([1, 0],))
            if user.target in _PRODUCTS:
                is_known = _is_known_product(user, node)
            else:
                is_known = node.target not in _TRANSPOSES and (is_bias or is_matrix or _keeps_rows(user, rows))
            if not is_known:
                return []
            found += [user] * (user not in found)
        for arg in node.all_input_nodes if node.target not in _PRODUCTS else ():
            if arg not in found and isinstance(_value(arg), (Tensor, list, tuple)):
                if _is_like(arg, rows) and (_widens(arg) or _keeps_rows(arg, rows)):
                    found.append(arg)
                elif _value(arg).ndim > 1:
                    return []
    return sorted(found)


def _tile(graph: Graph, members: Sequence[Node]) -> None:
    own, rows = set(members), _value(members[0]).shape[0]
    exits = [node for node in members if not own.issuperset(node.users) or not node.users]
    if not all(node.target in (*_PRODUCTS, aten.sum.dim_IntList) for node in exits):
        return
    # A tile would see only a part of such a sum.
    if any(_sums_tokens(node) and own.intersection(node.users) for node in members):
        return
    # It goes just before the first use of a result. What it reads must be there by then.
    place = min(user for node in exits for user in node.users if user not in own)
    outside = dict.fromkeys(arg for node in members for arg in node.all_input_nodes if arg not in own)
    place, late = min(place, members[-1].next), {view for arg in outside for view in _views(arg)}
    moved = sorted(view for view in late if view > place or view is place)
    if any(viewed(view) is None for view in moved) or any(_waits_between(place, view) for view in moved):
        return
    sizes = _torch.graphs.SizeNodes(graph)
    if not sizes.knows(rows) or not rows >= 2 * TILES:
        return
    while place in moved:
        place = place.next
    for view in moved:
        place.prepend(view)
    for weight in (arg for arg in outside if view_chain(arg)[0].meta.get("yafsdp_arena")):
        # The arena may be reused between an earlier read and here.
        reader = min(user for user in weight.users if user in own)
        if reader < place and _waits_between(reader, place, starts=True):
            with graph.inserting_before(reader):
                weight.replace_all_uses_with(call(graph, ops.copy_out, weight), own.__contains__)
    with graph.inserting_before(place):
        edges = [sizes.get(rows // TILES * tile) for tile in range(TILES)] + [sizes.get(rows)]
        results: dict[Node, list[Node]] = {node: [] for node in exits}
        for start, end in itertools.pairwise(edges):
            _one_tile(graph, members, results, start, end)
        for node, parts in results.items():
            if _sums_tokens(node):
                whole = call(graph, torch.ops.prims.convert_element_type.default, parts[-1], _value(node).dtype)
            else:
                whole = call(graph, aten.cat.default, parts)
            node.replace_all_uses_with(whole)
    for node in reversed(members):
        graph.erase_node(node)


def _views(node: Node) -> list[Node]:
    return view_chain(node) if isinstance(_value(node), Tensor) else [node]


def _waits_between(first: Node, last: Node, starts: bool = False) -> bool:
    """Whether a weight arrives between these nodes, or with `starts` whether anything is put into the arena."""
    kinds = (ops.gather_start, *ops.GRADIENT_WRITES) if starts else (ops.gather_wait,)
    return any(first < node < last or node is first for kind in kinds for node in calls_of(first.graph, kind))


def _sums_tokens(node: Node) -> bool:
    """A weight's gradient, or a bias's."""
    return node.target is aten.sum.dim_IntList or (node.target in _PRODUCTS and not _is_weight(arguments(node)[-1]))


def _one_tile(graph: Graph, members: Sequence[Node], results: dict[Node, list[Node]], start: Any, end: Any) -> None:
    copies: dict[Node, Node] = {}

    def tile(node: Node, dim: int) -> Node:
        return copies[node] if node in copies else call(graph, aten.slice.Tensor, node, dim, start, end)

    for node in members:
        args, total = arguments(node), results.get(node, [])[-1:]
        if node.target is aten.sum.dim_IntList:
            new = call(graph, node.target, copies[args[0]], *args[1:], dtype=loss_ops.wide(_value(node).dtype))
            new = call(graph, aten.add.Tensor, *total, new) if total else new
        elif _sums_tokens(node):
            new = call(graph, loss_ops.add_product, total[0] if total else None, tile(args[0], 1), tile(args[1], 0))
        elif node.target in _PRODUCTS:
            new = call(graph, node.target, *args[:-2], tile(args[-2], 0), args[-1])
        elif node.target in _RESHAPES:
            new = copies[args[0]]
        else:
            args, kwargs = map_arg((args, node.kwargs), lambda arg: copies.get(arg, arg))
            if node.target in _ALONG_LAST:
                at = 2 if "split" in str(node.target) else 1
                args = (*args[:at], 1, *args[at + 1 :])
            new = call(graph, node.target, *args, **kwargs)
        new.meta = {key: node.meta[key] for key in ("partitioner_tag", "stack_trace") if key in node.meta} | new.meta
        copies[node] = new
        if node in results:
            results[node].append(new)
