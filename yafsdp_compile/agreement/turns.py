"""Decides whose turn it is when ranks want different things.

The others then serve that rank's call: they give their shards to its gathers, and zeros to its reduces. So each
gradient is the mean over all ranks, of which those that never used a weight add nothing.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch.distributed as dist

from yafsdp_compile import _torch
from yafsdp_compile.agreement.bindings import Bindings, Bound
from yafsdp_compile.agreement.contracts import Epoch
from yafsdp_compile.distributed.meetings import Activity, Intent, digest, from_each
from yafsdp_compile.errors import RankMismatchError
from yafsdp_compile.names import listing
from yafsdp_compile.parameters.changes import Writes
from yafsdp_compile.schedule.calls import Call


@dataclass(frozen=True)
class Proposal:
    """What one rank wants to do next. Ranks with the same activity, `program` and `variant` can do it together.

    `expects` are the programs that followed this one when the rank last ran it. A call that `repeats` begins
    another batch although the last has had no backward. `modes` must be the same on all ranks that state them.
    `writes` counts changes to parameters since ranks last agreed, and `calls` the calls that the epoch has had.
    Nobody can serve a call that `exchanges` tokens.
    """

    activity: Activity
    program: object
    variant: object = None
    opens: bool = False
    trains: bool = False
    repeats: bool = False
    expects: frozenset[object] = frozenset()
    modes: tuple[tuple[object, object], ...] = ()
    writes: int = 0
    calls: int = 0
    exchanges: bool = False

    def joins(self, other: Proposal) -> bool:
        return (self.activity, self.program, self.variant) == (other.activity, other.program, other.variant)


def choose_rank(proposals: Sequence[Proposal]) -> int | None:
    """The rank whose proposal comes first, or `None` if the ranks cannot go on correctly."""
    modes = {mode for proposal in proposals for mode in proposal.modes}
    if len(dict(modes)) < len(modes):
        return None
    if len({proposal.calls for proposal in proposals}) > 1 and any(proposal.writes for proposal in proposals):
        # A rank that played the contract out may have served shards that it had changed.
        return None
    rank = min(range(len(proposals)), key=lambda rank: _urgency(proposals[rank], proposals))
    first, activities = proposals[rank], {proposal.activity for proposal in proposals}
    if first.activity is Activity.RETURN or all(map(first.joins, proposals)):
        return rank
    if len({proposal.writes for proposal in proposals}) > 1:
        return None
    if first.activity is Activity.FORWARD:
        return None if first.repeats and activities & {Activity.BACKWARD, Activity.END} else rank
    return rank if first.activity is Activity.BACKWARD and Activity.OTHER not in activities else None


def _urgency(proposal: Proposal, proposals: Sequence[Proposal]) -> tuple[int, ...]:
    # What another rank will come to can wait for it, and then needs no serving.
    is_expected = any(proposal.program in other.expects for other in proposals if not other.joins(proposal))
    return list(Activity).index(proposal.activity), proposal.exchanges, is_expected, proposal.opens, proposal.trains


log = logging.getLogger("yafsdp_compile")


class Request(NamedTuple):
    """`epoch` is set if the call begins one. It exchanges at most so many `rows` of a table at a time."""

    call: Call
    deferring: bool
    epoch: Epoch | None
    rows: int = 0

    @property
    def bound(self) -> Bound:
        return self.call.binding  # type: ignore[return-value]


class Position(NamedTuple):
    """Where a rank is. It is `stale` if it left the contract because a prefetched weight had changed."""

    calls: int
    expected: int
    collectives: int
    void_reduces: int
    stale: bool


class Turns:
    """States this rank's proposal, and learns another's call. Ranks cannot take turns in a `nested` call."""

    def __init__(self, side: dist.ProcessGroup, bindings: Bindings, backward: Callable[[], Any], nested: bool) -> None:
        self._side, self._bindings, self._backward, self._nested = side, bindings, backward, nested
        # Such a rank is between epochs, and lets those of the others begin.
        self.only_follows = False
        # This rank's last call, the one that opened a forward which has had no backward, and the usual order.
        self.last: Call | None = None
        self._opener: Call | None = None
        self._repeats = False
        self._next: dict[int, int] = {}
        self._writes = Writes.count
        # The weights of forward calls that ranks took turns at: those that this rank ran, and those that it served.
        self._ran: set[tuple[int, str]] = set()
        self._served: set[tuple[int, str]] = set()
        self._retraced: set[int] = set()
        self._has_warned = False

    def note(self, call: Call) -> None:
        self._repeats = call.trains and call == self._opener
        if call.opens:
            self._opener = None if call.in_backward else call
        elif self.last is not None:
            self._next[_fingerprint(self.last)] = _fingerprint(call)

    def agreed(self) -> None:
        self._writes = Writes.count

    def describe(self, position: Position) -> Intent:
        return {
            "calls and collectives so far": str((position.calls, position.collectives)),
            "changes to parameters since ranks last agreed": str(Writes.count - self._writes),
        }

    def proposal(self, request: Request, position: Position) -> tuple[Proposal, Position] | None:
        call, bound = request.call, request.bound
        expects: set[object] = set()
        program = bound.fingerprint
        while (program := self._next.get(program, bound.fingerprint)) not in (bound.fingerprint, *expects):
            expects.add(program)
        modes: list[tuple[object, object]] = (
            [(("options", bound.keys[0].model), bound.summary)] if bound.settings else []
        )
        if bound.reduced and (backward := self._backward()) is not None:
            modes += [(("no_sync", bound.keys[0].model), request.deferring), ("fills .grad", backward.fills_grads)]
        proposal = Proposal(
            Activity.BACKWARD if call.in_backward else Activity.FORWARD,
            bound.fingerprint,
            (call.unsent, call.merges, call.idle),
            call.opens,
            call.trains,
            self._repeats,
            frozenset(expects),
            tuple(modes),
            Writes.count - self._writes + position.stale,
            position.calls,
            bound.program.exchanges,
        )
        return None if self._nested else (proposal, position)

    def outside_calls(self, activity: Activity, what: int, position: Position) -> tuple[Proposal, Position]:
        return Proposal(
            activity, what, opens=self.only_follows, writes=Writes.count - self._writes, calls=position.calls
        ), position

    def choose(
        self,
        proposals: Sequence[Proposal],
        positions: Sequence[Position],
        own: Request | None,
        error: RankMismatchError,
    ) -> tuple[Activity, Request | None, bool]:
        """What comes first, its call if it is one, and whether this rank proposed for it."""
        side, leader = self._side, choose_rank(proposals)
        if leader is None or len({position.collectives for position in positions}) > 1:
            raise error
        first = proposals[leader]
        is_own = first.joins(proposals[side.rank()])
        if first.activity not in (Activity.FORWARD, Activity.BACKWARD):
            return first.activity, None, is_own
        offer = from_each(side, self._offer(own) if own and side.rank() == leader else None)[leader]
        fields, deferring, epoch, program, names, settings = offer
        bound = own.bound if own and is_own else None
        if not all(map(first.joins, proposals)):
            if program.exchanges:
                raise error
            # A tensor that stands in for a parameter, as under `functional_call`, has no counterpart elsewhere.
            records = self._bindings.find(names)
            if not all(from_each(side, records is not None and (bound is None or bound.keys == records))):
                raise error
            bound = bound or self._bindings.bind(program, records or (), settings)
            if first.activity is Activity.FORWARD:
                (self._ran if is_own else self._served).update(names)
            self._warn(names)
        opens = all(proposal.opens and proposal.activity in (first.activity, Activity.OTHER) for proposal in proposals)
        call = Call(cast(Bound, bound), *fields)._replace(opens=opens)
        return first.activity, Request(call, deferring, epoch if opens else None), is_own

    def read_other_weights(self) -> bool:
        """Whether this rank's forward differed from the others' in more than where Dynamo cut it into graphs."""
        return not self._ran or self._ran != self._served

    def end_epoch(self, retrace: bool) -> None:
        """A graph break that only the first call had would otherwise keep ranks taking turns for good."""
        if retrace and (weights := digest(sorted(self._ran))) not in self._retraced:
            self._retraced.add(weights)
            _torch.dynamo.forget_graphs()
        self._ran, self._served = set(), set()

    def _offer(self, request: Request) -> tuple[Any, ...]:
        bound = request.bound
        names = [(record.model, record.name) for record in bound.keys]
        return request.call[1:], request.deferring, request.epoch, bound.program, names, bound.settings

    def _warn(self, names: Sequence[tuple[int, str]]) -> None:
        if not self._has_warned and self._side.rank() == 0:
            message = "yafsdp: only some ranks run a call that reads %s. The others serve it, which slows such steps."
            log.warning(message, listing((name for _, name in names), 3))
        self._has_warned = True


def _fingerprint(call: Call) -> int:
    return call.binding.fingerprint  # type: ignore[attr-defined]
