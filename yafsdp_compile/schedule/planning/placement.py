"""Gives every gather and reduce an offset in the arena, a start and a wait.

The arena is a cache whose future is known. Stage by stage, each bucket that is needed takes the range
that is free early enough and whose content is needed last. What nothing overwrites stays gathered, so
a growing budget moves from ZeRO-3 to ZeRO-2 one bucket at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from yafsdp_compile.schedule.planning.arena import NEVER, ArenaModel, Lease
from yafsdp_compile.schedule.planning.types import Bucket, Event, EventKind, Plan, Policy, Stage

# Losing a weight that this step still needs is as bad as starting this many stages late.
_EVICTION_STAGES = 1.5


def minimum_bytes(buckets: Sequence[Bucket], stages: Sequence[Stage]) -> int:
    """The smallest budget that `place` accepts: the pool, and the largest stage."""
    needs = (sum(need.nbytes for need in _needs(buckets, stage)) for stage in stages)
    return _pool_bytes(buckets) + max(needs, default=0)


def place(buckets: Sequence[Bucket], stages: Sequence[Stage], budget: int, policy: Policy) -> Plan:
    assert budget >= minimum_bytes(buckets, stages)
    placer = _Placer(buckets, stages, budget, policy)
    for now in range(len(stages)):
        placer.place_stage(now)
    return Plan(tuple(buckets), tuple(stages), placer.events(), placer.arena_bytes, policy)


class _Need(NamedTuple):
    bucket: int
    nbytes: int
    gradient: bool


def _pool_bytes(buckets: Sequence[Bucket]) -> int:
    return sum(bucket.nbytes for bucket in buckets if bucket.pool)


def _needs(buckets: Sequence[Bucket], stage: Stage) -> list[_Need]:
    reads = [_Need(b, buckets[b].nbytes, False) for b in stage.reads if not buckets[b].pool]
    return reads + [_Need(b, buckets[b].gradient_nbytes, True) for b in stage.gradients]


class _Placer:
    def __init__(self, buckets: Sequence[Bucket], stages: Sequence[Stage], budget: int, policy: Policy):
        self.buckets, self.stages, self.policy = buckets, stages, policy
        self.arena = ArenaModel(_pool_bytes(buckets), budget)
        self.arena_bytes = self.arena.start
        self.backward_begins = sum(not stage.backward for stage in stages)
        self.gathered: dict[int, Lease] = {}
        self.gathers: list[tuple[int, Event]] = []
        self.gather_waits: list[tuple[int, Event]] = []
        self.reduces: list[Lease] = []
        self.latest_start = 0
        # The next need that takes most of the arena: in how many stages it comes, and its bytes.
        self.coming = 0, 0
        self.needs = [_needs(buckets, stage) for stage in stages]
        self.large = [
            max((n.nbytes for n in needs if self._is_large(n) and not n.gradient), default=0) for needs in self.needs
        ]
        self.uses: dict[int, list[int]] = {}
        for now, stage in enumerate(stages):
            for bucket in stage.reads:
                self.uses.setdefault(bucket, []).append(now)

    def place_stage(self, now: int) -> None:
        stage = self.stages[now]
        if now == self.backward_begins:
            self.latest_start = now
        for bucket in stage.reads:
            if self.buckets[bucket].pool:
                kept = self.uses[bucket][0] < now and self.policy.keep
                self._gather(bucket, 0, start=now, wait=now, kept=kept)
        needs = self.needs[now]
        self.coming = self._next_large(now) if self.policy.slots else (0, 0)
        offsets = self._choose_offsets(needs, now)
        resident = [need for need in needs if self._resident(need, now) == offsets[need]]
        for need in resident:
            lease = self.gathered[need.bucket]
            if lease.free <= self.backward_begins <= now:
                self._gather(need.bucket, lease.offset, start=self.backward_begins, wait=now, kept=True)
            self._use(lease, now)
        for need in needs:
            if need not in resident:
                self._lease(need, offsets[need], now)

    def _next_large(self, now: int) -> tuple[int, int]:
        for distance, large in enumerate(self.large[now + 1 : now + 2 + self.policy.prefetch], 1):
            if large:
                return distance, large
        return 0, 0

    def _resident(self, need: _Need, now: int) -> int | None:
        lease = None if need.gradient else self.gathered.get(need.bucket)
        if lease is None or not lease.intact:
            return None
        uninterrupted = lease.free == now != self.backward_begins
        return lease.offset if self.policy.keep or uninterrupted else None

    def _choose_offsets(self, needs: list[_Need], now: int) -> dict[_Need, int]:
        offsets = {need: offset for need in needs if (offset := self._resident(need, now)) is not None}
        for need in sorted(set(needs) - set(offsets), key=lambda n: (-n.nbytes, n.bucket, n.gradient)):
            taken = [(offset, other.nbytes) for other, offset in offsets.items()]
            candidates = self.arena.candidates(need.nbytes, taken, self._origin(need))
            costs = [*self._costs(need, candidates, now)]
            if not costs:
                break
            offsets[need] = min(costs)[-1]
        else:
            return offsets
        # The gaps are too scattered: lay the stage out afresh, which always fits.
        offset = self.arena.start
        for need in needs:
            offsets[need] = offset
            offset += need.nbytes
        return offsets

    def _origin(self, need: _Need) -> int | None:
        if not self.policy.slots:
            return None
        return self.arena.end if need.gradient or self._is_large(need) else self.arena.start

    def _is_large(self, need: _Need) -> bool:
        return 2 * need.nbytes > self.arena.end - self.arena.start

    def _wanted_start(self, need: _Need, now: int) -> int:
        if need.gradient:
            return now
        earlier = self.gathered.get(need.bucket)
        return max(now - self.policy.prefetch, self.latest_start, earlier.free if earlier else 0)

    def _costs(self, need: _Need, offsets: Iterable[int], now: int) -> Iterator[tuple[float, int, int, int]]:
        arena, wanted, end = self.arena, self._wanted_start(need, now), len(self.stages)
        distance, large = (0, 0) if self._is_large(need) else self.coming
        # A large need will take the top. It can be prefetched if the stages just before it have the rest to themselves.
        belongs_below = distance == 1 or distance * need.nbytes <= arena.end - arena.start - large
        for offset in offsets:
            ready, next_use = 0, NEVER
            for lease in arena.leases_in(offset, need.nbytes):
                ready = lease.wait if lease.wait > ready else ready
                next_use = lease.next_use if lease.next_use < next_use else next_use
            harm = (ready > wanted) * (ready - wanted) + _EVICTION_STAGES * (next_use < end)
            if large:
                harm += (offset + need.nbytes <= arena.end - large) != belongs_below
            # Among equals take the range freed last, which leaves the others to earlier prefetches.
            yield harm, -next_use, -ready, offset

    def _lease(self, need: _Need, offset: int, now: int) -> None:
        previous = self.arena.leases_in(offset, need.nbytes)
        start = min(now, max([self._wanted_start(need, now), *(lease.wait for lease in previous)]))
        if self.policy.fill and not need.gradient:
            begin = self.backward_begins if now >= self.backward_begins else 0
            earlier = [*previous, *filter(None, [self.gathered.get(need.bucket)])]
            if self.latest_start == begin and all(lease.wait <= begin for lease in earlier):
                start = begin
        for old in previous:
            old.wait = min(old.wait, start)
        lease = Lease(need.bucket, offset, need.nbytes, free=now + 1, wait=now + 1)
        self.arena.occupy(lease)
        self.arena_bytes = max(self.arena_bytes, offset + need.nbytes)
        if need.gradient:
            lease.wait += self.policy.reduces_in_flight
            self.reduces.append(lease)
            return
        if need.bucket in self.gathered:
            self.gathered[need.bucket].evict()
        self.gathered[need.bucket] = lease
        self.latest_start = start
        self._gather(need.bucket, offset, start, wait=now, kept=False)
        self._use(lease, now)

    def _use(self, lease: Lease, now: int) -> None:
        lease.free = lease.wait = now + 1
        if self.policy.keep:
            uses = self.uses[lease.bucket]
            # After its last use, a bucket may still serve the next microbatch.
            lease.next_use = next((use for use in uses if use > now), len(self.stages) + uses[0])

    def _gather(self, bucket: int, offset: int, start: int, wait: int, kept: bool) -> None:
        self.gathers.append((start, Event("gather_start", bucket, offset, kept)))
        self.gather_waits.append((wait, Event("gather_wait", bucket, offset)))

    def events(self) -> tuple[tuple[Event, ...], ...]:
        end = len(self.stages)
        # Reduces finish in the order they start, so waiting for one is waiting for all before it.
        for later, earlier in zip(self.reduces[:0:-1], self.reduces[-2::-1]):
            earlier.wait = min(earlier.wait, later.wait)
        starts: list[list[Event]] = [[] for _ in range(end + 1)]
        gathers: list[list[Event]] = [[] for _ in range(end + 1)]
        waits: list[list[Lease]] = [[] for _ in range(end + 1)]
        for boundary, event in self.gathers:
            gathers[boundary].append(event)
        for lease in self.reduces:
            starts[lease.free].append(Event("reduce_start", lease.bucket, lease.offset))
            waits[min(lease.wait, end)].append(lease)
        events = []
        for boundary in range(end + 1):
            # Gathers go ahead of the reduce, since compute needs them sooner; but not those that must
            # wait for a reduce to give up its memory.
            blocked = [self._overlaps(event, waits[boundary]) for event in gathers[boundary]]
            ahead = blocked.index(True) if any(blocked) else len(blocked)
            kind: EventKind = "reduce_defer" if boundary == end and self.policy.reduces_in_flight else "reduce_wait"
            finishes = [Event(kind, lease.bucket, lease.offset) for lease in waits[boundary]]
            events.append(gathers[boundary][:ahead] + starts[boundary] + finishes + gathers[boundary][ahead:])
        for boundary, event in self.gather_waits:
            events[boundary].append(event)
        return tuple(map(tuple, events))

    def _overlaps(self, gather: Event, leases: list[Lease]) -> bool:
        end = gather.offset + self.buckets[gather.bucket].nbytes
        return any(lease.offset < end and gather.offset < lease.offset + lease.nbytes for lease in leases)
