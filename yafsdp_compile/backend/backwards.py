"""Gives a graph one backward for each set of its outputs that gradients arrive for.

The set that is expected is compiled with the forward. Any other is compiled when it first comes, from the same graph
after the passes. So all take what the one forward has saved, and all run the same program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile._torch.caches import Boxed
from yafsdp_compile._torch.snapshots import Snapshot
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.passes.partitioned.drop_unused_gradients import Reach, drop_unused_gradients, mask_of
from yafsdp_compile.simulation.sizes import nbytes

# Says whether code suits these arguments.
Guard = Callable[[Sequence[Any]], bool]
# Takes a graph and its inputs.
Generate = Callable[[GraphModule, list[Any]], Boxed]


@dataclass(frozen=True)
class CachedBackward:
    """What the cache keeps beside the code for the `expected` mask of missing tangents.

    All code may write over the inputs at the positions `donated`. One of them may have been `returned` by forward too.
    """

    reach: Reach
    expected: int
    graph: Snapshot
    donated: tuple[int, ...]
    returned: int | None


def compile_expected(
    module: GraphModule,
    inputs: list[Any],
    reach: Reach,
    unused: Sequence[int],
    results: set[int],
    generate: Generate,
) -> tuple[CachedBackward, Boxed]:
    """Edits `module`. `unused` are places among forward's outputs, and `results` the storages of them all."""
    places = map(_torch.autograd.output_place, _torch.autograd.tangent_inputs(module.graph))
    expected = mask_of([place in unused for place in places])
    returned = _returned_logits(module.graph, reach, expected, results)
    if returned is not None and not _torch.inductor.donate(returned):
        returned = None
    stored = CachedBackward(reach, expected, Snapshot(module, inputs), _torch.inductor.donated(), returned)
    return stored, _compile(module, inputs, reach, expected, generate)


def _returned_logits(graph: Graph, reach: Reach, expected: int, results: set[int]) -> int | None:
    """The position of the largest saved tensor that forward has returned beside its loss.

    Most loops have let go of the logits by the time of backward, and their gradient can then take their place.
    """
    inputs = graph.find_nodes(op="placeholder")
    tangents, idle = {place for places in reach.tangents for place in places}, reach.idle_inputs(expected)
    if not idle or any(inputs[place].meta["val"].ndim for place in tangents.difference(idle)):
        return None
    saved = (place for place, node in enumerate(inputs) if place not in tangents and storages([node]) & results)
    return max(saved, key=lambda place: nbytes(inputs[place]), default=None)


def storages(nodes: Sequence[Any]) -> set[int]:
    values = (node.meta.get("val") for node in nodes if isinstance(node, Node))
    tensors = (value for value in values if isinstance(value, Tensor) and _torch.tensors.has_storage(value))
    return set(map(_torch.tensors.storage_id, tensors))


def _compile(module: GraphModule, inputs: list[Any], reach: Reach, missing: int, generate: Generate) -> Boxed:
    drop_unused_gradients(module.graph, reach, missing)
    module.recompile()
    gone = reach.idle_inputs(missing)
    return generate(module, [value for place, value in enumerate(inputs) if place not in gone])


class Backwards:
    """Calls a forward, and later chooses the code for each of its backwards."""

    def __init__(self) -> None:
        self._reach: Reach | None = None
        self._codes: dict[int, list[tuple[Guard, Boxed]]] = {}
        self._positions: list[int] | None = None
        self._takes_none = False
        self._missing = 0

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            first = _torch.autograd.next_node_number()
            outputs = forward(*args)
            if self._reach is not None and (node := _torch.autograd.compiled_node(outputs, first)) is not None:
                if self._positions is None:
                    self._positions = _torch.autograd.tangent_positions(node)
                    self._takes_none = not _torch.autograd.has_subclass_tangents(node)
                node.set_materialize_grads(False)
                if not self._takes_none:
                    _torch.autograd.fill_subclass_gradients(node, outputs, self._note)
            return outputs

        return run

    def interpreted(self, module: Callable[[], GraphModule], reach: Reach, connect: Callable[..., Boxed]) -> Boxed:
        """`module` gives a new copy of the graph. `connect(idle_weights, code)` gives code what it needs to run."""

        def interpret(graph: GraphModule, inputs: list[Any]) -> Boxed:
            return lambda args: torch.fx.Interpreter(graph).boxed_run(args)

        def build(missing: int, args: list[Any]) -> tuple[Guard, Boxed]:
            return _anything, _compile(module(), [], reach, missing, interpret)

        return self._choosing(reach, build, connect, None)

    def compiled(self, stored: CachedBackward, code: Boxed, generate: Generate, connect: Callable[..., Boxed]) -> Boxed:
        def build(missing: int, args: list[Any]) -> tuple[Guard, Boxed]:
            if missing == stored.expected:
                return _anything, code
            # Dynamo's guards are final by now, so those that Inductor adds are ours to check.
            with stored.graph.restored(args, stored.donated) as (module, inputs, guard):
                new = _compile(module, inputs, stored.reach, missing, generate)
                return guard(), new

        return self._choosing(stored.reach, build, connect, stored.returned)

    def _choosing(
        self,
        reach: Reach,
        build: Callable[..., tuple[Guard, Boxed]],
        connect: Callable[..., Boxed],
        returned: int | None,
    ) -> Boxed:
        self._reach = reach

        def add(missing: int, args: list[Any]) -> Boxed:
            guard, code = build(missing, args)
            inner = connect(reach.idle_weights(missing), code)
            inputs, outputs = reach.idle_inputs(missing)[::-1], reach.idle_outputs(missing)
            parts = reach.idle_outputs(missing, parts=True)

            def run(args: list[Any]) -> Any:
                for place in inputs:
                    del args[place]
                results = inner(args)
                if parts:
                    _torch.autograd.withhold_gradients([results[place] for place in parts])
                return [None if place in outputs else one for place, one in enumerate(results)] if outputs else results

            self._codes.setdefault(missing, []).append((guard, run))
            return run

        @_torch.dynamo.never_traced
        def choose(args: list[Any]) -> Any:
            missing, self._missing = self._missing | mask_of([args[one[0]] is None for one in reach.tangents]), 0
            _torch.autograd.before_double_backward(_refuse_double_backward)
            if returned is not None:
                _torch.caches.make_own(args, returned)
            code = next((code for guard, code in self._codes.get(missing, ()) if guard(args)), None)
            return (code or add(missing, args))(args)

        return choose

    @_torch.dynamo.never_traced
    def _note(self, gradients: Sequence[Tensor | None]) -> None:
        """AOTAutograd cannot take `None` for a subclass. So it gets a stand-in, which we then leave out."""
        self._missing = mask_of([gradients[position] is None for position in self._positions or ()])


def _refuse_double_backward(*_: Any) -> None:
    raise ShardingError(
        "A compiled graph's gradient cannot be differentiated again, as a gradient penalty needs. Call "
        'yafsdp_compile.shard(model), and run such a step inside `with torch.compiler.set_stance("force_eager"):`. '
        "Before going on, zero the gradients."
    )


def _anything(args: Sequence[Any]) -> bool:
    return True
