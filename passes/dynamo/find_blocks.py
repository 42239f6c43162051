"""Finds the repeated blocks in Dynamo's graph, from the modules that its nodes were traced in.

It goes by classes and the shapes of weights alone, so ranks with different batches find the same blocks.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.schedule.layout import Layout

# Each entry names one call of a module, and gives its class.
Stack = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class BlockCall:
    """One call of a module."""

    name: str
    nodes: tuple[Node, ...]
    weights: tuple[Layout, ...]

    @property
    def kind(self) -> object:
        return self.name, tuple(weight.shape for weight in self.weights)

    @property
    def numel(self) -> int:
        return sum(weight.numel for weight in self.weights)


def find_blocks(module: GraphModule, weights: Mapping[Node, Layout]) -> list[BlockCall]:
    """The outermost modules with two matrices or more that have a like beside them, in the order of their calls."""
    stacks: dict[Node, Stack] = {}
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            stacks[node] = _stack(module, node, stacks)
    return list(_among(list(stacks), 0, stacks, weights))


def _among(
    nodes: Sequence[Node], depth: int, stacks: Mapping[Node, Stack], weights: Mapping[Node, Layout]
) -> Iterator[BlockCall]:
    calls = []
    for entry, group in itertools.groupby(nodes, lambda node: stacks[node][depth : depth + 1]):
        run = tuple(group)
        read = dict.fromkeys(arg for node in run for arg in node.all_input_nodes if arg in weights)
        if entry and sum(len(weights[arg].shape) > 1 for arg in read) > 1:
            calls.append(BlockCall(entry[0][1], run, tuple(weights[arg] for arg in read)))
    counts = Counter(call.kind for call in calls)
    for call in calls:
        repeats = counts[call.kind]
        inner = list(_among(call.nodes, depth + 1, stacks, weights))
        # Of two equal towers, the layers are still the better blocks.
        usual, count = max(Counter(one.kind for one in inner).items(), key=lambda item: item[1], default=(None, 0))
        is_tower = (
            count > max(repeats, 2) and 4 * sum(one.numel for one in inner if one.kind == usual) >= 3 * call.numel
        )
        if is_tower or (
            repeats == 1 and not any(other.name == call.name and counts[other.kind] > 1 for other in calls)
        ):
            yield from inner
        else:
            yield call


def _stack(module: GraphModule, node: Node, known: Mapping[Node, Stack]) -> Stack:
    inputs = node.all_input_nodes
    if node.target is operator.getitem and isinstance(inputs[0].meta.get("example_value"), (tuple, list)):
        return known.get(inputs[0], ())
    if "nn_module_stack" not in node.meta and "stack_trace" not in node.meta:
        # Dynamo added it. An assertion belongs with what it follows, and a context around all that it spans.
        if node.target is _torch.graphs.exit_autocast:
            return _common([known.get(inputs[0], ()), known.get(node.prev, ())])
        following = node.next
        while not following.meta.get("stack_trace") and following.op.startswith("call"):
            following = following.next
        return known.get(node.prev, ()) if inputs else _common([known.get(node.prev, ()), _own_stack(following)])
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
