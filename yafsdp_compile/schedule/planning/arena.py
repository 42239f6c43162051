"""The arena as the placement planner sees it: who holds each range, and until when."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

NEVER = 1 << 30
# With more segments than this, only the most promising ones are tried as the start of a range.
_CANDIDATES = 24


@dataclass(eq=False)
class Lease:
    """A bucket's weights or gradients, at one offset. Times are boundaries between stages.

    The range cannot be reused before `free`, and a reduce would like to run until `wait`. Weights stay
    usable until something overwrites them, which is a loss if they have a `next_use`.
    """

    bucket: int
    offset: int
    nbytes: int
    free: int
    wait: int
    next_use: int = NEVER
    intact: bool = True

    def evict(self) -> None:
        self.intact, self.next_use = False, NEVER


class ArenaModel:
    """The range from `start` to `end`, cut into segments that each name their latest lease."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self._offsets = [start]
        self._leases = [Lease(-1, start, end - start, free=0, wait=0, intact=False)]

    def leases_in(self, offset: int, nbytes: int) -> list[Lease]:
        if nbytes == 0:
            return []
        first = bisect_right(self._offsets, offset) - 1
        return self._leases[first : bisect_right(self._offsets, offset + nbytes - 1)]

    def candidates(self, nbytes: int, taken: Sequence[tuple[int, int]], origin: int | None) -> list[int]:
        """Offsets where `nbytes` fit without touching the `taken` (offset, size) ranges.

        With an `origin`, they lie multiples of `nbytes` from it.
        """
        offsets = self._offsets
        if len(offsets) > _CANDIDATES:
            uses = [lease.next_use for lease in self._leases]
            offsets = [offsets[i] for i in sorted(range(len(uses)), key=uses.__getitem__, reverse=True)[:_CANDIDATES]]
        offsets = [*offsets, self.end - nbytes, *(start + size for start, size in taken)]
        if origin is not None and nbytes:
            below = [offset - (offset - origin) % nbytes for offset in offsets]
            offsets = [*{*below, *(offset + nbytes for offset in below)}]
        offsets = [offset for offset in offsets if self.start <= offset <= self.end - nbytes]
        for start, size in taken:
            offsets = [offset for offset in offsets if offset + nbytes <= start or start + size <= offset]
        return offsets

    def occupy(self, lease: Lease) -> None:
        if lease.nbytes == 0:
            return
        end = lease.offset + lease.nbytes
        for old in self.leases_in(lease.offset, lease.nbytes):
            old.evict()
        first, last = bisect_right(self._offsets, lease.offset - 1), bisect_right(self._offsets, end)
        rest = self._leases[last - 1]
        self._offsets[first:last] = [lease.offset, end] if end < self.end else [lease.offset]
        self._leases[first:last] = [lease, rest] if end < self.end else [lease]
