"""Runs programs on one mesh: checks that ranks agree, lends an arena, and prefetches across graphs."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import RankMismatchError, ShardingError
from yafsdp_compile.passes.across_graphs import Arenas, gathers_due
from yafsdp_compile.runtime import posting
from yafsdp_compile.runtime.arena import Arena
from yafsdp_compile.runtime.check import Check, Intention
from yafsdp_compile.runtime.forecast import Forecast
from yafsdp_compile.runtime.gathers import start_gather
from yafsdp_compile.runtime.gradients import BackwardPass, deferred_gradient
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.lost_writes import LostWrites
from yafsdp_compile.runtime.program import Bound, Placed, Settings, single_reduce
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.runtime.reduces import Reduces, gradient_view
from yafsdp_compile.runtime.scope import outermost_call
from yafsdp_compile.runtime.transport import Transport, choose_transport


@dataclass
class Call:
    """One run of a program."""

    runtime: Runtime
    bound: Bound
    arena: Arena
    transport: Transport
    deferring: bool
    check: Check
    following: Bound | None
    # The steps of each kind that are still to come, and how many gathers of `following` have started.
    left: Counter[str]
    prefetched: int = 0
    # By bucket, what has started and has not been waited for.
    gathering: dict[int, Placed] = field(default_factory=dict)
    reducing: dict[int, Placed] = field(default_factory=dict)


# The calls in progress, innermost last. The kernels find their parameters here.
active: list[Call] = []


class Runtime:
    """An epoch lasts from one outermost forward call to the next, so it includes the backward.

    Between epochs the user may do anything to the shards, so weights gathered in an earlier epoch are used
    only after a comparison of values.
    """

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.arenas = Arenas(lambda nbytes: Arena(nbytes, groups.device))
        self.reduces = Reduces(groups)
        self.lost_writes = LostWrites()
        self.settings = Settings()
        self.epoch = 0
        self.resets = 0
        self._scope: object = None
        self._collectives = 0
        self._passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()
        self._stream: torch.Stream | None = None
        self._forecast = Forecast()

    @contextlib.contextmanager
    def call(self, bound: Bound, deferring: bool = False) -> Iterator[Call]:
        for outer in active:
            outer.runtime.confirm(outer)
        try:
            call = self._begin_call(bound, deferring)
            active.append(call)
            try:
                with posting.only_after(call.check.pending):
                    self._prefetch(call)
                    yield call
            finally:
                active.pop()
                self.confirm(call)
        except RankMismatchError:
            self._reset()
            raise

    def _begin_call(self, bound: Bound, deferring: bool) -> Call:
        settings = self.settings = bound.program.settings or self.settings
        in_backward = _torch.autograd.backward_id() is not None
        self._follow_stream()
        lost_write = None
        if in_backward:
            self._backward_pass()
        elif (scope := outermost_call()) is not self._scope:
            lost_write = self._begin_epoch(scope)
        self.lost_writes.release_unused()
        expected = self._forecast.advance(bound, in_backward)
        following = self._forecast.next_to_gather()

        bounds = [bound] if following is None else [bound, following]
        changed = self._forget_changed(bounds)
        busy = [call.arena for call in active]
        found = [self.arenas.best(one.program.arena_bytes, one.reusable, busy) for one in bounds]
        transport = choose_transport(settings.transport, self.groups.backend)
        check = Check(self.groups, self.epoch, Intention(bounds, deferring, changed, self._collectives), lost_write)
        if not in_backward:
            check.examine(found, self.lost_writes)
        if settings.check_ranks or check.doubtful:
            check.start(in_background=expected and transport.posts and self.groups.device.type == "cpu")
        if check.pending is None:
            check.finish()

        if settings.memory_budget is not None:
            self.arenas.trim(settings.memory_budget, [*busy, found[0]] if found[0] else busy)
        arena = self.arenas.take(found[0], bound.program.arena_bytes, busy, settings.memory_budget)
        return Call(self, bound, arena, transport, deferring, check, following, bound.counts.copy())

    def confirm(self, call: Call) -> None:
        """Waits for a check that runs in the background, and starts again the gathers that it finds stale."""
        if call.check.pending is not None and call.check.finish():
            for placed in call.gathering.values():
                self._gather_into(call.arena, [placed], call.transport)

    def gather(self, call: Call, placed: Placed) -> None:
        self._gather_into(call.arena, [placed], call.transport)
        call.left["gather_start"] -= 1
        self._prefetch(call)

    def reduce(self, call: Call, placed: Placed) -> None:
        self._collectives += 1
        self.reduces.start(call.transport, call.arena, placed, self._backward_pass(), call.deferring)
        call.left["reduce_start"] -= 1
        self._prefetch(call)

    def end_epoch(self) -> None:
        """Says that shards may change now, even if a module call is still on the stack."""
        self._scope = None

    def collect_gradients(self) -> dict[Record, Tensor]:
        self.reduces.finish_all()
        return self._backward_pass().pending

    def _gather_into(self, arena: Arena, buckets: list[Placed], transport: Transport) -> None:
        if missing := [one for one in buckets if not (arena.holds(one) and arena.contents[one].epoch == self.epoch)]:
            self._collectives += 1
            start_gather(self.groups, transport, arena, missing, self.epoch, _torch.autograd.backward_id() is not None)

    def _prefetch(self, call: Call) -> None:
        following = call.following
        if following is None or call.left["gather_start"]:
            return
        due = gathers_due(following.prologue[call.prefetched :], call.left["reduce_start"], call.gathering.values())
        nbytes, busy = following.program.arena_bytes, [other.arena for other in active]
        if due and (arena := self.arenas.take_ahead(nbytes, following.reusable, busy, self.settings.memory_budget)):
            for buckets in due:
                self._gather_into(arena, buckets, call.transport)
                call.prefetched += len(buckets)

    def _forget_changed(self, bounds: list[Bound]) -> list[Record]:
        changed = [record for one in bounds for record in one.used if record.changed()]
        for record in changed:
            record.secondary_epoch = -1
        if stale := set(changed):
            for arena in self.arenas.arenas:
                arena.forget(stale)
        return changed

    def _begin_epoch(self, scope: object) -> str | None:
        # Whatever is still in flight was mispredicted, or belongs to a step that raised.
        self._passes.clear()
        self._drain()
        self._scope = scope
        self.epoch += 1
        return self.lost_writes.settle()

    def _reset(self) -> None:
        """Forgets all history, so that ranks that disagreed can go on once they agree again."""
        while True:
            # A collective that was waiting for the check never started, and raises once.
            with contextlib.suppress(RankMismatchError):
                self._begin_epoch(None)
                break
        self._forecast = Forecast()
        self.arenas.arenas.clear()
        self._collectives = 0
        self.resets += 1

    def _drain(self) -> None:
        self.reduces.finish_all()
        for arena in self.arenas.arenas:
            for content in list(arena.contents.values()):
                content.wait()
        self._forecast.end_step()

    def _backward_pass(self) -> BackwardPass:
        number = _torch.autograd.backward_id()
        assert number is not None
        if (current := self._passes.get(number)) is None:
            self._passes[number] = current = BackwardPass()
            _torch.autograd.after_backward(lambda: self._end_backward(number, current))
        return current

    def _end_backward(self, number: int, finished: BackwardPass) -> None:
        # Autograd runs this on the stream of whoever called `backward`, which need not be forward's.
        self._follow_stream()
        with torch.no_grad():
            self.reduces.finish_all()
            if len(self._passes) > 1:
                # This one ran inside another, as under reentrant checkpointing.
                del self._passes[number]
                return
            if finished.has_reduced and finished.fills_grads:
                self._reduce_deferred(finished)
            self._drain()
        self._passes.clear()
        self.end_epoch()
        if (message := self.lost_writes.settle()) is not None:
            raise ShardingError(message)

    def _reduce_deferred(self, backward: BackwardPass) -> None:
        """Reduces what `no_sync` left in parameters that the last microbatch did not use."""
        records, self.reduces.deferred = self.reduces.deferred, {}
        for record in records:
            if deferred_gradient(record) is not None:
                bound = single_reduce(record)
                with self.call(bound) as call:
                    placed = bound.place([0], [0], gradient=True)
                    call.arena.claim(placed)
                    gradient_view(call.arena, 0, placed.weights[0]).zero_()
                    self.reduce(call, placed)
        self.reduces.finish_all()
        # Hooks have had their turn, so what is pending now can only go straight to `.grad`.
        for record, shard in backward.pending.items():
            if record in records and record.live.grad is None:
                record.live.grad = _torch.distributed.wrap_like(shard, record.live)

    def _follow_stream(self) -> None:
        """Collectives order themselves against the current stream, so a change of stream must be bridged."""
        if self.groups.device.type != "cpu":
            previous, self._stream = self._stream, torch.accelerator.current_stream(self.groups.device)
            if previous is not None and previous != self._stream:
                self._stream.wait_stream(previous)
