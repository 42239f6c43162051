"""Lets ranks take turns when they want different things: states this rank's wish, and learns another's call."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from yafsdp_compile import _torch
from yafsdp_compile.errors import RankMismatchError
from yafsdp_compile.names import listing
from yafsdp_compile.runtime.agreement import Intent, digest, from_each
from yafsdp_compile.runtime.bindings import Bound
from yafsdp_compile.runtime.records import Writes
from yafsdp_compile.schedule.calls import Call
from yafsdp_compile.schedule.turns import Aim, Wish, choose

if TYPE_CHECKING:
    from yafsdp_compile.runtime.runtime import Runtime

log = logging.getLogger("yafsdp_compile")


class Request(NamedTuple):
    """`epoch` is set if the call begins one."""

    call: Call
    deferring: bool
    epoch: tuple[object, ...] | None

    @property
    def bound(self) -> Bound:
        return self.call.binding  # type: ignore[return-value]


class Standing(NamedTuple):
    """Where a rank is. It is `stale` if it left the contract because a prefetched weight had changed."""

    calls: int
    position: int
    collectives: int
    void_reduces: int
    stale: bool


class Serving:
    def __init__(self, runtime: Runtime, nested: bool) -> None:
        self._runtime, self._nested = runtime, nested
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

    def describe(self, standing: Standing) -> Intent:
        return {
            "calls and collectives so far": str((standing.calls, standing.collectives)),
            "changes to parameters since ranks last agreed": str(Writes.count - self._writes),
        }

    def wish(self, request: Request, standing: Standing) -> tuple[Wish, Standing] | None:
        call, bound = request.call, request.bound
        expects: set[object] = set()
        program = bound.fingerprint
        while (program := self._next.get(program, bound.fingerprint)) not in (bound.fingerprint, *expects):
            expects.add(program)
        modes: list[tuple[object, object]] = [(("options", bound.keys[0].model), bound.summary)] * bool(bound.settings)
        if bound.reduced and (backward := self._runtime.backward_pass()) is not None:
            modes += [(("no_sync", bound.keys[0].model), request.deferring), ("fills .grad", backward.fills_grads)]
        wish = Wish(
            Aim.BACKWARD if call.in_backward else Aim.FORWARD,
            bound.fingerprint,
            (call.unsent, call.merges, call.idle),
            call.opens,
            call.trains,
            self._repeats,
            frozenset(expects),
            tuple(modes),
            Writes.count - self._writes + standing.stale,
            standing.calls,
        )
        return None if self._nested else (wish, standing)

    def wish_to_halt(self, aim: Aim, what: int, standing: Standing) -> tuple[Wish, Standing]:
        # A rank that only follows the others is between epochs, and lets theirs begin.
        opens = self._runtime.following is not None and self._runtime.following.is_done
        return Wish(aim, what, opens=opens, writes=Writes.count - self._writes, calls=standing.calls), standing

    def choose(
        self, wishes: Sequence[Wish], standings: Sequence[Standing], own: Request | None, error: RankMismatchError
    ) -> tuple[Aim, Request | None, bool]:
        """What comes first, its call if it is one, and whether this rank wished for it."""
        side, leader = self._runtime.groups.side, choose(wishes)
        if leader is None or len({standing.collectives for standing in standings}) > 1:
            raise error
        first = wishes[leader]
        is_own = first.joins(wishes[side.rank()])
        if first.aim not in (Aim.FORWARD, Aim.BACKWARD):
            return first.aim, None, is_own
        offer = from_each(side, self._offer(own) if own and side.rank() == leader else None)[leader]
        fields, deferring, epoch, program, names, settings = offer
        bound = own.bound if own and is_own else None
        if not all(map(first.joins, wishes)):
            if program.exchanges:
                raise error
            # A tensor that stands in for a parameter, as under `functional_call`, has no counterpart elsewhere.
            records = self._runtime.find(names)
            if not all(from_each(side, records is not None and (bound is None or bound.keys == records))):
                raise error
            bound = bound or self._runtime.bind(program, records or (), settings)
            if first.aim is Aim.FORWARD:
                (self._ran if is_own else self._served).update(names)
            self._warn(names)
        opens = all(wish.opens and wish.aim in (first.aim, Aim.OTHER) for wish in wishes)
        call = Call(cast(Bound, bound), *fields)._replace(opens=opens)
        return first.aim, Request(call, deferring, epoch if opens else None), is_own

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
        if not self._has_warned and self._runtime.groups.side.rank() == 0:
            message = "yafsdp: only some ranks run a call that reads %s. The others serve it, which slows such steps."
            log.warning(message, listing((name for _, name in names), 3))
        self._has_warned = True


def _fingerprint(call: Call) -> int:
    return call.binding.fingerprint  # type: ignore[attr-defined]
