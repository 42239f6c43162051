"""The function that Dynamo calls with each graph, and what happens before it traces one."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.backend.buffer_uses import note_buffer_uses
from yafsdp_compile.backend.capture import capture
from yafsdp_compile.backend.fitting import Surroundings, TooLittleMemory
from yafsdp_compile.backend.heads import Logits
from yafsdp_compile.backend.holdings import live_holdings
from yafsdp_compile.backend.lowering import Target, Way, lower_plain
from yafsdp_compile.backend.one_liner import check_inputs, shard_if_needed, tracing_context
from yafsdp_compile.backend.options import Options, parse_options
from yafsdp_compile.backend.progress import Progress
from yafsdp_compile.backend.region import Region
from yafsdp_compile.backend.sharing import compile_sharing
from yafsdp_compile.runtime.logits import lazy_logits
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.sharding import registry, safety_net, world
from yafsdp_compile.sharding.reads import parameter_behind, with_grad

# What lasts while Dynamo works on one frame.
_tracing = contextlib.ExitStack()
_progress: list[Progress] = []


def yafsdp(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    parsed = parse_options(options, mode)
    if shard_if_needed():
        # Another backend has called this one, so we did not know before the tracing that the graph would be ours.
        _torch.dynamo.restart_tracing()
    check_inputs(inputs)
    note_buffer_uses(module, inputs)
    compiler, returned = _Compiler(parsed), _returned_weights(module)
    try:
        compiled = compile_sharing(module, inputs, compiler)
    except TooLittleMemory as error:
        # Other ranks may have smaller batches, and would wait for this one.
        next(filter(None, map(_record, inputs))).runtime.conductor.fail(str(error))
        raise
    if not compiler.regions:
        if parsed.peak_memory is not None and not world.has_other_ranks():
            warnings.warn("peak_memory has no effect in a single process, where nothing is sharded.", stacklevel=1)
        return compiled.run
    last, runtime = compiler.regions[-1], compiler.regions[0].runtime
    last.graph_break = _torch.dry_runs.break_reason(module), _torch.dry_runs.break_place(module)
    last.notes, last.memory_plan = compiled.notes, compiled.plan
    if compiled.plan is not None:
        runtime.conductor.plans.add(compiled.plan)

    def run(*args: Any) -> Any:
        with runtime.without_interludes() if compiled.is_cut else contextlib.nullcontext():
            outputs = compiled.run(*args)
        for place, position in returned.items():
            with_grad(outputs[place], args[position])
        return _with_logits(outputs, args, compiled.logits) if compiled.logits else outputs

    return run


class _Compiler:
    def __init__(self, options: Options) -> None:
        self.options, self.regions = options, list[Region]()

    def describe(self, value: Any) -> Layout | None:
        return record.layout if (record := _record(value)) else None

    def surroundings(self, parameter: Any) -> Surroundings:
        self._show("planning memory")
        _torch.dynamo.allow_fallback()
        record = _record(parameter)
        assert record is not None
        return Surroundings(self._target(record), live_holdings(record.runtime), record.runtime.groups.device)

    def compile(self, module: GraphModule, inputs: list[Any], way: Way, label: str) -> Callable[..., Any]:
        options, captured = self.options, capture(module, inputs, self.describe)
        if captured is None:
            return lower_plain(module, inputs, options) if options.inductor else module.forward
        first = _record(inputs[captured.sources[0]])
        assert first is not None
        _torch.dynamo.allow_fallback()
        self._show(f"compiling {label or f'the part with {first.name}'}")
        self.regions.append(Region(captured, options, options.settings(first.runtime.groups.hardware), first.runtime))
        self.regions[-1].compile(module, captured, self._target(first), way)
        return self.regions[-1].run

    def _target(self, record: Record) -> Target:
        groups = record.runtime.groups
        return Target(groups.topology, self.options.hardware or groups.hardware, record.model_numel)

    def _show(self, what: str) -> None:
        for progress in _progress:
            progress.show(what, 1 - 1 / (len(self.regions) + 1.5))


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


def _before_tracing() -> None:
    """Wrong options fail here, and a model that is sharded here need not be traced twice."""
    backend, arguments, compiled = _torch.stack.innermost_backend()
    if backend is not yafsdp:
        return
    try:
        options: Options = parse_options(arguments.get("options"), arguments.get("mode"))
        shard_if_needed()
    except Exception as error:
        raise _torch.dynamo.backend_failure(backend, error) from None
    _tracing.enter_context(tracing_context(compiled))
    _tracing.enter_context(_torch.dynamo.quick_tracing())
    if options.progress and Progress.is_wanted():
        name = getattr(compiled, "__name__", None) or type(compiled).__name__
        _progress.append(_tracing.enter_context(Progress(f"tracing {name}")))
        _tracing.callback(_progress.clear)


# `torch.compile` imports this module when it looks the backend up, even if it never calls it.
safety_net.install()
_torch.dynamo.on_tracing(_before_tracing, _tracing.close)
