"""Edits Dynamo's graph and the bodies of its checkpoints as if they were one graph."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from yafsdp_compile import _torch
from yafsdp_compile.passes import strides
from yafsdp_compile.passes.nodes import arguments, example

# What tells where a node came from, and so which block it belongs to.
_ORIGIN = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")


class Editor:
    """New nodes get their example values. `nodes` are the old ones in the order in which they run."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self._calls = module, dict[Graph, Node]()
        self.nodes = list(self._walk(module))
        self._sizes = _torch.graphs.SizeNodes(module.graph, "example_value")
        self._start = next(node for node in module.graph.nodes if node.op != "placeholder")

    def in_their_modes(self) -> Iterator[Node]:
        """Gives each node while autocast and the mode of gradients are as they will be when it runs."""
        with contextlib.ExitStack() as stack, torch.set_grad_enabled(torch.is_grad_enabled()):
            contexts: dict[Node, contextlib.ExitStack] = {}
            for node in self.nodes:
                if node.target is _torch.graphs.enter_autocast:
                    contexts[node] = stack.enter_context(contextlib.ExitStack())
                    contexts[node].enter_context(torch.autocast(*arguments(node)))
                elif node.target is _torch.graphs.exit_autocast and node.all_input_nodes[0] in contexts:
                    contexts[node.all_input_nodes[0]].close()
                elif node.target is _torch.autograd.set_grad_enabled:
                    torch.set_grad_enabled(bool(node.args[0]))
                yield node

    def caller(self, node: Node) -> Node | None:
        """The checkpoint in whose body it lies."""
        return self._calls.get(node.graph)

    def outermost(self, node: Node) -> Node:
        """For an input of a checkpoint's body, what the checkpoint is given."""
        if node.op != "placeholder" or node.graph not in self._calls:
            return node
        given = arguments(self._calls[node.graph])[1 + node.graph.find_nodes(op="placeholder").index(node)]
        return self.outermost(given) if isinstance(given, Node) else node

    def source(self, node: Node) -> Node:
        """The node that computes this one, on whichever side of a checkpoint."""
        node = self.outermost(node)
        call = arguments(node)[0] if node.target is operator.getitem else None
        if isinstance(call, Node) and _torch.graphs.is_checkpoint(call):
            inner = self.results(call)[arguments(node)[1]]
            return self.source(inner) if isinstance(inner, Node) else node
        return node

    def results(self, call: Node) -> Any:
        return arguments(_body(call).graph.output_node())[0]

    def within(self, graph: Graph, node: Node) -> Node:
        """What stands in a graph for a node of one that surrounds it."""
        if node.graph is graph:
            return node
        call, inputs = self._calls[graph], graph.find_nodes(op="placeholder")
        if (outer := self.within(call.graph, node)) in call.args[1:]:
            return inputs[call.args.index(outer) - 1]
        with graph.inserting_before(next(one for one in graph.nodes if one.op != "placeholder")):
            inner = graph.placeholder(f"{node.name}_given")
        inner.target, inner.meta["example_value"], call.args = inner.name, example(node), (*call.args, outer)
        return inner

    def size(self, size: Any) -> Any:
        """A number, or a node that computes it from the graph's symbols. It takes sympy's expressions too."""
        with self.module.graph.inserting_before(self._start):
            return self._sizes.get(size)

    def add(self, place: Node, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Adds a call just before `place`. A string names a method."""
        return self._add(place, place, target, args, kwargs)

    def add_after(self, place: Node, target: Any, *args: Any) -> Node:
        """It follows those among its arguments that were added there too."""
        following = place.next
        if place.op == "placeholder":
            following = self._start if place.graph is self.module.graph else following
        while following.op == "placeholder" or following in args:
            following = following.next
        return self._add(following, place, target, args, {})

    def keep_order(self, node: Node, old: Tensor) -> Node:
        """Gives the readers of a node, which must be no view, its value in the order in memory that `old` has."""
        if strides.has_order(example(node), order := strides.order_of(old)):
            return node
        users, ordered, back = list(node.users), node, [*map(order.index, range(old.ndim))]
        for method, *args in (("permute", order), ("contiguous",), ("permute", back)):
            ordered = self._add(ordered.next, node, method, (ordered, *args), {})
        for user in users:
            user.replace_input_with(node, ordered)
        return ordered

    def evaluate(self, node: Node) -> Any:
        """Runs a node on its inputs' example values, and makes the result its own."""
        values = map_arg((node.args, node.kwargs), example)
        node.meta["example_value"] = value = _torch.graphs.run_fake(node, *values, self.mode)
        return value

    @functools.cached_property
    def mode(self) -> Any:
        return next(one.fake_mode for one in map(example, self.nodes) if hasattr(one, "fake_mode"))

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An exception undoes the edits. No node may be erased meanwhile."""
        before = {node: (node.args, node.kwargs, dict(node.meta)) for node in self._walk(self.module)}
        try:
            yield
        except Exception:
            new = [node for node in self._walk(self.module) if node not in before]
            for node in (*before, *new):
                node.args, node.kwargs, node.meta = before.get(node, ((), {}, {}))
            for node in new:
                node.graph.erase_node(node)
            raise

    def replace_each(self, rewrite: Callable[[Editor, Node], Node | None]) -> None:
        """Where `rewrite` returns a node, that takes the old one's place."""
        spent = []
        for node in self.in_their_modes():
            if (new := rewrite(self, node)) is not None:
                node.replace_all_uses_with(new)
                spent.append(node)
        self.finish(spent)

    def finish(self, spent: Iterable[Node] = ()) -> None:
        """Erases what nothing uses any more of the `spent` nodes, and of the inputs of checkpoints."""
        spent = set(spent)
        for node in reversed(list(self._walk(self.module))):
            if node.users:
                continue
            if node.op == "placeholder" and node.graph in self._calls and isinstance(example(node), Tensor):
                call, place = self._calls[node.graph], 1 + node.graph.find_nodes(op="placeholder").index(node)
                call.args = call.args[:place] + call.args[place + 1 :]
                node.graph.erase_node(node)
            elif node in spent and node.op.startswith("call"):
                node.graph.erase_node(node)
        for module in (self.module, *map(_body, self._calls.values())):
            module.recompile()

    def _add(self, following: Node, origin: Node, target: Any, args: Any, kwargs: Any) -> Node:
        graph = following.graph
        args, kwargs = map_arg((args, kwargs), lambda arg: self.within(graph, arg))
        with graph.inserting_before(following):
            node = graph.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
            )
        if origin.op != "placeholder":
            node.meta.update({key: origin.meta[key] for key in _ORIGIN if key in origin.meta})
        self.evaluate(node)
        return node

    def _walk(self, module: GraphModule) -> Iterator[Node]:
        for node in module.graph.nodes:
            if _torch.graphs.is_checkpoint(node):
                self._calls[_body(node).graph] = node
                yield from self._walk(_body(node))
            yield node


def _body(call: Node) -> GraphModule:
    return getattr(call.graph.owning_module, arguments(call)[0].target)
