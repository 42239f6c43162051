"""Runs graphs in one process, at any stage of the pipeline, to compare their numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments
from yafsdp_compile.passes.ops import part_of
from yafsdp_compile.report.graph_text import weight_names
from yafsdp_compile.schedule.layout import Layout

# As any floating dtype, bytes of this value are NaN.
_POISON = 0xFF


def assert_equivalent(before: Graphs, after: Graphs, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Asserts that both give the same outputs and gradients on the same random inputs and weights.

    Integer inputs are 0 or 1. Arena memory that holds nothing yet is NaN. The tolerances are those of
    `torch.testing.assert_close`.
    """
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        weights = [_random_weight(weight).to(before.device) for weight in before.weights]
        inputs = {node.name: _input(node) for module in before.modules.values() for node in _inputs(module)}
        saved = saved_positions(before)
        results = []
        for graphs in (before, after):
            torch.default_generator.manual_seed(1)
            results.append(evaluate(graphs, weights, inputs, saved))
    expected, actual = results
    if broken := [name for name, value in expected.items() if value.isnan().any()]:
        raise AssertionError(f"The first graphs give NaN for {broken[0]} on random inputs, so nothing can be compared.")
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


def saved_positions(graphs: Graphs) -> dict[str, int]:
    """For each input of backward that forward saves, its position among forward's outputs."""
    outputs = arguments(graphs.forward.graph.output_node())[0]
    return {node.name: position for position, node in enumerate(outputs) if isinstance(node, Node)}


def evaluate(
    graphs: Graphs, weights: Sequence[Tensor], inputs: Mapping[str, Any], saved: Mapping[str, int]
) -> dict[str, Tensor]:
    """Every output and gradient, under a name that an error can show. `inputs` go by the names of placeholders."""
    results: dict[str, Any] = {}
    known = {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}
    for direction, module in graphs.modules.items():
        machine = _Machine(module, graphs, weights)
        with torch.no_grad():
            outputs = machine.run(*(known[node.name] for node in _inputs(module)), *machine.arena)
        if direction == "forward":
            known.update({name: outputs[position] for name, position in saved.items()})
        results.update({f"output {position} of {direction}": value for position, value in enumerate(outputs)})
        for bucket in list(machine.reducing):
            machine.reduce_wait(bucket)
        results.update({f"gradient of {weight_names(graphs)[i]}": value for i, value in machine.gradients.items()})
    return {name: value for name, value in results.items() if isinstance(value, Tensor)}


def _inputs(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.find_nodes(op="placeholder") if not node.meta.get("yafsdp_arena")]


def _input(node: Node) -> Any:
    value = node.meta["val"]
    if not isinstance(value, Tensor):
        return _torch.dry_runs.size_hint(value)
    sizes, strides = (list(map(_torch.dry_runs.size_hint, part)) for part in (value.shape, value.stride()))
    numel = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides))
    return _random([numel], value.dtype).to(value.device).as_strided(sizes, strides)


def _random_weight(layout: Layout) -> Tensor:
    if layout.encoded or not layout.dtype.is_floating_point:
        return _random([layout.nbytes], torch.uint8) if layout.encoded else _random(layout.shape, layout.dtype)
    return _random(layout.shape, layout.dtype) / math.sqrt(max(1, math.prod(layout.shape[1:])))


def _random(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(2, shape).to(dtype)


class _Machine(Interpreter):
    """Gives our operators their meaning, apart from the runtime. Each collective takes effect at its wait."""

    def __init__(self, module: GraphModule, graphs: Graphs, weights: Sequence[Tensor]) -> None:
        super().__init__(module)
        self.weights, self.values = graphs.weights, weights
        views = [n.meta["val"] for n in module.graph.find_nodes(op="placeholder") if n.meta.get("yafsdp_arena")]
        nbytes = max((view.nbytes for view in views), default=0)
        self.memory = torch.full((nbytes,), _POISON, dtype=torch.uint8, device=graphs.device)
        self.arena = [self.memory.view(view.dtype) for view in views]
        self.gathering: dict[int, list[tuple[int, int]]] = {}
        self.reducing: dict[int, list[tuple[int, int]]] = {}
        self.gradients: dict[int, Tensor] = {}
        # These have no place in the arena.
        self.tables: dict[tuple[int, torch.dtype], Tensor] = {}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "namespace", None) != ops.library.ns:
            return super().call_function(target, args, kwargs)
        method = getattr(self, target.__name__.removesuffix(".default"))
        return method(*args[1:]) if target in ops.ARENA_OPS else method(*args)

    def unshard(
        self, token: Tensor, anchor: Tensor, weight: int, shape: list[int], dtype: torch.dtype, *offset: int
    ) -> Tensor:
        value = self.values[weight]
        return part_of(value, shape, dtype, *offset) if offset else value.to(dtype)

    def reduce_grad(self, token: Tensor, gradient: Tensor, weight: int) -> Tensor:
        self.gradients[weight] = gradient.to(self.weights[weight].gradient_dtype)
        return gradient.new_zeros((), dtype=torch.float32)

    def copy_out(self, weight: Tensor) -> Tensor:
        return weight.clone(memory_format=torch.contiguous_format)

    def gather_start(self, bucket: int, weights: list[int], offsets: list[int], kept: bool) -> None:
        self.gathering[bucket] = list(zip(weights, offsets))
        for weight, offset in self.gathering[bucket]:
            self.memory[offset : offset + self.weights[weight].nbytes] = _POISON

    def gather_wait(self, bucket: int) -> None:
        for weight, offset in self.gathering.pop(bucket):
            found, value = self.weights[weight], self.values[weight]
            place = self.memory[offset:][: found.nbytes] if found.encoded else self._view(weight, offset, found.dtype)
            place.copy_(value)

    def look_up(self, weight: int, indices: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        return self.values[weight][indices].to(dtype)

    def write_gradients(self, weights: list[int], offsets: list[int], gradients: list[Tensor]) -> None:
        for weight, offset, gradient in zip(weights, offsets, gradients):
            self._view(weight, offset, self.weights[weight].gradient_dtype).copy_(gradient)

    def write_matmul(self, weights: list[int], offsets: list[int], a: Tensor, b: Tensor, transposed: bool) -> None:
        product = (a @ b).t() if transposed else a @ b
        self.write_gradients(weights, offsets, [product.reshape(self.weights[weights[0]].shape)])

    def write_rows(
        self, weights: list[int], offsets: list[int], indices: Tensor, rows: Tensor, add: bool = False
    ) -> None:
        slot = self._view(weights[0], offsets[0], self.weights[weights[0]].gradient_dtype)
        earlier = (slot if add else torch.zeros_like(slot)).to(rows.dtype)
        slot.copy_(earlier.index_put((indices,), rows, accumulate=True))

    def reduce_start(self, bucket: int, weights: list[int], offsets: list[int]) -> None:
        self.reducing[bucket] = list(zip(weights, offsets))

    def reduce_wait(self, bucket: int) -> None:
        for weight, offset in self.reducing.pop(bucket):
            self.gradients[weight] = self._view(weight, offset, self.weights[weight].gradient_dtype).clone()

    def reduce_defer(self, bucket: int) -> None:
        """The reduce ends with the graph."""

    def _view(self, weight: int, offset: int, dtype: torch.dtype) -> Tensor:
        found = self.weights[weight]
        if found.looked_up:
            return self.tables.setdefault((weight, dtype), self.memory.new_empty(found.shape, dtype=dtype))
        return found.in_pieces(self.memory[offset : offset + found.numel * dtype.itemsize].view(dtype))
