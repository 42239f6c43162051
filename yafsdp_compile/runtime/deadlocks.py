"""Ends the wait of a rank at a meeting that another can never join, because that one waits for it in a collective.

Each rank has a thread for this. One that waits at a meeting says so in the store. One that is stuck in a collective
with that rank then has its thread go to the meeting, where the ranks find that they disagree.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import threading

import torch.distributed as dist

from yafsdp_compile import _torch
from yafsdp_compile.errors import RankMismatchError
from yafsdp_compile.runtime.agreement import agree, attendance, digest

log = logging.getLogger("yafsdp_compile")

_SECONDS = 2.0
_KEY = "waiting at a meeting"
_REMEDY = "Call the model as often on every rank before it, or evaluate inside `with yafsdp_compile.uneven(model):`."


@functools.cache
def watch(side: dist.ProcessGroup) -> None:
    ended = threading.Event()
    thread = threading.Thread(target=_watch, args=(side, ended), name="yafsdp-deadlocks", daemon=True)
    thread.start()
    # A thread that comes back from torch while Python shuts down aborts the process.
    atexit.register(thread.join, 1)
    atexit.register(ended.set)


def _watch(side: dist.ProcessGroup, ended: threading.Event) -> None:
    own, rank, before, said = attendance[side], dist.get_rank(), None, 0
    while not ended.wait(_SECONDS) and dist.is_initialized():
        is_meeting, count = not own.lock.acquire(blocking=False), own.count
        # The store goes when the job ends.
        with contextlib.suppress(RuntimeError, ValueError), contextlib.ExitStack() as stack:
            if not is_meeting:
                stack.callback(own.lock.release)
            now = count, is_meeting or _torch.distributed.blocking_collective()
            if now == before and is_meeting and said != count:
                side.get_group_store().set(_KEY, f"{(said := count)} {rank}")
            elif now == before and isinstance(now[1], tuple):
                _join_if_awaited(side, count, *now[1])
            before = now


def _join_if_awaited(side: dist.ProcessGroup, count: int, collective: str, ranks: list[int]) -> None:
    if not (store := side.get_group_store()).check([_KEY]):
        return
    meeting, waiting = map(int, store.get(_KEY).split())
    if meeting == count + 1 and waiting in ranks:
        facts = {"about to run": f"nothing, since it waits for rank {waiting} in {collective}(). {_REMEDY}"}
        try:
            agree(side, digest(facts), facts.copy, "")
        except RankMismatchError as error:
            log.error("yafsdp: %s", error)
