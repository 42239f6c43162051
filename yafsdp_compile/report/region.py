"""One call of a compiled graph, as a report sees it."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from torch.fx import Node

from yafsdp_compile.names import nearest
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs, Pass
from yafsdp_compile.passes.partitioned.schedule import schedule
from yafsdp_compile.passes.pipeline import default_passes
from yafsdp_compile.passes.running import pass_name, run_passes
from yafsdp_compile.report.graph_text import full_text
from yafsdp_compile.schedule.layout import Layout

T = TypeVar("T")


@dataclass(eq=False)
class Replay:
    """A graph before a stage's passes. Copies are large, so the passes run again whenever later ones are wanted."""

    start: Any
    passes: Sequence[Pass]
    modes: Callable[[], Any] = contextlib.nullcontext

    @property
    def names(self) -> list[str]:
        return _numbered(self.passes)

    def replay(self, keep: Callable[[Any], T]) -> dict[str, T]:
        """What `keep` makes of the graph as "traced", and after each pass."""
        found = [keep(self.start)]
        with self.modes():
            run_passes(self.start.copy(), self.passes, lambda _, graph: found.append(keep(graph)))
        return dict(zip(["traced", *self.names], found))

    @cached_property
    def history(self) -> dict[str, Any]:
        return self.replay(lambda graph: graph.copy())


@dataclass(eq=False)
class Region:
    """A block of a report's model, or the part before or after the blocks.

    `graphs` are the final graphs, which `passes` made out of `traced`, after the `earlier` stages.
    An `eager` region stands for one read of a weight outside any graph.
    """

    graphs: Graphs
    traced: Graphs | None = None
    passes: Sequence[Pass] = ()
    earlier: Sequence[Replay] = ()
    eager: bool = False

    def on(self, weights: Sequence[Layout]) -> Region:
        """The same graphs under other weights' names, as when equal blocks share them."""

        def renamed(graphs: Graphs) -> Graphs:
            return replace(
                graphs, weights=tuple(replace(old, name=new.name) for old, new in zip(graphs.weights, weights))
            )

        return replace(self, graphs=renamed(self.graphs), traced=self.traced and renamed(self.traced))

    @cached_property
    def last_stage(self) -> Replay:
        return Replay(self.traced or self.graphs, self.passes)

    @property
    def history(self) -> dict[str, Graphs]:
        """The graphs as "traced", and after each pass of the last stage."""
        return {"final": self.graphs} if self.traced is None else self.last_stage.history

    def unoptimized(self) -> Graphs:
        """The same compute, with each weight gathered and reduced by itself while compute waits."""
        if self.traced is None or not self.graphs.weights:
            return self.graphs
        passes = list(self.passes) if "schedule" in self.last_stage.names else default_passes()
        passes[find_stage([passes], schedule)[1]] = partial(
            schedule, bucket_bytes=1, prefetch=0, reduces_in_flight=0, keep=False, pool=False
        )
        graphs = replace(self.traced.copy(), memory_budget=None)
        run_passes(graphs, [*passes, _wait_at_once])
        return graphs

    def before(self, step: Pass | str) -> Any:
        """The graphs as a pass of any stage received them. `"name#2"` is the second pass of that name."""
        return self._around(step)[1]

    def after(self, step: Pass | str) -> Any:
        """The graphs as that pass left them."""
        return self._around(step)[2]

    def diff(self, step: Pass | str) -> str:
        """What a pass of any stage changed, as a unified diff."""
        name, *both = self._around(step)
        old, new = (full_text(graphs).splitlines() for graphs in both)
        return "\n".join(difflib.unified_diff(old, new, f"before {name}", f"after {name}", n=2, lineterm=""))

    def _around(self, step: Pass | str) -> tuple[str, Any, Any]:
        stages = [self.last_stage, *self.earlier]
        number, place = find_stage([stage.passes for stage in stages], step)
        stage = stages[number]
        before, after = list(stage.history.values())[place : place + 2]
        return stage.names[place], before, after


def _wait_at_once(graphs: Graphs) -> None:
    """Even with no prefetch, `apply_plan` lets a collective overlap the compute that needs no weight."""
    start_of = {ops.gather_wait: ops.gather_start, ops.reduce_wait: ops.reduce_start}
    for module in graphs.modules.values():
        starts: dict[object, Node] = {}
        for node in [node for node in module.graph.nodes if node.target in ops.ARENA_OPS]:
            if node.target in start_of:
                starts[start_of[node.target], node.args[1]].append(node)
            elif node.target in start_of.values():
                starts[node.target, node.args[1]] = node


def _numbered(passes: Sequence[Pass]) -> list[str]:
    """A pass that runs again is called `name#2`."""
    names = [pass_name(step) for step in passes]
    repeats = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name if repeat == 1 else f"{name}#{repeat}" for name, repeat in zip(names, repeats)]


def find_stage(stages: Sequence[Sequence[Pass]], step: Pass | str) -> tuple[int, int]:
    """Which of these lists has a pass, given as itself or by name, and where."""
    places = [(number, place) for number, passes in enumerate(stages) for place in range(len(passes))]
    passes = [stages[number][place] for number, place in places]
    if not isinstance(step, str) and step in passes:
        return places[passes.index(step)]
    wanted, names = step.removesuffix("#1") if isinstance(step, str) else pass_name(step), _numbered(passes)
    if wanted not in names:
        hint = f" Did you mean {nearest(wanted, names)!r}?" if names else ""
        raise ValueError(f"No pass {wanted!r} is among [{', '.join(names)}].{hint}")
    return places[names.index(wanted)]
