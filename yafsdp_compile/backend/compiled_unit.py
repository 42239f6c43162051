"""Connects a compiled graph to the parameters of each call."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile._torch.caches import Boxed
from yafsdp_compile.agreement.bindings import Bound
from yafsdp_compile.backend.caching import Interface
from yafsdp_compile.backend.lowering import Target, lower
from yafsdp_compile.backend.options import Options
from yafsdp_compile.collectives.embedding_rows import UNKNOWN_ROWS
from yafsdp_compile.errors import ShardingError, no_storage_message
from yafsdp_compile.kernels import attention, loss  # noqa: F401  (importing registers their kernels)
from yafsdp_compile.names import listing
from yafsdp_compile.parameters.changes import refuse_changed, versions
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.passes.graphs import AnyGraph, Graphs, Unit
from yafsdp_compile.passes.nodes import example
from yafsdp_compile.runtime import operators  # noqa: F401
from yafsdp_compile.runtime.anchor import make_anchor
from yafsdp_compile.runtime.player import Player
from yafsdp_compile.runtime.runtime import Runtime, runtime_of
from yafsdp_compile.schedule.memory import MemoryPlan
from yafsdp_compile.sharding import registry

# Every one that Dynamo still holds, for reports.
compiled_units: weakref.WeakSet[CompiledUnit] = weakref.WeakSet()
# Each hears of every forward call: the unit, its parameters and its arguments.
listeners: list[Callable[[CompiledUnit, tuple[Record, ...], Sequence[Any]], None]] = []
_clock = itertools.count()


class CompiledUnit:
    """A binding is one tuple of parameters that the graph has run on. Equal blocks each have their own.

    Autograd saves a call's token, which is how backward learns its binding.
    """

    def __init__(self, unit: Unit, share: float | None, target: Target, options: Options, runtime: Runtime) -> None:
        self.unit = source = unit.copy().without_inputs()
        self.options, self.settings, self.runtime = options, options.settings(runtime.groups.hardware), runtime
        # The graphs before the first pass and after the last, and when each binding last ran.
        self._graphs: dict[str, Graphs] = {}
        self.last_run: dict[int, int] = {}
        # The reason and the place of the graph break that ends this graph, if one does, and more for reports.
        self.graph_break, self.notes = ("", ""), list[str]()
        self.memory_plan: MemoryPlan | None = None
        self.bindings: list[tuple[Record, ...]] = []
        self._numbers: dict[tuple[Record | None, ...], int] = {}
        self._bounds: dict[tuple[int, bool], Bound] = {}
        # The bindings with tensors that only stand in for parameters, and so would not last until backward.
        self._borrowed: set[int] = set()
        tracing, modes = _torch.dynamo.later_tracing(), _torch.autograd.current_modes(unit.device)
        examples = [example(node) for node in unit.module.graph.find_nodes(op="placeholder")]

        def trace_again() -> None:
            with tracing(), modes():
                again = replace(source, inputs=list(map(_torch.graphs.new_example, examples)))
                lower(again, share, target, options, lambda _, code: code, self._observe, dry=True)

        self._compiled = lower(unit, share, target, options, self._connect, self._observe)
        self._trace_again = None if self._graphs else trace_again
        compiled_units.add(self)

    def graphs(self) -> tuple[Graphs, Graphs]:
        """As traced, and as rewritten. The cache holds neither, so after a hit they are made when they are wanted."""
        if not self._graphs and self._trace_again is not None:
            self._trace_again()
        return self._graphs["traced"], self._graphs["final"]

    def run(self, *args: Any) -> Any:
        parameters = [args[position] for position in self.unit.sources]
        found = registry.records_of(parameters)
        number = self._numbers[found] if found in self._numbers else self._bind(parameters)
        records = self.bindings[number]
        self.last_run[number] = next(_clock)
        for listener in listeners:
            listener(self, records, args)
        trained = [records[index] for index in self.unit.trained]
        deferring = {record.deferring for record in trained} == {True}
        token = torch.tensor([number, deferring, *versions(records)], device="cpu")
        anchor = (
            make_anchor(trained, True) if trained else torch.empty((), dtype=torch.float32, device=self.unit.device)
        )
        first = _torch.autograd.next_node_number()
        outputs = self._compiled(token, anchor, *[args[position] for position in self.unit.kept])
        if number in self._borrowed and (node := _torch.autograd.compiled_node(outputs, first)) is not None:
            node.metadata["parameters"] = parameters
        for place, index in self.unit.escapes.items():
            runtime_of(records[index]).changes.watch(records[index].name, outputs[place])
        return outputs

    def _bind(self, parameters: Sequence[Tensor]) -> int:
        if (found := tuple(map(registry.record_of, parameters))) not in self._numbers:
            self._forget_deleted()
            records = tuple(record for record in found if record is not None)
            if len(records) < len(found) or len({runtime_of(record) for record in records}) > 1:
                raise ShardingError(
                    "One compiled graph reads parameters that are sharded over different meshes, or not by "
                    "yafsdp_compile. Shard them over one mesh, or compile the models separately."
                )
            if tuple(record.layout for record in records) != self.unit.weights:
                raise ShardingError(
                    f"{listing(record.name for record in records)} are sharded with other settings than the equal "
                    f"model that this graph was compiled for. Call torch.compiler.reset() between the two."
                )
            if meta := [record.name for record in records if record.live.is_meta]:
                raise ShardingError(no_storage_message(meta[0]))
            self._numbers[found] = len(self.bindings)
            if not all(isinstance(parameter, nn.Parameter) for parameter in parameters):
                self._borrowed.add(len(self.bindings))
            self.bindings.append(records)
        return self._numbers[found]

    def _forget_deleted(self) -> None:
        """Keeps only a name, for the error if a backward still comes."""
        for found, number in list(self._numbers.items()):
            if gone := [record for record in self.bindings[number] if record.reference() is None]:
                self.bindings[number] = (gone[0],)
                self._borrowed.discard(number)
                del self._numbers[found], self.last_run[number]
                for is_backward in (False, True):
                    self._bounds.pop((number, is_backward), None)

    def _observe(self, name: str, graphs: AnyGraph) -> None:
        if isinstance(graphs, Graphs):
            self._graphs[name] = graphs.copy() if name == "traced" else graphs

    def _connect(self, interface: Interface, compiled: Boxed) -> Boxed:
        program, token_position, dtypes, trains = interface.program, interface.token, interface.dtypes, interface.trains
        is_backward = interface.reach is not None
        if not program.starts or token_position is None:
            return lambda args: compiled(args)
        gathered = program.members("gather_start")
        bounds = self._bounds

        def run(args: list[Any]) -> Any:
            def body(player: Player) -> Any:
                arena, base = player.arena, player.executor.call_plan.base
                windows = [arena.window(base, program.weight_bytes, dtype) for dtype in dtypes]
                args.extend(windows)
                outputs = compiled(args)
                if is_new:
                    _check_outputs(outputs, windows)
                return outputs

            number, deferring, *saved = args[token_position].tolist()
            records, is_new = self.bindings[number], (number, is_backward) not in bounds
            runtime = runtime_of(records[0])
            if is_backward:
                refuse_changed(records, saved, range(len(records)) if len(records) < len(saved) else gathered)
            bound = runtime.bindings.bind(program, records, self.settings) if is_new else bounds[number, is_backward]
            rows = program.rows.of(args) if program.rows else UNKNOWN_ROWS * program.has_tables
            outputs = runtime.run(bound, body, bool(deferring), trains, interface.idle, rows)
            bounds[number, is_backward] = bound
            return outputs

        return run


def _check_outputs(outputs: Sequence[Any], windows: Sequence[Tensor]) -> None:
    """The verifier has checked the graph. This checks what Inductor and custom operators made of it."""
    tensors = (output for output in outputs if isinstance(output, Tensor) and _torch.tensors.has_storage(output))
    if {*map(_torch.tensors.storage_id, tensors)} & {*map(_torch.tensors.storage_id, windows)}:
        raise ShardingError(
            "An operator returned a view of a weight without declaring it, and that memory will be reused. "
            "Make custom operators return new tensors."
        )
