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
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.backend.blocks import find_blocks
from yafsdp_compile.backend.likeness import likeness
from yafsdp_compile.passes.graphs import copy_module
from yafsdp_compile.schedule.layout import Layout

_LEAST_SPARED = 2
_CHANGE_METADATA = frozenset(
    [
        "as_strided_",
        "detach_",
        "resize_",
        "resize_as_",
        "set_",
        "squeeze_",
        "swapaxes_",
        "swapdims_",
        "t_",
        "transpose_",
        "unsqueeze_",
    ]
)


class Unshareable(Exception):
    """Its message completes "Compiled whole, because ..."."""


@dataclass(eq=False)
class Piece:
    """`name` is its block's class, if it is one. It is traced in `grad_mode`, within the `contexts` that are open."""

    nodes: list[Node]
    name: str = ""
    grad_mode: bool = True
    contexts: tuple[Node, ...] = ()
    like: list[Piece] = field(default_factory=list)

    @cached_property
    def body(self) -> list[Node]:
        """Its nodes, after those that it computes for itself although another piece has them too."""
        found: dict[Node, None] = {}

        def add(node: Node) -> None:
            for arg in node.all_input_nodes:
                if arg not in found and _is_free(arg):
                    add(arg)
            found[node] = None

        for node in self.nodes:
            add(node)
        return list(found)

    @cached_property
    def inputs(self) -> list[Node]:
        own = set(self.body)
        used = [arg for node in self.body for arg in node.all_input_nodes if arg not in own]
        # The sizes of its tensors may be expressions in any of the graph's symbols.
        symbols = [node for node in self.nodes[0].graph.find_nodes(op="placeholder") if _is_size(node)]
        return list(dict.fromkeys([*symbols, *used]))

    @cached_property
    def results(self) -> set[int]:
        """The positions in `body` of what later nodes use."""
        own = set(self.body)
        return {
            position
            for position, node in enumerate(self.body)
            if any(user not in own and (user.op == "output" or not _is_free(node)) for user in node.users)
            and node.op != "get_attr"
        }

    @cached_property
    def shared_results(self) -> list[int]:
        return sorted(set().union(*(piece.results for piece in self.like)))


def cut(module: GraphModule, weights: Mapping[Node, Layout]) -> list[Piece | Node]:
    """The pieces, and between them nodes that change a mode. Nothing, if no block repeats."""
    blocks = find_blocks(module, weights)
    if len(blocks) - len({block.likeness for block in blocks}) < _LEAST_SPARED:
        return []
    block_of = {node: block for block in blocks for node in block.nodes}
    nodes = [node for node in module.graph.nodes if node.op.startswith("call")]
    runs = [list(run) for _, run in itertools.groupby(nodes, lambda node: id(block_of.get(node)))]
    spanning = _spanning_contexts(runs, block_of)
    steps: list[Piece | Node] = []
    grad_mode, contexts = torch.is_grad_enabled(), list[Node]()
    for run in runs:
        for is_context, group in itertools.groupby(run, spanning.__contains__):
            members = list(group)
            if is_context:
                steps += members
                for node in members:
                    contexts.remove(node.all_input_nodes[0]) if node.all_input_nodes else contexts.append(node)
                continue
            name = block_of[members[0]].name if members[0] in block_of else ""
            computes = any(node.target is not _torch.autograd.set_grad_enabled for node in members)
            steps += [Piece(members, name, grad_mode, tuple(contexts))] if computes else members
            for node in members:
                grad_mode = bool(node.args[0]) if node.target is _torch.autograd.set_grad_enabled else grad_mode
    pieces = [step for step in steps if isinstance(step, Piece)]
    _refuse_unsafe_cuts(pieces, nodes)
    kinds: dict[object, list[Piece]] = {}
    for piece in pieces:
        key = likeness(module, piece.inputs, piece.body, weights), piece.grad_mode, piece.contexts
        piece.like = kinds.setdefault(key, [])
        piece.like.append(piece)
    if sum(len(like) - 1 for like in kinds.values() if like[0].name) < _LEAST_SPARED:
        raise Unshareable(
            f"each {blocks[0].name} computes something else, as with a constant that depends on its depth"
        )
    return steps


