"""Lets a rank that has nothing left to evaluate or generate go on sending its shards to those that have."""

from __future__ import annotations

from typing import TYPE_CHECKING

from yafsdp_compile.runtime.bindings import Bound
from yafsdp_compile.schedule.calls import Call
from yafsdp_compile.schedule.turns import Aim

if TYPE_CHECKING:
    from yafsdp_compile.runtime.runtime import Runtime

_FACTS = {"about to run": "another forward, or the end of uneven() or generate()"}


class Following:
    """Before each forward the ranks vote on whether any still computes.

    A rank that is done then repeats the last forward's collectives, so the others keep to their contract and their
    speed. If they do something else, it serves them by turns like any rank that skips a call.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.is_done = runtime, False
        self._last: tuple[Call, ...] = ()

    def before_forward(self) -> None:
        if not self.is_done:
            self._any_computes()

    def finish(self) -> None:
        self.is_done = True
        while self._any_computes():
            self._runtime.as_one_call(self._repeat)

    def _any_computes(self) -> bool:
        votes = self._runtime.halt(Aim.OTHER, _FACTS, [not self.is_done])
        seen = tuple(self._runtime.conductor.contracts.seen)
        # Other ranks' tokens would need this rank's experts to compute.
        if seen and not any(call.in_backward or call.binding.program.exchanges for call in seen):
            self._last = seen
        return any(votes or ())

    def _repeat(self) -> None:
        for call in self._last:
            assert isinstance(call.binding, Bound)
            self._runtime.run(call.binding, lambda conductor: conductor.executor.play(), trains=call.trains)
