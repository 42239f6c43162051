"""Moves a bucket between ranks. `rows` are full weights or gradients, with a row for each rank's piece.

An object here is made once for a place in the arena, and started in every step.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.collectives.arena import Arena
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.distributed.streams import Job
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.planning.search import natural_bucket_bytes

# Keeps our messages apart from a user's own sends on the same group.
_TAG = 0x5AF5
_FEW = 4
# gloo blocks the caller while it moves earlier messages, so a thread posts them. Just one keeps them in order.
_poster = ThreadPoolExecutor(1, "yafsdp-post")


@dataclass(frozen=True)
class Transport:
    """Tensors below `packed_bytes` share a message. An exchange receives at most `inbox_bytes` at a time."""

    p2p: bool
    queues: bool
    packed_bytes: int
    inbox_bytes: int

    @classmethod
    def choose(cls, name: str, backend: str, costs: Costs) -> Transport:
        p2p, queues = name == "p2p" or (name == "auto" and backend == "gloo"), backend != "gloo"
        natural = natural_bucket_bytes(costs.prices())
        # In a coalesced call a tensor costs far less than a message of its own.
        return cls(p2p, queues, natural // 4096 if queues else 256 * 2**10, natural // 2 if queues else 2**62)

    def split(self, rows: Sequence[Tensor]) -> tuple[list[int], list[int]]:
        """The positions of the tensors that travel packed, and of the others that are not empty."""
        small = [i for i, one in enumerate(rows) if 0 < one.nbytes < self.packed_bytes]
        # On a GPU, packing takes kernels that hold up the link for longer than a few more members do.
        small = small if len(small) > (_FEW if self.queues else 1) else []
        return small, [i for i, one in enumerate(rows) if one.numel() and i not in small]

    def reducer(self, groups: Groups, arena: Arena, rows: Sequence[Tensor], dtype: torch.dtype) -> Reduce:
        kind = Direct if self.p2p else Ring if all(one.dtype == dtype for one in rows) else Exchange
        return (kind if groups.ranks > 1 else Alone)(self, groups, arena, rows, dtype)


class Gather:
    """Fills byte tensors with every rank's piece. This rank's is there already."""

    def __init__(self, transport: Transport, group: dist.ProcessGroup, rows: Sequence[Tensor]) -> None:
        self.transport, self.group, self.rows = transport, group, rows
        self._small, self._large = ([rows[i] for i in positions] for positions in transport.split(rows))
        self._small_pieces = [one[group.rank()] for one in self._small]
        self._widths = [len(piece) for piece in self._small_pieces]
        self._wholes, self._pieces = _in_place(self._large, group.rank())

    def start(self) -> Job[None]:
        group, rank, packed = self.group, self.group.rank(), []
        if group.size() == 1:
            return
        if self._small:
            packed = [self._small[0].new_empty(group.size(), sum(self._widths))]
            torch.cat(self._small_pieces, out=packed[0][rank])
        if self.transport.p2p:
            yield _send(group, [(p, rows[rank], rows[p]) for rows in self._large + packed for p in _peers(group)])
        elif self._large or packed:
            wholes, pieces = _in_place(packed, rank)
            asynchronous = not self.transport.queues
            yield [_torch.collectives.all_gather(group, self._wholes + wholes, self._pieces + pieces, asynchronous)]
        if packed:
            torch.split_with_sizes_copy(packed[0], self._widths, dim=1, out=self._small)


class Reduce:
    """Averages this rank's piece of each gradient over the ranks, in `dtype`. It may overwrite the gradients.

    The result is a new flat tensor for each of `chunks`, which list the pieces that it holds, by position.
    If it `has_second_level`, that is the result of `across_hosts`, which no longer reads the gradients.
    """

    has_second_level = False

    def __init__(
        self, transport: Transport, groups: Groups, arena: Arena, rows: Sequence[Tensor], dtype: torch.dtype
    ) -> None:
        self.transport, self.groups, self.arena, self.rows, self.dtype = transport, groups, arena, rows, dtype
        self._numel = sum(one.shape[1] for one in rows)
        small, large = transport.split(rows)
        self._small, self._large = [rows[i] for i in small], [rows[i] for i in large]
        self.chunks = self._prepare(large, small + [i for i, one in enumerate(rows) if not one.numel()])

    def start(self) -> Job[list[Tensor]]:
        # Made here and not in the job, the result comes from the memory that the compute's stream has freed.
        return self._average(self.rows[0].new_empty(self._numel, dtype=self.dtype))

    def across_hosts(self, first_level: list[Tensor]) -> Job[list[Tensor]]:
        raise NotImplementedError

    def _prepare(self, large: list[int], rest: list[int]) -> list[list[int]]:
        raise NotImplementedError

    def _average(self, means: Tensor) -> Job[list[Tensor]]:
        raise NotImplementedError

    def _scatter(self, group: dist.ProcessGroup, wholes: list[Tensor], pieces: list[Tensor], out: Tensor) -> Job[None]:
        """Reduces in place, and then puts the means of `pieces` end to end in `out`.

        NVLink's switches can add, but not average. So NCCL sums whatever has the range of float32, and we divide.
        """
        ranks, queues = group.size(), self.transport.queues
        average = queues and ranks > 1 and out.dtype == torch.float16
        if not queues:
            _torch.tensors.foreach_div_(wholes, ranks)
        yield [_torch.collectives.reduce_scatter(group, pieces, wholes, average, not queues)]
        if not queues or average:
            torch.cat(pieces, out=out)
        else:
            torch.div(pieces[0] if len(pieces) == 1 else torch.cat(pieces, out=out), ranks, out=out)


class Alone(Reduce):
    """Nobody else has these weights, as where a rank has its experts to itself. It multiplies them by its `factor`."""

    def _prepare(self, large: list[int], rest: list[int]) -> list[list[int]]:
        # With a dimension, it makes a product as wide as itself.
        self.factor = self.rows[0].new_ones(1, dtype=self.dtype)
        return [[*range(len(self.rows))]]

    def _average(self, means: Tensor) -> Job[list[Tensor]]:
        for rows, out in zip(self.rows, means.split([one.shape[1] for one in self.rows])):
            torch.mul(rows[0], self.factor, out=out)
        yield []
        return [means]


class Ring(Reduce):
    """One coalesced reduce-scatter."""

    def _prepare(self, large: list[int], rest: list[int]) -> list[list[int]]:
        # NCCL has no complex types, and only c10d's Python functions convert them.
        self._real = self.dtype.to_real()
        self._wholes, self._pieces = _in_place([one.view(self._real) for one in self._large], self.groups.rank)
        self.arena.register(self.groups.shard)
        return [large + rest]

    def _average(self, means: Tensor) -> Job[list[Tensor]]:
        packed = [torch.cat(self._small, dim=1).view(self._real)] if self._small else []
        wholes, pieces = _in_place(packed, self.groups.rank)
        if self._numel:
            group = self.groups.shard
            yield from self._scatter(group, self._wholes + wholes, self._pieces + pieces, means.view(self._real))
        return [means]


class Exchange(Reduce):
    """Sends pieces to their owners, each in its own dtype, and the owners add them up in the wider one.

    Across hosts each rank would push nearly its whole gradient through one adapter. So there a rank collects
    from its own host the pieces of its counterparts on all hosts, and these then reduce-scatter their sums.
    """

    def _prepare(self, large: list[int], rest: list[int]) -> list[list[int]]:
        self._local, self._across = self.groups.levels
        self.has_second_level = self._across is not None and self._numel > 0
        for group in filter(None, self.groups.levels):
            self.arena.register(group)
        local = self._local.size()
        self._hosts = self.groups.ranks // local
        # Neighbours of one width and dtype are added up by one kernel.
        order = sorted(range(len(self.rows)), key=lambda i: (self.rows[i].shape[1], str(self.rows[i].dtype)))
        rows = [self.rows[i].view(self._hosts, local, self.rows[i].shape[1]) for i in order]
        firsts = list(accumulate((one.shape[2] for one in rows), initial=0))
        # Equal turns, each as wide as the inbox allows and a multiple of 16 bytes.
        turns = -(-sum(one.nbytes for one in rows) // self.transport.inbox_bytes) or 1
        width = -(-self._numel // (8 * turns)) * 8
        self._turns: list[_Turn] = []
        for start in range(0, self._numel, width or 1):
            cuts = [one[..., max(start - first, 0) : max(start + width - first, 0)] for one, first in zip(rows, firsts)]
            runs = [list(run) for _, run in groupby(filter(Tensor.numel, cuts), lambda cut: (cut.shape, cut.dtype))]
            inboxes = [((self._hosts, len(run), *run[0].shape[1:]), run[0].dtype) for run in runs]
            sends = [cut[host] for run in runs for host in range(self._hosts) for cut in run]
            self._turns.append(_Turn(start, inboxes, sends))
        return [order]

    def across_hosts(self, first_level: list[Tensor]) -> Job[list[Tensor]]:
        means, sums = first_level
        assert self._across is not None
        yield from self._scatter(self._across, *_in_place([sums], self._across.rank()), means)
        return [means]

    def _average(self, means: Tensor) -> Job[list[Tensor]]:
        shape = self._hosts, self._numel
        sums = self.arena.scratch(shape, self.dtype) if self.has_second_level else means.view(shape)
        for turn in self._turns:
            yield from self._take_turn(turn, sums)
        return [means, sums] if self.has_second_level else [means]

    def _take_turn(self, turn: _Turn, sums: Tensor) -> Job[None]:
        inboxes = [self.arena.scratch(*form) for form in turn.inboxes]
        receives = [rows for inbox in inboxes for rows in inbox.flatten(0, 1).unbind()]
        if self.transport.queues:
            yield [_torch.collectives.all_to_all(self._local, receives, turn.sends)]
        else:
            rank, pairs = self._local.rank(), list(zip(turn.sends, receives))
            _torch.tensors.foreach_copy_([into[rank] for into in receives], [out[rank] for out in turn.sends])
            yield _send(self._local, [(p, out[p], into[p]) for out, into in pairs for p in _peers(self._local)])
        start = turn.start
        for inbox in inboxes:
            hosts, count, _, width = inbox.shape
            _mean_over_ranks(inbox, sums.as_strided((hosts, count, width), (self._numel, width, 1), start))
            start += count * width


class _Turn(NamedTuple):
    """An inbox has the dimensions of hosts, members, this host's ranks and elements."""

    start: int
    inboxes: list[tuple[tuple[int, ...], torch.dtype]]
    sends: list[Tensor]


