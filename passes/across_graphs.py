"""The rules by which one graph's collectives overlap another's. The runtime and the simulator both follow them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

ALL_REDUCES_IN_FLIGHT = 4
# An all-reduce starts when its reduce is waited for, which with memory to spare would be after backward.
REDUCES_AHEAD_OF_ALL_REDUCE = 2


class Range(Protocol):
    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


R = TypeVar("R", bound=Range)


def gathers_due(waiting: Sequence[R], reduces_left: int, unread: Iterable[Range]) -> list[list[R]]:
    """Which of the next graph's `waiting` gathers to start now, when this graph has started all of its own.

    They take turns with pairs of the reduces that are left. All at once, they would hold up the first reduce,
    whose memory this graph needs long before the next graph needs its weights.

    Each list is one collective. It is no larger than the weights that this graph has yet to compute with,
    its `unread` ones, so that it can arrive in the meantime.
    """
    turns, between_turns = divmod(reduces_left, 2)
    count = len(waiting) if not turns else 0 if between_turns else -(-len(waiting) // turns)
    limit = _nbytes(unread)
    batches: list[list[R]] = []
    for part in waiting[:count]:
        if not batches or _nbytes([*batches[-1], part]) > limit:
            batches.append([])
        batches[-1].append(part)
    return batches


def _nbytes(ranges: Iterable[Range]) -> int:
    return sum(part.end - part.start for part in ranges)


class Arena(Protocol):
    nbytes: int

    def holds(self, weights: Any) -> bool: ...

    def weights(self) -> Sequence[object]: ...

    def clear(self) -> None: ...


A = TypeVar("A", bound=Arena)


class Arenas(Generic[A]):
    """A whole-model graph uses one arena. Consecutive graphs alternate between two, or what a budget allows.

    Every choice here follows from the sequence of graphs alone, so all ranks make the same one.
    """

    def __init__(self, allocate: Callable[[int], A]) -> None:
        self.allocate = allocate
        self.arenas: list[A] = []  # least recently used first

    @property
    def nbytes(self) -> int:
        return sum(arena.nbytes for arena in self.arenas)

    def best(self, nbytes: int, wanted: Sequence[Range], busy: Collection[A]) -> A | None:
        """The arena that already holds the most of the `wanted` ranges, if any holds some."""
        usable = [arena for arena in self.arenas if arena.nbytes >= nbytes and arena not in busy]
        held = {arena: _nbytes(filter(arena.holds, wanted)) for arena in usable}
        return max((arena for arena in usable if held[arena]), key=held.__getitem__, default=None)

    def take(self, found: A | None, nbytes: int, busy: Collection[A], budget: int | None) -> A:
        """Marks `found` as just used, or without it reuses or allocates an arena that is not `busy`."""
        idle = [arena for arena in self.arenas if arena not in busy]
        arena = found or next((a for a in idle if a.nbytes >= nbytes and not a.weights()), None)
        if arena is None and idle and (budget is None or self.nbytes + nbytes > budget):
            arena = idle[0]
        if arena is not None and arena.nbytes >= nbytes:
            self.arenas.remove(arena)
        else:
            while idle and (arena is not None or (budget is not None and self.nbytes + nbytes > budget)):
                self._free(idle.pop(0))
                arena = None
            arena = self.allocate(nbytes)
        self.arenas.append(arena)
        return arena

    def take_ahead(self, nbytes: int, wanted: Sequence[Range], busy: Collection[A], budget: int | None) -> A | None:
        """An arena for the next graph's gathers, if the budget has room for it beside the `busy` ones."""
        if budget is not None and sum(arena.nbytes for arena in busy) + nbytes > budget:
            return None
        return self.take(self.best(nbytes, wanted, busy), nbytes, busy, budget)

    def trim(self, budget: int, busy: Collection[A]) -> None:
        for arena in [arena for arena in self.arenas if arena not in busy]:
            if self.nbytes > budget:
                self._free(arena)

    def _free(self, arena: A) -> None:
        arena.clear()
        self.arenas.remove(arena)
