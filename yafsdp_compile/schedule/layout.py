"""How a weight is cut among ranks, and what travels."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

# Offsets in the arena are multiples of this, which suits every dtype, vector loads and NCCL.
ALIGNMENT = 256


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def own_rows(rows: int, ranks: int, rank: int) -> slice:
    """Every rank is dealt equally many rows, so the last ranks' may be partly or wholly padding."""
    count = -(-rows // ranks)
    return slice(rank * count, (rank + 1) * count)


@dataclass(frozen=True)
class Layout:
    """A full weight, cut into one *piece* of equal size for each of `ranks` ranks. Pieces lie end to end.

    `dtype` is what is gathered and computed with, and `gradient_dtype` is what is sent in a reduce.
    `wider_sum` is the dtype of the sum, if that is another. With `may_narrow`, the user has left it to us
    whether gradients travel in `dtype`. With `offload`, the shard and its gradient lie in host memory.
    `name` is for reports and errors: it never reaches a graph.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    gradient_dtype: torch.dtype
    ranks: int
    name: str = field(default="", compare=False)
    wider_sum: torch.dtype | None = None
    may_narrow: bool = False
    offload: bool = False

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def piece_numel(self) -> int:
        """A shard with its padding. A scalar is one row, which every rank holds."""
        return own_rows(self.shape[0] if self.shape else 1, self.ranks, 0).stop * math.prod(self.shape[1:])

    @cached_property
    def padded_numel(self) -> int:
        return self.piece_numel * self.ranks

    @cached_property
    def nbytes(self) -> int:
        return self.padded_numel * self.dtype.itemsize

    @cached_property
    def gradient_nbytes(self) -> int:
        return self.padded_numel * self.gradient_dtype.itemsize

    @property
    def sum_dtype(self) -> torch.dtype:
        return self.wider_sum or self.gradient_dtype

    def shard_shape(self, rank: int) -> tuple[int, ...]:
        if not self.shape:
            return ()
        return len(range(self.shape[0])[own_rows(self.shape[0], self.ranks, rank)]), *self.shape[1:]

    def narrowed(self) -> Layout:
        """A gradient that was computed in `dtype` loses nothing by travelling in it."""
        return replace(self, gradient_dtype=self.dtype, wider_sum=self.sum_dtype) if self.may_narrow else self
