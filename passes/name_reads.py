"""Notices a user's pass that goes by the names of weights, which a graph that blocks share cannot give it."""

from __future__ import annotations

import sys
from typing import Any

from yafsdp_compile.passes.graphs import AnyGraph, Pass
from yafsdp_compile.passes.pieces import Unshareable
from yafsdp_compile.passes.pipeline import is_built_in
from yafsdp_compile.passes.running import pass_name
from yafsdp_compile.schedule.layout import Layout


def watching_names(step: Pass) -> Pass:
    if is_built_in(step):
        return step

    def watched(graphs: AnyGraph) -> Any:
        asked = []

        def name(layout: Layout) -> str:
            # A pass may call ours, which only pass names on.
            if (
                not sys._getframe(1)
                .f_globals.get("__name__", "")
                .startswith(("yafsdp_compile.", "dataclasses", "copy"))
            ):
                asked.append(layout)
            return vars(layout)["name"]

        Layout.name = property(name, lambda layout, value: vars(layout).update(name=value))  # type: ignore[assignment]
        try:
            result = step(graphs)  # type: ignore[func-returns-value]
        finally:
            Layout.name = ""
        if asked:
            raise Unshareable(f"the pass {pass_name(step)} reads the names of weights")
        return result

    watched.__name__ = pass_name(step)
    return watched