class Direct(Reduce):
    """Each rank sends every other its pieces, which on gloo avoids copies and half of a reduce-scatter's bytes."""

    def start(self) -> Job[list[Tensor]]:
        group, peers = self.groups.shard, _peers(self.groups.shard)
        rest = self._small or [self.rows[0][:, :0]]
        gradients = [*self._large, torch.cat(rest, dim=1)]
        inboxes = [[gradient.new_empty(gradient.shape[1]) for _ in peers] for gradient in gradients]
        yield _send(
            group, [(p, one[p], into) for one, inbox in zip(gradients, inboxes) for p, into in zip(peers, inbox)]
        )
        means = []
        for gradient, inbox in zip(gradients, inboxes):
            first, *others = (*inbox, gradient[group.rank()])
            # A running mean divides without another pass over the memory.
            means.append(first.to(self.dtype, copy=not inbox))
            for count, other in enumerate(others, 2):
                means[-1].lerp_(other.to(self.dtype), 1 / count)
        return means

    def _prepare(self, large: list[int], rest: list[int]) -> list[list[int]]:
        return [*([position] for position in large), rest]


def average_replicas(group: Any, chunks: list[Tensor], queues: bool) -> Job[list[Tensor]]:
    flat = (chunks[0] if len(chunks) == 1 else torch.cat(chunks)).div_(group.size())
    yield [dist.all_reduce(flat, group=group, async_op=not queues)]
    return list(flat.split([len(chunk) for chunk in chunks]))


