"""Keeps the ranks in step: finds each call its cue, and holds the meetings that the step's contract asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.runtime.agreement import Intent, agree
from yafsdp_compile.runtime.bindings import Bound, Settings
from yafsdp_compile.runtime.device import Reading
from yafsdp_compile.runtime.effects import RealEffects
from yafsdp_compile.runtime.findings import Findings
from yafsdp_compile.runtime.gathers import Gathering
from yafsdp_compile.runtime.gradients import BackwardPass
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.runtime.transport import Transport
from yafsdp_compile.runtime.waiting import labelled
from yafsdp_compile.schedule.calls import Call, Cue, Range
from yafsdp_compile.schedule.contracts import Contracts
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.executor import Executor
from yafsdp_compile.schedule.joining import join
from yafsdp_compile.schedule.layout import ALIGNMENT

_REMEDY = (
    "Every rank must call the same modules, with the same options, as often as the others. Call every branch "
    "on every rank and mask its result; evaluate or generate inside `with yafsdp_compile.unsharded(model):`. "
    "If only some ranks run compiled code, raise torch._dynamo.config.recompile_limit or pass dynamic=True. "
    "Change parameters between calls, or on all ranks. Before going on, zero the gradients."
)
_CURRENT, _STALE, _LOST_WRITE = range(3)


class Conductor:
    def __init__(self, groups: Groups, findings: Findings, backward: Callable[[], BackwardPass]) -> None:
        self.groups, self.findings, self.settings = groups, findings, Settings(groups.hardware)
        self.effects = RealEffects(groups, self._transport(), backward)
        self.executor: Executor[Gathering] = Executor(self.effects, groups.topology)
        self.contracts = Contracts(
            lambda calls, barriers: join(calls, self.costs, self.settings.memory_budget, barriers)
        )

    @property
    def costs(self) -> Costs:
        return Costs(self.settings.hardware, self.groups.topology)

    def enter(self, call: Call, bound: Bound, deferring: bool, epoch: object = None) -> None:
        """A call that begins an epoch gives the key of its contract."""
        cue = None if call.opens else self.contracts.cue_without_meeting(call)
        stale = self._find_stale(cue.reusable, call, may_wait=False) if cue is not None else []
        if cue is None or stale:
            cue, was_stale = self._meet(call, bound, deferring, epoch, stale)
            self.contracts.advance(call, was_stale)
        else:
            self.contracts.advance(call)
        self.executor.enter(call, cue)

    def write(self, weights: Sequence[int], offsets: Sequence[int]) -> list[Tensor]:
        """The places of these gradients, which are then free to be written to."""
        return self.effects.slots(self.executor.write(weights, offsets))

    def leave(self) -> Intent:
        """Plays out what other ranks may be running unchecked, and says what that was."""
        if not self.contracts.in_stretch:
            return {}
        rest = self.contracts.rest()
        self.executor.play_out(rest)
        if not self.groups.runner.queues and (self.groups.replica or self.groups.topology.host_ranks):
            # On gloo a reduce starts its next collective when it is waited for, and another rank may need that.
            self.executor.release_reduces()
        return {"left the usual order before": [record.name for call, _ in rest[:1] for record in call.binding.keys]}

    def end_early(self, records: Sequence[Record]) -> None:
        """A backward has ended where it usually goes on, which is right only if it has on all ranks."""
        intent = {"about to run": "the end of backward", **self.leave()}
        self._agree((len(self.contracts.seen), self.executor.collectives), intent.copy, records, [])

    def reset(self) -> None:
        """Forgets all history, so that ranks that disagreed can go on once they agree again."""
        self.contracts.forget()
        self.contracts.seen.clear()
        self.executor.drain()
        self.executor.forget()
        self.executor.collectives = 0

    def _meet(self, call: Call, bound: Bound, deferring: bool, epoch: object, stale: list[Range]) -> tuple[Cue, bool]:
        contracts, executor = self.contracts, self.executor
        unchecked, left = contracts.in_stretch, self.leave()
        history = len(contracts.seen), executor.collectives
        if bound.settings not in (None, self.settings):
            self.settings = bound.settings or self.settings
            self.effects.use(self._transport())
        lost_write = None
        if epoch is not None:
            executor.drain()
            lost_write = self.findings.settle()
            contracts.begin(epoch)
        cue = contracts.cue(call)
        if epoch is not None:
            # Making sure of old weights waits for the device, which only a budget for keeping them is worth.
            executor.forget(but=(contracts.joined or cue).reusable if self.settings.memory_budget else ())
        doubtful = list(executor.weights) if epoch is not None else cue.reusable
        must_meet = self.settings.check_ranks or unchecked or (executor.weights and not call.in_backward)
        stale = stale or self._find_stale(doubtful, call, epoch is not None or contracts.may_wait)
        if epoch is not None and stale:
            executor.forget(but=executor.weights.keys() - stale)
            stale = []

        def intent() -> Intent:
            changed = [record.name for part in stale for record in part.keys]
            facts = {"inside no_sync": str(deferring), "calls and collectives so far": str(history)}
            return {**bound.describe(), **left, "changed after it was gathered": changed, **facts}

        held, state = hash(tuple([part.start for part in executor.weights])) >> 2, hash(contracts.state) >> 2
        votes = [_LOST_WRITE if lost_write else _STALE if stale else _CURRENT, held, -held, state, -state]
        if must_meet:
            fingerprint = bound.fingerprint, *call[1:5], deferring, *history
            votes = self._agree(fingerprint, intent, bound.keys, votes)
        if votes[0] == _STALE or votes[1] != -votes[2]:
            executor.forget()
        if votes[3] != -votes[4]:
            contracts.forget()
            cue = Cue.alone(bound)
        if votes[0] == _LOST_WRITE:
            raise ShardingError(lost_write or "Another rank's model wrote to a gathered weight. See its log.")
        joined = contracts.joined
        executor.keeps_casts = joined is not None and joined.keeps_casts
        executor.reserve(max(cue.arena_bytes, joined.arena_bytes if joined else ALIGNMENT), self.settings.memory_budget)
        return cue, votes[0] == _STALE

    def _agree(
        self, facts: tuple[object, ...], intent: Callable[[], Intent], records: Sequence[Record], votes: list[int]
    ) -> list[int]:
        return labelled(
            "rank_check", records, lambda: agree(self.groups.side, hash(facts) >> 2, intent, _REMEDY, votes)
        )

    def _find_stale(self, parts: Iterable[Range], call: Call, may_wait: bool) -> list[Range]:
        """Those of `parts` that are gathered already, but whose shards the user's code has changed since.

        If only the device knows, and the host may not wait, a change becomes an error before the optimizer steps.
        """
        weights, stale, flags = self.executor.weights, [], {}
        for part in filter(weights.__contains__, parts):
            if weights[part].is_outdated():
                stale.append(part)
            elif call.in_backward or (differs := weights[part].bound.differs()) is False:
                continue
            elif differs is True:
                stale.append(part)
            elif may_wait:
                flags[part] = differs
            else:
                self.findings.suspect_stale(part.keys, differs)
        if flags:
            answers = Reading(self.groups.runner, list(flags.values())).values()
            stale += [part for part, differs in zip(flags, answers) if differs]
        return stale

    def _transport(self) -> Transport:
        return Transport.choose(self.settings.transport, self.groups.backend, self.costs)
