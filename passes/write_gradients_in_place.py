"""Computes gradients straight into the arena, where their reduce reads them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments, call, view_chain
from yafsdp_compile.schedule.layout import Layout

aten = torch.ops.aten


def write_gradients_in_place(graphs: Graphs) -> None:
    """Merges a matrix product, or an embedding's scatter, with the copy that follows it.

        g = mm(a, b); t = permute(g)
        write_gradients(arena, [0], [512], [t])    ->    write_matmul(arena, [0], [512], a, b, True)

    This saves a copy and an allocation of the weight's full size.
    """
    if graphs.backward is None:
        return
    graph = graphs.backward.graph
    replaced: set[Node] = set()
    for write in graph.find_nodes(op="call_function", target=ops.write_gradients):
        arena, *columns = arguments(write)
        remaining = []
        for index, offset, gradient in zip(*columns):
            chain = view_chain(gradient)
            _unmask(chain[0])
            merged = _merge(chain, graphs.weights[index]) if columns[2].count(gradient) == 1 else None
            if merged is None:
                remaining.append((index, offset, gradient))
                continue
            with graph.inserting_before(write):
                call(graph, merged[0], arena, [index], [offset], *merged[1:])
            replaced.update(chain, (node for node in chain[0].all_input_nodes if _is_zeros(node)))
        if remaining:
            write.args = (arena, *map(list, zip(*remaining)))
        else:
            graph.erase_node(write)
    graph.eliminate_dead_code(lambda node: node not in replaced)


def _merge(chain: list[Node], weight: Layout) -> tuple[Any, ...] | None:
    source, gradient = chain[0], chain[-1].meta["val"]
    if source.op != "call_function" or any(len(node.users) > 1 for node in chain):
        return None
    # An operand that lies in the arena may be gone by the time of the write.
    if any(view_chain(operand)[0].meta.get("yafsdp_arena") for operand in source.all_input_nodes):
        return None
    if source.target is aten.mm.default and gradient.dtype == weight.gradient_dtype:
        product = source.meta["val"]
        if product.numel() == weight.numel and product.is_contiguous() and product.dtype == gradient.dtype:
            if gradient.is_contiguous():
                return ops.write_matmul, *source.args, False
            if gradient.shape == product.shape[::-1] and gradient.t().is_contiguous():
                return ops.write_matmul, *source.args, True
    if source.target in (aten.index_put.default, aten._unsafe_index_put.default) and len(chain) == 1:
        zeros, indices, rows, *accumulate = arguments(source)
        one_index = len(indices) == 1 and indices[0].meta["val"].dtype in (torch.int32, torch.int64)
        if _is_zeros(zeros) and one_index and accumulate == [True] and gradient.dtype == weight.gradient_dtype:
            return ops.write_rows, indices[0], rows
    return None


def _unmask(node: Node) -> None:
    """Newer releases of torch scatter an embedding's rows under a mask. Zeroing the masked rows does the same."""
    if node.target is not aten._unsafe_masked_index_put_accumulate.default:
        return
    zeros, mask, indices, rows = arguments(node)
    count = zeros.meta["val"].shape[0]
    if _is_zeros(zeros) and len(indices) == 1 and isinstance(count, int):
        graph, value = node.graph, rows.meta["val"]
        with graph.inserting_before(node):
            zero = call(graph, aten.full.default, [], 0, dtype=value.dtype, device=value.device)
            rows = call(graph, aten.where.self, mask, rows, zero)
            # A masked index may be out of range.
            index = call(graph, aten.remainder.Scalar, indices[0], count)
        node.target, node.args = aten.index_put.default, (zeros, [index], rows, True)


def _is_zeros(node: Node) -> bool:
    return node.target is aten.full.default and arguments(node)[1] == 0
