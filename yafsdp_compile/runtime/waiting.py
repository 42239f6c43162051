"""Names a collective in profiles, and in the error when it fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import bucket_label, listing
from yafsdp_compile.runtime.records import Record

T = TypeVar("T")


def labelled(action: str, records: Sequence[Record], function: Callable[[], T]) -> T:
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
