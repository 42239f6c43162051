"""Makes all ranks succeed or fail together, so that none is left waiting in a collective."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile.distributed.meetings import Intent, agree, digest
from yafsdp_compile.distributed.process_groups import world_side_group
from yafsdp_compile.errors import RankMismatchError, ShardingError
from yafsdp_compile.sharding.device_mesh import has_other_ranks

T = TypeVar("T")


class _LostRankError(ShardingError):
    """A collective failed, so the ranks can no longer tell each other anything."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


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
def if_rank_is_lost(state: str) -> Iterator[None]:
    """Says how things stand if a collective in the block fails. The innermost block has the word."""
    try:
        yield
    except _LostRankError as error:
        raise ShardingError(f"{state} {error}") from error.__cause__


def _is_alone() -> bool:
    # Each rank would take itself for the first, with its own seed and its own copy of every file.
    if not dist.is_initialized() and has_other_ranks():
        raise ShardingError("There is no process group yet. Call yafsdp_compile.shard(model) first.")
    return not dist.is_initialized()


def meet(intent: Intent, vote: bool = False, remedy: str = "Save and load on every rank.") -> bool:
    """Returns whether any rank has voted yes."""
    if _is_alone():
        return vote
    with collective():
        return bool(agree(world_side_group(), digest(intent), lambda: intent, remedy, [vote])[0])


def from_each(value: T) -> list[T]:
    if _is_alone():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    with collective():
        dist.all_gather_object(values, value)
    return values


def from_first(value: T) -> T:
    values = [value]
    if not _is_alone():
        with collective():
            dist.broadcast_object_list(values, 0)
    return values[0]


class PendingError:
    """Holds back this rank's first error until `share`, so that collectives in between still pair up."""

    def __init__(self, heading: str) -> None:
        self.heading = heading
        self.error: Exception | None = None

    @contextmanager
    def watch(self) -> Iterator[None]:
        try:
            yield
        except _LostRankError:
            raise
        except Exception as error:
            self.error = self.error or error

    def share(self) -> None:
        """Raises on all ranks if any has failed."""
        own = None
        if self.error is not None:
            kind = "" if isinstance(self.error, ShardingError) else f"{type(self.error).__name__}: "
            own = f"{kind}{self.error}"
        messages = from_each(own) if meet({"about to run": "a step of saving or loading"}, own is not None) else []
        for number, message in enumerate(messages):
            if message is not None:
                where = "" if len(messages) == messages.count(message) else f"On rank {number}: "
                raise ShardingError(f"{self.heading} {where}{message}") from self.error


@contextmanager
def together(heading: str) -> Iterator[None]:
    """An error in the block, on any rank, is raised on all of them."""
    outcome = PendingError(heading)
    with if_rank_is_lost(heading):
        with outcome.watch():
            yield
        outcome.share()


def require_same(call: str, tensors: Mapping[str, Tensor], remedy: str = "") -> None:
    """Ranks that gather different tensors of one size would mix them up without any error."""
    lines = [f"{name} {list(t.shape)} {t.dtype}{' on meta' * t.is_meta}" for name, t in tensors.items()]
    remedy = f"Every rank must call {call}() on the same model. {remedy}".strip()
    meet({"about to run": f"{call}()", "tensors": lines}, remedy=remedy)


def barrier(heading: str) -> None:
    with if_rank_is_lost(heading):
        meet({"about to run": "a step of saving"})
