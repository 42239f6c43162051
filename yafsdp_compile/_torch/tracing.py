"""Changes to what Dynamo traces, each for as long as a context lasts."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import Unsupported, unimplemented
from torch._dynamo.variables import (
    SkipFunctionVariable,
    SymNodeVariable,
    TensorVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch.fx import Node


def replacing_disabled(replace: Callable[[Any, Mapping[int | str, Any]], Any]) -> Any:
    """For a function that it may not trace, Dynamo traces the `partial` that `replace` gives, on the call's tensors."""
    usual = SkipFunctionVariable.call_function

    def value_of(variable: Any) -> Any:
        if isinstance(variable := variable.realize(), TensorVariable):
            return variable.proxy.node.meta["example_value"]
        if isinstance(variable, SymNodeVariable) and variable.sym_num.node.hint is not None:
            return variable.evaluate_expr()
        return variable.as_python_constant() if variable.is_python_constant() else variable

    def call(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        given = dict(enumerate(args)) | kwargs
        if not (new := replace(variable.value, _Values(given, value_of))):
            return usual(variable, tx, args, kwargs)
        tensors = [one for one in given.values() if isinstance(one.realize(), TensorVariable)]
        constants = [VariableTracker.build(tx, one) for one in new.args]
        return UserFunctionVariable(new.func).call_function(tx, [*constants, *tensors], {})

    return mock.patch.object(SkipFunctionVariable, "call_function", call)


class _Values(Mapping[int | str, Any]):
    """To look at an argument adds a guard, so each is converted only when it is wanted."""

    def __init__(self, variables: dict[Any, Any], convert: Callable[[Any], Any]) -> None:
        self._variables, self._convert = variables, convert

    def __getitem__(self, place: int | str) -> Any:
        return self._convert(self._variables[place])

    def __iter__(self) -> Iterator[int | str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)


@dataclass
class _Loop:
    """The graph's inputs and nodes when the loop began, or last brought a new input."""

    iterator: Any
    inputs: int
    nodes: int
    turns: int = 0


def ending_loops(is_too_long: Callable[[int, Iterator[Node]], bool]) -> Any:
    """Breaks the graph in a loop whose turns bring no new input, once those turns and their nodes are too many."""
    usual, loops = VariableTracker.next_variable, dict[int, _Loop]()

    def step(iterator: Any, tx: Any) -> Any:
        if tx.current_instruction.opname == "FOR_ITER" and not tx.output.root_tx.one_graph:
            inputs, nodes = len(tx.output.input_source_to_var), tx.output.graph.nodes
            if (loop := loops.get(id(iterator))) is None or loop.inputs != inputs:
                loop = loops[id(iterator)] = _Loop(iterator, inputs, len(nodes))
            loop.turns += 1
            # Asking at every turn would take the square of the length.
            if not loop.turns % 4:
                added = itertools.islice(reversed(nodes), max(len(nodes) - loop.nodes, 0))
                if is_too_long(loop.turns, added):
                    explanation = "Unrolled, it would take the longer to compile the longer the input is."
                    unimplemented(gb_type="A long loop runs uncompiled", context="", explanation=explanation, hints=[])
        return usual(iterator, tx)

    return mock.patch.object(VariableTracker, "next_variable", step)


@contextlib.contextmanager
def noting_breaks(note: Callable[[str, list[str]], None]) -> Iterator[None]:
    """In the end, tells of the first thing that Dynamo could not trace: the reason, and the lines that lead to it."""
    usual, errors = Unsupported.__init__, list[Any]()

    def init(error: Any, *args: Any, **kwargs: Any) -> None:
        usual(error, *args, **kwargs)
        errors.append((error.msg, [f"{one.filename}:{one.lineno}" for one in error.real_stack]))

    try:
        with mock.patch.object(Unsupported, "__init__", init):
            yield
    finally:
        # Dynamo takes out of its counts what it has dealt with by itself.
        counts = torch._dynamo.utils.counters
        for message, lines in errors:
            if message in counts["graph_break"] or message in counts["unimplemented"]:
                note(message, lines)
                break
