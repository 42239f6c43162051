"""Decides whose turn it is when ranks want different things.

The others then serve that rank's call: they give their shards to its gathers, and zeros to its reduces. So each
gradient is the mean over all ranks, of which those that never used a weight add nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class Aim(Enum):
    """In the order in which they are served."""

    FORWARD = "forward"
    RETURN = "the end of forward"
    BACKWARD = "backward"
    END = "the end of backward"
    OTHER = "something that takes all ranks"


@dataclass(frozen=True)
class Wish:
    """What one rank wants to do next. Ranks with the same aim, `program` and `variant` can do it together.

    `expects` are the programs that followed this one when the rank last ran it. A call that `repeats` begins
    another batch although the last has had no backward. `modes` must be the same on all ranks that state them.
    `writes` counts changes to parameters since ranks last agreed, and `calls` the calls that the epoch has had.
    """

    aim: Aim
    program: object
    variant: object = None
    opens: bool = False
    trains: bool = False
    repeats: bool = False
    expects: frozenset[object] = frozenset()
    modes: tuple[tuple[object, object], ...] = ()
    writes: int = 0
    calls: int = 0

    def joins(self, other: Wish) -> bool:
        return (self.aim, self.program, self.variant) == (other.aim, other.program, other.variant)


def choose(wishes: Sequence[Wish]) -> int | None:
    """The rank whose wish comes first, or `None` if the ranks cannot go on correctly."""
    modes = {mode for wish in wishes for mode in wish.modes}
    if len(dict(modes)) < len(modes):
        return None
    if len({wish.calls for wish in wishes}) > 1 and any(wish.writes for wish in wishes):
        # A rank that played the contract out may have served shards that it had changed.
        return None
    rank = min(range(len(wishes)), key=lambda rank: _urgency(wishes[rank], wishes))
    first, aims = wishes[rank], {wish.aim for wish in wishes}
    if first.aim is Aim.RETURN or all(map(first.joins, wishes)):
        return rank
    if len({wish.writes for wish in wishes}) > 1:
        return None
    if first.aim is Aim.FORWARD:
        return None if first.repeats and aims & {Aim.BACKWARD, Aim.END} else rank
    return rank if first.aim is Aim.BACKWARD and Aim.OTHER not in aims else None


def _urgency(wish: Wish, wishes: Sequence[Wish]) -> tuple[int, bool, bool, bool]:
    # What another rank will come to can wait for it, and then needs no serving.
    is_expected = any(wish.program in other.expects for other in wishes if not other.joins(wish))
    return list(Aim).index(wish.aim), is_expected, wish.opens, wish.trains
