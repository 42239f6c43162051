"""Turns the markers into the plan's gathers, arena views and reduces."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch.fx import Graph, Node

from yafsdp_compile.passes import context_ops, expert_ops, ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments, call, calls_of, fake_mode
from yafsdp_compile.passes.partitioned.restride import restride
from yafsdp_compile.passes.programs import instruction_of
from yafsdp_compile.schedule.layout import ALIGNMENT, align
from yafsdp_compile.schedule.planning.types import Event, Plan

aten = torch.ops.aten


def apply_plan(graphs: Graphs) -> None:
    """Adds the arena as the last inputs of each graph, and places the plan's events along the compute.

                                        gather_start(arena, 0, [0], [512], False)
        w = unshard(0)                  gather_wait(arena, 0)
        y = mm(x, w)           ->       w = as_strided(arena_float32, ..., 128); y = mm(x, w)
        reduce_grad(g, 0)               write_gradients(arena, [0], [1024], [g])
                                        reduce_start(arena, 0, [0], [1024])

    Between two stages, starts go as early as they can and waits as late. Tokens on their way to other ranks share
    the link, as do an embedding's rows, and compute waits for them, so no start goes just ahead of them.
    """
    if graphs.plan is None:
        raise ValueError("apply_plan needs graphs.plan. Keep `schedule`, or a pass that sets it, before it.")
    for name, module in graphs.modules.items():
        _Lowering(graphs, graphs.plan, module.graph, backward=name == "backward").run()


class _Lowering:
    def __init__(self, graphs: Graphs, plan: Plan, graph: Graph, backward: bool) -> None:
        self.weights, self.device = graphs.weights, graphs.device
        self.plan, self.graph = plan, graph
        self.nodes = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.numbers = [number for number, stage in enumerate(plan.stages) if stage.backward == backward]
        self.markers = calls_of(graph, ops.reduce_grad)
        self.marker_of = {arguments(marker)[2]: marker for marker in self.markers}
        self.arena: dict[torch.dtype, Node] = {}

    def run(self) -> None:
        if not self.numbers:
            return
        self._add_arena()
        previous_end = -1
        for number in self.numbers:
            stage, events = self.plan.stages[number], self.plan.events[number]
            early = next((i for i, event in enumerate(events) if event.kind.endswith("wait")), len(events))
            begin = max(stage.first, previous_end + 1)
            begin += 2 * self._is_lookup(self.nodes[min(begin + 1, len(self.nodes) - 1)], self.nodes[begin])
            between = range(previous_end + 1, begin)
            exchanges = [at for at in between if self._is_exchange(self.nodes[at])]
            self._emit(events[:early], max(exchanges, default=previous_end) + 1)
            self._emit(events[early:], begin)
            self._write_gradients(self.plan.events[number + 1], begin)
            previous_end = max(previous_end, stage.last)
        if self.numbers[-1] == len(self.plan.stages) - 1:
            self._emit(self.plan.events[-1], previous_end + 1)
        self._exchange_rows()
        self._view_weights()
        self._drop_markers()

    def _is_lookup(self, node: Node, read: Node) -> bool:
        is_table = read.target is ops.unshard and self.weights[arguments(read)[2]].looked_up
        return is_table and node.target is aten.embedding.default and node.args[0] is read

    def _is_exchange(self, node: Node) -> bool:
        moves_tokens = node.target in (*expert_ops.MOVES, context_ops.all_to_all)
        return moves_tokens or any(self._is_lookup(node, arg) for arg in node.all_input_nodes)

    def _add_arena(self) -> None:
        reads = calls_of(self.graph, ops.unshard)
        dtypes = sorted({arguments(node)[4] for node in reads} or {torch.uint8}, key=str)
        inputs = self.graph.find_nodes(op="placeholder")
        (reads or self.markers)[0].all_input_nodes[0].meta["yafsdp_token"] = True
        self.body = self.nodes.index(inputs[-1]) + 1
        with self.graph.inserting_before(self.nodes[self.body]), fake_mode(self.graph):
            for dtype in dtypes:
                node = self.arena[dtype] = self.graph.placeholder(f"arena_{str(dtype).removeprefix('torch.')}")
                numel = max(self.plan.arena_bytes, ALIGNMENT) // dtype.itemsize
                node.meta.update(val=torch.empty(numel, dtype=dtype, device=self.device), yafsdp_arena=True)

    def _insert(self, position: int, op: object, *args: object) -> None:
        with self.graph.inserting_before(self.nodes[max(position, self.body)]):
            call(self.graph, op, list(self.arena.values()), *args)

    def _layout(self, event: Event) -> tuple[list[int], list[int]]:
        bucket = self.plan.buckets[event.bucket]
        if event.kind == "gather_start":
            members, sizes = bucket.weights, [self.weights[i].nbytes for i in bucket.weights]
        else:
            members, sizes = bucket.trained, [self.weights[i].gradient_nbytes for i in bucket.trained]
        return list(members), list(accumulate(map(align, sizes[:-1]), initial=event.offset))

    def _write_gradients(self, following: Sequence[Event], begin: int) -> None:
        """Each as soon as it exists and its stage has begun, which frees what it was computed from."""
        # A write claims all of the arena between its gradients, so each bucket has its own.
        due: dict[tuple[int, int], list[tuple[int, int, Node]]] = {}
        for event in (event for event in following if event.kind == "reduce_start"):
            for index, offset in zip(*self._layout(event)):
                gradient = arguments(self.marker_of[index])[1]
                due.setdefault((max(begin, self.position[gradient] + 1), event.bucket), []).append(
                    (index, offset, gradient)
                )
        for (position, _), writes in due.items():
            self._insert(position, ops.write_gradients, *map(list, zip(*writes)))

    def _emit(self, events: Sequence[Event], position: int) -> None:
        for event in events:
            details = self._layout(event) if event.kind.endswith("start") else ()
            kept = (event.kept,) if event.kind == "gather_start" else ()
            self._insert(position, getattr(ops, event.kind), event.bucket, *details, *kept)

    def _exchange_rows(self) -> None:
        for node in calls_of(self.graph, aten.embedding.default):
            read, indices = arguments(node)[:2]
            if self._is_lookup(node, read):
                _, _, index, (_, width), dtype = arguments(read)
                with self.graph.inserting_before(node):
                    rows = call(self.graph, ops.look_up, list(self.arena.values()), index, indices, width, dtype)
                node.replace_all_uses_with(rows)
                for unused in (node, *[read] * (len(read.users) == 1)):
                    self.graph.erase_node(unused)

    def _view_weights(self) -> None:
        offset_of: dict[int, int] = {}
        for node in list(self.graph.nodes):
            if node.target is ops.gather_start:
                gather = instruction_of(node)
                offset_of.update(zip(gather.weights, gather.offsets))
            elif node.target is ops.unshard:
                _, _, index, shape, dtype, *part = arguments(node)
                weight, offset = self.weights[index], (offset_of.get(index, 0) + sum(part)) // dtype.itemsize
                strides = list(weight.strides if weight.cut else node.meta["val"].stride())
                with self.graph.inserting_before(node):
                    view = call(self.graph, aten.as_strided.default, self.arena[dtype], shape, strides, offset)
                    view.meta["yafsdp_weight"] = index
                    if not weight.cut or not restride(node, view):
                        node.replace_all_uses_with(call(self.graph, ops.copy_out, view) if weight.cut else view)
                self.graph.erase_node(node)

    def _drop_markers(self) -> None:
        """The markers only add up to the anchor's gradient, whose value nobody reads."""
        sums = set(self.markers)
        output = self.graph.output_node()
        for node in self.graph.nodes:
            if node is not output and sums.intersection(node.all_input_nodes):
                sums.add(node)
        for total in sums.intersection(output.all_input_nodes):
            with self.graph.inserting_before(output):
                zero = call(self.graph, aten.full.default, [], 0.0, dtype=torch.float32, device=self.device)
            output.replace_input_with(total, zero)
        self.graph.eliminate_dead_code(lambda node: node not in sums)
