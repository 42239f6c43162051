"""Reads a graph's program from its operators. Nothing else knows the order of their arguments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import sympy
from torch import SymInt, Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import context_ops, expert_ops, ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments
from yafsdp_compile.schedule.program import Count, Instruction, Program

INSTRUCTIONS = (*ops.ARENA_OPS, *expert_ops.EXCHANGES, *context_ops.EXCHANGES)


def instruction_of(node: Node) -> Instruction:
    given, first, *rest = arguments(node)
    if node.target in context_ops.EXCHANGES:
        return Instruction("exchange", ranks=first, row_bytes=rest[1], in_context=True)
    if node.target is expert_ops.route:
        return Instruction("exchange", ranks=rest[1])
    if node.target in expert_ops.MOVES:
        rows = given.meta["val"]
        return Instruction(
            "exchange", ranks=rest[2], row_bytes=_torch.dry_runs.size_hint(rows.shape[-1]) * rows.itemsize
        )
    if node.target in ops.GRADIENT_WRITES:
        adds = node.target is ops.write_rows and rest[3:] == [True]
        return Instruction("add" if adds else "write", -1, tuple(first), tuple(rest[0]))
    if node.target is ops.look_up:
        return Instruction("look_up", -1, (first,))
    operator: Any = node.target
    return Instruction(operator.overloadpacket.__name__, first, *cast(Any, map(tuple, rest[:2])))


def program_of(graphs: Graphs, backward: bool) -> Program:
    """What will run, whichever passes made it."""
    module = graphs.backward if backward else graphs.forward
    nodes = [node for node in (module.graph.nodes if module else ()) if node.target in INSTRUCTIONS]
    return Program(graphs.weights, tuple(map(instruction_of, nodes)), backward, _most_rows(graphs, nodes))


def _most_rows(graphs: Graphs, nodes: Sequence[Node]) -> Count | None:
    """Each lookup is an exchange, and so are all writes to one table's gradient together."""
    counts: defaultdict[object, Any] = defaultdict(int)
    for node, instruction in zip(nodes, map(instruction_of, nodes)):
        if node.target in (ops.look_up, *ops.GRADIENT_WRITES):
            for index in (index for index in instruction.weights if graphs.weights[index].looked_up):
                if node.target not in (ops.look_up, ops.write_rows):
                    return None
                indices = arguments(node)[2 + instruction.writes].meta["val"]
                counts[index if instruction.writes else node] += _torch.graphs.expression(indices.numel())
    if not counts:
        return None
    formula, sources = sympy.Max(*counts.values()), dict[Any, tuple[int, int | None]]()
    for position, node in enumerate(nodes[0].graph.find_nodes(op="placeholder")):
        value = node.meta.get("val")
        for dim, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
            if isinstance(size, SymInt):
                sources.setdefault(_torch.graphs.expression(size), (position, dim))
    if formula.free_symbols - sources.keys():
        return None
    return Count(formula, tuple((symbol, *sources[symbol]) for symbol in formula.free_symbols))
