"""Takes a graph of Dynamo's through the first stage, plans its memory, and has each of its units compiled."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.backend.lowering import Target, survey
from yafsdp_compile.backend.options import Options
from yafsdp_compile.collectives import activation_offload
from yafsdp_compile.passes import padding_ops
from yafsdp_compile.passes.dynamo import chunk_loss
from yafsdp_compile.passes.dynamo.split_tokens import split_tokens
from yafsdp_compile.passes.graphs import Context, DynamoGraph, Unit
from yafsdp_compile.passes.nodes import calls_of, example, nodes_of
from yafsdp_compile.passes.pieces import Piece, Unshareable, join_pieces
from yafsdp_compile.passes.running import run_passes
from yafsdp_compile.passes.verify import ScheduleError
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.memory import Holdings, MemoryPlan, usable
from yafsdp_compile.simulation.peak_planner import Option, Survey, plan_peak

Run = Callable[..., Any]

_SHARES = (1.0, 0.95, 0.75, 0.6, 0.45, 0.3, 0.15, 0.0)
# Partitioning a graph of more than a few blocks' nodes takes long.
_SMALL_GRAPH, _FEW_SHARES = 200, (1.0, 0.9, 0.35, 0.0)


class Compiler(Protocol):
    """The backend, or `explain`."""

    options: Options

    def target(self, unit: Unit) -> Target: ...

    def holdings(self, unit: Unit) -> Holdings: ...

    def compile(self, unit: Unit, share: float | None, label: str) -> Run:
        """It saves this `share` of its activations. `label` says which blocks will use the result, if several will."""


def start_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    layouts: dict[int, Layout],
    device: torch.device,
    options: Options,
    context: Context | None = None,
) -> DynamoGraph:
    _torch.dynamo.detach_dynamo_graph(module)
    ends_in_break = bool(_torch.dry_runs.break_reason(module))
    may_spend = _offers_spare(module, options, context) and not ends_in_break
    has_use = options.fits_peak or may_spend or bool(calls_of(module.graph, padding_ops.real_tokens))
    chunks_loss = options.chunk_loss and has_use and bool(layouts)
    whole = Unit(module, list(inputs), layouts, device)
    values = map(example, module.graph.find_nodes(op="placeholder"))
    told = ((value, getattr(given, padding_ops.LARGEST, {})) for value, given in zip(values, inputs))
    largest = {_torch.graphs.expression(value.shape[dim]): size for value, each in told for dim, size in each.items()}
    return DynamoGraph(whole, chunks_loss, options.share_blocks, ends_in_break, context, largest)


def compile_graph(graph: DynamoGraph, compiler: Compiler) -> tuple[Run, MemoryPlan | None]:
    passes, was_cut = compiler.options.dynamo_passes, [False]
    with _torch.dynamo.without_saving_hooks():
        run_passes(graph, passes, lambda *_: was_cut.append(bool(graph.steps)))
    if graph.context is not None and split_tokens not in (getattr(step, "func", step) for step in passes):
        raise ScheduleError("context_ranks needs the pass `split_tokens`. Keep it in dynamo_passes.")
    try:
        return _compile_units(graph, compiler)
    except Unshareable as reason:
        graph.steps, graph.units, graph.notes = [], {}, [*graph.notes, reason.note]
    run_passes(graph, list(itertools.compress(passes, was_cut)))
    return _compile_units(graph, compiler)


def _compile_units(graph: DynamoGraph, compiler: Compiler) -> tuple[Run, MemoryPlan | None]:
    pieces = [step for step in graph.steps if isinstance(step, Piece)]
    units = [graph.units[piece.like[0]] for piece in pieces] or [graph.whole]
    if any(unit.inputs is None for unit in units):
        raise ScheduleError("The parameters are still in the graph. Keep `capture_weights` last in dynamo_passes.")
    plan = None
    keys: list[tuple[Unit, float | None, str | None, bool]] = [(unit, None, None, False) for unit in units]
    if graph.whole.layouts and (compiler.options.fits_peak or _may_spend(graph, compiler)):
        plan = plan_memory(graph, pieces, units, compiler)
        keys = [(unit, one.share, one.head, one.tiled) for unit, one in zip(units, plan.treatments)]
    compiled = {}
    for key, count in Counter(keys).items():
        unit, share, head, tiled = key
        chunk_loss.set_mode((unit := unit.copy() if pieces else unit).module, head)
        unit.tiled = tiled
        with unit.modes():
            compiled[key] = compiler.compile(
                unit, share, f"one {unit.name} for {count}" * bool(unit.name and count > 1)
            )
    if not pieces:
        return compiled[keys[0]], plan
    runs = {piece: compiled[key] for piece, key in zip(pieces, keys)}
    offloaded = [treatment.offloaded for treatment in plan.treatments] if plan else []
    for piece, is_offloaded, follows in zip(pieces, offloaded, [False, *offloaded]):
        if is_offloaded or follows:
            shared = [place for place, node in enumerate(piece.inputs) if _is_shared(node, pieces)]
            runs[piece] = _offloading(runs[piece], shared if is_offloaded else None)
    return join_pieces(graph.module, graph.steps, runs).forward, plan


def _offers_spare(module: GraphModule, options: Options, context: Context | None) -> bool:
    results = map(example, module.graph.output_node().all_input_nodes)
    trains = any(isinstance(one, torch.Tensor) and one.requires_grad for one in results)
    return options.peak_memory == "spare" and context is None and trains


def _may_spend(graph: DynamoGraph, compiler: Compiler) -> bool:
    """Spare memory is planned only for a graph that holds all of a step's activations, in sizes that are known."""
    if not _offers_spare(graph.module, compiler.options, graph.context):
        return False
    numels, nodes = [one.numel for one in graph.whole.layouts.values()], nodes_of(graph.module)
    if graph.ends_in_break or sum(numels) + max(numels) < compiler.target(graph.whole).model_numel:
        reason = "it is not all of the model"
    elif any(_torch.graphs.depends_on_data(example(node)) for node in nodes):
        reason = "some of its sizes depend on the data"
    else:
        return True
    graph.notes.append(f"A graph's memory is not planned, because {reason}.")
    return False


