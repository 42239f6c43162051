"""Moves a bucket between ranks. `rows` are full weights or gradients, with a row for each rank's piece.

An object here is made once for a place in the arena, and started in every step.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.runtime.device import Job
from yafsdp_compile.runtime.groups import Groups
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.planning.search import natural_bucket_bytes

# Keeps our messages apart from a user's own sends on the same group.
_TAG = 0x5AF5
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
        small = small if len(small) > 1 else []
        return small, [i for i, one in enumerate(rows) if one.numel() and i not in small]

    def reducer(self, groups: Groups, rows: Sequence[Tensor], dtype: torch.dtype) -> Reduce:
        kind = Direct if self.p2p else Ring if dtype == rows[0].dtype else Exchange
        return kind(self, groups, rows, dtype)


class Gather:
    """Fills byte tensors with every rank's piece. This rank's comes from `pieces`, which may be its own rows."""

    def __init__(
        self, transport: Transport, group: dist.ProcessGroup, rows: Sequence[Tensor], pieces: Sequence[Tensor]
    ) -> None:
        self.transport, self.group, self.rows, self.pieces = transport, group, rows, pieces
        small, large = transport.split(rows)
        self._small, self._small_pieces = [rows[i] for i in small], [pieces[i] for i in small]
        self._widths = [len(piece) for piece in self._small_pieces]
        self._large = [rows[i] if transport.p2p else rows[i].view(-1) for i in large]
        self._large_pieces = [pieces[i] for i in large]

    def start(self) -> Job[None]:
        group, wholes, pieces = self.group, self._large, self._large_pieces
        if self._small:
            packed = self._small[0].new_empty(group.size(), sum(self._widths))
            wholes = [*wholes, packed if self.transport.p2p else packed.view(-1)]
            pieces = [*pieces, torch.cat(self._small_pieces, out=packed[group.rank()])]
        if self.transport.p2p:
            works = _send(
                group, [(peer, own, rows[peer]) for rows, own in zip(wholes, pieces) for peer in _peers(group)]
            )
            for rows, own in zip(wholes, pieces):
                if (row := rows[group.rank()]).data_ptr() != own.data_ptr():
                    row.copy_(own)
            yield works
        elif wholes:
            yield [_torch.distributed.all_gather_coalesced(group, wholes, pieces, not self.transport.queues)]
        if self._small:
            torch.split_with_sizes_copy(packed, self._widths, dim=1, out=self._small)


class Reduce:
    """Averages this rank's piece of each gradient over the ranks, in `dtype`. The gradients share a dtype.

    The result is a new flat tensor for each of `chunks`, which list the pieces that it holds, by position.
    """

    def __init__(self, transport: Transport, groups: Groups, rows: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.transport, self.groups, self.rows, self.dtype = transport, groups, rows, dtype
        small, large = transport.split(rows)
        self._small, self._large = [rows[i] for i in small], [rows[i] for i in large]
        rest = small + [i for i, one in enumerate(rows) if not one.numel()]
        self.chunks = self._prepare(large, rest)

    def start(self) -> Job[list[Tensor]]:
        # Made here and not in the job, the result comes from the memory that the compute's stream has freed.
        return self._average(self.rows[0].new_empty(self._numel, dtype=self.dtype))

    def _prepare(self, large: list[int], rest: list[int]) -> list[list[int]]:
        self._numel = sum(one.shape[1] for one in self.rows)
        return [large + rest]

    def _average(self, means: Tensor) -> Job[list[Tensor]]:
        raise NotImplementedError


class Ring(Reduce):
    """One coalesced reduce-scatter."""

    def _prepare(self, large: list[int], rest: list[int]) -> list[list[int]]:
        # NCCL has no complex types, and only c10d's Python functions convert them.
        self._wholes = [one.view(-1).view(self.dtype.to_real()) for one in self._large]
        return super()._prepare(large, rest)

    def _average(self, means: Tensor) -> Job[list[Tensor]]:
        real, wholes, ranks = self.dtype.to_real(), self._wholes, self.groups.ranks
        if self._small:
            wholes = [*wholes, torch.cat(self._small, dim=1).view(-1).view(real)]
        if wholes:
            outputs = means.view(real).split_with_sizes([whole.shape[0] // ranks for whole in wholes])
            yield [_scatter_means(self.groups.shard, outputs, wholes, self.transport.queues)]
        return [means]


class Exchange(Reduce):
    """Sends narrow pieces to their owners, who add them up in the wider dtype.

    Across hosts each rank would push nearly its whole gradient through one adapter. So there a rank collects
    from its own host the pieces of its counterparts on all hosts, and these then reduce-scatter their sums.
    """

    def _prepare(self, large: list[int], rest: list[int]) -> list[list[int]]:
        self._local, self._across = self.groups.levels
        ranks, local = self.groups.ranks, self._local.size()
        total = sum(one.shape[1] for one in self.rows)
        # Equal turns, each as wide as the inbox allows and a multiple of 16 bytes.
        turns = -(-total * ranks * self.rows[0].itemsize // self.transport.inbox_bytes) or 1
        width = -(-total // (8 * turns)) * 8
        self._turns: list[tuple[int, int, list[int], list[list[Tensor]]]] = []
        rows = [self.rows[i].view(ranks // local, local, self.rows[i].shape[1]) for i in large + rest]
        firsts = list(accumulate((one.shape[2] for one in rows), initial=0))
        for start in range(0, total, width or 1):
            cuts = [one[..., max(start - first, 0) : max(start + width - first, 0)] for one, first in zip(rows, firsts)]
            sends = [[*cut[host]] for host in range(ranks // local) for cut in cuts if cut.numel()]
            self._turns.append((start, min(start + width, total), [len(send[0]) for send in sends], sends))
        return super()._prepare(large, rest)

    def _average(self, means: Tensor) -> Job[list[Tensor]]:
        for start, end, widths, sends in self._turns:
            inbox = self.rows[0].new_empty(len(sends[0]), sum(widths))
            receives = list(map(Tensor.unbind, inbox.split_with_sizes(widths, 1)))
            if self.transport.queues:
                yield _torch.distributed.all_to_all_coalesced(self._local, receives, sends)
            else:
                rank, pairs = self._local.rank(), list(zip(sends, receives))
                torch._foreach_copy_([into[rank] for into in receives], [out[rank] for out in sends])
                yield _send(self._local, [(p, out[p], into[p]) for out, into in pairs for p in _peers(self._local)])
            result = means[start:end]
            partial = result if self._across is None else means.new_empty(sum(widths))
            _mean_of_rows(inbox, partial)
            del inbox, receives
            if self._across is not None:
                yield [_scatter_means(self._across, [result], [partial], self.transport.queues)]
        return [means]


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


def _scatter_means(group: dist.ProcessGroup, outputs: Sequence[Tensor], wholes: list[Tensor], queues: bool) -> Any:
    """No sum may overflow, so terms are divided first. NCCL's average does that as it reads them."""
    average = queues and group.size() > 1
    if not queues:
        torch._foreach_div_(wholes, group.size())
    return _torch.distributed.reduce_scatter_coalesced(group, outputs, wholes, average, not queues)


def _mean_of_rows(rows: Tensor, out: Tensor) -> None:
    if not rows.is_cpu:
        torch.mean(rows, 0, dtype=out.dtype, out=out)
        return
    # On CPU that would first widen all the rows.
    out.zero_()
    for row in rows.unbind():
        out.add_(row, alpha=1 / rows.shape[0])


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
