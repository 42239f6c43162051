"""Deals the rows of one microbatch of all ranks among those ranks, so that each has about the same work."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile.passes.padding_ops import IGNORED

# At about so many tokens a row's attention costs as much as its products, in a model 4096 wide.
_ATTENTION_EQUALS_PRODUCTS = 50_000


def owners(lengths: Sequence[Sequence[Sequence[int]]]) -> list[list[int]]:
    """For each example of each rank, the rank that computes it. An example has the lengths of its rows.

    Each rank gets as many as it had, and the first rank the most work.
    """
    costs = {
        (rank, place): sum(length + length**2 / _ATTENTION_EQUALS_PRODUCTS for length in example)
        for rank, examples in enumerate(lengths)
        for place, example in enumerate(examples)
    }
    hands = [(0.0, rank, list[tuple[int, int]]()) for rank in range(len(lengths))]
    full = []
    for example in sorted(costs, key=lambda one: -costs[one]):
        load, number, hand = heapq.heappop(hands)
        grown = load + costs[example], number, [*hand, example]
        full.append(grown) if len(hand) + 1 == len(lengths[0]) else heapq.heappush(hands, grown)
    owner = {example: rank for rank, (_, _, hand) in enumerate(sorted(full, reverse=True)) for example in hand}
    return [[owner[rank, place] for place in range(len(examples))] for rank, examples in enumerate(lengths)]


def example_lengths(mask: Tensor, rows: int) -> list[list[int]]:
    """A batch has the first of each example's `rows`, then the second of each."""
    return mask.sum(1).view(rows, -1).T.tolist()


def deal(
    batch: Mapping[str, Tensor], lengths: Sequence[list[list[int]]], group: dist.ProcessGroup
) -> dict[str, Tensor]:
    """All ranks have as many examples, and columns of whole numbers on the host, padded on the right."""
    names, rank, dealt = sorted(batch), group.rank(), owners(lengths)
    columns, count = torch.stack([batch[name].long() for name in names], -1), len(lengths[rank])
    sent = [
        columns[place + row * count, :length]
        for place in sorted(range(count), key=dealt[rank].__getitem__)
        for row, length in enumerate(lengths[rank][place])
    ]

    def going(source: int, target: int) -> list[list[int]]:
        return [example for example, owner in zip(lengths[source], dealt[source]) if owner == target]

    arriving = [going(other, rank) for other in range(group.size())]
    leaving = [going(rank, other) for other in range(group.size())]
    splits = [[sum(map(sum, examples)) for examples in way] for way in (arriving, leaving)]
    received = columns.new_empty(sum(splits[0]), len(names))
    group.alltoall_base(received, torch.cat(sent), *splits).wait()  # type: ignore[call-overload]
    own = torch.tensor([example for examples in arriving for example in examples])
    rows = received.split(own.flatten().tolist())
    ordered = [rows[place] for place in torch.arange(len(rows)).view_as(own).T.flatten().tolist()]
    padded = torch.nn.utils.rnn.pad_sequence(ordered, batch_first=True)
    new = {name: padded[..., names.index(name)].to(batch[name].dtype).contiguous() for name in batch}
    if "labels" in new:
        new["labels"].masked_fill_(new["attention_mask"] == 0, IGNORED)
    return new
