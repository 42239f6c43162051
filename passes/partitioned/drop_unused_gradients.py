"""Finds what in a backward graph is idle when some outputs get no gradient, and takes it out.

    g = cross_entropy_backward(for_loss, ...)
    s = add(g, for_logits)                       ->       g = cross_entropy_backward(for_loss, ...)
    return mm(s, w)                                       return mm(g, w)

AOTAutograd would pass zeros. Those take memory and time, make NaN where a slope is infinite, and give weights a
gradient that plain autograd would not, so that momentum and decay move them.

A tangent is the gradient of one output. A set of them is a mask, with a bit for each.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import expert_ops, ops
from yafsdp_compile.passes.nodes import arguments, call, calls_of, is_number, is_zeros

aten = torch.ops.aten

# The lowest bit of a mask stands for whatever needs no tangent.
_ALWAYS = 1
_JOINS = (aten.add.Tensor, aten.sub.Tensor, aten.cat.default, aten.stack.default)
_FILLS = (aten.ones_like, aten.new_ones, aten.full_like, aten.new_full, aten.rand_like, aten.randn_like)
_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor")


@dataclass(frozen=True)
class Reach:
    """For each weight of a backward graph, and each of its outputs, a mask of the tangents that it depends on.

    `tangents` has the positions of each tangent among the inputs: several for a subclass, which is taken apart.
    The outputs that are `parts` of a subclass cannot be `None`.
    """

    tangents: list[list[int]]
    weights: dict[int, int]
    outputs: list[int]
    parts: list[int]

    @classmethod
    def of(cls, backward: Graph) -> Reach:
        tangents = list(_torch.autograd.tangent_inputs(backward).values())
        masks, weights = _masks(backward, tangents), dict[int, int]()
        for node in calls_of(backward, ops.reduce_grad):
            index = arguments(node)[2]
            weights[index] = weights.get(index, 0) | (masks[node] or _ALWAYS)
        outputs = [masks.get(output) or _ALWAYS for output in arguments(backward.output_node())[0]]
        return cls(tangents, weights, outputs, _torch.autograd.subclass_parts(backward))

    def idle_weights(self, missing: int) -> int:
        return sum(1 << index for index, mask in self.weights.items() if not mask & ~missing)

    def idle_outputs(self, missing: int, parts: bool = False) -> list[int]:
        idle = (place for place, mask in enumerate(self.outputs) if not mask & ~missing)
        return [place for place in idle if (place in self.parts) == parts]

    def idle_inputs(self, missing: int) -> list[int]:
        return sorted(place for bit, places in enumerate(self.tangents, 1) if missing >> bit & 1 for place in places)


def mask_of(flags: Sequence[bool]) -> int:
    return sum(flag << bit for bit, flag in enumerate(flags, 1))


def drop_unused_gradients(graph: Graph, reach: Reach, missing: int) -> None:
    """Removes the `missing` tangents from the inputs, and all that only they reach.

    It runs after the passes and keeps every collective and every write to the arena, so the program stays as it is.
    """
    if not missing:
        return
    masks, inputs = _masks(graph, reach.tangents, communicates=True), graph.find_nodes(op="placeholder")
    gone = [inputs[place] for place in reach.idle_inputs(missing)]
    idle = {node for node, mask in masks.items() if mask and not mask & ~missing and _is_gradient(node)}
    idle = {node for node in idle if node.op == "placeholder" or not node.is_impure()}.union(gone)
    sizes = _torch.graphs.SizeNodes(graph)
    for node in list(graph.nodes):
        if node not in idle and not idle.isdisjoint(node.all_input_nodes):
            with graph.inserting_before(node):
                if (other := _simplify(node, idle, masks, sizes, reach.idle_outputs(missing))) is not None:
                    node.replace_all_uses_with(other)
                    graph.erase_node(node)
                    continue
        if node not in idle:
            sizes.note(node)
    graph.eliminate_dead_code()
    for node in gone:
        graph.erase_node(node)


def _simplify(node: Node, idle: set[Node], masks: dict[Node, int], sizes: Any, idle_outputs: list[int]) -> Any:
    """Gives a node zeros for its idle inputs, or returns what takes its place."""
    graph, value = node.graph, cast(Any, node.meta.get("val"))

    def zeros(like: Tensor, shape: Sequence[Any]) -> Node:
        return call(graph, aten.full.default, [*map(sizes.get, shape)], 0, dtype=like.dtype, device=like.device)

    def stand_in(arg: Node) -> Node:
        if arg not in idle:
            return arg
        like = arg.meta["val"]
        if node.target in ops.GRADIENT_WRITES:
            return call(graph, aten.expand.default, zeros(like, ()), [*map(sizes.get, like.shape)])
        # Views further on rely on the order of the strides.
        order = _torch.graphs.outermost_first(like)
        inverse = sorted(range(like.ndim), key=order.__getitem__)
        return call(graph, aten.permute.default, zeros(like, [like.shape[dim] for dim in order]), inverse)

    if isinstance(value, (int, torch.SymInt)) and sizes.knows(value):
        return sizes.get(value)
    if node.target is aten.add.Tensor and not node.kwargs:
        other = next((arg for arg in node.all_input_nodes if arg not in idle and masks.get(arg)), None)
        if other and other.meta["val"].dtype == value.dtype and _torch.graphs.lie_alike(other.meta["val"], value):
            return other
    if node.target is expert_ops.exchange_wait:
        node.update_arg(1, arguments(arguments(node)[0])[0])
        return None
    if node.target is ops.write_matmul:
        *places, a, b, transposed = arguments(node)
        a, b = a.meta["val"], b.meta["val"]
        node.args = (*places, zeros(a, (a.shape[0], 1)), zeros(b, (1, b.shape[1])), transposed)
        return None
    if node.op == "output":
        results = enumerate(arguments(node)[0])
        node.args = (tuple(None if one in idle and place in idle_outputs else one for place, one in results),)
    node.args, node.kwargs = torch.fx.node.map_arg((node.args, node.kwargs), stand_in)  # type: ignore[assignment,misc]
    return None


def _masks(graph: Graph, tangents: list[list[int]], communicates: bool = False) -> dict[Node, int]:
    """If it `communicates`, what follows a collective is never idle, since other ranks may wait for it."""
    inputs = graph.find_nodes(op="placeholder")
    masks = {inputs[place]: 1 << bit for bit, places in enumerate(tangents, 1) for place in places}
    for node in graph.nodes:
        mask = functools.reduce(operator.or_, (masks[arg] for arg in node.all_input_nodes), masks.get(node, 0))
        if is_number(node) or getattr(node.target, "overloadpacket", None) in _FILLS:
            mask = 0
        elif mask and (_adds_its_own(node, masks) or (communicates and _is_collective(node))):
            mask |= _ALWAYS
        masks[node] = mask
    return masks


def _adds_its_own(node: Node, masks: dict[Node, int]) -> bool:
    """Autograd's formulas are linear. But a custom function may add a gradient of its own, as for an auxiliary loss."""
    sources = node.all_input_nodes
    if node.target in _JOINS and not all(masks[arg] or is_zeros(arg) for arg in sources):
        return True
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or not all(masks[arg] for arg in sources):
        return False
    with _torch.dynamo.real_tensors():
        args, kwargs = torch.fx.node.map_arg(
            (node.args, {key: one for key, one in node.kwargs.items() if key not in ("memory_format", "device")}),
            lambda arg: torch.zeros((), dtype=_probed_as(arg.meta["val"].dtype), device="cpu"),
        )  # type: ignore[misc]
        try:
            return any(abs(one.item()) > 0 for one in _torch.tensors.tree_leaves(node.target(*args, **kwargs)))  # type: ignore[operator]
        except RuntimeError:
            return False


def _probed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def _is_collective(node: Node) -> bool:
    moves = *expert_ops.MOVES, expert_ops.exchange_wait
    return node.target in moves or getattr(node.target, "namespace", None) in _COLLECTIVES


def _is_gradient(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and (value.is_floating_point() or value.is_complex())
