"""Cuts Dynamo's graph at its repeated blocks, so that one of each kind is compiled and serves all.

    def forward(ids, *weights):             def forward(ids, *weights):
        x = embed(ids)                          x, rotary = start(ids, ...)
        ...the first block's nodes...   ->      x = block(x, rotary, ...)
        ...the second's...                      x = block(x, rotary, ...)
        return loss(x)                          return end(x, ...)

A cut is what a graph break would be, without the Python in between. Where that could change the result, or would
save nothing, the graph stays whole.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes.dynamo.find_blocks import find_blocks
from yafsdp_compile.passes.dynamo.match_pieces import match_pieces
from yafsdp_compile.passes.graphs import DynamoGraph, Unit, copy_module
from yafsdp_compile.passes.markers import parameter_behind
from yafsdp_compile.passes.nodes import arguments, example
from yafsdp_compile.passes.pieces import Piece, Unshareable
from yafsdp_compile.schedule.layout import Layout

_LEAST_SPARED = 2


def cut_at_blocks(graph: DynamoGraph) -> None:
    if not graph.shares_blocks:
        return
    try:
        graph.steps = _cut(graph.module, graph.parameters)
    except Unshareable as reason:
        graph.notes.append(reason.note)
    kinds = (step for step in graph.steps if isinstance(step, Piece) and step is step.like[0])
    graph.units = {piece: _as_unit(graph.whole, piece) for piece in kinds}


def _cut(module: GraphModule, weights: Mapping[Node, Layout]) -> list[Piece | Node]:
    """The pieces, and between them nodes that run uncompiled. Nothing, if no block repeats."""
    blocks = find_blocks(module, weights)
    if _torch.dynamo.sizes_start_dynamic() and len(blocks) > 2:
        # Each block's own epsilon would be a symbol of its own, and no two blocks alike.
        owner = {node: id(block) for block in blocks for node in block.content}
        _torch.graphs.fix_floats(
            module, lambda node: {*map(owner.get, node.users)} == {owner.get(next(iter(node.users), node), 0)}
        )
        blocks = find_blocks(module, weights)
    if len(blocks) - len({block.kind for block in blocks}) < _LEAST_SPARED:
        return []
    block_of = {node: block for block in blocks for node in block.content}
    nodes = [node for node in module.graph.nodes if node.op.startswith("call")]
    runs = [list(run) for _, run in itertools.groupby(nodes, lambda node: id(block_of.get(node)))]
    spanning = _spanning_contexts(runs, block_of)
    between = spanning | _arguments_of_blocks(runs, block_of)
    steps: list[Piece | Node] = []
    grad_mode, contexts = torch.is_grad_enabled(), list[Node]()
    for run in runs:
        for is_between, group in itertools.groupby(run, between.__contains__):
            members = list(group)
            if is_between:
                steps += members
                for node in filter(spanning.__contains__, members):
                    contexts.remove(node.all_input_nodes[0]) if node.all_input_nodes else contexts.append(node)
                continue
            name = block_of[members[0]].name if members[0] in block_of else ""
            computes = any(node.target is not _torch.autograd.set_grad_enabled for node in members)
            steps += [Piece(members, name, grad_mode, tuple(contexts))] if computes else members
            for node in members:
                grad_mode = bool(node.args[0]) if node.target is _torch.autograd.set_grad_enabled else grad_mode
    pieces = [step for step in steps if isinstance(step, Piece)]
    _refuse_unsafe_cuts(pieces, nodes)
    match_pieces(module, pieces, weights)
    if sum(piece is not piece.like[0] for piece in pieces if piece.name) < _LEAST_SPARED:
        raise Unshareable(f"each {blocks[0].name} computes something else")
    return steps


def _as_unit(whole: Unit, piece: Piece) -> Unit:
    positions = {node: position for position, node in enumerate(whole.module.graph.find_nodes(op="placeholder"))}
    outer = [positions.get(node, -1) for node in piece.inputs]
    given = [
        _torch.graphs.new_example(example(node)) if at < 0 else whole.given[at] for node, at in zip(piece.inputs, outer)
    ]
    layouts = {position: whole.layouts[at] for position, at in enumerate(outer) if at in whole.layouts}
    modes = functools.partial(_modes, piece.grad_mode, [node.args for node in piece.contexts])
    return Unit(
        _extract(whole.module, piece, piece.shared_results), given, layouts, whole.device, piece.name, True, modes
    )


@contextlib.contextmanager
def _modes(grad_mode: bool, autocasts: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack, torch.set_grad_enabled(grad_mode):
        for settings in autocasts:
            stack.enter_context(torch.autocast(*settings))
        yield


def _extract(module: GraphModule, piece: Piece, results: Sequence[int]) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    for position, node in enumerate(piece.inputs):
        copies[node] = graph.placeholder(f"input_{position}")
        copies[node].meta["example_value"] = example(node)
    for node in piece.body:
        copies[node] = graph.node_copy(node, copies.__getitem__)

    def result(node: Node) -> Node:
        # A view that was taken under `no_grad` has no history, but AOTAutograd would take it again with one.
        if isinstance(value := example(node), Tensor) and value.requires_grad and value.grad_fn is None:
            copies[node] = graph.call_method("detach", (copies[node],))
            copies[node].meta["example_value"] = value
        # The next piece is compiled for the strides that Dynamo saw, which a decomposition need not keep.
        if not isinstance(value, Tensor) or not _torch.graphs.is_surely_contiguous(value):
            return copies[node]
        new = graph.call_method("contiguous", (copies[node],))
        new.meta["example_value"] = value
        return new

    graph.output(tuple(result(piece.body[position]) for position in results))
    return copy_module(GraphModule(module, graph))


def _spanning_contexts(runs: Sequence[Sequence[Node]], block_of: Mapping[Node, object]) -> set[Node]:
    """The nodes of each autocast that surrounds a block. No other context may, except a mode of gradients."""
    spanning, others = set(), dict[int, Node]()
    for number, run in enumerate(runs):
        for node in () if run[0] in block_of else run:
            if node.target is _torch.graphs.enter_autocast and not set(node.users) <= set(run):
                spanning.update([node, *node.users])
            elif _changes_state(node):
                others[number] = node
    if len(others) > 1:
        name = getattr(others[min(others)].target, "__name__", "")
        raise Unshareable(f"the model calls {name} around its blocks, which may change how they compute")
    return spanning


def _arguments_of_blocks(runs: Sequence[Sequence[Node]], block_of: Mapping[Node, object]) -> set[Node]:
    """Constants and slices just before a block. Each has another number, and would be compiled by itself."""

    def is_argument(node: Node) -> bool:
        if node.target is torch.scalar_tensor:
            return not node.all_input_nodes
        if node.target is not operator.getitem or len(node.all_input_nodes) != 1:
            return False
        source, index = arguments(node)
        is_view = all(type(one) in (int, slice, EllipsisType) for one in (index if type(index) is tuple else [index]))
        is_sliced = sum(user.target is operator.getitem for user in source.users) > _LEAST_SPARED
        return is_view and is_sliced and isinstance(example(source), Tensor) and parameter_behind(source) is None

    before = (run for run, following in itertools.pairwise(runs) if following[0] in block_of and run[0] not in block_of)
    return {node for run in before for node in itertools.takewhile(is_argument, reversed(run))}


def _changes_state(node: Node) -> bool:
    if node.op != "call_function" or node.target in _torch.graphs.KNOWN_STATE_CHANGES:
        return False
    values = _torch.tensors.tree_leaves([example(one) for one in (node, *node.all_input_nodes)])
    return not any(isinstance(value, (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)) for value in values)


def _changes_metadata(method: str) -> bool:
    operator = getattr(torch.ops.aten, method, None) if method.endswith("_") else None
    return operator is not None and any(torch.Tag.inplace_view in getattr(operator, one).tags for one in operator)


def _refuse_unsafe_cuts(pieces: Sequence[Piece], nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.op == "call_method" and _changes_metadata(str(node.target)):
            raise Unshareable(f"the model changes a tensor's shape or history in place, with {node.target}")
    for piece in pieces:
        for hook in filter(_torch.graphs.is_hook, piece.nodes):
            if (source := hook.all_input_nodes[0]) in piece.inputs and not {*source.users} <= {*piece.nodes}:
                raise Unshareable(f"a hook on {source.name} must see its gradients from several blocks")
        for node in piece.inputs:
            if node.op != "placeholder" and not _torch.graphs.can_be_input(example(node)):
                raise Unshareable(f"{node.name} passes between blocks, and is no tensor of a known size")
        tensors = [
            value for value in map(example, piece.inputs) if isinstance(value, Tensor) and value.layout == torch.strided
        ]
        written = [_torch.tensors.storage_id(value) for value in tensors if _torch.tensors.was_written(value)]
        if len(set(written)) < len(written):
            raise Unshareable("two views of a tensor that is changed in place pass between blocks")
