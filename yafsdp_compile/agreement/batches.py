"""The ranks of a context group must be given the same batch. They compare theirs at the next meeting."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile.collectives.tokens import TokenExchange
from yafsdp_compile.distributed.meetings import digest
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.parameters.changes import ChangeDetector

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Batch:
    """A graph's inputs, and the `plan` of its memory, which says what exchanges backward repeats."""

    def __init__(self, groups: Groups, inputs: Sequence[Any], plan: object) -> None:
        tensors = [one for one in inputs if isinstance(one, Tensor)]
        self._groups, self._ranks = groups, groups.topology.context_ranks
        shapes = str([(*one.shape, one.dtype) for one in tensors])
        values = digest([int(_checksum(one)) for one in tensors if one.is_cpu])
        self.facts = dist.get_rank() // self._ranks, self._ranks, shapes, values, digest(plan)
        self._on_device = [_checksum(one) * (2 * place + 1) for place, one in enumerate(tensors) if not one.is_cpu]

    def compare_on_device(self, changes: ChangeDetector) -> None:
        """All ranks raise before the update if any group's values differ."""
        if self._on_device:
            sums = self._on_device[0].new_empty(dist.get_world_size() // self._ranks, self._ranks)
            exchange = TokenExchange("all_gather", sums.numel(), sums, torch.stack(self._on_device).sum())
            exchange.run(self._groups, dist.group.WORLD)
            message = functools.partial(_message, self._ranks, "some group", "batches with different values")
            changes.suspect(message, (sums != sums[:, :1]).any())


def difference(facts: Sequence[Any]) -> str:
    """Takes each rank's `Batch.facts`, if it has a batch."""
    pairs = enumerate(itertools.pairwise(facts))
    rank, (own, other) = next((rank, (a, b)) for rank, (a, b) in pairs if a and b and a[0] == b[0] and a != b)
    (_, ranks, shapes, values, _), (_, _, other_shapes, other_values, _) = own, other
    pair = f"one group ({rank} and {rank + 1})"
    if shapes != other_shapes:
        return _message(ranks, pair, f"batches of different shapes: {shapes} and {other_shapes}")
    if values != other_values:
        return _message(ranks, pair, "batches with different values")
    return f"Ranks of {pair} have planned their memory differently. Give all the same options and dynamic sizes."


def _message(ranks: int, who: str, what: str) -> str:
    return (
        f"With context_ranks={ranks}, ranks of {who} were given {what}. Give each {ranks} neighbouring "
        f"ranks the same batch, as DistributedSampler(data, num_replicas=world_size // {ranks}, "
        f"rank=rank // {ranks}) does, and the same seed for what is drawn outside the compiled code."
    )


def _checksum(tensor: Tensor) -> Tensor:
    """It changes if tokens change places."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
    bits = (bits.sum(-1) if bits.ndim > 2 else bits).reshape(-1).long()
    places = torch.arange(1, len(bits) + 1, device=bits.device) * 0x2545F4914F6CDD1D
    return (bits * (places ^ (places >> 29) | 1)).sum()
