"""Names a collective in profiles, in the log when it takes long and in the error when it fails, and ends deadlocks.

A rank that waits at a meeting says so in the store. One that is stuck in a collective with that rank then has its
watchdog's thread go to the meeting, where the ranks find that they disagree. NCCL's collectives return at once, and
the host waits for them anywhere later. So there a rank is stuck if its device is, behind one that the other lacks.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import agree, attendance, digest
from yafsdp_compile.errors import RankMismatchError, ShardingError
from yafsdp_compile.names import bucket_label, listing

T = TypeVar("T")

log = logging.getLogger("yafsdp_compile")

PATIENCE_SECONDS = 20.0
# The wait in progress. It is a new tuple each time, so the watch needs no clock.
_current: tuple[str, Sequence[Any]] | None = None


def labelled(action: str, records: Sequence[Any], function: Callable[[], T]) -> T:
    global _current
    _current = action, records
    try:
        if not _torch.autograd.profiler_enabled():
            return function()
        with torch.profiler.record_function(f"yafsdp::{action} {bucket_label([record.name for record in records])}"):
            return function()
    except (ShardingError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        names = listing(record.name for record in records)
        raise ShardingError(
            f"Rank {dist.get_rank()} failed in {action} of the bucket [{names}]. Most likely another "
            f"rank has died, or did not make this call within the process group's time-out: look at the "
            f"other ranks' logs. The cause here: {error}"
        ) from error
    finally:
        _current = None


_SECONDS, POLL_SECONDS = 2.0, 0.01
_KEY = "waiting at a meeting"
_REMEDY = "Call the model as often on every rank before it, or evaluate inside `with yafsdp_compile.uneven(model):`."


def watch(side: dist.ProcessGroup) -> None:
    ended = threading.Event()
    thread = threading.Thread(target=_watch, args=(side, ended), name="yafsdp-watchdog", daemon=True)
    thread.start()
    # A thread that comes back from torch while Python shuts down aborts the process.
    atexit.register(thread.join, 1)
    atexit.register(ended.set)


def _watch(side: dist.ProcessGroup, ended: threading.Event) -> None:
    own, rank, before, said = attendance[side], dist.get_rank(), None, 0
    wait, ticks = None, 0
    while not ended.wait(_SECONDS) and dist.is_initialized():
        wait, ticks = _current, ticks + 1 if wait is _current else 0
        if wait is not None and ticks == round(PATIENCE_SECONDS / _SECONDS):
            log.warning(
                "yafsdp: rank %d has waited over %g s for the other ranks, in %s of [%s]. Unless one is still "
                "compiling or loading data, it most likely waits in a collective of your own, such as a barrier or "
                "a gather of metrics, while this rank still needs its shards. %s",
                *(rank, PATIENCE_SECONDS, wait[0], listing(record.name for record in wait[1]), _REMEDY),
            )
        is_meeting, count = not own.lock.acquire(blocking=False), own.count
        # The store goes when the job ends.
        with contextlib.suppress(RuntimeError, ValueError), contextlib.ExitStack() as stack:
            if not is_meeting:
                stack.callback(own.lock.release)
            stuck = None if is_meeting else _torch.distributed.blocking_collective() or _queued_collectives(side)
            now = count, is_meeting, stuck
            if now == before and is_meeting and said != count:
                issued = _torch.distributed.collectives_issued()
                side.get_group_store().set(_KEY, json.dumps([said := count, rank, issued]))
            elif now == before and stuck:
                _join_if_awaited(side, count, stuck)
            stack.close()
            while now == before and any(respond() for respond in own.responders) and not ended.wait(POLL_SECONDS):
                pass
            before = now


def _queued_collectives(side: dist.ProcessGroup) -> dict[str, int] | None:
    return _torch.distributed.collectives_issued() if attendance[side].is_device_busy() else None


def _join_if_awaited(side: dist.ProcessGroup, count: int, stuck: tuple[str, list[int]] | dict[str, int]) -> None:
    if not (store := side.get_group_store()).check([_KEY]):
        return
    meeting, waiting, theirs = json.loads(store.get(_KEY))
    if isinstance(stuck, dict):
        place = "a collective on its GPU" * any(own > theirs.get(name, own) for name, own in stuck.items())
    else:
        place = f"{stuck[0]}()" * (waiting in stuck[1])
    if meeting == count + 1 and place:
        facts = {"about to run": f"nothing, since it waits for rank {waiting} in {place}. {_REMEDY}"}
        try:
            agree(side, digest(facts), facts.copy, "")
        except RankMismatchError as error:
            log.error("yafsdp: %s", error)
