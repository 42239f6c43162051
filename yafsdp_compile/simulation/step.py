"""Plays rewritten graphs as the runtime would, on one stream of compute and the rank's links."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from itertools import accumulate, takewhile

import torch
from torch.fx import GraphModule

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.across_graphs import ALL_REDUCES_IN_FLIGHT, REDUCES_AHEAD_OF_ALL_REDUCE, Arenas, gathers_due
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import arguments
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.simulation.arenas import Arena, Content, Range
from yafsdp_compile.simulation.kernels import Kernel, Kernels, find_kernels
from yafsdp_compile.simulation.network import Network
from yafsdp_compile.simulation.timeline import Lane, Occupancy, Span, Timeline

# Arenas grow until each fits the graphs that it serves, which takes several graphs a few steps.
_WARM_UP_STEPS = 3


def simulate(
    regions: Sequence[Graphs],
    *,
    resident_bytes: int = 0,
    shard_dtype: torch.dtype = torch.float32,
    hardware: Hardware | None = None,
    microbatches: int = 1,
) -> Timeline:
    """Predicts a step that follows an optimizer update, once the first steps are over.

    regions: in forward order, after the passes. Equal blocks may repeat one object, and count as having
        their own weights. The topology is that of the first.
    resident_bytes: what the rank holds throughout: shards of weights and of optimizer state.
    shard_dtype: the dtype of the parameters, in which shards of gradients appear as they are reduced.
    hardware: what the step runs on, if that is not what it was planned for.
    microbatches: how often forward and backward run. Each reduces its gradients.
    """
    if not regions:
        return Timeline((), 0.0, 0.0, 0.0, resident_bytes, 0, 0, ())
    found: dict[GraphModule, Kernels] = {}
    calls = []
    for region, graphs in enumerate(regions):
        for name, module in graphs.modules.items():
            if module not in found:
                found[module] = find_kernels(module.graph, name == "backward")
            calls.append(_Call(region, graphs, name == "backward", found[module]))
    arenas = Arenas(Arena)
    for _ in range(1 + (_WARM_UP_STEPS if len(regions) > 1 else 1)):
        step = _Step(regions, hardware or regions[0].hardware, arenas, shard_dtype)
        timeline = step.play(calls, microbatches, resident_bytes)
    return timeline


class _Call:
    """One graph of one region."""

    def __init__(self, region: int, graphs: Graphs, backward: bool, kernels: Kernels) -> None:
        self.region, self.graphs, self.backward, self.kernels = region, graphs, backward, kernels
        graph = graphs.modules["backward" if backward else "forward"].graph
        inputs = graph.find_nodes(op="placeholder")
        self.arena_bytes = max((n.meta["val"].nbytes for n in inputs if "yafsdp_arena" in n.meta), default=0)
        nodes = [kernel.node for kernel in kernels.kernels if kernel.node.target in ops.ARENA_OPS]
        placing = (ops.gather_start, ops.reduce_start, *ops.GRADIENT_WRITES)
        self.ranges = {n: Range.of(n, region, graphs.weights) for n in nodes if n.target in placing}
        self.gathers = [part for part in self.ranges.values() if not part.gradients]
        steps = (node for node in nodes if node.target not in ops.GRADIENT_WRITES)
        self.leading = [self.ranges[n] for n in takewhile(lambda n: n.target is ops.gather_start, steps)]


class _Step:
    def __init__(
        self, regions: Sequence[Graphs], hardware: Hardware, arenas: Arenas[Arena], shard_dtype: torch.dtype
    ) -> None:
        self.regions, self.arenas, self.shard_size = regions, arenas, shard_dtype.itemsize
        self.hardware, self.topology = hardware, regions[0].topology
        self.network = Network(self.hardware)
        self.now = self.compute_seconds = 0.0
        self.spans: list[Span] = []
        self.contents: list[Content] = []
        # Memory apart from arenas and what is resident, and its height in each compute span.
        self.live = 0
        self.heights: list[tuple[float, int]] = []
        self.scattering: deque[Content] = deque()
        self.joining: deque[tuple[Content, float]] = deque()
        self.gathered: set[tuple[int, int]] = set()
        self.reduced: set[Range] = set()
        self.holder: dict[tuple[int, int], Content] = {}
        self.first_write: dict[tuple[int, int], float] = {}
        # The compute span that is still open.
        self.began, self.height, self.touched = 0.0, 0, list[int]()
        self.region, self.backward = 0, False

    def play(self, calls: list[_Call], microbatches: int, resident_bytes: int) -> Timeline:
        reduces = [part for call in calls for part in call.ranges.values() if part.gradients]
        trained = {(part.region, index) for part in reduces for index in part.weights}
        for arena in self.arenas.arenas:
            # Only frozen weights outlast the optimizer's update. Without a backward, none is known to be frozen.
            frozen = [
                part
                for part in arena.contents
                if trained and trained.isdisjoint((part.region, index) for index in part.weights)
            ]
            arena.contents.clear()
            for part in frozen:
                self._occupy(Content(part, arena, 0.0, 0.0, 0.0))
        for _ in range(microbatches):
            self._microbatch(calls)
        return self._timeline(resident_bytes)

    def _microbatch(self, calls: list[_Call]) -> None:
        forwards = [call for call in calls if not call.backward]
        backwards = [call for call in reversed(calls) if call.backward]
        saved = {call.region: call.kernels.input_bytes - call.kernels.tangent_bytes for call in backwards}
        for order in (forwards, backwards):
            for position, call in enumerate(order):
                self.live += call.kernels.tangent_bytes if call.backward else call.kernels.input_bytes
                self._run(call, next((later for later in order[position + 1 :] if later.leading), None))
                # What a graph returns is charged to the graph that takes it.
                self.live -= call.kernels.output_bytes
                if not call.backward:
                    self.live += saved.get(call.region, 0) - call.kernels.input_bytes
            if order is forwards:
                # The caller keeps the model's outputs.
                outputs = max(0, order[-1].kernels.output_bytes - saved.get(order[-1].region, 0))
                self.live += outputs
        while self.scattering:
            self._finish(self.scattering[-1])
        while self.joining:
            self._join()
        self._close_span()
        self.live -= outputs

    def _run(self, call: _Call, following: _Call | None) -> None:
        self.region, self.backward = call.region, call.backward
        budget = call.graphs.memory_budget
        found = self.arenas.best(call.arena_bytes, call.gathers, ())
        arena = self.arenas.take(found, call.arena_bytes, (), budget) if call.ranges else Arena(0)
        if call.ranges:
            # Ranks check that they agree. A GPU works through its queue meanwhile.
            self._work(self._host_seconds() * 2)
        started: dict[tuple[bool, int], Content] = {}
        left = Counter(node.target for node in call.ranges)
        waiting = list(following.leading if following and call.ranges else ())

        def prefetch() -> None:
            if following is not None and not left[ops.gather_start]:
                unread = [content.range for content in started.values() if not content.range.gradients]
                due = gathers_due(waiting, left[ops.reduce_start], unread)
                del waiting[: sum(map(len, due))]
                self._prefetch(following, due, arena, budget)

        prefetch()
        for kernel in call.kernels.kernels:
            node = kernel.node
            if node.target not in ops.ARENA_OPS or node.target in ops.GRADIENT_WRITES:
                self._kernel(kernel, call.ranges.get(node), arena)
                continue
            self._close_span()
            bucket = arguments(node)[1]
            if (part := call.ranges.get(node)) is not None:
                started[part.gradients, bucket] = (self._reduce if part.gradients else self._gather)(part, arena)
                left[node.target] -= 1
                prefetch()
            elif node.target is not ops.reduce_defer:
                self._finish(started.pop((node.target is ops.reduce_wait, bucket)))
            self.live -= kernel.freed
        self._close_span()

    def _kernel(self, kernel: Kernel, written: Range | None, arena: Arena) -> None:
        seconds = kernel.seconds(self.hardware)
        if written is not None:
            self._claim(written, arena)
            seconds += self._bytes(written) / self.hardware.memory_bandwidth
            self.first_write.update({(self.region, index): self.now for index in written.weights})
        self._allocate(kernel.allocated)
        self._work(seconds)
        self.live -= kernel.freed
        self.touched += kernel.weights
        for index in kernel.weights if written is None else ():
            if (content := self.holder.get((self.region, index))) is not None:
                content.until = self.now

    def _prefetch(self, call: _Call, due: list[list[Range]], busy: Arena, budget: int | None) -> None:
        if due and (arena := self.arenas.take_ahead(call.arena_bytes, call.gathers, [busy], budget)):
            for parts in due:
                contents = [self._gather(part, arena) for part in parts if not arena.holds(part)]
                for content in contents:
                    content.done = content.until = contents[-1].done

    def _gather(self, part: Range, arena: Arena) -> Content:
        keys = [(part.region, index) for index in part.weights]
        if part not in arena.contents:
            self._claim(part, arena)
            secondary = self.topology.secondary_ranks
            local = secondary is not None and self.backward and self.gathered.issuperset(keys)
            ranks = secondary if local and secondary else self.topology.shard_ranks
            # The rank's own part is cast into place, and a secondary shard is copied out.
            moved = self._bytes(part) / ranks + (self._bytes(part) / ranks if local else self._shard_bytes(part))
            moved += 2 * self._bytes(part) / secondary if secondary and not local else 0
            since = self.now
            self._work(self._host_seconds() * len(keys) + moved / self.hardware.memory_bandwidth)
            done = self._send("gather", part, self._bytes(part), ranks)
            self._occupy(Content(part, arena, since, done, done))
            self.gathered.update(keys)
        self.holder.update(dict.fromkeys(keys, arena.contents[part]))
        return arena.contents[part]

    def _reduce(self, part: Range, arena: Arena) -> Content:
        since = min(self.first_write.pop((part.region, index), self.now) for index in part.weights)
        self._work(self._host_seconds() * len(part.weights))
        self._allocate(self._inbox_bytes(part))
        done = self._send("reduce", part, self._bytes(part), self.topology.shard_ranks)
        self.scattering.append(content := Content(part, arena, since, done, done))
        self._occupy(content)
        while self.topology.replicas > 1 and len(self.scattering) > REDUCES_AHEAD_OF_ALL_REDUCE:
            self._finish(self.scattering[0])
        return content

    def _occupy(self, content: Content) -> None:
        content.arena.contents[content.range] = content
        self.contents.append(content)

    def _claim(self, part: Range, arena: Arena) -> None:
        for old in [old for old in arena.contents if old.overlaps(part)]:
            self._finish(arena.contents.pop(old))

    def _finish(self, content: Content) -> None:
        if not content.range.gradients:
            self._wait("gather", content.range, content.done)
        # Reduces finish in the order in which they start.
        while content in self.scattering:
            reduce = self.scattering.popleft()
            part, inbox = reduce.range, self._inbox_bytes(reduce.range)
            self._wait("reduce", part, reduce.done)
            # Rows that arrived one by one are averaged, or a sum is scaled. Later microbatches add to a shard.
            moved = (3 * inbox or 2 * self._shard_bytes(part)) + 3 * self._shard_bytes(part) * (part in self.reduced)
            self._work(moved / self.hardware.memory_bandwidth)
            self._work(self._host_seconds() * len(part.weights))
            self.live -= inbox
            self._allocate(0 if part in self.reduced else self._shard_bytes(part))
            self.reduced.add(part)
            if self.topology.replicas > 1:
                group = self.topology.replicas, self.topology.shard_ranks
                self.joining.append((reduce, self._send("all_reduce", part, self._shard_bytes(part), *group)))
                if len(self.joining) > ALL_REDUCES_IN_FLIGHT:
                    self._join()

    def _join(self) -> None:
        reduce, done = self.joining.popleft()
        self._wait("all_reduce", reduce.range, done)

    def _send(self, lane: Lane, part: Range, nbytes: int, ranks: int, stride: int = 1) -> float:
        start, end = self.network.send(self.now, nbytes, ranks, stride, 2 if lane == "all_reduce" else 1)
        self._record(lane, f"{lane} {part.bucket}", start, end, part)
        return end

    def _wait(self, lane: Lane, part: Range, done: float) -> None:
        if done > self.now:
            self._close_span()
            self._record("wait", f"wait for {lane} {part.bucket}", self.now, done, part)
            self.now = self.began = done

    def _record(self, lane: Lane, name: str, start: float, end: float, part: Range) -> None:
        self.spans.append(Span(lane, name, start, end, self.backward, part.region, part.bucket, part.weights))

    def _work(self, seconds: float) -> None:
        self.compute_seconds += seconds
        self.now = self.network.compute(self.now, seconds)

    def _allocate(self, nbytes: int) -> None:
        self.live += nbytes
        self.height = max(self.height, self.live)

    def _close_span(self) -> None:
        if self.now > self.began:
            name, weights = "backward" if self.backward else "forward", tuple(dict.fromkeys(self.touched))
            self.spans.append(Span("compute", name, self.began, self.now, self.backward, self.region, None, weights))
            self.heights.append((self.now, max(self.height, self.live)))
            self.began, self.height, self.touched = self.now, 0, []

    def _host_seconds(self) -> float:
        """The runtime's Python for one weight of a collective. It holds up compute only on CPUs."""
        return self.hardware.launch_seconds if self.hardware.device == "cpu" else 0.0

    def _bytes(self, part: Range) -> int:
        weights = [self.regions[part.region].weights[index] for index in part.weights]
        return sum(weight.gradient_nbytes if part.gradients else weight.nbytes for weight in weights)

    def _shard_bytes(self, part: Range) -> int:
        weights = [self.regions[part.region].weights[index] for index in part.weights]
        return sum(weight.padded_numel // weight.ranks for weight in weights) * self.shard_size

    def _inbox_bytes(self, part: Range) -> int:
        """On CPUs a reduce receives every other rank's row into new memory."""
        ranks = self.topology.shard_ranks
        return self._bytes(part) // ranks * (ranks - 1) if self.hardware.device == "cpu" else 0

    def _timeline(self, resident_bytes: int) -> Timeline:
        fixed = resident_bytes + self.arenas.nbytes
        if secondary := self.topology.secondary_ranks:
            fixed += sum(self.regions[region].weights[i].nbytes for region, i in self.gathered) // secondary
        arenas = list(dict.fromkeys(content.arena for content in self.contents))
        base = dict(zip(arenas, accumulate((arena.nbytes for arena in arenas), initial=0)))
        occupancy = tuple(
            Occupancy(
                region=content.range.region,
                bucket=content.range.bucket,
                kind="gradients" if content.range.gradients else "weights",
                offset=base[content.arena] + content.range.start,
                nbytes=content.range.end - content.range.start,
                start=content.since,
                end=content.until,
                weights=content.range.weights,
            )
            for content in self.contents
        )
        memory = tuple((time, fixed + height) for time, height in self.heights)
        return Timeline(
            spans=tuple(sorted(self.spans, key=lambda span: span.start)),
            step_seconds=self.now,
            compute_seconds=self.compute_seconds,
            exposed_seconds=max(0.0, self.now - self.compute_seconds),
            peak_bytes=max((nbytes for _, nbytes in memory), default=fixed),
            bytes_sent=round(self.network.bytes_sent),
            bytes_between_hosts=round(self.network.bytes_between_hosts),
            occupancy=occupancy,
            arena_bytes=self.arenas.nbytes,
            memory=memory,
        )
