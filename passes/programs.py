"""Reads a graph's program from its operators. Nothing else knows the order of their arguments."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from yafsdp_compile.passes import expert_ops, ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments
from yafsdp_compile.schedule.program import Instruction, Program


def instruction_of(node: Node) -> Instruction:
    _, first, *rest = arguments(node)
    if node.target in ops.GRADIENT_WRITES:
        adds = node.target is ops.write_rows and rest[3:] == [True]
        return Instruction("add" if adds else "write", -1, tuple(first), tuple(rest[0]))
    if node.target is ops.look_up:
        return Instruction("look_up", -1, (first,))
    operator: Any = node.target
    return Instruction(operator.overloadpacket.__name__, first, *map(tuple, rest[:2]))


def program_of(graphs: Graphs, backward: bool) -> Program:
    """What will run, whichever passes made it."""
    module = graphs.backward if backward else graphs.forward
    instructions, exchanges = list[Instruction](), []
    for node in module.graph.nodes if module else ():
        if node.target in ops.ARENA_OPS:
            instructions.append(instruction_of(node))
        elif node.target in (expert_ops.route, expert_ops.exchange):
            exchanges.append(sum(each.kind.endswith("start") for each in instructions))
    return Program(graphs.weights, tuple(instructions), backward, tuple(exchanges))
