"""What a graph whose tokens are divided needs around each call: equal batches before it, and whole results after."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.backend.stages import Run
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.passes.graphs import Context, DynamoGraph
from yafsdp_compile.passes.nodes import example
from yafsdp_compile.passes.tokens import Tokens
from yafsdp_compile.runtime.context import ContextGroup, contexts
from yafsdp_compile.runtime.runtime import Runtime, runtime_of
from yafsdp_compile.schedule.memory import Holdings, MemoryPlan
from yafsdp_compile.sharding import registry


def context_of(records: Collection[Record], model: nn.Module | None) -> Context | None:
    """Of a graph that reads these parameters. Between graph breaks it may read none, and its `model` tells."""
    mark, first = None if model is None else registry.mark_of(model), next(iter(records), None)
    if (group := ContextGroup.of(runtime_of(first) if first else mark and mark.sharding.runtime)) is None:
        return None
    marks = map(registry.mark_of, model.modules()) if model is not None and first is None else ()
    if any(one and one.is_gathered for one in marks):
        return None
    numel = sum(record.layout.numel * record.layout.expert_ranks for record in records)
    return Context(group.ranks, group.number, first is not None and 2 * numel > first.model_numel)


def agreed(holdings: Holdings, runtime: Runtime, module: GraphModule) -> Holdings:
    """A plan says which exchanges backward repeats, so the ranks of a group must plan from the same facts."""
    if (group := ContextGroup.of(runtime)) is None:
        return holdings
    shapes = [getattr(example(node), "shape", None) for node in module.graph.nodes if node.op.startswith("call")]
    hints = [[*map(_torch.dry_runs.size_hint, shape)] for shape in shapes if shape is not None]
    return replace(holdings, others=int(group.first_value((hints, holdings.resident), str(holdings.others))))


def wrapper(graph: DynamoGraph, inputs: Sequence[Any]) -> Callable[[Run, MemoryPlan | None], Run]:
    """Call it before the passes, which take inputs out of the graph, and its result after them."""
    buffers = {id(one) for module in registry.marked_modules() for one in _torch.tensors.own_buffers(module).values()}
    given = ((place, one) for place, one in enumerate(inputs) if isinstance(one, Tensor) and id(one) not in buffers)
    batch = [place for place, one in given if not isinstance(one, nn.Parameter) and place not in graph.whole.layouts]
    values = enumerate(map(example, graph.module.graph.find_nodes(op="placeholder")))
    sizes = {_torch.graphs.expression(value): place for place, value in values if isinstance(value, torch.SymInt)}

    def wrap(run: Run, plan: MemoryPlan | None) -> Run:
        if graph.context is None or not graph.is_split:
            return run
        choices = plan and [(one.share, one.head, one.recomputed) for one in plan.treatments]
        group = contexts[graph.context.group]
        run = group.drawing_apart()(run) if graph.draws_apart else run
        return functools.partial(_run_split, run, group, choices, batch, sizes, graph.parts)

    return wrap


def _run_split(
    run: Run,
    group: ContextGroup,
    choices: object,
    batch: list[int],
    sizes: dict[Any, int],
    parts: dict[int, Tokens],
    *args: Any,
) -> Any:
    with group.checking_batch([args[place] for place in batch], choices):
        outputs = list(run(*args))
    values = {symbol: args[place] for symbol, place in sizes.items()}
    spans = {tokens: [int(size.subs(values)) for size in tokens.span] for tokens in set(parts.values())}
    for place, tokens in parts.items():
        with torch.enable_grad():
            outputs[place] = group.when_read(outputs[place], tokens.dim, spans[tokens])
    return outputs
