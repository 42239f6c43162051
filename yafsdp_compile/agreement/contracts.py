"""Learns the order of a step's calls, and says when ranks must meet.

A step that has run before is a contract between ranks. While a rank keeps to it, its collectives match everyone's,
so ranks meet only before the first and the last call of forward and of backward. A rank that needs something else
first plays the contract out as far as the next meeting. There the others learn of it, before their forward or
backward returns.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from yafsdp_compile.schedule.calls import Call, CallPlan
from yafsdp_compile.schedule.step import Step


class Epoch(NamedTuple):
    """What tells an epoch's contract from others that begin with the same call.

    One that `keeps_weights` has several microbatches, and room for all its weights.
    """

    defers: bool
    has_deferred: bool
    keeps_weights: bool


@dataclass(eq=False)
class Contract:
    """`barriers` are the calls whose weights were once found changed after an earlier call had gathered them.

    During its `probation`, ranks meet before every call. It lasts longer with each of the `breaches`.
    """

    calls: tuple[Call, ...]
    barriers: frozenset[int] = frozenset()
    breaches: int = 0
    probation: int = 1
    step: Step | None = None


class Contracts:
    """An epoch is an outermost forward call, and every backward until the next. Its first call names its contract."""

    def __init__(self, plan: Callable[[Sequence[Call], Collection[int], bool], Step]) -> None:
        self._plan = plan
        self.known: dict[object, Contract] = {}
        self.current: Contract | None = None
        self.seen: list[Call] = []
        self._key: object = None
        self._keeps_weights = False
        self._position = 0
        self._barriers: set[int] = set()
        self._is_steady = False
        # Whether ranks have wanted different things in this epoch.
        self.diverged = False

    def copy(self) -> Contracts:
        """One that a `begin` or a `call_plan` of this one leaves as it is."""
        new = copy.copy(self)
        new.known = dict(self.known)
        return new

    def begin(self, call: Call, epoch: Epoch) -> None:
        """Learns from the epoch that has ended, and begins another."""
        old, seen = self.current, tuple(self.seen)
        if old is not None and seen == old.calls[: len(seen)] and old.step and len(seen) in old.step.ends:
            if old.probation and not self.diverged:
                self.known[self._key] = replace(old, probation=old.probation - 1)
            if self._barriers - old.barriers:
                self.known[self._key] = Contract(old.calls, old.barriers | self._barriers, old.breaches)
        elif seen:
            breaches = 0 if old is None else old.breaches + (not old.probation)
            self.known[self._key] = Contract(seen, frozenset(self._barriers), breaches, max(2 * breaches, 1))
        self._key, self._keeps_weights = (call, epoch), epoch.keeps_weights
        self.current = self.known.get(self._key)
        self.seen, self._position, self._barriers, self.diverged = [], 0, set(), False
        self._is_steady = self.current is not None and not self.current.probation
        if self.current is not None and self.current.step is None:
            self.current.step = self._plan(self.current.calls, self.current.barriers, self._keeps_weights)

    def plan_again(self) -> None:
        """The room in the arena has changed, before this epoch's first call."""
        for contract in self.known.values():
            contract.step = None
        self._position = 0
        if self.current is not None:
            self.current.step = self._plan(self.current.calls, self.current.barriers, self._keeps_weights)

    def forget(self) -> None:
        self.known.clear()
        self.current = None
        self._is_steady = False

    def distrust(self) -> None:
        """Says that this epoch has collectives that a rank could not play out."""
        self._key = None

    def diverge(self, position: int, same_past: bool) -> None:
        """Ranks want different things. From here on they meet at every call, and see the same ones again."""
        if (old := self.current) is not None and not old.probation:
            self.current = replace(old, breaches=old.breaches + 1, probation=2 * old.breaches + 1)
            self.known[self._key] = self.current
        self._position, self._is_steady, self.diverged = position, False, True
        if not same_past:
            self.seen, self._barriers = [], set()
            self.distrust()

    @property
    def place(self) -> tuple[int, int]:
        """How many calls this epoch has had, and where in the contract the next is expected."""
        return len(self.seen), self._position

    @property
    def ends_unchecked(self) -> bool:
        """Whether a forward or backward that ends here is one that all ranks are known to end here."""
        return self._is_steady and not self.between_meetings

    @property
    def state(self) -> tuple[int, ...]:
        """What ranks compare, to be sure that they follow the same contract."""
        current = self.current
        return () if current is None else (len(current.calls), current.probation, *sorted(current.barriers))

    @property
    def step(self) -> Step | None:
        return self.current.step if self.current else None

    @property
    def between_meetings(self) -> bool:
        """Whether other ranks may be running calls unchecked, on their way to a meeting in mid-contract."""
        return self._is_steady and self.step is not None and self._position not in self.step.ends

    @property
    def may_wait(self) -> bool:
        """Whether this meeting is worth a wait for the device, to learn at once whether weights have changed."""
        return not self._is_steady or (self.current is not None and self._position in self.current.barriers)

    def plan_without_meeting(self, call: Call) -> CallPlan | None:
        step, position = self.step, self._position
        if not self._is_steady or step is None or position in step.meetings or step.calls[position] != call:
            return None
        return step.call_plans[position]

    def rest(self) -> list[tuple[Call, CallPlan]]:
        """The calls that the other ranks may run before they next meet. Afterwards ranks meet at every call."""
        step, first = self.step, self._position
        if not self._is_steady or step is None or first in step.meetings:
            return []
        self._is_steady = False
        last = min(meeting for meeting in step.meetings if meeting > first)
        return list(zip(step.calls[first:last], step.call_plans[first:last]))

    def call_plan(self, call: Call) -> CallPlan:
        """For a call at which ranks meet. If it was not expected, a later one's plan may still serve."""
        calls = self.current.calls if self.current else ()
        if calls[self._position : self._position + 1] != (call,):
            self._is_steady = False
        if self.step is None or call not in calls[self._position :]:
            self._position -= 1
            return CallPlan.alone(call.binding)
        self._position = calls.index(call, self._position)
        return self.step.call_plans[self._position]

    def advance(self, call: Call, was_stale: bool = False) -> None:
        if was_stale and self.seen:
            self._barriers.add(len(self.seen))
        self.seen.append(call)
        self._position += 1
