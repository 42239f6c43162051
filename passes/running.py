"""Runs a list of passes, and verifies what they leave."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from yafsdp_compile import _torch
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import AnyGraph, Graphs, JointGraph, Pass
from yafsdp_compile.passes.nodes import arguments, calls_of
from yafsdp_compile.passes.verify import ScheduleError, verify

log = logging.getLogger("yafsdp_compile.passes")

Observer = Callable[[str, Any], None]


def pass_name(step: Pass) -> str:
    function = getattr(step, "func", step)
    return getattr(function, "__name__", type(function).__name__)


def run_passes(graphs: AnyGraph, passes: Sequence[Pass], observe: Observer | None = None) -> None:
    """Runs `passes` in order, calling `observe(name, graphs)` after each. `Graphs` are then verified."""
    trained = {
        name: {arguments(node)[2] for node in calls_of(module.graph, ops.reduce_grad)}
        for name, module in graphs.modules.items()
    }
    _log_graphs("traced", graphs)
    for step in passes:
        began, before = time.perf_counter(), _count_nodes(graphs)
        if step(graphs) is not None:  # type: ignore[func-returns-value]
            raise TypeError(f"The pass {pass_name(step)} returned a value. A pass edits its argument in place.")
        seconds = time.perf_counter() - began
        log.debug("%s took %.3f s: %d -> %d nodes", pass_name(step), seconds, before, _count_nodes(graphs))
        _log_graphs(pass_name(step), graphs)
        if observe is not None:
            observe(pass_name(step), graphs)
    for name, module in graphs.modules.items():
        try:
            module.graph.lint()
            if isinstance(graphs, Graphs):
                verify(module.graph, graphs.weights, trained[name])
        except RuntimeError as error:
            names = ", ".join(map(pass_name, passes))
            raise ScheduleError(f"The {name} graph is unsafe after the passes [{names}]. {error}") from None
        if not isinstance(graphs, JointGraph):
            module.recompile()


def _log_graphs(name: str, graphs: AnyGraph) -> None:
    for title, module in graphs.modules.items():
        text = functools.partial(module.print_readable, print_output=False, include_stride=True)
        _torch.dynamo.log_artifact(f"yafsdp_{name}_{title}", text)


def _count_nodes(graphs: AnyGraph) -> int:
    return sum(len(module.graph.nodes) for module in graphs.modules.values())