def join_pieces(
    module: GraphModule, steps: Sequence[Piece | Node], runs: Mapping[Piece, Callable[..., Any]]
) -> GraphModule:
    """A graph that does what `module` does, by calling what `runs` each piece."""
    graph, named = Graph(), functools.cache(_named)
    given = module.graph.find_nodes(op="placeholder")
    values = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(given)}
    for step in steps:
        if isinstance(step, Node):
            values[step] = graph.node_copy(step, values.__getitem__)
            continue
        call = graph.call_function(named(runs[step]), tuple(values[node] for node in step.inputs))
        for place, position in enumerate(step.like[0].shared_results):
            if position in step.results:
                values[step.body[position]] = graph.call_function(operator.getitem, (call, place))
    graph.node_copy(module.graph.output_node(), values.__getitem__)
    return GraphModule({}, graph)


@contextlib.contextmanager
def prepared(module: GraphModule, inputs: Sequence[Any], piece: Piece) -> Iterator[tuple[GraphModule, list[Any]]]:
    """A graph for all pieces like this one and inputs for it, in the modes in which it runs."""
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    examples = [given[node] if node in given else _torch.graphs.new_example(_value(node)) for node in piece.inputs]
    with contextlib.ExitStack() as stack, torch.set_grad_enabled(piece.grad_mode):
        for node in piece.contexts:
            stack.enter_context(torch.autocast(*node.args))  # type: ignore[arg-type]
        yield _extract(module, piece, piece.like[0].shared_results), examples


def _extract(module: GraphModule, piece: Piece, results: Sequence[int]) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    for position, node in enumerate(piece.inputs):
        copies[node] = graph.placeholder(f"input_{position}")
        copies[node].meta["example_value"] = _value(node)
    for node in piece.body:
        copies[node] = graph.node_copy(node, copies.__getitem__)

    def result(node: Node) -> Node:
        # A view that was taken under `no_grad` has no history, but AOTAutograd would take it again with one.
        if isinstance(value := _value(node), Tensor) and value.requires_grad and value.grad_fn is None:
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


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX names what a graph calls."""

    def piece(*args: Any) -> Any:
        return function(*args)

    return piece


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


def _changes_state(node: Node) -> bool:
    if node.op != "call_function" or node.target in _torch.graphs.KNOWN_STATE_CHANGES:
        return False
    values = _torch.tensors.tree_leaves([_value(one) for one in (node, *node.all_input_nodes)])
    return not any(isinstance(value, (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)) for value in values)


def _refuse_unsafe_cuts(pieces: Sequence[Piece], nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.op == "call_method" and node.target in _CHANGE_METADATA:
            raise Unshareable(f"the model changes a tensor's shape or history in place, with {node.target}")
    for piece in pieces:
        for node in piece.inputs:
            if node.op != "placeholder" and not _torch.graphs.can_be_input(_value(node)):
                raise Unshareable(f"{node.name} passes between blocks, and is no tensor of a known size")
        tensors = [
            value for value in map(_value, piece.inputs) if isinstance(value, Tensor) and value.layout == torch.strided
        ]
        written = [_torch.tensors.storage_id(value) for value in tensors if _torch.tensors.was_written(value)]
        if len(set(written)) < len(written):
            raise Unshareable("two views of a tensor that is changed in place pass between blocks")


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_size(node: Node) -> bool:
    return isinstance(_value(node), torch.SymInt)


def _is_free(node: Node) -> bool:
    """A constant, or a number that follows from the graph's symbols alone."""
    if node.op == "get_attr":
        return True
    is_number = node.op == "call_function" and isinstance(_value(node), (torch.SymInt, torch.SymBool))
    return is_number and all(
        _is_free(arg) or (arg.op == "placeholder" and _is_size(arg)) for arg in node.all_input_nodes
    )
