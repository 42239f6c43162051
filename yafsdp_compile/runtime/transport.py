"""Moves a bucket between ranks. Every tensor here is a full weight or gradient with one row per rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.runtime import posting

T = TypeVar("T")

# Below this size, two copies into and out of a shared message cost less than a message of one's own.
PACKED_BYTES = 256 * 2**10
# Keeps our messages apart from a user's own sends on the same group.
_TAG = 0x5AF5


class Work(Protocol):
    def wait(self) -> object: ...


@dataclass
class Transfer(Generic[T]):
    """Collectives in flight. `finish` keeps their tensors alive, and runs once they are done."""

    works: Sequence[Work]
    finish: Callable[[], T]

    def wait(self) -> T:
        for work in self.works:
            work.wait()
        return self.finish()


class Transport:
    """Packs small tensors together, and leaves the sending to a subclass."""

    # Whether everything that it sends on CPU goes through `posting`.
    posts = False

    def gather(self, group: dist.ProcessGroup, weights: Sequence[Tensor]) -> Transfer[None]:
        """Fills in the other ranks' rows of each byte tensor."""
        small = [weight for weight in weights if weight.nbytes < PACKED_BYTES]
        if len(small) < 2:
            return Transfer(self.start_gather(group, weights), lambda: None)
        sizes, rank = [weight.shape[1] for weight in small], group.rank()
        packed = small[0].new_empty(group.size(), sum(sizes))
        torch.cat([weight[rank] for weight in small], out=packed[rank])
        large = [weight for weight in weights if weight.nbytes >= PACKED_BYTES]
        works = self.start_gather(group, [packed, *large])
        return Transfer(works, lambda: torch.split_with_sizes_copy(packed, sizes, dim=1, out=small))

    def reduce(
        self, group: dist.ProcessGroup, gradients: Sequence[Tensor], dtype: torch.dtype
    ) -> Transfer[list[Tensor]]:
        """Averages this rank's row of each gradient over the ranks, in `dtype`. The gradients share a dtype.

        A mean that is not a view owns its memory, and the caller may keep it.
        """
        is_small = [gradient.nbytes < PACKED_BYTES for gradient in gradients]
        if sum(is_small) < 2:
            return self.start_reduce(group, gradients, dtype)
        small = [gradient for gradient, packs in zip(gradients, is_small) if packs]
        large = [gradient for gradient, packs in zip(gradients, is_small) if not packs]
        inner = self.start_reduce(group, [torch.cat(small, dim=1), *large], dtype)

        def unpack() -> list[Tensor]:
            packed, *others = inner.finish()
            parts, wholes = iter(packed.split([gradient.shape[1] for gradient in small])), iter(others)
            return [next(parts if packs else wholes) for packs in is_small]

        return Transfer(inner.works, unpack)

    def start_gather(self, group: dist.ProcessGroup, weights: Sequence[Tensor]) -> list[Work]:
        raise NotImplementedError

    def start_reduce(
        self, group: dist.ProcessGroup, gradients: Sequence[Tensor], dtype: torch.dtype
    ) -> Transfer[list[Tensor]]:
        raise NotImplementedError


class Collective(Transport):
    """One coalesced c10d collective for each bucket, in place."""

    def start_gather(self, group: dist.ProcessGroup, weights: Sequence[Tensor]) -> list[Work]:
        own = [weight[group.rank()] for weight in weights]
        return (
            [_torch.distributed.all_gather_coalesced(group, [weight.view(-1) for weight in weights], own)]
            if own
            else []
        )

    def start_reduce(
        self, group: dist.ProcessGroup, gradients: Sequence[Tensor], dtype: torch.dtype
    ) -> Transfer[list[Tensor]]:
        if dtype != gradients[0].dtype:
            # A reduce-scatter adds in the dtype that it sends, so exchange the rows and add them here.
            pairs = [(torch.empty_like(gradient), gradient) for gradient in gradients]
            works = [dist.all_to_all_single(*pair, group=group, async_op=True) for pair in pairs]
            return Transfer(works, lambda: [rows.mean(0, dtype=dtype) for rows, _ in pairs])
        own = [gradient[group.rank()] for gradient in gradients]
        # NCCL has no complex types, and only c10d's Python functions convert them.
        wholes = [gradient.view(-1).view(dtype.to_real()) for gradient in gradients]
        work = _torch.distributed.reduce_scatter_coalesced(group, [row.view(dtype.to_real()) for row in own], wholes)
        return Transfer([work], lambda: [total / group.size() for total in own])


class PointToPoint(Transport):
    """Each rank sends every other its rows directly, which on gloo avoids copies and half of a reduce."""

    posts = True

    def start_gather(self, group: dist.ProcessGroup, weights: Sequence[Tensor]) -> list[Work]:
        rank = group.rank()
        return _exchange(group, [(peer, w[rank], w[peer]) for w in weights for peer in _peers(group)])

    def start_reduce(
        self, group: dist.ProcessGroup, gradients: Sequence[Tensor], dtype: torch.dtype
    ) -> Transfer[list[Tensor]]:
        peers = _peers(group)
        inboxes = [[gradient.new_empty(gradient.shape[1]) for _ in peers] for gradient in gradients]
        messages = [
            (peer, gradient[peer], incoming)
            for gradient, inbox in zip(gradients, inboxes)
            for peer, incoming in zip(peers, inbox)
        ]

        def average() -> list[Tensor]:
            means = []
            for gradient, inbox in zip(gradients, inboxes):
                first, *others = (*inbox, gradient[group.rank()])
                # A running mean divides without another pass over the memory.
                means.append(first.to(dtype, copy=not inbox))
                for count, other in enumerate(others, 2):
                    means[-1].lerp_(other.to(dtype), 1 / count)
            return means

        return Transfer(_exchange(group, messages), average)


def _peers(group: dist.ProcessGroup) -> list[int]:
    """Every other rank, starting from the next, so that ranks do not all send to rank 0 first."""
    return [(group.rank() + step) % group.size() for step in range(1, group.size())]


def _exchange(group: dist.ProcessGroup, messages: Sequence[tuple[int, Tensor, Tensor]]) -> list[Work]:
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
    return [*dist.batch_isend_irecv(operations)]


class _Posted:
    def __init__(self, group: dist.ProcessGroup, messages: Sequence[tuple[int, Tensor, Tensor]]) -> None:
        def post() -> list[dist.Work]:
            sends = [group.send([outgoing], peer, _TAG) for peer, outgoing, _ in messages]
            return sends + [group.recv([incoming], peer, _TAG) for peer, _, incoming in messages]

        self._works = posting.post(post)

    def wait(self) -> None:
        for work in self._works.result():
            work.wait()


TRANSPORTS: dict[str, Transport] = {"collective": Collective(), "p2p": PointToPoint()}


def choose_transport(name: str, backend: str) -> Transport:
    return TRANSPORTS[name if name != "auto" else "p2p" if backend == "gloo" else "collective"]
