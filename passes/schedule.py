"""Reads from the graphs when each weight is used, and plans the collectives."""

from __future__ import annotations

import torch
from torch.fx import Node

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments, reads_data, view_chain
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.planning.search import best_plan
from yafsdp_compile.schedule.planning.types import Access

aten = torch.ops.aten

_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default, aten.gather.default)
# A lookup touches a few rows of its weight; most other readers multiply by all of it.
_LOOKUP_WORK = 0.05


def schedule(
    graphs: Graphs,
    *,
    bucket_bytes: int | None = None,
    prefetch: int | None = None,
    reduces_in_flight: int | None = None,
    keep: bool = True,
    pool: bool = True,
) -> None:
    """Sets `graphs.plan`, narrows the `gradient_dtype` of weights where that pays, and leaves the graphs as they are.

    To fix a choice instead of searching it, replace this pass with a `functools.partial` of it:

    bucket_bytes: the most bytes of weights in one collective. Larger saves latency and takes memory.
    prefetch: how many stages ahead a gather starts. 0 exposes every gather.
    reduces_in_flight: for how many stages a reduce may run. 0 exposes every reduce.
    keep: whether weights stay gathered for their next use while there is room.
    pool: whether small weights share one gather and one reduce.
    """
    costs, weights = Costs(graphs.hardware, graphs.topology), list(graphs.weights)
    for marker in (
        graphs.backward.graph.find_nodes(op="call_function", target=ops.reduce_grad) if graphs.backward else ()
    ):
        _, gradient, index = arguments(marker)
        # An earlier pass may have made a wider gradient, which would lose digits.
        if weights[index].may_narrow and gradient.meta["val"].dtype == weights[index].dtype:
            weights[index] = costs.cheapest(weights[index])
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
    )


def find_accesses(graphs: Graphs) -> list[Access]:
    accesses = []
    looked_up = set()
    for name, module in graphs.modules.items():
        position = {node: index for index, node in enumerate(module.graph.nodes)}
        completes: dict[Node, list[int]] = {}
        for marker in module.graph.find_nodes(op="call_function", target=ops.reduce_grad):
            _, gradient, weight = arguments(marker)
            completes.setdefault(gradient, []).append(weight)
        for node in module.graph.nodes:
            sources = [view_chain(arg)[0] for arg in node.all_input_nodes] if reads_data(node) else []
            markers = [source for source in sources if source.target is ops.unshard]
            reads = sorted({arguments(marker)[2] for marker in markers})
            gradients = sorted(completes.get(node, []))
            if not reads and not gradients:
                continue
            if node.target in _LOOKUPS:
                looked_up.update(reads)
            work: float = sum(graphs.weights[index].nbytes for index in (*reads, *gradients))
            if node.target in _LOOKUPS or looked_up.intersection(gradients):
                work *= _LOOKUP_WORK
            first = min(position[part] for part in (node, *markers))
            access = Access(name == "backward", tuple(reads), tuple(gradients), work, first, position[node])
            accesses.append(access)
    return accesses
