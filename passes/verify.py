"""Checks a rewritten graph by replaying it. It never looks at the plan, so it also checks users' passes."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch.fx import Graph, Node, map_arg

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.nodes import arguments, reads_data
from yafsdp_compile.passes.programs import instruction_of
from yafsdp_compile.schedule.layout import ALIGNMENT, Layout
from yafsdp_compile.schedule.program import Instruction


class ScheduleError(RuntimeError):
    """A rewritten graph would read wrong memory or lose a gradient."""


def verify(graph: Graph, weights: Sequence[Layout], trained: Collection[int] = (), size: int | None = None) -> None:
    """Raises `ScheduleError` unless `graph` is safe and reduces exactly the `trained` weights' gradients.

    The arena is as large as the graph's view of it, unless its `size` is given.
    """
    replay = _Replay(graph, weights, size)
    for node in graph.nodes:
        replay.step(node)
    replay.finish(trained)


@dataclass(eq=False)
class _Range:
    weight: int
    start: int
    end: int
    # Weights go from "gathering" to "gathered"; gradients from "written" to "reducing".
    state: str
    overwritten_by: Node | None = None


class _Replay:
    def __init__(self, graph: Graph, weights: Sequence[Layout], size: int | None) -> None:
        self.weights = weights
        self.arena = [node for node in graph.find_nodes(op="placeholder") if node.meta.get("yafsdp_arena")]
        self.size = size or min((node.meta["val"].nbytes for node in self.arena), default=0)
        self.ranges: list[_Range] = []
        self.in_flight: dict[tuple[str, int], list[_Range]] = {}
        self.views: dict[Node, _Range] = {}
        self.reduced: list[int] = []

    def fail(self, problem: str) -> NoReturn:
        raise ScheduleError(f"At node {self.node.name}: {problem}.")

    def name(self, weight: int) -> str:
        return self.weights[weight].name or f"weight {weight}"

    def step(self, node: Node) -> None:
        self.node = node
        if node.target in (ops.unshard, ops.reduce_grad):
            self.fail("a marker is left in the graph. Keep `apply_plan` among the passes")
        viewed = [self.views[arg] for arg in node.all_input_nodes if arg in self.views]
        if node.target in ops.ARENA_OPS:
            if list(arguments(node)[0]) != self.arena:
                self.fail("the first argument must list every arena input, or Inductor may reorder it")
            self.run(instruction_of(node))
        elif any(arg in self.arena for arg in node.all_input_nodes):
            self.view_of_arena(node)
        elif viewed and node.target is torch.ops.aten.as_strided.default:
            self.fail(f"{self.name(viewed[0].weight)} is restrided, which can reach the rest of the arena")
        elif viewed and (not reads_data(node) or node.target is operator.getitem):
            self.views[node] = viewed[0]
            return
        for source in viewed:
            self.read(source)

    def read(self, source: _Range) -> None:
        name, target = self.name(source.weight), self.node.target
        if self.node.op == "output":
            self.fail(f"{name} leaves the graph as a view of the arena, which will be reused")
        if source.overwritten_by is not None:
            self.fail(f"{name} is read after {source.overwritten_by.name} has reused its buffer")
        if source.state != "gathered":
            self.fail(f"{name} is read before its gather_wait")
        # `>>` is `__rshift__`, and `>>=` is `__irshift__`.
        operation = str(getattr(target, "overloadpacket", "")).rpartition(".")[2]
        in_place = operation.startswith("__i") if operation.endswith("__") else operation.endswith("_")
        written: list[Node] = []
        map_arg((self.node.args[:1] if in_place else (), self.node.kwargs.get("out")), written.append)
        if any(self.views.get(node) is source for node in written):
            self.fail(f"{name} is written to, and the write would be lost")

    def view_of_arena(self, node: Node) -> None:
        if node.target is not torch.ops.aten.as_strided.default:
            self.fail("the arena may only be read through as_strided")
        arena, sizes, strides, offset = arguments(node)
        itemsize = arena.meta["val"].itemsize
        start = offset * itemsize
        extent = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
        expected = node.meta.get("yafsdp_weight")
        for found in self.ranges:
            inside = found.start <= start and start + extent * itemsize <= found.end
            if inside and found.state.startswith("gather") and expected in (None, found.weight):
                self.views[node] = found
                return
        name = "a weight" if expected is None else self.name(expected)
        self.fail(f"{name} is read at offset {start}, but was never gathered there or has been overwritten")

    def run(self, instruction: Instruction) -> None:
        kind, bucket, slots = instruction.kind, instruction.bucket, zip(instruction.weights, instruction.offsets)
        if kind == "gather_start":
            self.start("gather", bucket, [self.claim(*slot, "gathering") for slot in slots])
        elif kind == "look_up":
            if not self.weights[instruction.weights[0]].looked_up:
                self.fail(
                    f"the rows of {self.name(instruction.weights[0])} are exchanged, but it is planned as a whole"
                )
        elif kind == "write":
            for slot in slots:
                self.claim(*slot, "written")
        elif kind == "add":
            for slot in slots:
                self.written(*slot, "added to")
        elif kind == "reduce_start":
            self.start("reduce", bucket, [self.take_gradient(*slot) for slot in slots])
        elif kind == "gather_wait":
            for found in self.wait("gather", bucket):
                found.state = "gathered"
        elif kind == "reduce_wait":
            for found in self.wait("reduce", bucket):
                self.ranges.remove(found)
        else:
            # A deferred reduce keeps its memory to the end of the graph.
            self.wait("reduce", bucket)

    def claim(self, weight: int, offset: int, state: str) -> _Range:
        nbytes = self.weights[weight].nbytes if state == "gathering" else self.weights[weight].gradient_nbytes
        if offset < 0 or offset % ALIGNMENT or offset + nbytes > self.size:
            self.fail(f"{self.name(weight)} at offset {offset} is misaligned or outside the arena")
        new = _Range(weight, offset, offset + nbytes, state)
        for old in [old for old in self.ranges if max(old.start, new.start) < min(old.end, new.end)]:
            if old.state != "gathered":
                self.fail(f"{self.name(weight)} overlaps {self.name(old.weight)}, which is still {old.state}")
            old.overwritten_by = self.node
            self.ranges.remove(old)
        self.ranges.append(new)
        return new

    def written(self, weight: int, offset: int, use: str) -> _Range:
        for found in self.ranges:
            if (found.weight, found.start, found.state) == (weight, offset, "written"):
                return found
        self.fail(f"the gradient of {self.name(weight)} is {use} before it is written")

    def take_gradient(self, weight: int, offset: int) -> _Range:
        found = self.written(weight, offset, "reduced")
        found.state = "reducing"
        self.reduced.append(weight)
        return found

    def start(self, kind: str, bucket: int, ranges: list[_Range]) -> None:
        if (kind, bucket) in self.in_flight:
            self.fail(f"the {kind} of bucket {bucket} starts again before its wait")
        self.in_flight[kind, bucket] = ranges

    def wait(self, kind: str, bucket: int) -> list[_Range]:
        if (kind, bucket) not in self.in_flight:
            self.fail(f"the {kind} of bucket {bucket} is waited for, but has not started")
        return self.in_flight.pop((kind, bucket))

    def finish(self, trained: Collection[int]) -> None:
        for kind, bucket in self.in_flight:
            self.fail(f"the {kind} of bucket {bucket} starts but has no wait")
        for weight in sorted({*trained, *self.reduced}):
            count, expected = self.reduced.count(weight), int(weight in trained)
            if count != expected:
                self.fail(f"the gradient of {self.name(weight)} is reduced {count} times instead of {expected}")
