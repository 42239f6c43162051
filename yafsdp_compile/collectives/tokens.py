"""Exchanges tokens between neighbouring ranks, for their experts or their heads of attention.

The sizes of an exchange follow from the batch, so a rank that leaves the contract cannot know those that it has
promised. Each rank therefore keeps a journal of its exchanges since the last meeting. One that leaves asks for its
neighbours' journals through the store, and sends them zeros until they get to the next meeting. There all raise.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import attendance, maximum
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.distributed.streams import Job, Task
from yafsdp_compile.distributed.watchdog import POLL_SECONDS, labelled

Collective = Literal["all_to_all", "all_gather", "reduce_scatter", "all_reduce", "among_hosts"]


class TokenExchange(NamedTuple):
    """Among so many `ranks`. The tensors are contiguous, and uneven `splits` count the elements received and sent.

    `among_hosts` is the highest of each number, with no device. If there are `tasks`, it joins them, and does not wait.
    """

    collective: Collective
    ranks: int
    result: Tensor
    source: Tensor
    splits: tuple[list[int], list[int]] | None = None
    tasks: list[Task[None]] | None = None

    def run(self, groups: Groups, group: Any = None) -> None:
        labelled("token_exchange", (), lambda: self._run(groups, group or groups.neighbours(self.ranks)))

    def _run(self, groups: Groups, group: Any) -> None:
        if self.collective == "among_hosts":
            self.result.copy_(self.source.new_tensor(maximum(groups.host_group(self.ranks), self.source.tolist())))
        else:
            task = groups.streams.run(self._job(group, not groups.streams.queues))
            task.wait() if self.tasks is None else self.tasks.append(task)

    def _job(self, group: Any, asynchronous: bool) -> Job[None]:
        result, source = self.result.view(-1), self.source.view(-1)
        match self.collective:
            case "all_to_all":
                receiving, sending = self.splits or (None, None)
                yield [dist.all_to_all_single(result, source, receiving, sending, group, asynchronous)]
            case "all_gather":
                # As bytes, since no backend takes every dtype.
                whole, own = result.view(torch.uint8), source.view(torch.uint8)
                yield [_torch.collectives.all_gather(group, [whole], [own], asynchronous)]
            case "reduce_scatter":
                yield [_torch.collectives.reduce_scatter(group, [result], [source], False, asynchronous)]
            case "all_reduce":
                yield [dist.all_reduce(result.copy_(source), group=group, async_op=asynchronous)]


class _Entry(NamedTuple):
    """An exchange that came after so many other `collectives`."""

    collectives: int
    collective: Collective
    ranks: int
    dtype: torch.dtype
    numels: tuple[int, int]
    splits: tuple[list[int], list[int]] | None


@dataclass
class _Page:
    """A rank's exchanges since a `meeting`, and its count of other `collectives`. A closed one gets no more."""

    meeting: int
    is_closed: bool = False
    collectives: int = -1
    entries: list[_Entry] = field(default_factory=list)


class Journal:
    def __init__(self, groups: Groups, collectives: Callable[[], int]) -> None:
        self._groups, self._collectives = groups, collectives
        self.begin()

    @property
    def _store(self) -> dist.Store:
        return self._groups.side.get_group_store()

    def begin(self) -> None:
        self._page, self.has_sent_zeros = _Page(attendance[self._groups.side].count), False

    def close(self) -> None:
        self._page.is_closed = True

    def run(self, exchange: TokenExchange) -> None:
        collective, ranks, result, source, splits, _ = exchange
        numels = result.numel(), source.numel()
        self._page.entries.append(_Entry(self._collectives(), collective, ranks, source.dtype, numels, splits))
        exchange.run(self._groups)

    def publish_if_asked(self) -> bool:
        """For the watchdog's thread, since this rank may be waiting in an exchange."""
        page = self._page
        if is_asked := bool(self._groups.token_ranks) and self._store.check([f"tokens/{page.meeting}"]):
            # In this order, so that no entry is missing that the first two imply.
            copy = _Page(page.meeting, page.is_closed, self._collectives(), [*page.entries])
            self._store.set(f"tokens/{page.meeting}/{dist.get_rank()}", pickle.dumps(copy))  # type: ignore[arg-type]
        return is_asked

    def leave(self) -> Callable[[float], None]:
        """Gives a function that takes part in the neighbours' exchanges that come after so many other collectives."""
        groups, me = self._groups, dist.get_rank()
        members = {ranks: dist.get_process_group_ranks(groups.neighbours(ranks)) for ranks in groups.token_ranks}
        pages = {peer: _Page(0) for ranks in members.values() for peer in ranks if peer != me}
        done = {ranks: sum(entry.ranks == ranks for entry in self._page.entries) for ranks in members}
        self._store.set(f"tokens/{self._page.meeting}", "")
        self.publish_if_asked()

        def next_of(peer: int) -> _Entry | None:
            passed = dict.fromkeys(members, 0)
            for entry in pages[peer].entries:
                passed[entry.ranks] += 1
                if peer in members[entry.ranks] and passed[entry.ranks] > done[entry.ranks]:
                    return entry
            return None

        def follow(collectives: float) -> None:
            deadline = time.monotonic() + groups.timeout.total_seconds()
            while True:
                heads = {peer: head for peer in pages if (head := next_of(peer))}
                due = {peer: head for peer, head in heads.items() if head.collectives <= collectives}
                silent = [page for peer, page in pages.items() if peer not in heads and not page.is_closed]
                if any(page.collectives <= collectives for page in silent):
                    self._read(pages, deadline)
                elif not due:
                    return
                else:
                    # Each rank's exchanges are in one order, so some group has no member that must first do another.
                    ranks = next(r for r in members if {due[p].ranks for p in members[r] if p in due} == {r})
                    self._send_zeros([due.get(peer) for peer in members[ranks]], members[ranks].index(me))
                    done[ranks] += 1

        return follow

    def _read(self, pages: dict[int, _Page], deadline: float) -> None:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("No neighbour said within the time-out which tokens it exchanges next.")
        time.sleep(POLL_SECONDS)
        for peer in pages:
            if self._store.check([key := f"tokens/{self._page.meeting}/{peer}"]):
                pages[peer] = pickle.loads(self._store.get(key))

    def _send_zeros(self, entries: list[_Entry | None], place: int) -> None:
        """There is an entry for each rank of the group that has not left. This one is at the `place`."""
        _, collective, ranks, dtype, numels, splits = next(filter(None, entries))
        if splits is not None:
            receiving, sending = (
                [one.splits[way][place] if one and one.splits else 0 for one in entries] for way in (1, 0)
            )
            splits, numels = (receiving, sending), (sum(receiving), sum(sending))
        device = "cpu" if collective == "among_hosts" else self._groups.device
        result, source = (torch.zeros(numel, dtype=dtype, device=device) for numel in numels)
        TokenExchange(collective, ranks, result, source, splits).run(self._groups)
        self.has_sent_zeros = True
