"""Gets the graphs that a pass receives, and prints them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.passes.graphs import AnyGraph, Graphs, Pass
from yafsdp_compile.passes.pipeline import OPTIONS, default_passes
from yafsdp_compile.report.explaining import find_setup
from yafsdp_compile.report.graph_text import full_text, outline
from yafsdp_compile.report.region import find_stage
from yafsdp_compile.report.tracing import trace_model


def trace(
    model: nn.Module,
    /,
    *args: Any,
    before: Pass | str | None = None,
    world_size: int = 2,
    options: Mapping[str, Any] | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    context_ranks: int | None = None,
    **kwargs: Any,
) -> Any:
    """The graphs of `model(*args, **kwargs)` as the pass `before` receives them.

    By default those are the `Graphs` that the last stage begins with.

    It needs no process group, and leaves the model as it is. The call must make one graph. The dtypes and
    `context_ranks` are as for `shard`.

    Args:
        before: a pass of any stage, or its name. Those ahead of it run.
        options: as for `torch.compile`. `{"inductor": False}` is quicker, and leaves operators undecomposed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trace takes an nn.Module, not {type(model).__name__}.")
    setup = find_setup(model, world_size, options, Precision(param_dtype, reduce_dtype), context_ranks=context_ranks)
    wanted, names = setup.options, ("partitioned", "dynamo", "joint")
    stages = [getattr(wanted, OPTIONS[name]) for name in names]
    number, place = (0, 0) if before is None else find_stage(stages, before)
    # Tracing runs a whole pipeline, and the one under test need not be complete or correct.
    usual: Any = {OPTIONS[names[number]]: default_passes(names[number])}
    setup = replace(setup, options=replace(wanted, **{"passes": default_passes(), **usual}, memory_budget=None))
    found = trace_model(model, args, kwargs, setup)
    regions = [region for region in found.regions if region.graphs.weights]
    starts = [[region.last_stage, *region.earlier][0 if region.eager else number] for region in regions]
    if len(set(starts)) != 1 or regions[0].traced is None:
        count = sum(not region.eager for region in regions)
        cause = "".join(f" The first break is at {each.place or '?'}: {each.reason}." for each in found.breaks[:1])
        raise ValueError(
            f"trace needs one graph that reads all the weights in use, but this call makes {count} that read any."
            f"{cause} Trace a part of the model, or see all its graphs with explain(...).regions."
        )
    graphs = starts[0].start.copy()
    if isinstance(graphs, Graphs):
        graphs.memory_budget = wanted.memory_budget
    for step in stages[number][:place]:
        step(graphs)
    return graphs


def graph_text(graphs: AnyGraph, full: bool = False) -> str:
    """Text for a snapshot: the nodes that move or read a weight, or make its gradient.

    A weight or a view of it appears as its name, its gradient as `d(name)`, and any other tensor as `_`.
    `name@256` lies 256 bytes into the arena. With `full`, it has every node, which ties it to one release of torch.
    """
    return full_text(graphs) if full else outline(graphs)
