"""Checks that all ranks are about to do the same thing."""

from __future__ import annotations

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist

from yafsdp_compile.errors import RankMismatchError
from yafsdp_compile.names import listing

# What a rank is about to do, by topic. A list of names is compared name by name.
Intent = Mapping[str, str | Sequence[str]]
# Ranks that disagree must still send messages of one size.
_VOTES = 12


class Divergence(Exception):
    """Ranks disagree, and each has made its proposal. Unless they can take turns, they raise the `error`."""

    def __init__(self, error: RankMismatchError, proposals: list[Any]) -> None:
        self.error, self.proposals = error, proposals


class BatchMismatch(RankMismatchError):
    """Its argument has each rank's batch."""


@dataclass
class Attendance:
    """How many meetings this rank has entered in one group. Whoever is in one holds the `lock`.

    While the rank stands still, its watchdog calls each of the `responders`, for as long as any returns true.
    """

    count: int = 0
    lock: Any = field(default_factory=threading.RLock)
    compares_batches: bool = False
    # Whether the stream of the compute has work left, if collectives return before they have run.
    is_device_busy: Callable[[], bool] = lambda: False
    responders: list[Callable[[], bool]] = field(default_factory=list)


attendance: defaultdict[dist.ProcessGroup, Attendance] = defaultdict(Attendance)


def digest(value: object) -> int:
    """A hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "little")


def agree(
    group: dist.ProcessGroup,
    fingerprint: int,
    intent: Callable[[], Intent],
    remedy: str,
    votes: Sequence[int] = (),
    proposal: Callable[[], object] = lambda: None,
    batch: tuple[Any, ...] = (),
) -> list[int]:
    """Returns the highest of any rank for each vote, or raises on all ranks if their fingerprints differ.

    Neighbours whose `batch` begins with the same number must have the same.
    """
    padding, differs = [0] * (_VOTES - len(votes)), False
    with (own := attendance[group]).lock:
        own.count += 1
        if own.compares_batches:
            theirs = _swap(group, mine := [batch[0] if batch else -1, digest(batch)], 1)
            differs = theirs[0] == mine[0] and theirs != mine
        highest, negated_lowest, any_differs, *counts = maximum(
            group, [fingerprint, -fingerprint, differs, *votes, *padding]
        )
        if any_differs:
            raise BatchMismatch(from_each(group, batch))
        if highest == -negated_lowest:
            return counts[: len(votes)]
        ranks, intents, proposals = zip(*from_each(group, (dist.get_rank(), intent(), proposal())))
    differences = _differences(dict(zip(ranks, intents)))
    error = RankMismatchError(f"Ranks disagree on what to do next.\n{differences}\n{remedy}")
    raise error if None in proposals else Divergence(error, list(proposals))


def from_each(group: dist.ProcessGroup, value: object) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def _swap(group: dist.ProcessGroup, values: list[int], distance: int) -> list[int]:
    """The values of the rank that lies so far before this one, in a ring."""
    mine, rank, size = torch.tensor(values, device="cpu"), group.rank(), group.size()
    theirs = torch.empty_like(mine)
    receiving = group.recv([theirs], (rank - distance) % size, 0)
    group.send([mine], (rank + distance) % size, 0).wait()
    receiving.wait()
    return theirs.tolist()


def maximum(group: dist.ProcessGroup, values: list[int]) -> list[int]:
    """An all-reduce in log2(ranks) exchanges on the calling thread, where gloo's ring takes two per rank."""
    for step in range((group.size() - 1).bit_length()):
        values = list(map(max, values, _swap(group, values, 2**step)))
    return values


def _differences(intents: Mapping[int, Intent]) -> str:
    lines = []
    for topic in dict.fromkeys(topic for intent in intents.values() for topic in intent):
        camps: dict[str | tuple[str, ...], list[str]] = {}
        for rank, intent in intents.items():
            value = intent.get(topic, ())
            camps.setdefault(value if isinstance(value, str) else tuple(value), []).append(str(rank))
        if len(camps) == 1:
            continue
        common = set.intersection(*(set() if isinstance(value, str) else set(value) for value in camps))
        lines.append(f"  {topic}:")
        for value, ranks in camps.items():
            if not isinstance(value, str):
                own = [name for name in value if name not in common]
                value = listing(own) if own or not common else f"only what all have: {listing(value, 3)}"
            lines.append(f"    rank {listing(ranks)}: {value}")
    return "\n".join(lines)


class Activity(Enum):
    """In the order in which they are served."""

    FORWARD = "forward"
    RETURN = "the end of forward"
    BACKWARD = "backward"
    END = "the end of backward"
    OTHER = "something that takes all ranks"
