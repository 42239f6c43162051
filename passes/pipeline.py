"""The list of passes, and the loop that runs it."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.apply_plan import apply_plan
from yafsdp_compile.passes.gather_casts import gather_casts
from yafsdp_compile.passes.graphs import Graphs, Pass
from yafsdp_compile.passes.localize_reads import localize_reads
from yafsdp_compile.passes.nodes import arguments
from yafsdp_compile.passes.schedule import schedule
from yafsdp_compile.passes.verify import ScheduleError, verify
from yafsdp_compile.passes.write_gradients_in_place import write_gradients_in_place

log = logging.getLogger("yafsdp_compile.passes")


def default_passes() -> list[Pass]:
    """A new list of the passes that run unless `options["passes"]` gives others."""
    return [
        gather_casts,
        localize_reads,
        schedule,
        apply_plan,
        write_gradients_in_place,
    ]


def pass_name(step: Pass) -> str:
    function = getattr(step, "func", step)
    return getattr(function, "__name__", type(function).__name__)


def is_built_in(step: Pass) -> bool:
    return getattr(step, "func", step) in default_passes()


def run_passes(graphs: Graphs, passes: Sequence[Pass], observe: Callable[[str, Graphs], None] | None = None) -> None:
    """Runs `passes` in order, calling `observe(name, graphs)` after each, then verifies the result."""
    trained = {
        name: {arguments(node)[2] for node in module.graph.nodes if node.target is ops.reduce_grad}
        for name, module in graphs.modules.items()
    }
    for step in passes:
        began, before = time.perf_counter(), _count_nodes(graphs)
        if step(graphs) is not None:  # type: ignore[func-returns-value]
            raise TypeError(f"The pass {pass_name(step)} returned a value. A pass edits its argument in place.")
        seconds = time.perf_counter() - began
        log.debug("%s took %.3f s: %d -> %d nodes", pass_name(step), seconds, before, _count_nodes(graphs))
        if observe is not None:
            observe(pass_name(step), graphs)
    for name, module in graphs.modules.items():
        try:
            module.graph.lint()
            verify(module.graph, graphs.weights, trained[name])
        except RuntimeError as error:
            names = ", ".join(map(pass_name, passes))
            raise ScheduleError(f"The {name} graph is unsafe after the passes [{names}]. {error}") from None
        module.recompile()


def _count_nodes(graphs: Graphs) -> int:
    return sum(len(module.graph.nodes) for module in graphs.modules.values())
