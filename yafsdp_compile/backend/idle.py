"""Gives no gradient where plain autograd would give none.

A compiled backward takes zeros for the outputs that the loss does not use. Weights behind those would get zeros too,
and momentum and decay would move them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.nodes import arguments

# In a mask of tangents, the lowest bit stands for whatever needs none.
_ALWAYS = 1


@dataclass(frozen=True)
class Reach:
    """For each weight of a backward graph, and each of its outputs, a mask of the tangents that it depends on."""

    tangents: int
    weights: dict[int, int]
    outputs: list[int]

    @classmethod
    def of(cls, backward: Graph) -> Reach:
        masks, weights, tangents = dict[Node, int](), dict[int, int](), 0
        for node in backward.nodes:
            inputs = [masks[arg] for arg in node.all_input_nodes]
            if node.op == "placeholder" and node.name.startswith("tangents"):
                tangents += 1
                inputs = [1 << tangents]
            elif node.target is torch.ops.aten.add.Tensor and any(inputs) and not all(inputs):
                # A custom function may return a gradient of its own, as for an auxiliary loss.
                inputs.append(_ALWAYS)
            masks[node] = functools.reduce(operator.or_, inputs, 0)
            if node.target is ops.reduce_grad:
                index = arguments(node)[2]
                weights[index] = weights.get(index, 0) | (masks[node] or _ALWAYS)
        outputs = _torch.tensors.tree_leaves(backward.output_node().args)
        return cls(tangents, weights, [masks.get(output) or _ALWAYS for output in outputs])


class IdleGradients:
    def __init__(self) -> None:
        self.reach = Reach(0, {}, [])
        self._positions: list[int] | None = None
        self._is_flat = False
        self._dead = 0

    def watch(self, outputs: Sequence[Any], first: int) -> Any:
        """Returns the node of the call that made `outputs`, if it has one. Its number is from `first` on."""
        if not self.reach.tangents or (node := _torch.autograd.compiled_node(outputs, first)) is None:
            return None
        if self._positions is None:
            self._positions = _torch.autograd.tangent_positions(node)
            self._is_flat = len(self._positions) == self.reach.tangents and not _torch.autograd.has_subclasses(node)
        node.register_prehook(self._note)
        return node

    def take(self) -> tuple[int, Sequence[int]]:
        """For the backward that is about to run: the mask of its idle weights, and the positions of idle outputs."""
        dead, self._dead = self._dead, 0
        if not dead:
            return 0, ()
        weights = sum(1 << index for index, mask in self.reach.weights.items() if not mask & ~dead)
        return weights, [place for place, mask in enumerate(self.reach.outputs) if self._is_flat and not mask & ~dead]

    def around(self, backward: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """For a backward graph that has no weights."""

        def run(args: list[Any]) -> Any:
            _, idle = self.take()
            return without(backward(args), idle)

        return run

    @_torch.dynamo.never_traced
    def _note(self, gradients: Sequence[Tensor | None]) -> None:
        self._dead, missing = 0, [gradients[position] is None for position in self._positions or ()]
        if True in missing:
            flags = missing if self._is_flat else [all(missing)] * self.reach.tangents
            self._dead = sum(flag << bit for bit, flag in enumerate(flags, 1))


def without(outputs: Sequence[Any], idle: Sequence[int]) -> Sequence[Any]:
    return [None if place in idle else output for place, output in enumerate(outputs)]
