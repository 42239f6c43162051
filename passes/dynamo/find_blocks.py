"""Says what a repeated block is, among a model's modules or among their calls in Dynamo's graph.

It goes by classes and the shapes of weights alone, so ranks with different batches find the same blocks.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.schedule.layout import Layout

# Each entry names one call of a module, and gives its class.
Stack = tuple[tuple[str, str], ...]


class BlockCandidate(NamedTuple):
    """Its `content` is a module, or the nodes of one call of it. It has that one's class and shapes of weights."""

    content: Any
    name: str
    shapes: tuple[tuple[int, ...], ...]
    children: list[BlockCandidate]

    @property
    def kind(self) -> object:
        return self.name, self.shapes

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes))


def _blocks_among(siblings: Iterable[BlockCandidate]) -> Iterator[BlockCandidate]:
    """The outermost modules with two matrices or more, of a class that has two alike side by side."""
    large = [one for one in siblings if sum(len(shape) > 1 for shape in one.shapes) > 1]
    counts = Counter(one.kind for one in large)
    repeated = {one.name for one in large if counts[one.kind] > 1}
    for outer in large:
        inner = list(_blocks_among(outer.children))
        # Of two equal towers, the layers are still the better blocks.
        usual, count = max(Counter(one.kind for one in inner).items(), key=lambda item: item[1], default=(None, 0))
        is_most = 4 * sum(one.numel for one in inner if one.kind == usual) >= 3 * outer.numel
        is_tower = is_most and count > max(counts[outer.kind], 2)
        yield from [outer] if outer.name in repeated and not is_tower else inner


def find_block_modules(model: nn.Module) -> list[nn.Module]:
    def children(parent: nn.Module) -> Iterator[BlockCandidate]:
        for child in parent.children():
            if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
                yield from children(child)
            else:
                shapes = tuple(one.shape for one in child.parameters())
                yield BlockCandidate(child, type(child).__name__, shapes, list(children(child)))

    return [block.content for block in _blocks_among(children(model))]


def find_blocks(module: GraphModule, weights: Mapping[Node, Layout]) -> list[BlockCandidate]:
    """In the order of their calls."""
    stacks: dict[Node, Stack] = {}
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            stacks[node] = _stack(module, node, stacks)

    def calls(nodes: Iterable[Node], depth: int) -> Iterator[BlockCandidate]:
        for entry, group in itertools.groupby(nodes, lambda node: stacks[node][depth : depth + 1]):
            if entry and (run := list(group)):
                read = {arg: weights[arg].shape for node in run for arg in node.all_input_nodes if arg in weights}
                yield BlockCandidate(run, entry[0][1], tuple(read.values()), list(calls(run, depth + 1)))

    return list(_blocks_among(calls(stacks, 0)))


def _stack(module: GraphModule, node: Node, known: dict[Node, Stack]) -> Stack:
    inputs = node.all_input_nodes
    if node.target is operator.getitem and isinstance(inputs[0].meta.get("example_value"), (tuple, list)):
        return known.get(inputs[0], ())
    if "nn_module_stack" not in node.meta and "stack_trace" not in node.meta:
        # Dynamo added it. An assertion belongs with what it follows, and a context around all that it spans.
        if node.target is _torch.graphs.exit_autocast:
            return _common([known.get(inputs[0], ()), known.get(node.prev, ())])
        before, following = known[next(reversed(known))] if known else (), node.next
        while following.op == "get_attr" or (not following.meta.get("stack_trace") and following.op != "output"):
            following = following.next
        return before if inputs else _common([before, _own_stack(following)])
    own = _own_stack(node)
    for body in (getattr(module, str(arg.target)) for arg in inputs if arg.op == "get_attr"):
        # A checkpointed block is one node in its caller, with the module's nodes in a subgraph.
        if isinstance(body, GraphModule) and (inner := [one for one in map(_own_stack, body.graph.nodes) if one]):
            # Dynamo notes no module if the checkpoint is given its `__call__`, as in diffusers.
            common = _common(inner)
            own = common if len(common) > len(own) else (*own, (node.name, "checkpointed block"))
    return own


def _common(stacks: Sequence[Stack]) -> Stack:
    return tuple(entries[0] for entries in itertools.takewhile(lambda entries: len(set(entries)) == 1, zip(*stacks)))


def _own_stack(node: Node) -> Stack:
    stack = node.meta.get("nn_module_stack", {}) if node.op.startswith("call") else {}
    return tuple((key, getattr(kind, "__name__", str(kind))) for key, (_, kind) in stack.items())
