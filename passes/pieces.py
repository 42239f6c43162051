"""A part of Dynamo's graph that is compiled by itself."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, GraphModule, Node

from yafsdp_compile.passes.nodes import example
from yafsdp_compile.schedule.layout import Layout


class Unshareable(Exception):
    """Its message says why a graph cannot be cut."""

    @property
    def note(self) -> str:
        return f"Compiled whole, because {self}."


@contextlib.contextmanager
def noting_names() -> Iterator[set[int]]:
    """A scope that has the id of each thread which reads a weight's name in it. Shared code cannot go by names.

    An inner scope hides its reads from this one. Our own passes open one if they only hand names on.
    """
    readers = set[int]()

    def read(layout: Layout) -> str:
        readers.add(threading.get_ident())
        return vars(layout)["name"]

    with mock.patch.object(Layout, "name", property(read, lambda layout, name: vars(layout).update(name=name))):
        yield readers


@dataclass(eq=False)
class Piece:
    """`name` is its block's class, if it is one. It is traced in `grad_mode`, within the `contexts` that are open.

    Its unit takes contiguous copies of the inputs that are `copied`.
    """

    nodes: list[Node]
    name: str = ""
    grad_mode: bool = True
    contexts: tuple[Node, ...] = ()
    like: list[Piece] = field(default_factory=list)
    copied: set[Node] = field(default_factory=set)

    @property
    def modes(self) -> object:
        return self.grad_mode, self.contexts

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
        symbols = [node for node in self.nodes[0].graph.find_nodes(op="placeholder") if is_size(node)]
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


def join_pieces(
    module: GraphModule, steps: Sequence[Piece | Node], runs: Mapping[Piece, Callable[..., Any]]
) -> GraphModule:
    """A graph that does what `module` does, by calling what `runs` each piece."""
    graph, named = Graph(), functools.cache(_named)
    whole: Any = {"memory_format": torch.contiguous_format}
    given = module.graph.find_nodes(op="placeholder")
    values = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(given)}
    for step in steps:
        if isinstance(step, Node):
            values[step] = graph.node_copy(step, values.__getitem__)
            continue
        copies = {node: graph.call_method("clone", (values[node],), whole) for node in step.copied}
        given = [copies.get(node, values[node]) for node in step.inputs]
        call = graph.call_function(named(runs[step]), tuple(given))
        for place, position in enumerate(step.like[0].shared_results):
            if position in step.results:
                values[step.body[position]] = graph.call_function(operator.getitem, (call, place))
    graph.node_copy(module.graph.output_node(), values.__getitem__)
    return GraphModule({}, graph)


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX names what a graph calls."""

    def piece(*args: Any) -> Any:
        return function(*args)

    return piece


def is_size(node: Node) -> bool:
    return isinstance(example(node), torch.SymInt)


def _is_free(node: Node) -> bool:
    """A constant, or a number that follows from the graph's symbols alone."""
    if node.op == "get_attr":
        return True
    is_number = node.op == "call_function" and isinstance(example(node), (torch.SymInt, torch.SymBool))
    return is_number and all(
        _is_free(arg) or (arg.op == "placeholder" and is_size(arg)) for arg in node.all_input_nodes
    )
