"""Runs programs. It decides which collective starts, is waited for or is spared; its effects do the rest.

Every decision follows from the sequence of calls alone, so all ranks make the same ones, and so does a simulation.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from yafsdp_compile.schedule.calls import Call, CallPlan, Range, joined
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.schedule.program import Instruction

# On CPUs an all-reduce starts when its reduce is waited for, which with memory to spare would be after backward.
# Until then offloaded gradients would stay on the device, too.
_REDUCES_AHEAD = 2
_ALL_REDUCES_IN_FLIGHT = 4
# An offloaded gradient leaves the device when the host has waited for its copy. The host does so this many reduces
# after the wait for its own, so that the device has work queued meanwhile.
_DOWNLOADS_IN_FLIGHT = 2


class GatherHandle(Protocol):
    def wait(self) -> None:
        """Afterwards the weights may be read. It is safe to call again."""


class ReduceHandle(Protocol):
    def wait(self) -> None:
        """Afterwards the range may be written to."""

    def download(self) -> None:
        """Has the offloaded shards of the result copied to the host, as soon as they are final."""

    def finish(self) -> None:
        """Waits for the replicas and the host too, and hands the gradients over."""


G = TypeVar("G", bound=GatherHandle, covariant=True)


class Effects(Protocol[G]):
    def allocate(self, nbytes: int) -> None:
        """Replaces the arena."""

    def upload(self, part: Range) -> None:
        """Starts to copy this rank's offloaded shards into their rows of the range. The gather that follows waits."""

    def gather(self, part: Range, from_kept: bool, keep: bool) -> G:
        """A rank may `keep` what it has uploaded, or its secondary shards, and gather `from_kept` in backward."""

    def gather_members(self, part: Range) -> Sequence[G]:
        """Nothing of them is kept."""

    def look_up(self, call: Call, table: int, indices: Any) -> Any:
        """Exchanges rows of a table with the other ranks. Without `indices`, this rank wants none."""

    def exchange(self, tokens: Any) -> None:
        """Sends tokens to or from other ranks, and waits for that."""

    def reduce(self, part: Range, call: Call, void: bool) -> ReduceHandle:
        """A `void` reduce sends zeros."""


