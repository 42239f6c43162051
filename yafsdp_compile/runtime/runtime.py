"""Runs programs on one mesh, and follows the forward and backward passes that they belong to."""

from __future__ import annotations

import contextlib
import enum
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.agreement.bindings import Bindings, Bound, Find, is_alive
from yafsdp_compile.agreement.contracts import Epoch
from yafsdp_compile.agreement.coordinator import OTHERS_LOST_WRITE, Coordinator
from yafsdp_compile.agreement.replication import Replication
from yafsdp_compile.agreement.turns import Request, Turns
from yafsdp_compile.collectives import activation_offload
from yafsdp_compile.collectives.subclass_encoder import Encoder, FindEncoded
from yafsdp_compile.collectives.tokens import TokenExchange
from yafsdp_compile.distributed.meetings import Activity, Intent, attendance
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.errors import RankMismatchError, ShardingError
from yafsdp_compile.kernels.attention.sequences import late_checks
from yafsdp_compile.parameters.accumulation import deferred, deferred_gradient
from yafsdp_compile.parameters.changes import ChangeDetector
from yafsdp_compile.parameters.gradients import BackwardPass
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime import operators
from yafsdp_compile.runtime.player import Player, active
from yafsdp_compile.runtime.uncompiled import EagerReads
from yafsdp_compile.schedule.calls import Call
from yafsdp_compile.schedule.program import one_bucket

T = TypeVar("T")


runtimes: dict[Groups, Runtime] = {}


def runtime_of(record: Record) -> Runtime:
    return runtimes[record.mesh_groups]


class _Phase(enum.Enum):
    BETWEEN_PASSES = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


