"""The executor's simulated effects: a clock, a count of memory, and a record of both."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from yafsdp_compile.schedule.calls import Call, Range
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.planning.search import natural_bucket_bytes
from yafsdp_compile.schedule.planning.types import Price
from yafsdp_compile.simulation.network import Network
from yafsdp_compile.simulation.timeline import Lane, Occupancy, Span, Timeline


@dataclass(eq=False)
class Content:
    """A range in use: first written at `since`, its collective over at `done`, last needed at `until`."""

    effects: SimulatedEffects
    part: Range
    since: float
    done: float
    until: float
    # For gradients: when all hosts have averaged them, when the host has them, and the memory that receives them.
    joined: float = 0.0
    downloaded: float = 0.0
    inbox: int = 0

    def wait(self) -> None:
        self.effects.wait("reduce" if self.part.instruction.gradients else "gather", self.part, self.done)

    def download(self) -> None:
        self.downloaded = self.effects.copy("download", self.part, max(self.done, self.joined))

    def finish(self) -> None:
        self.effects.deliver(self)


class SimulatedEffects:
    """A weight's key is the position of its region and its index there."""

    def __init__(self, costs: Costs, shard_dtype: torch.dtype) -> None:
        self.costs, self.hardware, self.topology = costs, costs.hardware, costs.topology
        self.shard_dtype, self.on_cpu = shard_dtype, costs.hardware.device == "cpu"
        self.arena_bytes = 0
        self.kept: dict[object, int] = {}
        self.begin_step([])

    def begin_step(self, held: list[Content]) -> None:
        self.network = Network(self.costs)
        self.now = self.compute_seconds = 0.0
        self.spans: list[Span] = []
        self.contents = held
        for content in held:
            content.since = content.done = content.until = 0.0
        # Memory apart from the arena and what is resident, and its height in each compute span.
        self.live = 0
        self.heights: list[tuple[float, int]] = []
        self.reduced: set[Range] = set()
        self._uploaded: dict[Range, float] = {}
        self.first_write: dict[object, float] = {}
        # The compute span that is still open.
        self.began, self.height, self.touched = 0.0, 0, list[int]()
        self.region, self.backward = 0, False

    def allocate(self, nbytes: int) -> None:
        self.arena_bytes = nbytes

    def upload(self, part: Range) -> None:
        self._uploaded[part] = self.copy("upload", part, self.now)

    def copy(self, lane: Lane, part: Range, now: float) -> float:
        """Moves the offloaded shards, and returns when that ends. One that is cast passes through the device whole."""
        layouts = [layout for layout in part.layouts if layout.offload]
        cast = (one for one in layouts if self.shard_dtype != (one.dtype if lane == "upload" else one.sum_dtype))
        passing = max((one.piece_numel for one in cast), default=0) * self.shard_dtype.itemsize
        self.use(passing, passing)
        start, end = self.network.occupy(now, self.costs.host_copy(), self._shard_bytes(part, offloaded=True), lane)
        self._record(lane, lane, start, end, part)
        return end

    def gather(self, part: Range, from_kept: bool, keep: bool) -> Content:
        since = self.now
        for key, layout in zip(part.keys, part.layouts):
            secondary = self.costs.for_experts(layout.expert_ranks).topology.secondary_ranks
            is_kept = bool(secondary or layout.offload)
            if layout.encoded or keep:
                self.kept[key] = sum(layout.encoded) or layout.nbytes // (secondary or layout.ranks) * is_kept
        own = sum(layout.nbytes / layout.ranks for layout in part.layouts if not layout.offload)
        cast = 2 * own if from_kept else self._shard_bytes(part, offloaded=False) + own
        self._handle(part, cast + 2 * keep * sum(self.kept.get(key, 0) for key in part.keys))
        ready = max(self.now, self._uploaded.pop(part, 0.0))
        done = max(
            self._send("gather", part, ready, costs.gather(from_kept), _bytes(part, layouts))
            for costs, layouts in self._by_ranks(part)
        )
        self.contents.append(Content(self, part, since, done, done))
        return self.contents[-1]

    def gather_members(self, part: Range) -> list[Content]:
        return [self.gather(member, False, False) for member in part.members]

    def compare(self, part: Range) -> None:
        """Forward makes sure that prefetched weights still equal their shards."""
        own = sum(layout.nbytes / layout.ranks for layout in part.layouts)
        if part.offloaded and not self.on_cpu:
            self.wait("upload", part, self.copy("upload", part, self.now))
        self.work((self._shard_bytes(part) + own * (1 if self.on_cpu else 5)) / self.hardware.memory_bandwidth)

    def reduce(self, part: Range, call: Call, void: bool) -> Content:
        since, nbytes = min(self.first_write.pop(key, self.now) for key in part.keys), _bytes(part, part.layouts)
        self._handle(part, 0)
        layout = max(part.layouts, key=lambda one: one.numel)
        done = joined = self.now
        for costs, layouts in self._by_ranks(part):
            price, size = costs.reduce(layout), _bytes(part, layouts)
            done = max(done, first := self._send("reduce", part, self.now, price, size))
            joined = max(joined, self._send("reduce", part, first, price.then, size) if price.then else first)
        if self.topology.replicas > 1:
            joined = self._send("all_reduce", part, joined, self.costs.all_reduce(), self._shard_bytes(part))
        self.contents.append(content := Content(self, part, since, done, done, joined))
        own = sum(one.gradient_nbytes // one.ranks for one in part.layouts)
        content.inbox = nbytes - own if self.on_cpu else self._shard_bytes(part)
        self.use(content.inbox)
        if layout.wider_sum is not None and not self.on_cpu:
            passing = nbytes // -(-2 * nbytes // natural_bucket_bytes(self.costs.prices()) or 1)
            self.use(passing, passing)
        return content

    def look_up(self, call: Call, table: int, nbytes: int) -> None:
        self.exchange((nbytes, self.topology.shard_ranks))

    def exchange(self, tokens: tuple[int, int]) -> None:
        self.wait_for_tokens(self.send_tokens(*tokens))

    def send_tokens(self, nbytes: int, ranks: int) -> float:
        """They queue behind the collectives that have started. Returns when they will have come."""
        self.close_span()
        start, end = self.network.send(self.now, self.costs.exchange(ranks), nbytes)
        self.spans.append(Span("tokens", "tokens", start, end, self.backward, self.region, None, ()))
        return end

    def wait_for_tokens(self, end: float) -> None:
        self.close_span()
        if end > self.now:
            self.spans.append(Span("wait", "wait for tokens", self.now, end, self.backward, self.region, None, ()))
            self.now = self.began = end

    def deliver(self, content: Content) -> None:
        part, shards = content.part, self._shard_bytes(content.part, offloaded=False)
        self.wait("all_reduce" if self.topology.replicas > 1 else "reduce", part, content.joined)
        self.wait("download", part, content.downloaded)
        # A CPU averages the pieces that it has received. Later microbatches add to a shard.
        self._handle(part, 3 * content.inbox * self.on_cpu + 3 * shards * (part in self.reduced))
        self.live -= content.inbox
        self.use(0 if part in self.reduced else shards)
        self.reduced.add(part)

    def wait(self, lane: Lane, part: Range, done: float) -> None:
        if done > self.now:
            self.close_span()
            self._record("wait", f"wait for {lane}", self.now, done, part)
            self.now = self.began = done

    def work(self, seconds: float) -> None:
        self.compute_seconds += seconds
        self.now = self.network.compute(self.now, seconds)

    def use(self, allocated: int, freed: int = 0) -> None:
        self.height = max(self.height, self.live + allocated)
        self.live += allocated - freed

    def close_span(self) -> None:
        if self.now > self.began:
            name, weights = "backward" if self.backward else "forward", tuple(dict.fromkeys(self.touched))
            self.spans.append(Span("compute", name, self.began, self.now, self.backward, self.region, None, weights))
            self.heights.append((self.now, max(self.height, self.live)))
            self.began, self.height, self.touched = self.now, 0, []

    def timeline(self, resident_bytes: int) -> Timeline:
        fixed = resident_bytes + self.arena_bytes + sum(self.kept.values())
        occupancy = tuple(
            Occupancy(
                region=(part := content.part).keys[0][0],
                bucket=part.instruction.bucket,
                kind="gradients" if part.instruction.gradients else "weights",
                offset=part.start,
                nbytes=part.end - part.start,
                start=content.since,
                end=content.until,
                weights=part.instruction.weights,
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
            arena_bytes=self.arena_bytes,
            memory=memory,
        )

    def _by_ranks(self, part: Range) -> list[tuple[Costs, list[Layout]]]:
        """Experts are shared by other ranks than the rest of a bucket, and travel by themselves."""
        return [
            (self.costs.for_experts(ranks), [one for one in part.layouts if one.expert_ranks == ranks])
            for ranks in dict.fromkeys(one.expert_ranks for one in part.layouts)
        ]

    def _handle(self, part: Range, moved: float) -> None:
        """The work around a collective. The runtime's Python for each weight holds up compute only on CPUs."""
        self.work(self.hardware.launch_seconds * len(part.keys) * self.on_cpu + moved / self.hardware.memory_bandwidth)

    def _send(self, lane: Lane, part: Range, now: float, price: Price, nbytes: int) -> float:
        if not price.sent or not nbytes:
            return now
        start, end = self.network.send(now, price, nbytes, lane == "all_reduce")
        self._record(lane, lane, start, end, part)
        return end

    def _record(self, lane: Lane, name: str, start: float, end: float, part: Range) -> None:
        bucket, weights = part.instruction.bucket, part.instruction.weights
        self.spans.append(Span(lane, f"{name} {bucket}", start, end, self.backward, part.keys[0][0], bucket, weights))

    def _shard_bytes(self, part: Range, offloaded: bool | None = None) -> int:
        layouts = (layout for layout in part.layouts if offloaded in (None, layout.offload))
        return sum(one.piece_numel * (1 if one.dtype == torch.uint8 else self.shard_dtype.itemsize) for one in layouts)


def _bytes(part: Range, layouts: Iterable[Layout]) -> int:
    return sum(layout.gradient_nbytes if part.instruction.gradients else layout.nbytes for layout in layouts)