class Executor(Generic[G]):
    def __init__(self, effects: Effects[G], topology: MeshPlan) -> None:
        self.effects, self.topology = effects, topology
        self.arena_bytes = self.collectives = 0
        self.keeps_uploads = False
        self.weights: dict[Range, G] = {}
        self._reducing: dict[Range, ReduceHandle] = {}
        self._joining: deque[ReduceHandle] = deque()
        # The weights whose shards a rank has kept, and the range from which forward last read each weight.
        self._kept: set[object] = set()
        self._read_from: dict[object, Range] = {}
        self._left: deque[tuple[Range, list[Range]]] = deque()
        self._lookups: deque[tuple[int, int]] = deque()
        self._started: dict[tuple[bool, int], Range] = {}
        self._follow: Callable[[int], None] | None = None

    def reserve(self, nbytes: int, most: int | None = None) -> None:
        """Makes the arena at least `nbytes` large, and shrinks it if it is larger than `most`."""
        if not nbytes <= self.arena_bytes <= max(nbytes, most or self.arena_bytes):
            self.finish_reduces()
            self.drop(list(self.weights))
            self.effects.allocate(nbytes)
            self.arena_bytes = nbytes

    def enter(self, call: Call, call_plan: CallPlan, void: bool = False) -> None:
        """Begins a call. Its graph then gives the instructions, through `run` or the methods that it calls."""
        if call.opens and call.in_backward:
            # A shard may have been written to between two reads, and backward must see what the last one saw.
            read = self._read_from
            self.drop([part for part in self.weights if {*map(read.get, part.keys)} != {part}])
        self.call, self.call_plan, self._void = call, call_plan, void
        self._left = deque(zip(call_plan.starts, call_plan.ahead[1:]))
        self._lookups = deque(call.binding.program.lookups)
        for part in call_plan.ahead[0]:
            self._gather(part)

    def start(self) -> None:
        """Starts the program's next collective."""
        part, ahead = self._left.popleft()
        gradients = part.instruction.gradients
        self._started[gradients, part.instruction.bucket] = part
        if gradients:
            self._reduce(part)
        else:
            self._gather(part)
            if not self.call.in_backward:
                self._read_from.update(dict.fromkeys(part.keys, part))
        for part in ahead:
            self._gather(part)

    def look_up(self, indices: Any = None) -> Any:
        """Runs the program's next lookup."""
        self._count()
        return self.effects.look_up(self.call, self._lookups.popleft()[1], indices)

    def exchange(self, tokens: Any) -> None:
        self.effects.exchange(tokens)

    def wait_for_gather(self, bucket: int) -> None:
        self.weights[self._started[False, bucket]].wait()

    def wait_for_reduce(self, bucket: int) -> None:
        self._release_through(self._started[True, bucket])

    def write(self, weights: Sequence[int], offsets: Sequence[int]) -> Range:
        """Clears the range that these gradients are about to be written to."""
        writes, key = self.call_plan.writes, (*weights, *offsets)
        if key not in writes:
            writes[key] = self.call_plan.place(Instruction("write", -1, tuple(weights), tuple(offsets)))
        self._claim(writes[key])
        return writes[key]

    def play_out(self, rest: Iterable[tuple[Call, CallPlan]], follow: Callable[[int], None] | None = None) -> None:
        """Runs only the collectives: those left of a call that raised, then those of the `rest`.

        Exchanges of tokens are left to `follow`, which hears before each other collective how many there have been.
        """
        self._void, self._follow = True, follow
        try:
            while self._left or self._lookups:
                self.look_up() if self._lookups and self._lookups[0][0] == len(self._left) else self.start()
            for call, call_plan in rest:
                self.enter(call, call_plan, void=True)
                self.play()
        finally:
            self._follow = None

    def play(self) -> None:
        """Runs the collectives of the call that has been entered, and none of its compute."""
        # It waits where the graph would, because on gloo a wait may start a collective that others need.
        for instruction in self.call.binding.program.instructions:
            self.run(instruction)

    def run(self, instruction: Instruction, operand: Any = None) -> None:
        match instruction.kind:
            case "gather_start" | "reduce_start":
                self.start()
            case "gather_wait":
                self.wait_for_gather(instruction.bucket)
            case "reduce_wait":
                self.wait_for_reduce(instruction.bucket)
            case "write" | "add":
                self.write(instruction.weights, instruction.offsets)
            case "look_up":
                self.look_up(operand)
            case "exchange" if operand is not None:
                self.exchange(operand)

    def drop(self, parts: Iterable[Range]) -> None:
        for part in parts:
            self.weights.pop(part).wait()

    def forget(self, but: Collection[Range] = ()) -> None:
        """Says that the shards may differ from all that was gathered or kept, `but` for these ranges."""
        self.drop([part for part in self.weights if part not in but])
        self._kept.intersection_update(copy for part in self.weights for copy in part.copies)
        self._read_from = {key: part for key, part in self._read_from.items() if part in self.weights}

    def finish_reduces(self, keys: set[Any] | None = None) -> None:
        """All, or at least those of these weights."""
        for part in [part for part in self._reducing if keys is None or not keys.isdisjoint(part.keys)]:
            self._release_through(part)
        while self._joining:
            self._joining.popleft().finish()

    def drain(self) -> None:
        self.finish_reduces()
        for gathering in self.weights.values():
            gathering.wait()

    def _count(self) -> None:
        if self._follow is not None:
            self._follow(self.collectives)
        self.collectives += 1

    def _gather(self, part: Range) -> None:
        if part.members:
            return self._gather_members(part)
        if part in self.weights:
            return None
        self._claim(part)
        self._count()
        from_kept = self.call.in_backward and self._kept.issuperset(part.copies)
        may_keep = (self.keeps_uploads and part.offloaded) or self.topology.secondary_ranks is not None
        keep = may_keep and not self.call.in_backward
        if part.offloaded and not from_kept:
            self.effects.upload(part)
        self.weights[part] = self.effects.gather(part, from_kept, keep)
        if keep:
            self._kept.update(part.copies)
        elif not self.call.in_backward:
            self._kept.difference_update(part.copies)
        return None

    def _gather_members(self, part: Range) -> None:
        if part.offloaded or self.topology.secondary_ranks is not None:
            for member in part.members:
                self._gather(member)
        elif missing := [member for member in part.members if member not in self.weights]:
            for member in missing:
                self._claim(member)
            self._count()
            self.weights.update(zip(missing, self.effects.gather_members(joined(missing))))

    def _reduce(self, part: Range) -> None:
        self._claim(part)
        self._count()
        self._reducing[part] = self.effects.reduce(part, self.call, self._void)
        if part.offloaded:
            self._reducing[part].download()
        if (self.topology.replicas > 1 or part.offloaded) and len(self._reducing) > _REDUCES_AHEAD:
            self._release_through(next(iter(self._reducing)))

    def _claim(self, new: Range) -> None:
        for old in (*self.weights, *self._reducing):
            # `overlaps`, written out because every gradient's write comes through here.
            if old is new or (new.start < old.end and old.start < new.end):
                self.drop([old]) if old in self.weights else self._release_through(old)

    def _release_through(self, last: Range) -> None:
        """Reduces finish in the order in which they start."""
        while last in self._reducing:
            reducing = self._reducing.pop(part := next(iter(self._reducing)))
            reducing.wait()
            self._joining.append(reducing)
            if len(self._joining) > self._in_flight(part):
                self._joining.popleft().finish()

    def _in_flight(self, part: Range) -> int:
        """How many reduces may be on their way to other hosts or to host memory, after this one has left the arena."""
        if self.topology.replicas > 1:
            return _ALL_REDUCES_IN_FLIGHT
        has_levels = self.topology.host_ranks is not None and any(layout.wider_sum for layout in part.layouts)
        return _DOWNLOADS_IN_FLIGHT if part.offloaded else int(has_levels)
