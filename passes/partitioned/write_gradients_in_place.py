"""Computes gradients straight into the arena, where their reduce reads them."""

from __future__ import annotations

from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import CASTS, arguments, call, calls_of, is_zeros, view_chain
from yafsdp_compile.schedule.layout import Layout

aten = torch.ops.aten

_SCATTERS = (aten.index_put.default, aten._unsafe_index_put.default)


def write_gradients_in_place(graphs: Graphs) -> None:
    """Merges a matrix product, or an embedding's scatter, with the copy that follows it.

        g = mm(a, b); t = permute(g)
        write_gradients(arena, [0], [512], [t])    ->    write_matmul(arena, [0], [512], a, b, True)

    This saves a copy and an allocation of the weight's full size. A cast on the way goes too. The gradient of a
    tied embedding is a sum, whose other term is copied, and whose rows are then added in place.
    """
    if graphs.backward is None:
        return
    graph = graphs.backward.graph
    replaced: set[Node] = set()
    for write in calls_of(graph, ops.write_gradients):
        arena, *columns = arguments(write)
        remaining = []
        for index, offset, gradient in zip(*columns):
            writes, nodes = _merge(gradient, graphs.weights[index]) if columns[2].count(gradient) == 1 else ([], [])
            if not writes:
                remaining.append((index, offset, gradient))
            with graph.inserting_before(write):
                for operator, *operands in writes:
                    call(graph, operator, arena, [index], [offset], *operands)
            replaced.update(nodes, (arg for node in nodes for arg in node.all_input_nodes if is_zeros(arg)))
        if remaining:
            write.args = (arena, *map(list, zip(*remaining)))
        else:
            graph.erase_node(write)
    graph.eliminate_dead_code(lambda node: node not in replaced)


def _merge(gradient: Node, layout: Layout) -> tuple[list[tuple[Any, ...]], list[Node]]:
    """The writes that take the gradient's place, and the nodes that they replace."""
    chain = _chain(gradient)
    if not chain:
        return [], []
    if layout.looked_up:
        _as_scatter(chain[0])
    source, value = chain[0], gradient.meta["val"]
    if source.target is aten.mm.default and not layout.looked_up:
        product, slot = source.meta["val"], layout.gradient_dtype
        fits = product.dtype == slot or (product.itemsize == 2 and slot == torch.float32)
        if fits and product.numel() == layout.numel and product.is_contiguous():
            if value.is_contiguous() and (not layout.cut or value.shape == product.shape):
                return [(ops.write_matmul, *source.args, False)], chain
            if value.shape == product.shape[::-1] and value.t().is_contiguous():
                return [(ops.write_matmul, *source.args, True)], chain
    if rows := _scattered_rows(chain):
        return [(ops.write_rows, *rows)], chain
    if source.target is aten.add.Tensor and len(chain) == 1 and len(source.all_input_nodes) == 2 and not source.kwargs:
        for term, other in permutations(source.all_input_nodes):
            inner = _chain(term)
            if other.meta["val"].shape == term.meta["val"].shape and (rows := _scattered_rows(inner)):
                return [(ops.write_gradients, [other]), (ops.write_rows, *rows, True)], [*inner, source]
    return [], []


def _chain(node: Node) -> list[Node]:
    """The node that computes `node`, then each view or cast on the way. Nothing, if any of them is needed elsewhere."""
    chain = view_chain(node)
    if len({view.meta["val"].dtype for view in chain if isinstance(view.meta["val"], Tensor)}) > 1:
        return []
    source = chain[0]
    if source.op != "call_function" or any(len(view.users) > 1 for view in chain):
        return []
    if source.target in CASTS:
        new, old = source.meta["val"], (operand := source.all_input_nodes[0]).meta["val"]
        keeps_order = old.ndim == 2 and old.t().is_contiguous() and new.t().is_contiguous()
        keeps_order = keeps_order or (old.is_contiguous() and new.is_contiguous())
        is_plain = keeps_order and old.is_floating_point() and new.is_floating_point() and old.device == new.device
        return [*inner, *chain] if is_plain and (inner := _chain(operand)) else []
    # An operand that lies in the arena may be gone by the time of the write.
    if any(view_chain(operand)[0].meta.get("yafsdp_arena") for operand in source.all_input_nodes):
        return []
    _unmask(source)
    return chain


def _scattered_rows(chain: list[Node]) -> tuple[Node, Node] | None:
    if not chain or chain[0].target not in _SCATTERS or any(node.target not in CASTS for node in chain[1:]):
        return None
    zeros, indices, rows, *accumulate = arguments(chain[0])
    one_index = len(indices) == 1 and indices[0].meta["val"].dtype in (torch.int32, torch.int64)
    return (indices[0], rows) if is_zeros(zeros) and one_index and accumulate == [True] else None


def _unmask(node: Node) -> None:
    """Newer releases of torch scatter an embedding's rows under a mask. Zeroing the masked rows does the same."""
    if node.target is not aten._unsafe_masked_index_put_accumulate.default:
        return
    zeros, mask, indices, rows = arguments(node)
    count = zeros.meta["val"].shape[0]
    if is_zeros(zeros) and len(indices) == 1 and isinstance(count, int):
        graph, value = node.graph, rows.meta["val"]
        with graph.inserting_before(node):
            zero = call(graph, aten.full.default, [], 0, dtype=value.dtype, device=value.device)
            rows = call(graph, aten.where.self, mask, rows, zero)
            # A masked index may be out of range.
            index = call(graph, aten.remainder.Scalar, indices[0], count)
        node.target, node.args = aten.index_put.default, (zeros, [index], rows, True)


def _as_scatter(node: Node) -> None:
    """Without Inductor's decompositions, an embedding's gradient is one operator."""
    if node.target is not aten.embedding_dense_backward.default or arguments(node)[4]:
        return
    rows, indices, _, padding, _ = arguments(node)
    graph, value = node.graph, node.meta["val"]
    with graph.inserting_before(node):
        if padding >= 0:
            is_padding = call(graph, aten.unsqueeze.default, call(graph, aten.eq.Scalar, indices, padding), -1)
            rows = call(graph, aten.masked_fill.Scalar, rows, is_padding, 0)
        zeros = call(graph, aten.full.default, list(value.shape), 0, dtype=value.dtype, device=value.device)
    node.target, node.args = aten.index_put.default, (zeros, [indices], rows, True)
