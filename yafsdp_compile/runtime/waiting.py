"""Names a collective in profiles, in the log when it takes long, and in the error when it fails."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import bucket_label, listing
from yafsdp_compile.runtime.records import Record

T = TypeVar("T")

log = logging.getLogger("yafsdp_compile")

PATIENCE_SECONDS = 20.0
# The wait in progress. It is a new tuple each time, so the watch needs no clock.
_current: tuple[str, Sequence[Record]] | None = None


def labelled(action: str, records: Sequence[Record], function: Callable[[], T]) -> T:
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


@functools.cache
def start_watch() -> None:
    threading.Thread(target=_watch, args=(dist.get_rank(),), name="yafsdp-watch", daemon=True).start()


def _watch(rank: int) -> None:
    reported = None
    while True:
        before = _current
        time.sleep(PATIENCE_SECONDS)
        if before is not None and before is _current and before is not reported:
            action, records = reported = before
            log.warning(
                "yafsdp: rank %d has waited over %g s for the other ranks, in %s of [%s]. Unless one is still "
                "compiling or loading data, it most likely waits in a collective of your own, such as a barrier or "
                "a gather of metrics, while this rank still needs its shards. Call the model as often on every rank "
                "before that collective, or evaluate inside `with yafsdp_compile.uneven(model):`.",
                *(rank, PATIENCE_SECONDS, action, listing(record.name for record in records)),
            )
