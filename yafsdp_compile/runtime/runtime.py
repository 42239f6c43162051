"""Runs programs on one mesh, and follows the forward and backward passes that they belong to."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import RankMismatchError
from yafsdp_compile.runtime.bindings import Bound, Settings
from yafsdp_compile.runtime.conductor import Conductor
from yafsdp_compile.runtime.findings import Findings
from yafsdp_compile.runtime.gradients import BackwardPass, deferred_gradient
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.runtime.scope import outermost_call
from yafsdp_compile.schedule.calls import Call
from yafsdp_compile.schedule.program import Program, one_bucket

T = TypeVar("T")

# The conductors of the calls in progress, innermost last. The kernels find their executor here.
active: list[Conductor] = []


class Runtime:
    """An epoch lasts from one outermost forward call to the next, so it includes the backward.

    Between epochs the user may do anything to the shards.
    """

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.findings = Findings(groups.runner)
        self.conductor = Conductor(groups, self.findings, self._backward_pass)
        # The parameters that `no_sync` has left a gradient in.
        self.deferred: dict[Record, None] = {}
        self._scope: object = None
        self._backward_has_begun = False
        self._passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()
        self._bounds: dict[tuple[Any, ...], Bound] = {}

    def bind(self, program: Program, records: tuple[Record, ...], settings: Settings | None = None) -> Bound:
        """A graph that was compiled again for other shapes gets the same binding, and so keeps to the contract."""
        new = Bound(program, records, settings)
        key = records, program.collectives, new.fingerprint, tuple(one.dtype for one in program.layouts)
        if key not in self._bounds:
            self._forget_deleted_models()
        return self._bounds.setdefault(key, new)

    def bind_layer(self, records: tuple[Record, ...], gathers: bool, reduced: tuple[int, ...] | None = None) -> Bound:
        """The program of code that no graph covers. With the positions of `reduced` weights, it is a backward."""
        conductor = self.conductor
        key = records, gathers, reduced, conductor.settings, records[0].dtype
        if key not in self._bounds:
            layouts = tuple(conductor.costs.cheapest(record.layout) for record in records)
            program = one_bucket(layouts, gathers, reduced, lends=conductor.settings.memory_budget is None)
            self._bounds[key] = self.bind(program, records)
        return self._bounds[key]

    def run(self, bound: Bound, body: Callable[[Conductor], T], deferring: bool = False, trains: bool = False) -> T:
        """`body` gives the program's instructions to the executor, and computes between them."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.run(bound, body, deferring, trains)
        self.groups.runner.follow_stream()
        self.findings.release_unused()
        conductor, nested = self.conductor, self.conductor in active
        if nested:
            # An operator has called a module in mid-graph, while the arena is in use.
            self.conductor.contracts.distrust()
            conductor = Conductor(self.groups, self.findings, self._backward_pass)
        try:
            if _torch.autograd.backward_id() is None:
                self._enter_forward(conductor, bound, deferring, trains, nested)
            else:
                self._enter_backward(conductor, bound, deferring)
        except RankMismatchError:
            self._reset()
            raise
        active.append(conductor)
        try:
            return body(conductor)
        finally:
            active.pop()
            if nested:
                conductor.executor.drain()
                conductor.effects.allocate(0)

    def end_epoch(self) -> None:
        """Says that shards may change now, even if a module call is still on the stack."""
        self._scope = None

    def collect_gradients(self) -> dict[Record, Tensor]:
        self.conductor.executor.finish_reduces()
        return self._backward_pass().pending

    def _enter_forward(self, conductor: Conductor, bound: Bound, deferring: bool, trains: bool, nested: bool) -> None:
        scope = self._scope if nested else outermost_call()
        call, epoch = Call(bound, False, scope is not self._scope, trains=trains), None
        if call.opens:
            # Whatever is still in flight was mispredicted, or belongs to a step that raised.
            self._forget_passes(scope)
            epoch = call, bound.keys[0].deferring, bool(self.deferred)
        conductor.enter(call, bound, deferring, epoch)

    def _enter_backward(self, conductor: Conductor, bound: Bound, deferring: bool) -> None:
        backward = self._backward_pass()
        opens, self._backward_has_begun = not self._backward_has_begun, True
        if opens:
            self.findings.post(before_step=True)
        unsent, merges = 0, False
        for index, record in bound.reduced if deferring or self.deferred else ():
            if deferring and backward.writes_grad(record):
                unsent |= 1 << index
                self.deferred[record] = None
            else:
                merges |= backward.fills_grads and deferred_gradient(record) is not None
        backward.has_reduced |= not deferring and bool(bound.reduced)
        conductor.enter(Call(bound, True, opens, unsent, merges), bound, deferring)

    def _forget_passes(self, scope: object = None) -> None:
        """No backward is under way, and a forward only if it has this `scope`."""
        self._passes.clear()
        self._scope, self._backward_has_begun = scope, False

    def _reset(self) -> None:
        self._forget_passes()
        self.conductor.reset()

    def _forget_deleted_models(self) -> None:
        """Ranks notice a deletion at different times, but no rank can begin an epoch with such a model."""
        live = {key: bound for key, bound in self._bounds.items() if bound.keys[0].parameter is not None}
        if len(live) == len(self._bounds):
            return
        self._bounds = live
        self.conductor.effects.unbind()
        known = self.conductor.contracts.known
        for key in [key for key, contract in known.items() if contract.calls[0].binding.keys[0].parameter is None]:
            del known[key]

    def _backward_pass(self) -> BackwardPass:
        number = _torch.autograd.backward_id()
        assert number is not None
        if (current := self._passes.get(number)) is None:
            self._passes[number] = current = BackwardPass()
            _torch.autograd.after_backward(lambda: self._end_backward(number, current))
        return current

    def _end_backward(self, number: int, finished: BackwardPass) -> None:
        # Autograd runs this on the stream of whoever called `backward`, which need not be forward's.
        self.groups.runner.follow_stream()
        conductor = self.conductor
        with torch.no_grad():
            conductor.executor.finish_reduces()
            if len(self._passes) > 1:
                # This one ran inside another, as under reentrant checkpointing.
                del self._passes[number]
                return
            if finished.has_reduced and finished.fills_grads:
                self._reduce_deferred(finished)
            if self._backward_has_begun and conductor.contracts.in_stretch:
                try:
                    conductor.end_early(conductor.executor.call.binding.keys)
                except RankMismatchError:
                    self._reset()
                    raise
            conductor.executor.drain()
        self._forget_passes()
        self.findings.check()

    def _reduce_deferred(self, backward: BackwardPass) -> None:
        """Reduces what `no_sync` left in parameters that the last microbatch did not use."""

        def reduce_zeros(conductor: Conductor) -> None:
            conductor.write([0], conductor.executor.cue.binding.program.starts[0].offsets)[0].zero_()
            conductor.executor.start()

        records = dict(self.deferred)
        for record in records:
            if deferred_gradient(record) is not None:
                self.run(self.bind_layer((record,), False, (0,)), reduce_zeros)
        self.deferred.clear()
        self.conductor.executor.finish_reduces()
        # Hooks have had their turn, so what is pending now can only go straight to `.grad`.
        for record, shard in backward.pending.items():
            if record in records and record.live.grad is None:
                record.live.grad = _torch.distributed.wrap_like(shard, record.live)
