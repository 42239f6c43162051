"""Checks Inductor's kernels against the verified graph, whose order it need not keep."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Graph, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import expert_ops, ops
from yafsdp_compile.passes.nodes import view_chain
from yafsdp_compile.passes.verify import ScheduleError


def check_kernel_order(graph: Graph, kernels: Sequence[_torch.inductor.ScheduledKernel]) -> None:
    """A kernel may read the arena only between the two arena operators that its reader lies between in `graph`."""
    planned: list[Node] = []
    readers: dict[Node, int] = {}
    exchanges: dict[Node, int] = {}
    for node in graph.nodes:
        if node.target in ops.ARENA_OPS:
            planned.append(node)
        elif any(view_chain(arg)[0].meta.get("yafsdp_arena") for arg in node.all_input_nodes):
            readers[node] = len(planned)
        if node.target in expert_ops.EXCHANGES:
            exchanges[node] = len(planned)
    arena = {node.name for node in graph.find_nodes(op="placeholder") if node.meta.get("yafsdp_arena")}

    done = 0
    for kernel in kernels:
        if kernel.operator in ops.ARENA_OPS:
            if planned[done] not in kernel.origins:
                raise _moved(planned[done].name)
            done += 1
        elif kernel.operator in expert_ops.EXCHANGES:
            if not any(exchanges.get(origin) == done for origin in kernel.origins):
                raise _moved("an exchange of tokens")
        elif kernel.reads & arena and not any(readers.get(origin) == done for origin in kernel.origins):
            culprits = (f"{node.name}, which reads a weight," for node in kernel.origins if node in readers)
            raise _moved(next(culprits, "a read of a weight"))
    if done < len(planned):
        raise _moved(planned[done].name)


def _moved(what: str) -> ScheduleError:
    return ScheduleError(
        f"Inductor moved {what} across a collective, which could give wrong results. Leave out any Inductor option "
        f'or pass that reorders kernels, or compile with options={{"inductor": False}}.'
    )
