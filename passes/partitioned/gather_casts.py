"""Gathers a weight in the dtype that all its readers cast it to, as they do under autocast."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node, map_arg

from yafsdp_compile._torch.graphs import lie_alike
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import CASTS, arguments, call, calls_of, reads_data, view_chain, viewed
from yafsdp_compile.passes.partitioned.localize_reads import UNSAFE_VIEWS
from yafsdp_compile.passes.pieces import noting_names


@noting_names()
def gather_casts(graphs: Graphs) -> None:
    """Moves the cast down ahead of the gather, and the gradient's cast up behind the reduce. No number changes.

        w = unshard(0, float32)                 w = unshard(0, bfloat16)
        y = mm(x, to(w, bfloat16))      ->      y = mm(x, w)
        reduce_grad(to(g, float32), 0)          reduce_grad(g, 0)

    A weight that anything reads in float32, such as a norm's, stays as it is. So does a gradient that is a sum in
    float32. `schedule` then decides whether the others travel narrow.
    """
    reads: dict[int, list[Node]] = {}
    for module in graphs.modules.values():
        for read in calls_of(module.graph, ops.unshard):
            reads.setdefault(arguments(read)[2], []).append(read)
    weights, replaced = list(graphs.weights), set[Node]()
    for index, markers in reads.items():
        readers = [(view, user) for read in markers for view in _views(read) for user in view.users if reads_data(user)]
        dtypes = {_cast_dtype(view, user) for view, user in readers}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        if dtype is None or (cast := weights[index].read_as(dtype)) is weights[index]:
            continue
        weights[index] = cast
        for view, user in readers:
            read, *views = view_chain(view)
            with user.graph.inserting_before(user):
                narrow = call(user.graph, ops.unshard, *arguments(read)[:4], dtype)
                narrow.meta = {**read.meta, "val": narrow.meta["val"]}
                narrow.meta.pop("tensor_meta", None)
                user.replace_all_uses_with(_repeat(user.graph, views, read, narrow))
            replaced.update([read, *views, user])
    for module in graphs.modules.values():
        for marker in calls_of(module.graph, ops.reduce_grad):
            _, gradient, index = arguments(marker)
            if weights[index] is not graphs.weights[index]:
                replaced.update(_drop_widening(marker, gradient, weights[index].dtype))
        module.graph.eliminate_dead_code(lambda node: node not in replaced)
    graphs.weights = tuple(weights)


def _views(node: Node) -> list[Node]:
    """The node, and all views of it."""
    return [node, *(view for user in node.users if viewed(user) is node for view in _views(user))]


def _cast_dtype(source: Node, cast: Node) -> torch.dtype | None:
    """Its dtype, if it is a cast whose readers cannot tell its result from a view of a weight."""
    if cast.target not in CASTS or any(view.target in UNSAFE_VIEWS for view in (*view_chain(source), *_views(cast))):
        return None
    old, new = source.meta["val"], cast.meta["val"]
    return new.dtype if lie_alike(old, new) else None


def _drop_widening(marker: Node, gradient: Node, dtype: torch.dtype) -> list[Node]:
    """Returns the nodes that the marker no longer needs."""
    cast, *views = view_chain(gradient)
    if cast.target not in CASTS or any(view.target in UNSAFE_VIEWS for view in views):
        return []
    narrow = cast.all_input_nodes[0]
    if narrow.meta["val"].dtype != dtype or not lie_alike(narrow.meta["val"], cast.meta["val"]):
        return []
    # At the gradient's place, which is what the plan goes by.
    with marker.graph.inserting_before(gradient):
        marker.update_arg(1, _repeat(marker.graph, views, cast, narrow))
    return [cast, *views]


def _repeat(graph: Graph, views: list[Node], old: Node, new: Node) -> Node:
    """Takes the same views of `new` that lead on from `old`."""
    for view in views:
        args, kwargs = map_arg((view.args, view.kwargs), lambda arg: new if arg is old else arg)  # noqa: B023
        old, new = view, call(graph, view.target, *args, **kwargs)
    return new
