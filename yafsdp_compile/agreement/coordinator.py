"""Keeps the ranks in step: finds each call its plan, and holds the meetings that the step's contract asks for."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from yafsdp_compile.agreement import batches
from yafsdp_compile.agreement.bindings import RunOptions
from yafsdp_compile.agreement.contracts import Contracts
from yafsdp_compile.agreement.replication import Replication
from yafsdp_compile.agreement.turns import Position, Request, Turns
from yafsdp_compile.collectives.embedding_rows import UNKNOWN_ROWS, Tables
from yafsdp_compile.collectives.subclass_encoder import Encoder
from yafsdp_compile.collectives.tokens import Journal
from yafsdp_compile.collectives.transport import Transport
from yafsdp_compile.distributed.meetings import Activity, BatchMismatch, Divergence, Intent, agree, digest
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.distributed.watchdog import labelled
from yafsdp_compile.errors import RankMismatchError, ShardingError
from yafsdp_compile.parameters.changes import ChangeDetector
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.schedule.calls import Call, CallPlan, Range
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.executor import Executor
from yafsdp_compile.schedule.layout import ALIGNMENT
from yafsdp_compile.schedule.memory import MemoryPlan
from yafsdp_compile.schedule.step import plan_step

_REMEDY = (
    "Ranks may call different modules, but all must use the same options and no_sync, run each backward, and change "
    "parameters at the same points: between calls, or after the same calls. Evaluate or generate on some ranks "
    "only inside `with yafsdp_compile.unsharded(model):`. Before going on, zero the gradients."
)
_WITH_TOKENS = (
    " With expert_ranks or context_ranks, every rank must call each layer that exchanges tokens. With the latter, each "
    "rank holds a part of the logits and hidden states. Read them on every rank."
)
OTHERS_LOST_WRITE = "Another rank's model wrote to a gathered weight. See its log."
_CURRENT, _STALE, _LOST_WRITE = range(3)


class _Votes(NamedTuple):
    """What ranks send at the meeting before a call. Each gets the highest of all, so the lowest goes negated."""

    shards: int
    held: int
    negated_held: int
    contract: int
    negated_contract: int
    buffers: int
    negated_buffers: int
    negated_room: int
    cannot_defer: int
    rows: int


class _Player(Protocol):
    """What a coordinator needs of the runtime's player."""

    executor: Executor[Any]
    groups: Groups
    encoder: Encoder
    tables: Tables
    journal: Journal
    undecided: list[Any]

    def use(self, transport: Transport) -> None: ...

    def decide(self, computed: int) -> None: ...


