"""Finds the graphs that a compiled model ran in its latest step. Nothing here communicates."""

from __future__ import annotations

from torch import nn

from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments, reads_data, view_chain
from yafsdp_compile.report.planned_shards import named_parameters
from yafsdp_compile.report.region import Region
from yafsdp_compile.report.tracing import GraphBreak, Trace, short_reason
from yafsdp_compile.runtime import uncompiled
from yafsdp_compile.runtime.runtime import runtime_of
from yafsdp_compile.sharding import registry


def latest_step(model: nn.Module) -> Trace:
    records = {registry.record_of(parameter) for parameter in named_parameters(model).values()}
    calls = [
        (time, region, region.bindings[number])
        for region in list(compiled_units)
        for number, time in region.last_run.items()
        if records.intersection(region.bindings[number])
    ]
    trace = Trace([])
    endings: list[tuple[str, str]] = []
    covered: set[tuple[object, object]] = set()
    for _, region, binding in sorted(calls, key=lambda call: -call[0]):
        traced, rewritten = region.graphs()
        reads = {(binding[index], place) for index, place in _reads(traced)}
        if reads & covered:
            # The same line read the same parameter later, so this and all before it are from an older step.
            break
        covered |= reads
        whole = Region(rewritten, traced, region.options.passes)
        trace.regions.insert(0, whole.on([record.layout for record in binding]))
        trace.add(region.notes, region.memory_plan)
        endings.insert(0, region.graph_break)
    if not trace.regions:
        raise ShardingError(
            "No compiled graph has read this model's sharded parameters yet, so there is no run to report. "
            "Pass example inputs: explain(model, *inputs, world_size=8)."
        )
    for reason, place in dict.fromkeys(ending for ending in endings if any(ending)):
        before = tuple(after for after, ending in enumerate(endings, 1) if ending == (reason, place))
        trace.breaks.append(GraphBreak(short_reason(reason), place, before))
    seen = {weight.name for region in trace.regions for weight in region.graphs.weights}
    own = [record for record in records if record is not None]
    trace.outside = sorted(record.name for record in own if record in runtime_of(record).eager_reads.latest)
    if unused := sorted({record.name for record in own} - seen - {*trace.outside}):
        trace.notes.append(f"Left out, as no graph read them in this step: {listing(unused, 3)}.")
    # Where Dynamo gives up a whole function, no graph ends.
    skipped = uncompiled.breaks if trace.outside and not trace.breaks else ()
    trace.breaks += [GraphBreak(short_reason(reason), place) for reason, place in dict.fromkeys(skipped)]
    return trace


def _reads(graphs: Graphs) -> set[tuple[int, object]]:
    """Each weight that forward reads, with the line of the model that reads it."""
    return {
        (arguments(source)[2], tuple((node.meta.get("stack_trace") or "").splitlines()[:2]))
        for node in graphs.forward.graph.nodes
        if reads_data(node)
        for source in (view_chain(argument)[0] for argument in node.all_input_nodes)
        if source.target is ops.unshard
    }