class _Caller(nn.Module):
    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Runtime:
    """An epoch lasts from one outermost forward call to the next, so it includes the backward.

    Between epochs the user may do anything to the shards.
    """

    # Makes the record of a run of autograd from the anchors that are alive.
    new_pass: ClassVar[Callable[[Sequence[Any]], BackwardPass]] = BackwardPass

    def __init__(self, groups: Groups, find: Find, find_encoded: FindEncoded) -> None:
        self.groups, runtimes[groups] = groups, self
        self.encoder, self.changes = Encoder(groups, find_encoded), ChangeDetector(groups.streams)
        self.bindings = Bindings(find, self._forget_deleted_models)
        self.replication = Replication(groups, self.changes, self.meet, self.backward_pass)
        self.player = Player(groups, self.encoder, self.changes, self.backward_pass)
        self.coordinator = self._new_coordinator(self.player, nested=False)
        attendance[groups.side].responders.append(self.player.journal.publish_if_asked)
        self.deferred = deferred[groups]
        # The copies of lazy weights, which last until another call, and what has been read outside graphs.
        self.copies: weakref.WeakKeyDictionary[object, dict[torch.dtype, Tensor]] = weakref.WeakKeyDictionary()
        self.eager_reads = EagerReads(groups.side.rank() == 0)
        self.anchors: list[weakref.ref[Any]] = []
        # The id of the module whose return ends the forward, unless a compiled call's does.
        self.outermost: int | None = None
        self._phase, self._caller = _Phase.BETWEEN_PASSES, _Caller()
        # It is set while ranks may make different numbers of forward calls.
        self.before_forward: Callable[[], None] | None = None
        # Among the pieces of one graph: whether one has run already. Elsewhere it is `None`.
        self._follows_piece: bool | None = None
        self._scope: object = None
        # Inside `one_epoch`: whether that has begun. Elsewhere it is `None`.
        self._continues_epoch: bool | None = None
        self._passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()
        # Autograd accumulates offloaded gradients on the CPU's thread, so hooks and the end of a nested backward may
        # run there while the device's thread is in a call.
        self._lock = threading.RLock()

    def bind_layer(
        self,
        records: tuple[Record, ...],
        gathers: bool,
        reduced: tuple[int, ...] | None = None,
        casts: tuple[torch.dtype | None, ...] = (None,),
        lookup: bool = False,
    ) -> Bound:
        """The program of code that no graph covers. With the positions of `reduced` weights, it is a backward.

        The code may read the weights only as their `casts` to a dtype, or only by a `lookup` of rows.
        """
        coordinator = self.coordinator
        key = records, gathers, reduced, casts, lookup, coordinator.settings, records[0].dtype
        if key not in self.bindings.known:
            layouts = [record.layout.read_as(cast) for record, cast in zip(records, casts)]
            layouts = [replace(one, looked_up=lookup and one.suits_lookups) for one in layouts]
            lends = coordinator.settings.memory_budget is None
            program = one_bucket(tuple(map(coordinator.costs.cheapest, layouts)), gathers, reduced, lends)
            self.bindings.known[key] = self.bindings.bind(program, records)
        return self.bindings.known[key]

    def run(
        self,
        bound: Bound,
        body: Callable[[Player], T],
        deferring: bool = False,
        trains: bool = False,
        idle: int = 0,
        rows: int = 0,
    ) -> T:
        """`body` gives the program's instructions to the executor, and computes between them."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.run(bound, body, deferring, trains, idle, rows)
        with self._lock:
            self._reduce_held(but=bound.block)
            self.copies.clear()
            return self._run(Request(Call(bound, trains=trains, idle=idle), deferring, None, rows), body)

    def may_hold(self, records: Sequence[Record]) -> bool:
        """Whether these gradients may wait for the rest of their block's. A budget may have no room for them all."""
        is_usual = not active and self.coordinator.settings.memory_budget is None
        return is_usual and all(record.block is not None and not record.offload for record in records)

    def hold(self, record: Record, cast: torch.dtype | None, gradient: Tensor) -> None:
        backward = self.backward_pass()
        assert backward is not None
        self._reduce_held(but=None if record in backward.held else (record.model, record.block))
        backward.held[record] = cast, gradient

    def exchange(self, tokens: TokenExchange, purpose: str = "an exchange of tokens") -> Tensor:
        """An instruction of the running call. Between calls, it is a call of its own."""
        if active and active[-1].groups is self.groups:
            active[-1].executor.exchange(tokens)
        else:
            self.run(self.bindings.exchange(purpose), lambda player: player.executor.exchange(tokens))
        return tokens.result

    def _run(self, request: Request, body: Callable[[Player], T]) -> T:
        self.groups.streams.follow_stream()
        self.changes.release_unused()
        coordinator, player = self.coordinator, self.player
        if nested := player in active:
            # An operator has called a module in mid-graph, while the arena is in use.
            coordinator.contracts.distrust()
            player = Player(self.groups, self.encoder, self.changes, self.backward_pass)
            coordinator = self._new_coordinator(player, nested=True)
        try:
            if (backward := self.backward_pass()) is None:
                self._enter_forward(coordinator, request, nested)
            else:
                self._enter_backward(coordinator, request, backward)
        except RankMismatchError:
            self._reset()
            raise
        active.append(player)
        late_checks.append(self.changes.suspect)
        try:
            result, coordinator.is_in_call = body(player), False
            return result
        finally:
            del active[-1], late_checks[-1]
            # Anything is left only if the call has raised, or a weight was idle.
            player.accumulation.written.clear()
            player.tables.gradients.clear()
            if nested:
                player.executor.drain()
                player.allocate(0)
            if self.groups.streams.reading and self._follows_piece is None:
                self.groups.streams.finish_reading()

    @contextlib.contextmanager
    def without_user_code(self) -> Iterator[None]:
        """Says that none of the user's code runs between the calls in this context, so no shard changes."""
        before, self._follows_piece = self._follows_piece, False
        try:
            yield
        finally:
            self._follows_piece = before
            self.groups.streams.finish_reading()

    @contextlib.contextmanager
    def one_epoch(self) -> Iterator[None]:
        """All forwards and backwards in this context are one epoch, and weights stay gathered between them."""
        before, self._continues_epoch = self._continues_epoch, bool(self._continues_epoch)
        try:
            yield
        finally:
            self._continues_epoch = None if before is None else self._continues_epoch

    def as_one_call(self, function: Callable[[], T]) -> T:
        """Runs it as if it were a module's forward."""
        result = self._caller(function)
        if self.outermost == id(self._caller):
            self.end_forward()
        return result

    def end_epoch(self) -> None:
        """Says that shards may change now, even if a module call is still on the stack."""
        self._scope, self._continues_epoch = None, self._continues_epoch and False

    def meet(
        self, activity: Activity, facts: Intent | None = None, votes: Sequence[int] = (), **remedy: str
    ) -> list[int] | None:
        """Meets the other ranks outside any call. See `Coordinator.meet`."""
        if self._phase is _Phase.BACKWARD and _torch.autograd.backward_id() is None:
            self._abandon_passes()
        self.groups.streams.follow_stream()
        try:
            with torch.no_grad():
                return self.coordinator.meet(activity, facts, votes, **remedy)
        except RankMismatchError:
            self._reset()
            raise
        finally:
            self.groups.streams.finish_reading()

    @_torch.dynamo.never_traced
    def end_forward(self) -> None:
        """The outermost call is returning. Once it has, this rank may wait for the others in the user's code."""
        if self._phase is not _Phase.FORWARD:
            return
        self._phase, self.outermost = _Phase.BETWEEN_PASSES, None
        self.eager_reads.end_forward()
        lost_write = self.changes.after_forward()
        votes = self.meet(Activity.RETURN, votes=[bool(lost_write)]) if self.coordinator.must_check_end else None
        if lost_write or (votes and votes[0]):
            raise ShardingError(lost_write or OTHERS_LOST_WRITE)

    def collect_gradients(self, early: Sequence[Record] | None = None) -> BackwardPass | None:
        """All, or the `early` ones in mid-backward. Nothing, if those must wait for what other ranks may add."""
        backward = self.backward_pass()
        assert backward is not None
        if early is not None:
            with self._lock:
                self.player.executor.finish_reduces({*early})
            return None if self.coordinator.contracts.diverged else backward
        self._reduce_held()
        if self.coordinator.contracts.diverged and len(self._passes) == 1:
            # Other ranks may have more to add, and hooks must see the whole mean.
            self._end_calls(backward)
        with self._lock:
            self.player.executor.finish_reduces()
        return backward

    def finish_gradients(self) -> None:
        """Completes the reduces in flight, so that a hook finds their gradients in `.grad`."""
        self._reduce_held()
        with self._lock, torch.no_grad():
            if self.player not in active:
                self.player.executor.finish_reduces()

    def backward_pass(self) -> BackwardPass | None:
        if (number := _torch.autograd.backward_id()) is None:
            return None
        if (current := self._passes.get(number)) is None:
            self._passes[number] = current = Runtime.new_pass([node for anchor in self.anchors if (node := anchor())])
            _torch.autograd.after_backward(lambda: self._end_backward(number, current))
        return current

    def _reduce_held(self, but: object = None) -> None:
        """It is one call, so ranks that have held other gradients take turns."""
        backward = self._passes.get(_torch.autograd.backward_id()) if self._passes else None  # type: ignore[arg-type]
        if backward is None or not backward.held or active:
            return
        if but == next((record.model, record.block) for record in backward.held):
            return
        records, (casts, gradients) = tuple(backward.held), zip(*backward.held.values())
        bound, backward.held = self.bind_layer(records, False, tuple(range(len(records))), casts), {}

        def reduce(player: Player) -> None:
            (start,) = bound.program.starts
            operators.write_gradients(None, start.weights, start.offsets, list(gradients))
            player.executor.start()

        self.run(bound, reduce)

    def _enter_forward(self, coordinator: Coordinator, request: Request, nested: bool) -> None:
        if nested or not self._follows_piece:
            self.changes.user_code_runs += 1
        scope = self._scope if nested or self._follows_piece else _torch.stack.outermost_call()
        bound, opens = request.bound, scope is not self._scope
        if opens and bound.purpose:
            # It belongs to no model, and so to no epoch.
            self.meet(Activity.OTHER, bound.describe())
            return
        self._follows_piece = None if self._follows_piece is None else True
        if opens:
            if self.before_forward is not None:
                self.before_forward()
            # Whatever is still in flight was mispredicted, or belongs to a step that raised.
            self._forget_passes(scope)
            self.anchors = [anchor for anchor in self.anchors if anchor()]
            module = _torch.stack.after_outermost_call(self.end_forward)
            self._phase, self.outermost = _Phase.FORWARD, None if module is None else id(module)
            first, is_long = bound.keys[0], self._continues_epoch is not None
            epoch = None if self._continues_epoch else Epoch(first.deferring, first.model in self.deferred, is_long)
            request = request._replace(call=request.call._replace(opens=True), epoch=epoch)
            self._continues_epoch = is_long or None
        coordinator.enter(request)

    def _enter_backward(self, coordinator: Coordinator, request: Request, backward: BackwardPass) -> None:
        bound, deferring, idle = request.bound, request.deferring, request.call.idle
        opens, self._phase = self._phase is not _Phase.BACKWARD, _Phase.BACKWARD
        if opens:
            self.changes.post(before_step=True)
            activation_offload.begin_backward()
        unsent, merges, defers = 0, False, (deferring or backward.defers) and self.coordinator.may_defer
        for index, record in bound.reduced if defers or self.deferred or not backward.fills_grads else ():
            idle |= backward.is_unwanted(record) << index
            if (layout := bound.program.layouts[index]).looked_up or backward.is_unwanted(record):
                continue
            # A full gradient on the host would cost more bytes than the reduce that it saves.
            if defers and not layout.offload and backward.writes_grad(record):
                unsent |= 1 << index
            else:
                merges |= backward.accumulates and deferred_gradient(record) is not None
        if not defers:
            backward.reduced_models |= bound.reduced_models
        backward.models.update(record.model for record in bound.keys[:1])
        backward.has_ended = False
        call = Call(bound, True, opens, unsent, merges, False, idle, opens * len(backward.anchors))
        coordinator.enter(Request(call, deferring, None, request.rows))
        if opens and len(self._passes) == 1 and not coordinator.contracts.diverged:
            backward.hasten([node for anchor in self.anchors if (node := anchor())])

    def _forget_passes(self, scope: object = None) -> None:
        """No backward is under way, and a forward only if it has this `scope`."""
        self._abandon_passes()
        self._scope, self._phase = scope, _Phase.BETWEEN_PASSES

    def _abandon_passes(self) -> None:
        for backward in list(self._passes.values()):
            backward.is_abandoned = True
        self._passes.clear()

    def _reset(self) -> None:
        self._forget_passes()
        self.end_epoch()
        self.coordinator.reset()

    def _new_coordinator(self, player: Player, nested: bool) -> Coordinator:
        turns = Turns(self.groups.side, self.bindings, self.backward_pass, nested)
        return Coordinator(player, self.changes, turns, self.replication)

    def _forget_deleted_models(self) -> None:
        """Ranks notice a deletion at different times, but no rank can begin an epoch with such a model."""
        self.player.unbind()
        known = self.coordinator.contracts.known
        for key in [key for key, contract in known.items() if not is_alive(contract.calls[0].binding)]:
            del known[key]

    @_torch.dynamo.never_traced
    def _end_backward(self, number: int, finished: BackwardPass) -> None:
        # Autograd runs this on the stream of whoever called `backward`, which need not be forward's.
        with self._lock:
            self.groups.streams.follow_stream()
        executor = self.player.executor
        with torch.no_grad():
            if len(self._passes) > 1:
                # This one ran inside another, as under reentrant checkpointing.
                with self._lock:
                    executor.finish_reduces()
                finished.hand_over_rest()
                del self._passes[number]
                return
            self._end_calls(finished)
            executor.drain()
            finished.hand_over_rest()
            is_alike = finished.fills_grads and not self.coordinator.contracts.diverged
            self.replication.after_backward(finished.models if is_alike else ())
        for model in [model for model, records in self.deferred.items() if not _hold_terms(records)]:
            del self.deferred[model]
        self._forget_passes()
        self.changes.check()

    def _end_calls(self, backward: BackwardPass) -> None:
        """This rank's backward has no call left. It serves the other ranks until none of them has."""
        if backward.has_ended:
            return
        if self.deferred:
            self._reduce_deferred(backward)
        coordinator = self.coordinator
        if coordinator.must_check_end:
            self.meet(Activity.END)
        backward.has_ended = True
        if coordinator.contracts.diverged:
            votes = [backward.has_orphans(), coordinator.turns.read_other_weights()]
            orphans, other_weights = self.meet(Activity.END, votes=votes) or votes
            coordinator.turns.end_epoch(retrace=not other_weights)
            if orphans:
                self._reset()
                raise RankMismatchError(
                    "Ranks used different weights, which works with a plain backward(), but not with autograd.grad "
                    "or backward(inputs=...). For those, have every rank use each weight, if only times zero."
                )

    def _reduce_deferred(self, backward: BackwardPass) -> None:
        """Reduces what `no_sync` left in parameters that the last microbatch did not use.

        Other models are left alone: they may still be accumulating, or be deleted on some ranks already.
        """

        def reduce_zeros(player: Player) -> None:
            player.write([0], player.executor.call_plan.binding.program.starts[0].offsets)[0].zero_()
            player.executor.start()

        if not backward.fills_grads:
            # What is pending may not be meant for `.grad`. Ranks add the terms up when the gradient is used.
            return
        records = [record for model in backward.reduced_models for record in self.deferred.get(model, ())]
        for record in sorted(records, key=lambda record: (record.model, record.name)):
            if deferred_gradient(record) is not None and record.live.requires_grad:
                self.run(self.bind_layer((record,), False, (0,)), reduce_zeros)


def _hold_terms(records: set[Record]) -> bool:
    return any(deferred_gradient(record) is not None for record in records)
