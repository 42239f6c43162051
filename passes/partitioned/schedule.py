"""Reads from the graphs when each weight is used, and plans the collectives."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from yafsdp_compile.passes import context_ops, expert_ops, loss_ops, ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.joint.allow_recomputing import HELD, OPTIONAL
from yafsdp_compile.passes.nodes import CASTS, arguments, calls_of, reads_data, view_chain
from yafsdp_compile.passes.pieces import noting_names
from yafsdp_compile.passes.programs import instruction_of
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.planning.search import best_plan
from yafsdp_compile.schedule.planning.types import Access

aten = torch.ops.aten

_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default, aten.gather.default)
# A lookup touches a few rows of its weight; most other readers multiply by all of it.
_LOOKUP_WORK = 0.05


@noting_names()
def schedule(
    graphs: Graphs,
    *,
    bucket_bytes: int | None = None,
    prefetch: int | None = None,
    reduces_in_flight: int | None = None,
    keep: bool = True,
    pool: bool = True,
) -> None:
    """Sets `graphs.plan`, and leaves the graphs as they are.

    Where it pays, it also narrows a weight's `gradient_dtype`, and has an embedding `looked_up` and not gathered.

    To fix a choice instead of searching it, replace this pass with a `functools.partial` of it.

    Args:
        bucket_bytes: the most bytes of weights in one collective. Larger saves latency and takes memory.
        prefetch: how many stages ahead a gather starts. 0 exposes every gather.
        reduces_in_flight: for how many stages a reduce may run. 0 exposes every reduce.
        keep: whether weights stay gathered for their next use while there is room.
        pool: whether small weights share one gather and one reduce.
    """
    costs, weights = Costs(graphs.hardware, graphs.topology), list(graphs.weights)
    for marker in calls_of(graphs.backward.graph, ops.reduce_grad) if graphs.backward else ():
        _, gradient, index = arguments(marker)
        # An earlier pass may have made a wider gradient, which would lose digits.
        if weights[index].may_narrow and gradient.meta["val"].dtype == weights[index].dtype:
            weights[index] = costs.cheapest(weights[index])
    for index in find_tables(graphs):
        weights[index] = replace(weights[index], looked_up=True)
    graphs.weights = tuple(weights)
    graphs.plan = best_plan(
        graphs.weights,
        find_accesses(graphs),
        costs.prices(weights),
        graphs.memory_budget,
        bucket_bytes=bucket_bytes,
        prefetch=prefetch,
        reduces_in_flight=reduces_in_flight,
        keep=keep,
        pool=pool,
        part=graphs.part,
        lean=graphs.lean,
    )


def find_accesses(graphs: Graphs) -> list[Access]:
    accesses = []
    looked_up: set[int] = set()
    reads = calls_of(graphs.forward.graph, ops.unshard)
    held = {arguments(node)[2]: node.meta[HELD] for node in reads if HELD in node.meta}
    fused = calls_of(graphs.forward.graph, loss_ops.reading)
    heads = {index for node in fused for index in _weights_read(node)}
    for name, module in graphs.modules.items():
        position = {node: index for index, node in enumerate(module.graph.nodes)}
        completes: dict[Node, list[int]] = {}
        for marker in calls_of(module.graph, ops.reduce_grad):
            _, gradient, weight = arguments(marker)
            completes.setdefault(gradient, []).append(weight)
        found = []
        for node in module.graph.nodes:
            markers, gradients = _weights_read(node), sorted(completes.get(node, []))
            if not markers and not gradients:
                continue
            if node.target in _LOOKUPS:
                looked_up.update(markers)
            # How often a fused head is read depends on its mode, so one read stands for all.
            counted = markers.keys() if node.target is loss_ops.reading else markers.keys() - heads
            work: float = sum(graphs.weights[index].nbytes for index in (*counted, *gradients))
            if node.target in _LOOKUPS or looked_up.intersection(gradients):
                work *= _LOOKUP_WORK
            first = min(position[part] for part in (node, *(one for each in markers.values() for one in each)))
            access = Access(name == "backward", tuple(sorted(markers)), tuple(gradients), work, first, position[node])
            found.append((access, OPTIONAL in node.meta and not gradients))
        own = _hide_recomputing(found, held) if name == "backward" else [access for access, _ in found]
        for node in filter(functools.partial(_is_always_exchanged, name == "backward"), module.graph.nodes):
            exchange = Access(name == "backward", first=position[node], last=position[node])
            place = bisect.bisect(own, exchange.last, key=lambda access: access.last)
            if 0 < place < len(own):
                own.insert(place, replace(exchange, exchanged=instruction_of(node).row_bytes))
        accesses += own
    return accesses


def _is_always_exchanged(backward: bool, node: Node) -> bool:
    """Whether backward repeats an exchange of a context group depends on its batch, so no plan may count that."""
    is_repeated = backward and node.meta.get("partitioner_tag") == "is_forward"
    in_context = node.target is context_ops.all_to_all and not is_repeated
    return in_context or node.target in expert_ops.MOVES


def _weights_read(node: Node) -> dict[int, list[Node]]:
    found: dict[int, list[Node]] = {}
    for source in (view_chain(arg)[0] for arg in node.all_input_nodes) if reads_data(node) else ():
        if source.target is ops.unshard:
            found.setdefault(arguments(source)[2], []).append(source)
    return found


def _hide_recomputing(found: Sequence[tuple[Access, bool]], held: Mapping[int, frozenset[int]]) -> list[Access]:
    """The same accesses whichever optional ones are there. Each of those joins a neighbour that holds its weights."""
    accesses: list[Access] = []
    for access in (access for access, is_optional in found if not is_optional):
        lingering = set(access.gradients).intersection(accesses[-1].reads if accesses else ())
        reads = set(access.reads).union(*(held.get(index, ()) for index in (*access.reads, *lingering)))
        accesses.append(replace(access, reads=tuple(sorted(reads))))
    for optional in (access for access, is_optional in found if is_optional):
        place = bisect.bisect(accesses, optional.last, key=lambda access: access.last)
        if place < len(accesses) and set(optional.reads) <= set(accesses[place].reads):
            accesses[place] = replace(accesses[place], first=min(accesses[place].first, optional.first))
        elif place and set(optional.reads) <= set(accesses[place - 1].reads):
            accesses[place - 1] = replace(accesses[place - 1], last=optional.last)
        else:
            accesses.insert(place, optional)
    return accesses


# What an embedding's gradient is made by, with Inductor's decompositions and without.
_SCATTERS = (
    aten.embedding_dense_backward.default,
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten._unsafe_masked_index_put_accumulate.default,
)


def find_tables(graphs: Graphs) -> set[int]:
    """The weights that are only looked up in, and whose gradient, if they have one, is the rows of one lookup."""
    found = {index for index, weight in enumerate(graphs.weights) if weight.suits_lookups}
    for module in graphs.modules.values() if found else ():
        for read in calls_of(module.graph, ops.unshard):
            if any(user.target is not aten.embedding.default or user.args[0] is not read for user in read.users):
                found.discard(arguments(read)[2])
        for marker in calls_of(module.graph, ops.reduce_grad):
            _, gradient, index = arguments(marker)
            if _before_casts(gradient).target not in _SCATTERS:
                found.discard(index)
    return found


def _before_casts(node: Node) -> Node:
    return _before_casts(node.all_input_nodes[0]) if node.target in CASTS else node
