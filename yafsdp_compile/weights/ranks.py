"""Makes all ranks succeed or fail together, so that none is left waiting in a collective."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile.distributed import meetings
from yafsdp_compile.distributed.meetings import Intent, agree, digest
from yafsdp_compile.distributed.process_groups import world_side_group
from yafsdp_compile.errors import RankMismatchError, ShardingError
from yafsdp_compile.sharding.device_mesh import has_other_ranks

T = TypeVar("T")

# A thread sets one that holds all ranks, since its collectives must not mix with those of training.
own_group: ContextVar[dist.ProcessGroup | None] = ContextVar("own_group", default=None)


class _LostRankError(ShardingError):
    """A collective failed, so the ranks can no longer tell each other anything."""


def rank() -> int:
    # A thread may outlive the default group, and must not then take itself for the first.
    group = own_group.get() or dist.group.WORLD
    return group.rank() if group else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    return rank() == 0


@contextmanager
def collective() -> Iterator[None]:
    """Goes around each collective, whose own error speaks only of sockets."""
    try:
        yield
    except (torch.OutOfMemoryError, RankMismatchError):
        raise
    except RuntimeError as error:
        raise _LostRankError(
            "Most likely another rank has died, or did not make this call within the process group's time-out: "
            f"look at the other ranks' logs, then start the job again. The cause on rank {rank()}: {error}"
        ) from error


@contextmanager
def if_rank_is_lost(heading: str) -> Iterator[SimpleNamespace]:
    """Says how things stand if a collective in the block fails. The block may change that `heading` as it goes."""
    state = SimpleNamespace(heading=heading)
    try:
        yield state
    except _LostRankError as error:
        raise ShardingError(f"{state.heading} {error}") from error.__cause__


def _is_alone() -> bool:
    is_alone = own_group.get() is None and not dist.is_initialized()
    # Each rank would take itself for the first, with its own seed and its own copy of every file.
    if is_alone and has_other_ranks():
        raise ShardingError("There is no process group yet. Call yafsdp_compile.shard(model) first.")
    return is_alone


def meet(intent: Intent, vote: bool = False, remedy: str = "Save and load on every rank.") -> bool:
    """Returns whether any rank has voted yes."""
    if _is_alone():
        return vote
    with collective():
        return bool(agree(own_group.get() or world_side_group(), digest(intent), lambda: intent, remedy, [vote])[0])


def from_each(value: T) -> list[T]:
    if _is_alone():
        return [value]
    with collective():
        return meetings.from_each(own_group.get() or dist.group.WORLD, value)  # type: ignore[arg-type]


def from_first(value: T) -> T:
    values = [value]
    if not _is_alone():
        with collective():
            dist.broadcast_object_list(values, 0, own_group.get())
    return values[0]


@contextmanager
def together(heading: str) -> Iterator[SimpleNamespace]:
    """An error in the block, on any rank, is raised on all of them. It is an `if_rank_is_lost` too."""
    cause = own = None
    with if_rank_is_lost(heading) as state:
        try:
            yield state
        except _LostRankError:
            raise
        except Exception as error:
            cause, own = error, str(error) if isinstance(error, ShardingError) else f"{type(error).__name__}: {error}"
        messages = from_each(own) if meet({"about to run": "a step of saving or loading"}, own is not None) else []
    for number, message in enumerate(messages):
        if message is not None:
            where = "" if len(messages) == messages.count(message) else f"On rank {number}: "
            raise ShardingError(f"{heading} {where}{message}") from cause


def on_first(heading: str, function: Callable[..., object], *args: Any) -> None:
    """Rank 0 alone calls it. The others wait, and get its error too."""
    with together(heading):
        if is_first():
            function(*args)


def require_same(call: str, tensors: Mapping[str, Tensor], remedy: str = "") -> None:
    """Ranks that gather different tensors of one size would mix them up without any error."""
    lines = [f"{name} {list(t.shape)} {t.dtype}{' on meta' * t.is_meta}" for name, t in tensors.items()]
    remedy = f"Every rank must call {call}() on the same model. {remedy}".strip()
    meet({"about to run": f"{call}()", "tensors": lines}, remedy=remedy)


def barrier(heading: str, step: str) -> None:
    with if_rank_is_lost(heading):
        meet({"about to run": step})