def plan_memory(graph: DynamoGraph, pieces: Sequence[Piece], units: Sequence[Unit], compiler: Compiler) -> MemoryPlan:
    whole, peak = graph.whole, compiler.options.peak_memory
    holdings, target, is_spare = compiler.holdings(whole), compiler.target(whole), peak == "spare"
    parameters = graph.parameters if pieces else {}
    reads = [[parameters[node] for node in piece.inputs if node in parameters] for piece in pieces] or [
        [*whole.weights]
    ]
    limit = peak if isinstance(peak, int) else usable(holdings.capacity, is_spare)

    def plan(only_fastest: bool) -> MemoryPlan:
        options = {one: [*_options_of(one, target, compiler.options, only_fastest)] for one in dict.fromkeys(units)}
        surveys = [Survey(unit.name, read[0].name if read else "", options[unit]) for unit, read in zip(units, reads)]
        return plan_peak(graph.module, surveys, [*whole.layouts.values()], holdings, limit, graph.largest, is_spare)

    # Most jobs fit as they are, and need not wait for the other ways to be traced.
    return fastest if is_spare and (fastest := plan(True)).peak <= limit else plan(False)


def _options_of(unit: Unit, target: Target, options: Options, only_fastest: bool) -> Iterator[Option]:
    for number, mode in enumerate(chunk_loss.modes_of(unit.module)[: 1 if only_fastest else None]):
        shares: Sequence[float] = _SHARES if len(unit.module.graph.nodes) <= _SMALL_GRAPH else _FEW_SHARES
        if only_fastest or (mode is not None and number != 1):
            # Chunking costs less than recomputing, and the leanest loss is the last resort.
            shares = shares[-1:] if number else shares[:1]
        chunk_loss.set_mode((copy := unit.copy()).module, mode)
        with unit.modes():
            found = survey(copy, target, options, shares)
        yield from (Option(share, mode, graphs) for share, graphs in found)


def _is_shared(node: Node, pieces: Sequence[Piece]) -> bool:
    return node.op == "placeholder" or sum(node in piece.inputs for piece in pieces) > 1


def _offloading(run: Run, shared: Sequence[int] | None) -> Run:
    """Without the positions of `shared` inputs, the piece only overlaps with the copies of the one before it."""

    def piece(*args: Any) -> Any:
        with (
            activation_offload.saved_on_device()
            if shared is None
            else activation_offload.saved_to_host(args[i] for i in shared)
        ):
            return run(*args)

    return piece