def _in_place(rows: Sequence[Tensor], rank: int) -> tuple[list[Tensor], list[Tensor]]:
    """The flat tensors, and this rank's piece within each."""
    return [one.view(-1) for one in rows], [one[rank] for one in rows]


def _mean_over_ranks(inbox: Tensor, out: Tensor) -> None:
    if not inbox.is_cpu:
        torch.mean(inbox, 2, dtype=out.dtype, out=out)
        return
    # On CPU that would first widen all the pieces.
    out.zero_()
    for piece in inbox.unbind(2):
        out.add_(piece, alpha=1 / inbox.shape[2])


def _peers(group: dist.ProcessGroup) -> list[int]:
    """Every other rank, starting from the next, so that ranks do not all send to rank 0 first."""
    rank, size = group.rank(), group.size()
    return [(rank + step) % size for step in range(1, size)]


def _send(group: dist.ProcessGroup, messages: Sequence[tuple[int, Tensor, Tensor]]) -> list[Any]:
    """Sends and receives, for each (peer, outgoing, incoming)."""
    messages = [message for message in messages if message[1].numel()]
    if not messages:
        return []
    if messages[0][1].is_cpu:
        return [_Posted(group, messages)]
    operations = [
        dist.P2POp(function, tensor, group=group, group_peer=peer)
        for peer, outgoing, incoming in messages
        for function, tensor in ((dist.irecv, incoming), (dist.isend, outgoing))
    ]
    return dist.batch_isend_irecv(operations)


class _Posted:
    def __init__(self, group: dist.ProcessGroup, messages: Sequence[tuple[int, Tensor, Tensor]]) -> None:
        def post() -> list[dist.Work]:
            sends = [group.send([outgoing], peer, _TAG) for peer, outgoing, _ in messages]
            return sends + [group.recv([incoming], peer, _TAG) for peer, _, incoming in messages]

        self._works = _poster.submit(post)

    def wait(self) -> None:
        for work in self._works.result():
            work.wait()
