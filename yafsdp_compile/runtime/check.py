"""What ranks settle before each program: that they run the same one, and that its gathered weights are current."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from torch import Tensor

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.runtime import posting
from yafsdp_compile.runtime.agreement import Intent, agree
from yafsdp_compile.runtime.arena import Arena
from yafsdp_compile.runtime.gathers import differs_from_shards
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.runtime.lost_writes import LostWrites
from yafsdp_compile.runtime.program import Bound, Placed
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.runtime.waiting import labelled

_REMEDY = (
    "Every rank must call the same modules, with the same options, as often as the others. Call every branch "
    "on every rank and mask its result; evaluate or generate inside `with yafsdp_compile.unsharded(model):`. "
    "If only some ranks run compiled code, raise torch._dynamo.config.recompile_limit or pass dynamic=True."
)
_CURRENT, _STALE, _LOST_WRITE = range(3)


@dataclass(frozen=True)
class Intention:
    """`bounds` holds the program that is about to run, and then any that it will prefetch for."""

    bounds: list[Bound]
    deferring: bool
    changed: list[Record]
    collectives: int

    @property
    def fingerprint(self) -> int:
        return (
            hash((*(one.fingerprint for one in self.bounds), self.deferring, len(self.changed), self.collectives)) >> 2
        )

    def describe(self) -> Intent:
        bound = self.bounds[0]
        return {
            "about to run": "backward" if bound.program.backward else "forward",
            "about to gather": bound.names("gather_start"),
            "about to reduce": bound.names("reduce_start"),
            "options": bound.summary,
            "inside no_sync": str(self.deferring),
            "parameters updated since the last call": [record.name for record in self.changed],
            "collectives so far": str(self.collectives),
            # Training and evaluation gather the same weights by different plans.
            "plan": ", then ".join(
                f"{one.fingerprint:x} for {listing([record.name for record in one.used], 3)}" for one in self.bounds
            ),
        }


class Check:
    """Each rank votes, and the gravest vote counts. `pending` is the count, while it runs in the background.

    `doubtful` are the gathered weights that may be used only if they still equal their shards on every rank.
    """

    def __init__(self, groups: Groups, epoch: int, intention: Intention, lost_write: str | None) -> None:
        self.groups, self.epoch, self.intention, self.lost_write = groups, epoch, intention, lost_write
        self.doubtful: list[tuple[Arena, Placed]] = []
        self.pending: Future[int] | None = None
        self._vote = _CURRENT

    def examine(self, arenas: Sequence[Arena | None], lost_writes: LostWrites) -> None:
        """Compares with the shards what `arenas` hold for each program. It waits for the device once at most."""
        bounds = self.intention.bounds
        self.doubtful = [
            (arena, placed)
            for arena, one in zip(arenas, bounds)
            for placed in one.reusable
            if arena is not None and arena.holds(placed) and (one is bounds[0] or self._is_old(arena, placed))
        ]
        stale: bool | Tensor = False
        for arena, placed in self.doubtful:
            differs = differs_from_shards(self.groups, arena, placed)
            if not isinstance(differs, bool) and not self._is_old(arena, placed):
                # Waiting for the device at every graph would undo the prefetch, so find out at the end of the step.
                lost_writes.suspect(
                    f"One of [{listing(placed.names)}] was changed through `.data` during a forward, after it had "
                    f"been prefetched. Change the parameter itself, under torch.no_grad().",
                    differs,
                )
            elif (stale := stale | differs) is True:
                break
        self._vote = _STALE if stale else _CURRENT

    def start(self, in_background: bool) -> None:
        vote, intention = _LOST_WRITE if self.lost_write else self._vote, self.intention
        count = functools.partial(agree, self.groups.side, intention.fingerprint, intention.describe, _REMEDY, vote)
        # Whether old weights are gathered again depends on the count, so nothing can be posted ahead of it.
        if in_background and not any(self._is_old(*pair) for pair in self.doubtful):
            self.pending = posting.post(count)
        else:
            self._wait(count)

    def finish(self) -> bool:
        """Drops the doubtful weights if any rank found one stale, and returns whether it did."""
        pending, self.pending = self.pending, None
        if pending is not None:
            self._wait(pending.result)
        if self.lost_write or self._vote == _LOST_WRITE:
            raise ShardingError(self.lost_write or "Another rank's model wrote to a gathered weight. See its log.")
        for arena, placed in self.doubtful:
            if placed in arena.contents and self._vote == _STALE:
                arena.drop([placed])
            elif placed in arena.contents:
                self._renew(arena, placed)
        return self._vote == _STALE

    def _wait(self, count: Callable[[], int]) -> None:
        self._vote = labelled("rank_check", lambda: [record.name for record in self.intention.bounds[0].used], count)

    def _is_old(self, arena: Arena, placed: Placed) -> bool:
        return arena.contents[placed].epoch != self.epoch

    def _renew(self, arena: Arena, placed: Placed) -> None:
        content = arena.contents[placed]
        for record in placed.records:
            if record.secondary_epoch == content.epoch:
                record.secondary_epoch = self.epoch
        content.epoch = self.epoch
