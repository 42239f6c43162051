"""Connects a compiled graph to the parameters of each call."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.backend.capture import TOKEN_HEADER, Captured
from yafsdp_compile.backend.lowering import Boxed
from yafsdp_compile.backend.options import Options
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.runtime import kernels  # noqa: F401  (importing registers them)
from yafsdp_compile.runtime.gradients import make_anchor
from yafsdp_compile.runtime.program import Bound, Program
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.reads import no_storage_message

# Every region that Dynamo still holds, for reports.
regions: weakref.WeakSet[Region] = weakref.WeakSet()
_clock = itertools.count()


class Region:
    """A binding is one tuple of parameters that the graph has run on. Equal blocks each have their own.

    Autograd saves a call's token, which is how backward learns its binding.
    """

    def __init__(self, captured: Captured, options: Options) -> None:
        self.sources, self.kept, self.trained = captured.sources, captured.kept, captured.trained
        self.escapes, self.weights, self.device = captured.escapes, captured.weights, captured.device
        self.options = options
        # The graphs before the first pass and after the last, and when each binding last ran.
        self.traced: Graphs | None = None
        self.rewritten: Graphs | None = None
        self.last_run: dict[int, int] = {}
        # The reason and the place of the graph break that ends this graph, if one does.
        self.graph_break = "", ""
        regions.add(self)
        self.bindings: list[tuple[Record, ...]] = []
        self._numbers: dict[tuple[Record | None, ...], int] = {}

    def run(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        number = self._bind(tuple(registry.record_of(args[position]) for position in self.sources))
        records = self.bindings[number]
        self.last_run[number] = next(_clock)
        trained = [records[index] for index in self.trained]
        deferring = bool(trained) and all(record.deferring for record in trained)
        versions = (_torch.tensors.version(record.live) for record in records)
        token = torch.tensor([number, deferring, *versions], device="cpu")
        anchor = make_anchor(trained) if trained else torch.zeros((), dtype=torch.float32, device=self.device)
        outputs = compiled(token, anchor, *(args[position] for position in self.kept))
        for place, index in self.escapes.items():
            records[index].runtime.lost_writes.watch(records[index].name, outputs[place])
        return outputs

    def _bind(self, found: tuple[Record | None, ...]) -> int:
        if found not in self._numbers:
            records = tuple(record for record in found if record is not None)
            if len(records) < len(found) or len({record.runtime for record in records}) > 1:
                raise ShardingError(
                    "One compiled graph reads parameters that are sharded over different meshes, or not by "
                    "yafsdp_compile. Shard them over one mesh, or compile the models separately."
                )
            if tuple(record.weight for record in records) != self.weights:
                raise ShardingError(
                    f"{listing(record.name for record in records)} are sharded with other settings than the equal "
                    f"model that this graph was compiled for. Call torch.compiler.reset() between the two."
                )
            if meta := [record.name for record in records if record.live.is_meta]:
                raise ShardingError(no_storage_message(meta[0]))
            self._numbers[found] = len(self.bindings)
            self.bindings.append(records)
        return self._numbers[found]

    def observe(self, name: str, graphs: Graphs) -> None:
        if name == "traced":
            self.traced = graphs.copy()

    def finish(self, graphs: Graphs, is_backward: bool, generate: Callable[[], Boxed]) -> Boxed:
        self.rewritten = graphs
        graph = graphs.modules["backward" if is_backward else "forward"].graph
        program = Program.of(graph, graphs.weights, is_backward, self.options.settings)
        compiled = generate()
        if not program.steps:
            return lambda args: compiled(args)
        inputs = graph.find_nodes(op="placeholder")
        token_position = next(i for i, node in enumerate(inputs) if node.meta.get("yafsdp_token"))
        dtypes = [node.meta["val"].dtype for node in inputs if node.meta.get("yafsdp_arena")]
        gathered = program.members("gather_start")
        bounds: dict[int, Bound] = {}

        def run(args: list[Any]) -> Any:
            token: list[int] = args[token_position].tolist()
            number, deferring = token[:TOKEN_HEADER]
            records = self.bindings[number]
            if is_backward:
                _check_versions([(records[index], token[TOKEN_HEADER + index]) for index in gathered])
            if number not in bounds:
                bounds[number] = Bound(program, records)
            with records[0].runtime.call(bounds[number], bool(deferring)) as call, torch.no_grad():
                args.extend(call.arena.view(0, program.arena_bytes, dtype, (-1,)) for dtype in dtypes)
                outputs = compiled(args)
                if call.bound.runs == 0:
                    _check_outputs(outputs, call.arena.memory)
                call.bound.runs += 1
                return outputs

        return run


def _check_versions(saved: list[tuple[Record, int]]) -> None:
    if changed := [record.name for record, version in saved if _torch.tensors.version(record.live) != version]:
        raise ShardingError(
            f"{listing(changed)} changed between a forward and its backward, which needs the old values. Finish "
            f"every backward before the optimizer steps."
        )


def _check_outputs(outputs: Sequence[Any], arena: Tensor) -> None:
    """The verifier has checked the graph. This checks what Inductor and custom operators made of it."""
    tensors = (output for output in outputs if isinstance(output, Tensor) and _torch.tensors.has_storage(output))
    if any(_torch.tensors.storage_id(tensor) == _torch.tensors.storage_id(arena) for tensor in tensors):
        raise ShardingError(
            "An operator returned a view of a weight without declaring it, and that memory will be reused. "
            "Make custom operators return new tensors."
        )
