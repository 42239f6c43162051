"""What `torch.distributed.pipelining` is doing, as its frames show. It tells only DDP and FSDP2 by itself."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Literal, NamedTuple

_SCHEDULES, _STAGE = "torch.distributed.pipelining.schedules", "torch.distributed.pipelining.stage"


class StageBackward(NamedTuple):
    """One microbatch's. A zero-bubble schedule wants the gradients of the "input" first, and a "weight" later."""

    wants: Literal["full", "input", "weight"]
    is_last: bool


def current_step() -> object:
    """An object that stays the same throughout a schedule's step, or `None` outside any."""
    found = [*_frames(sys._getframe(), _SCHEDULES)]
    return found[-1].f_locals.setdefault("<yafsdp>", object()) if found else None


def current_backward() -> StageBackward | None:
    # On a GPU, autograd has a thread of its own.
    threads = (threading.get_ident(), threading.main_thread().ident) if _STAGE in sys.modules else ()
    for frame in (frame for thread in threads for frame in _frames(sys._current_frames().get(thread or 0), _STAGE)):
        if frame.f_code.co_name == "backward_maybe_with_nosync":
            return StageBackward(frame.f_locals["backward_type"], frame.f_locals["last_backward"])
    return None


def _frames(frame: FrameType | None, module: str) -> Iterator[FrameType]:
    while frame is not None and module in sys.modules:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back
