"""Lets a rank that has nothing left to evaluate or generate go on sending its shards to those that have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from yafsdp_compile.agreement.bindings import Bound
from yafsdp_compile.distributed.meetings import Activity
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime.runtime import Runtime, runtime_of
from yafsdp_compile.schedule.calls import Call

_FACTS = {"about to run": "another forward, or the end of uneven() or generate()"}


@contextlib.contextmanager
def following(records: Sequence[Record]) -> Iterator[None]:
    runtimes = [one for one in dict.fromkeys(map(runtime_of, records)) if one.before_forward is None]
    followings = [_Following(runtime) for runtime in runtimes]
    for runtime, each in zip(runtimes, followings):
        runtime.before_forward = each.before_forward
    try:
        yield
        for each in followings:
            each.finish()
    finally:
        for runtime in runtimes:
            runtime.before_forward, runtime.coordinator.turns.only_follows = None, False


class _Following:
    """Before each forward the ranks vote on whether any still computes.

    A rank that is done then repeats the last forward's collectives, so the others keep to their contract and their
    speed. If they do something else, it serves them by turns like any rank that skips a call.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._turns = runtime, runtime.coordinator.turns
        self._last: tuple[Call, ...] = ()

    def before_forward(self) -> None:
        if not self._turns.only_follows:
            self._any_computes()

    def finish(self) -> None:
        self._turns.only_follows = True
        while self._any_computes():
            self._runtime.as_one_call(self._repeat)

    def _any_computes(self) -> bool:
        votes = self._runtime.meet(Activity.OTHER, _FACTS, [not self._turns.only_follows])
        seen = tuple(self._runtime.coordinator.contracts.seen)
        # Other ranks' tokens would need this rank's experts to compute.
        if seen and not any(call.in_backward or call.binding.program.exchanges for call in seen):
            self._last = seen
        return any(votes or ())

    def _repeat(self) -> None:
        for call in self._last:
            assert isinstance(call.binding, Bound)
            self._runtime.run(call.binding, lambda player: player.executor.play(), trains=call.trains)
