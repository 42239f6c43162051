"""Learns the order in which programs run, and expects it again in the next step."""

from __future__ import annotations

from collections import Counter

from yafsdp_compile.runtime.program import Bound

# A place in a step: whether in backward, a program's fingerprint, and how often it has run before.
_Place = tuple[bool, int, int]


class Forecast:
    def __init__(self) -> None:
        self._visits: Counter[tuple[bool, int]] = Counter()
        self._place: _Place | None = None
        self._successors: dict[_Place, tuple[_Place, Bound]] = {}

    def advance(self, bound: Bound, in_backward: bool) -> bool:
        """Notes that `bound` runs now, and returns whether it did at this place the last time."""
        visit = (in_backward, bound.fingerprint)
        previous, self._place = self._place, (*visit, self._visits[visit])
        self._visits[visit] += 1
        if previous is None:
            return False
        expected, _ = self._successors.pop(previous, (None, None))
        if previous[0] == in_backward:
            self._successors[previous] = (self._place, bound)
        return expected == self._place

    def next_to_gather(self) -> Bound | None:
        place = self._place
        for _ in range(len(self._successors)):
            if place not in self._successors:
                break
            place, following = self._successors[place]
            if following.prologue:
                return following
        return None

    def end_step(self) -> None:
        if self._place is not None:
            self._successors.pop(self._place, None)
        self._place = None
        self._visits.clear()
