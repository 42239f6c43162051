"""Graphs as text, with weights under their names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import AnyGraph, DynamoGraph, Graphs, JointGraph
from yafsdp_compile.passes.nodes import arguments, calls_of, example, reads_data, view_chain
from yafsdp_compile.passes.programs import instruction_of

_FLAGS = {ops.gather_start: "kept", ops.write_matmul: "transposed", ops.write_rows: "added"}


def full_text(graphs: AnyGraph) -> str:
    """Every node, with its type."""
    return _joined(graph_lines(graphs))


def outline(graphs: AnyGraph) -> str:
    """Only the nodes that move or read a weight, make its gradient or are tagged, so that it reads alike in any torch.

    A weight or a view of it appears as its name, its gradient as `d(name)`, and any other tensor as `_`.
    `name@256` lies 256 bytes into the arena. Of Dynamo's graph it has every call, without its tensors' names.
    """
    return _joined(graph_lines(graphs, _call_lines if isinstance(graphs, DynamoGraph) else _outline_lines))


def graph_lines(graphs: AnyGraph, lines: Callable[..., list[str]] | None = None) -> dict[str, list[str]]:
    """By default those of `full_text`, under the names of the modules."""
    owners: Any = [*graphs.units.values()] or [graphs.whole] if isinstance(graphs, DynamoGraph) else [graphs] * 2
    pairs, tags = zip(graphs.modules.items(), owners), isinstance(graphs, JointGraph)
    return {title: (lines or _full_lines)(module.graph, weight_names(owner), tags) for (title, module), owner in pairs}


def weight_names(graphs: Graphs) -> list[str]:
    return [weight.name or f"weight{index}" for index, weight in enumerate(graphs.weights)]


def _joined(sections: dict[str, list[str]]) -> str:
    return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items())


def _call_lines(graph: Graph, names: Sequence[str], tags: bool) -> list[str]:
    lines = []
    for node in (node for node in graph.nodes if node.op.startswith("call")):
        options = [f"{key}={'_' if isinstance(one, Node) else one}" for key, one in node.kwargs.items()]
        given = [names[arguments(node)[2]]] if node.target is ops.unshard else options
        lines.append(f"{_op_name(node)}({', '.join(given)}){_type(node.meta.get('example_value'))}")
    return lines


def _tag(node: Node) -> str:
    return f"  # {node.meta['recompute'].name}" if node.meta.get("recompute") else ""


def _full_lines(graph: Graph, names: Sequence[str], tags: bool) -> list[str]:
    lines = []
    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"return {', '.join(map(str, arguments(node)[0]))}")
        elif node.target in ops.ARENA_OPS:
            lines.append(_arena_op(node, names, with_operands=True))
        else:
            operands = [*map(str, node.args), *(f"{key}={value}" for key, value in node.kwargs.items())]
            value = "input" if node.op == "placeholder" else f"{_op_name(node)}({', '.join(operands)})"
            weight = arguments(node)[2] if node.target is ops.reduce_grad else _weight(node)
            comment = "" if weight is None else f"  # {names[weight]}"
            lines.append(
                f"{node.name}{_type(node.meta.get('val', example(node)))} = {value}{comment}{_tag(node) * tags}"
            )
    return lines


def _outline_lines(graph: Graph, names: Sequence[str], tags: bool) -> list[str]:
    known = {node: names[index] for node in graph.nodes if (index := _weight(node)) is not None}
    for node in calls_of(graph, ops.copy_out):
        known[node] = f"copy({known.get(_owner(node.all_input_nodes[0]), '_')})"
    gradients: dict[Node, str] = {}
    for node in graph.nodes:
        if node.target is ops.reduce_grad:
            gradients[_owner(arguments(node)[1])] = f"d({names[arguments(node)[2]]})"
        elif node.target is ops.write_gradients:
            for index, gradient in zip(arguments(node)[1], arguments(node)[3]):
                gradients[_owner(gradient)] = f"d({names[index]})"
    labels = {**gradients, **known}

    lines = []
    for node in graph.nodes:
        owners = [
            _owner(leaf) for leaf in _torch.tensors.tree_leaves((node.args, node.kwargs)) if isinstance(leaf, Node)
        ]
        reads_weight = reads_data(node) and any(owner in known for owner in owners)
        tag = _tag(node) if tags and (reads_data(node) or node.target is ops.unshard) else ""
        if node.target in ops.ARENA_OPS:
            lines.append(_arena_op(node, names, with_operands=False))
        elif node.target is ops.unshard:
            lines.append(f"unshard({known[node]}){tag}")
        elif node.target is ops.reduce_grad:
            lines.append(f"reduce_grad({names[arguments(node)[2]]})")
        elif node.op == "output" and reads_weight:
            lines.append(f"return {', '.join(known[owner] for owner in owners if owner in known)}")
        elif node in gradients or reads_weight or tag:
            result = f"{gradients[node]} = " if node in gradients else ""
            operation = "input" if node.op == "placeholder" else _op_name(node).split(".")[0]
            lines.append(f"{result}{operation}({', '.join(labels.get(owner, '_') for owner in owners)}){tag}")
    return lines


def _owner(node: Node) -> Node:
    """What `node` is a view of. A weight in the arena counts as its own tensor."""
    chain = view_chain(node)
    return next((view for view in chain if _weight(view) is not None), chain[0])


def _arena_op(node: Node, names: Sequence[str], with_operands: bool) -> str:
    instruction = instruction_of(node)
    if node.target is ops.look_up:
        call = f"look_up({names[instruction.weights[0]]}, {arguments(node)[2] if with_operands else '_'})"
        return f"{node.name}{_type(node.meta['val'])} = {call}" if with_operands else call
    rest = arguments(node)[3 if instruction.writes else 4 :]
    parts = [] if instruction.writes else [str(instruction.bucket)]
    parts += [f"{names[index]}@{offset}" for index, offset in zip(instruction.weights, instruction.offsets)]
    parts += [str(operand) for operand in rest if with_operands and not isinstance(operand, bool)]
    parts += [_FLAGS[node.target]] if rest and rest[-1] is True else []
    return f"{_op_name(node)}({', '.join(parts)})"


def _weight(node: Node) -> int | None:
    return arguments(node)[2] if node.target is ops.unshard else node.meta.get("yafsdp_weight")


def _op_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")


def _type(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return ""
    return f": {str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"