class Coordinator:
    """Tells a player which plan comes next."""

    def __init__(self, player: _Player, changes: ChangeDetector, turns: Turns, buffers: Replication) -> None:
        self.player, self.executor, self.groups = player, player.executor, player.groups
        self.changes, self.turns, self._replication = changes, turns, buffers
        self.settings = RunOptions(self.groups.hardware)
        self.contracts = Contracts(lambda calls, *rest: plan_step(calls, self.costs, self.room, *rest))
        # What this rank has planned for `peak_memory`, and the least room for the arena that any rank has.
        self.plans: weakref.WeakSet[MemoryPlan] = weakref.WeakSet()
        self._agreed_room: int | None = None
        # Whether there is room for the full gradients of `no_sync`. Without, it reduces. Equal on all ranks.
        self.may_defer = True
        # What the next meeting compares, and whether the last call has yet to return.
        self.batch: batches.Batch | None = None
        self.is_in_call = False

    @property
    def costs(self) -> Costs:
        return Costs(self.settings.hardware, self.groups.topology)

    @property
    def room(self) -> int | None:
        return (self.settings.fits_peak and self._agreed_room) or self.settings.memory_budget

    def fail(self, message: str) -> None:
        """Raises on all ranks unless all fail here, which leaves that to the caller."""
        if self._checks:
            try:
                intent = {"failed": message, **self._leave()}
                self._agree((digest("failed"),), intent.copy, lambda: None, (), (), "")
            finally:
                self.reset()

    def enter(self, request: Request) -> None:
        """Once the call has returned, clear `is_in_call`."""
        if self.batch is not None:
            request = request._replace(call=request.call._replace(checks_batch=True))
        call = request.call
        call_plan = None if call.opens else self.contracts.plan_without_meeting(call)
        stale = (
            self.changes.find_stale(call_plan.reusable, self.executor.weights, call.in_backward, False)
            if call_plan
            else []
        )
        if call_plan is None or stale:
            call, call_plan = self._meet(request, stale)
        else:
            self.contracts.advance(call)
        self.turns.last, self.is_in_call = call, True
        self.executor.enter(call, call_plan)

    @property
    def must_check_end(self) -> bool:
        """Whether ranks meet if forward or backward ends here."""
        return self.contracts.between_meetings or (self._checks and not self.contracts.ends_unchecked)

    def meet(
        self, activity: Activity, facts: Intent | None = None, votes: Sequence[int] = (), remedy: str = _REMEDY
    ) -> list[int] | None:
        """Meets the others outside any call, and serves them until they get here.

        Returns their votes, or `None` if forward may return although others have passed that point.
        """
        facts = {"about to run": activity.value, **(facts or {})}
        left, last = self._leave(), self.turns.last
        while True:
            position = self._standing()
            try:
                return self._agree(
                    (digest(facts), position.calls, position.collectives),
                    lambda: {**facts, **left},
                    lambda: self.turns.outside_calls(activity, digest(facts), position),  # noqa: B023
                    last.binding.keys if last else (),
                    votes,
                    remedy,
                )
            except Divergence as divergence:
                if self._take_turn(divergence, None) is Activity.RETURN is activity:
                    return None

    def reset(self) -> None:
        """Forgets all history, so that ranks that disagreed can go on once they agree again."""
        self.contracts.forget()
        self.contracts.seen.clear()
        self.player.decide(0)
        self.executor.drain()
        self.executor.forget()
        self.executor.collectives = 0
        self.turns.agreed()

    @property
    def _checks(self) -> bool:
        return self.settings.check_ranks or self.contracts.diverged or self.batch is not None

    def _leave(self) -> Intent:
        """Plays out what other ranks may be running unchecked, and says what that was."""
        journal, has_raised, self.is_in_call = self.player.journal, self.is_in_call, False
        journal.close()
        if not self.contracts.between_meetings:
            return {}
        rest = self.contracts.rest()
        left = {"left the usual order before": [record.name for call, _ in rest[:1] for record in call.binding.keys]}
        if not self.groups.token_ranks or not (rest or has_raised):
            self.executor.play_out(rest)
            return left
        follow = journal.leave()
        self.executor.play_out(rest, follow)
        follow(math.inf)
        if journal.has_sent_zeros:
            # Others have computed with those. No rank's facts equal these, so all raise.
            intent = {"about to run": "nothing, since it has left out exchanges of tokens", **left}
            self._agree((digest(intent), self.groups.side.rank()), intent.copy, lambda: None, (), ())
        return left

    def _meet(self, request: Request, stale: list[Range]) -> tuple[Call, CallPlan]:
        unchecked, left = self.contracts.between_meetings, self._leave()
        self.turns.note(request.call)
        while True:
            contracts, settings = self.contracts.copy(), self.settings
            try:
                return request.call, self._propose(request, stale, unchecked, left)
            except Divergence as divergence:
                self.contracts, stale = contracts, []
                self._use(settings)
                if isinstance(turn := self._take_turn(divergence, request), tuple):
                    return turn

    def _propose(self, request: Request, stale: list[Range], unchecked: bool, left: Intent) -> CallPlan:
        """Prepares the call as if all ranks wanted it, so that one exchange settles everything if they do."""
        call, deferring, epoch, rows = request
        bound, contracts, executor = request.bound, self.contracts, self.executor
        position, lost_write = self._standing(bool(stale)), None if epoch is None else self.changes.settle()
        call_plan = self._find_plan(request)
        doubtful = list(executor.weights) if epoch is not None else call_plan.reusable
        may_wait = epoch is not None or contracts.may_wait
        must_meet = self._checks or unchecked or (executor.weights and not call.in_backward)
        stale = stale or self.changes.find_stale(doubtful, executor.weights, call.in_backward, may_wait)
        if epoch is not None and stale:
            executor.forget(but=executor.weights.keys() - stale)
            stale = []

        def intent() -> Intent:
            changed = [record.name for part in stale for record in part.keys]
            facts = {"inside no_sync": str(deferring), "failed": lost_write or "no", **self.turns.describe(position)}
            return {**bound.describe(), **left, "changed after it was gathered": changed, **facts}

        held, state = hash(tuple([part.start for part in executor.weights])) >> 2, hash(contracts.state) >> 2
        shards = _LOST_WRITE if lost_write else _STALE if stale else _CURRENT
        buffers = call.opens_forward and self._replication.propose_broadcast(bound.keys[0].model, contracts.may_wait)
        plans = self.plans if (fits := epoch is not None and self.settings.fits_peak) else ()
        room, cannot_defer = min((plan.room for plan in plans), default=0), any(not plan.may_defer for plan in plans)
        votes = _Votes(shards, held, -held, state, -state, buffers, -buffers, -room, cannot_defer, UNKNOWN_ROWS)
        if must_meet or fits or buffers:
            facts = bound.fingerprint, *call[1:], deferring, position.calls, position.collectives
            proposal = functools.partial(self.turns.proposal, request, position) if not lost_write else lambda: None
            votes = _Votes(*self._agree(facts, intent, proposal, bound.keys, votes._replace(rows=rows)))
        if votes.shards == _STALE or votes.held != -votes.negated_held:
            executor.forget()
        if votes.contract != -votes.negated_contract:
            contracts.forget()
            call_plan = CallPlan.alone(bound)
        if epoch is not None:
            self.may_defer = not (fits and votes.cannot_defer)
            call_plan = self._make_room(-votes.negated_room or None, call, call_plan) if fits else call_plan
        if votes.shards == _LOST_WRITE:
            raise ShardingError(lost_write or OTHERS_LOST_WRITE)
        if votes.buffers:
            self._replication.broadcast_buffers(bound.keys[0].model, votes.buffers == -votes.negated_buffers)
        self._commit(request, call_plan, votes.shards == _STALE, votes.rows)
        return call_plan

    def _make_room(self, room: int | None, call: Call, call_plan: CallPlan) -> CallPlan:
        """Lays the arena out anew, if the ranks have agreed on another size. Returns the plan that then holds."""
        if room == self._agreed_room:
            return call_plan
        self._agreed_room = room
        self.executor.forget()
        self.contracts.plan_again()
        return self.contracts.call_plan(call)

    def _take_turn(self, divergence: Divergence, own: Request | None) -> tuple[Call, CallPlan] | Activity:
        """Returns this rank's call if it comes first. Otherwise serves what does, and returns its activity."""
        proposals, positions = zip(*divergence.proposals)
        activity, request, is_own = self.turns.choose(proposals, positions, own, divergence.error)
        # Ranks left the contract at different places. Up to the last of those, some rank computed the reduces.
        self.player.decide(len(self.player.undecided) - min(one.void_reduces for one in positions))
        self.contracts.diverge(max(one.expected for one in positions), len({one.calls for one in positions}) == 1)
        self.executor.forget()
        if request is None:
            return activity
        call_plan = self._find_plan(request)
        self.contracts.diverge(self.contracts.place[1], True)
        if request.call.opens_forward:
            self._replication.broadcast_buffers(request.bound.keys[0].model, False)
        self._commit(request, call_plan, False, UNKNOWN_ROWS)
        if is_own:
            return request.call, call_plan
        self.executor.play_out([(request.call, call_plan)])
        self.player.decide(len(self.player.undecided))
        return activity

    def _find_plan(self, request: Request) -> CallPlan:
        call, epoch = request.call, request.epoch
        self._use(request.bound.settings or self.settings)
        if epoch is not None:
            self.contracts.begin(call, epoch)
        call_plan = self.contracts.call_plan(call)
        if epoch is not None:
            self.executor.drain()
            # Making sure of old weights waits for the device, which only a budget for keeping them is worth.
            self.executor.forget(but=(self.contracts.step or call_plan).reusable if self.room else ())
        return call_plan

    def _commit(self, request: Request, call_plan: CallPlan, was_stale: bool, rows: int) -> None:
        step, executor = self.contracts.step, self.executor
        if request.call.opens_forward:
            self._replication.note_forward(request.bound.keys[0].model)
        if request.epoch is not None and self.player.encoder.expire():
            executor.forget()
        executor.keeps_uploads = step is not None and step.keeps_uploads
        executor.reserve(max(call_plan.arena_bytes, step.arena_bytes if step else ALIGNMENT), self.room)
        self.contracts.advance(request.call, was_stale)
        self.player.tables.longest = rows
        self.player.journal.begin()

    def _standing(self, stale: bool = False) -> Position:
        return Position(*self.contracts.place, self.executor.collectives, len(self.player.undecided), stale)

    def _agree(
        self,
        facts: tuple[object, ...],
        intent: Callable[[], Intent],
        proposal: Callable[[], object],
        records: Sequence[Record],
        votes: Sequence[int],
        remedy: str = _REMEDY,
    ) -> list[int]:
        groups = self.groups
        remedy += _WITH_TOKENS * (bool(groups.token_ranks) and remedy is _REMEDY)
        if not groups.streams.queues and (groups.replica or groups.topology.host_ranks):
            # On gloo a reduce starts its next collective when it is waited for, and another rank may need that.
            self.executor.finish_reduces()
        batch = self.batch.facts if self.batch else ()
        fingerprint = hash((*facts, bool(batch))) >> 2
        meet = functools.partial(agree, groups.side, fingerprint, intent, remedy, votes, proposal, batch)
        try:
            votes = labelled("rank_check", records, lambda: groups.streams.waiting(meet))
        except BatchMismatch as mismatch:
            raise RankMismatchError(batches.difference(*mismatch.args)) from None
        finally:
            self.player.journal.begin()
        if self.batch is not None:
            self.batch.compare_on_device(self.changes)
            self.batch = None
        if self.player.undecided:
            self.player.decide(0)
        self.turns.agreed()
        return votes

    def _use(self, settings: RunOptions) -> None:
        if settings is not self.settings:
            self.settings = settings
            self.player.use(Transport.choose(settings.transport, self.groups.backend, self.costs))
