"""The function that Dynamo calls with each graph, and what happens before it traces one."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.backend import split_calls
from yafsdp_compile.backend.auto_shard import check_inputs, find_modules, shard_if_needed, tracing_context
from yafsdp_compile.backend.compiled_unit import CompiledUnit
from yafsdp_compile.backend.lowering import Target, lower_plain
from yafsdp_compile.backend.options import Options, parse_options
from yafsdp_compile.backend.stages import compile_graph, start_graph
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.passes import padding_ops
from yafsdp_compile.passes.graphs import Logits, Unit
from yafsdp_compile.passes.markers import parameter_behind
from yafsdp_compile.progress import Progress
from yafsdp_compile.runtime import uncompiled
from yafsdp_compile.runtime.lazy_logits import lazy_logits
from yafsdp_compile.runtime.runtime import Runtime, runtime_of
from yafsdp_compile.schedule.memory import Holdings
from yafsdp_compile.sharding import device_mesh, optimizer_hooks, registry
from yafsdp_compile.sharding.buffer_uses import note_buffer_uses
from yafsdp_compile.sharding.holdings import live_holdings
from yafsdp_compile.sharding.parameter_access import like_parameter
from yafsdp_compile.sharding.refusals import refuse_wrappers
from yafsdp_compile.simulation.peak_planner import TooLittleMemory

# While Dynamo works on a frame for this backend: what shows its progress, if anything does.
_tracing: list[Progress | None] = []


def yafsdp(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    if not _tracing or not _torch.stack.compiled_calls():
        # Under DDP, torch puts a backend of its own around this one.
        refuse_wrappers(_torch.stack.module_calls())
        raise ShardingError(
            'Pass backend="yafsdp" to torch.compile itself. It must act before Dynamo traces the model, so no other '
            "backend can call it, and no stance can force it."
        )
    parsed = parse_options(options, mode)
    check_inputs(inputs)
    note_buffer_uses(module, inputs)
    compiler, returned = _Compiler(parsed), _returned_weights(module)
    records = {position: record for position, value in enumerate(inputs) if (record := _record(value))}
    device = next((record.groups.device for record in records.values()), torch.device("cpu"))
    context = split_calls.context_of(records.values(), find_modules()[0])
    graph = start_graph(module, inputs, {at: record.layout for at, record in records.items()}, device, parsed, context)
    around = split_calls.wrapper(graph, inputs) if context else lambda run, plan: run
    try:
        compiled, plan = compile_graph(graph, compiler)
    except TooLittleMemory as error:
        # Other ranks may have smaller batches, and would wait for this one.
        _runtime(graph.whole).coordinator.fail(str(error))
        raise
    if not compiler.units:
        if parsed.fits_peak and not device_mesh.has_other_ranks():
            warnings.warn("peak_memory has no effect in a single process, where nothing is sharded.", stacklevel=1)
        return around(compiled, plan)
    last, runtime, is_cut, logits = compiler.units[-1], compiler.units[0].runtime, bool(graph.steps), graph.logits
    last.graph_break = _torch.dry_runs.break_reason(module), _torch.dry_runs.break_place(module)
    last.notes, last.memory_plan = graph.notes, plan
    if plan is not None:
        runtime.coordinator.plans.add(plan)

    apart = graph.rows_apart

    def run(*args: Any) -> Any:
        if apart is not None:
            vars(args[apart]).setdefault(padding_ops.ROWS_APART, set()).add(id(last))
        with runtime.without_user_code() if is_cut else contextlib.nullcontext():
            outputs = compiled(*args)
        for place, position in returned.items():
            like_parameter(outputs[place], args[position])
        return _with_logits(outputs, args, logits) if logits else outputs

    return around(run, plan)


class _Compiler:
    def __init__(self, options: Options) -> None:
        self.options, self.units = options, list[CompiledUnit]()

    def target(self, unit: Unit) -> Target:
        groups = _runtime(unit).groups
        return Target(groups.topology, self.options.hardware or groups.hardware, _first_record(unit).model_numel)

    def holdings(self, unit: Unit) -> Holdings:
        self._show("planning memory")
        _torch.dynamo.allow_fallback()
        return split_calls.agreed(live_holdings(runtime := _runtime(unit)), runtime, unit.module)

    def compile(self, unit: Unit, share: float | None, label: str) -> Callable[..., Any]:
        if not unit.weights:
            return lower_plain(unit.module, unit.given, self.options) if self.options.inductor else unit.module.forward
        _torch.dynamo.allow_fallback()
        self._show(f"compiling {label or f'the part with {unit.weights[0].name}'}")
        self.units.append(CompiledUnit(unit, share, self.target(unit), self.options, _runtime(unit)))
        return self.units[-1].run

    def _show(self, what: str) -> None:
        for progress in filter(None, _tracing):
            progress.show(what, 1 - 1 / (len(self.units) + 1.5))


def _first_record(unit: Unit) -> Record:
    return cast(Record, _record(unit.given[next(iter(unit.sources or unit.layouts))]))


def _runtime(unit: Unit) -> Runtime:
    return runtime_of(_first_record(unit))


def _returned_weights(module: GraphModule) -> dict[int, int]:
    """For each output that is a weight, as at a graph break, the position of its parameter among the inputs."""
    inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args
    sources = enumerate(map(parameter_behind, _torch.tensors.tree_leaves(outputs)))
    return {place: inputs.index(source) for place, source in sources if source in inputs}


def _record(value: Any) -> Record | None:
    return registry.record_of(value) if isinstance(value, Tensor) else None


def _with_logits(outputs: Sequence[Any], args: Sequence[Any], deferred: Sequence[Logits]) -> list[Any]:
    outputs = list(outputs)
    for logits in deferred:
        records: Any = registry.records_of([args[position] for position in logits.sources])
        with torch.set_grad_enabled(logits.trains):
            outputs[logits.place] = lazy_logits(outputs[logits.place], records, logits.recipe, logits.dtype)
    return outputs


@contextlib.contextmanager
def _tracing_frame(
    variables: Mapping[str, Any], mode: str | None = None, options: Mapping[str, Any] | None = None, **_: Any
) -> Iterator[None]:
    """Wrong options fail here, and the model is sharded before Dynamo sees it."""
    shows_progress = parse_options(options, mode).progress and Progress.is_wanted()
    shard_if_needed()
    compiled = next((target for target, _ in reversed(_torch.stack.compiled_calls())), None)
    name = getattr(compiled, "__name__", None) or type(compiled).__name__
    showing = Progress(f"tracing {name}") if shows_progress else contextlib.nullcontext()
    with tracing_context(compiled, variables), _torch.dynamo.quick_tracing(), showing as progress:
        _tracing.append(progress)
        try:
            with _torch.tracing.noting_breaks(uncompiled.note_break):
                yield
        finally:
            _tracing.pop()


# `torch.compile` imports this module when it looks the backend up, even if it never calls it.
optimizer_hooks.install()
_torch.dynamo.around_tracing(yafsdp, _tracing_frame)
