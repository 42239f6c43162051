"""How a weight is cut among ranks, and what travels."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import torch

# Offsets in the arena are multiples of this, which suits every dtype, vector loads and NCCL.
ALIGNMENT = 256
# Padding is small if it is at most this share of a weight, or this many elements.
_SMALL_SHARE, _SMALL_COUNT = 0.01, 64
# A vocabulary has more rows than a rank's batch has tokens, or else compute dwarfs both. Every rank handles all
# ranks' indices, which costs more than the rows do if it holds few columns.
_TALL, _LEAST_COLUMNS = 30_000, 16


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def own_rows(rows: int, ranks: int, rank: int) -> slice:
    """Every rank is dealt equally many rows, so the last ranks' may be partly or wholly padding."""
    count = -(-rows // ranks)
    return slice(rank * count, (rank + 1) * count)


def choose_cut(shape: tuple[int, ...], ranks: int, dims: Iterable[int] | None = None) -> int:
    """The first of `dims` whose padding exceeds the least of them all by a small amount at most."""
    numel, dims = math.prod(shape), range(len(shape)) if dims is None else dims
    padding = {dim: -shape[dim] % ranks * (numel // (shape[dim] or 1)) for dim in dims}
    allowed = min(padding.values(), default=0) + max(_SMALL_SHARE * numel, _SMALL_COUNT)
    return next((dim for dim, count in padding.items() if count <= allowed), 0)


def is_tall_table(shape: tuple[int, ...], ranks: int) -> bool:
    """Whether a batch's rows of such an embedding cost less than the table, if the ranks divide its columns."""
    return len(shape) == 2 and shape[0] >= _TALL and 1 < ranks <= shape[1] // _LEAST_COLUMNS and shape[1] % ranks == 0


def cut_strides(shape: tuple[int, ...], cut: int) -> tuple[int, ...]:
    """The strides of a tensor whose dimension `cut` is the outermost in memory."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (dim != cut, dim), reverse=True):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


@dataclass(frozen=True)
class Layout:
    """A full weight, cut into one *piece* of equal size for each of `ranks` ranks. Pieces lie end to end.

    The dimension that is `cut` is the outermost in the arena, so the full weight is a view there, with `strides`.
    `dtype` is what is gathered and computed with, and `gradient_dtype` is what is sent in a reduce.
    `wider_sum` is the dtype of the sum, if that is another. With `may_narrow`, the user has left it to us
    whether gradients travel in `dtype`. With `offload`, the shard and its gradient lie in host memory.
    If there are `encoded` sizes, a rank sends tensors of so many bytes in place of its shard, and each is gathered into
    a *part* of its own. With `expert_ranks`, the weight holds one of that many shares of a layer's experts.
    A table that is `looked_up` takes no room in the arena: ranks exchange the rows that they need, and their gradients.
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
    cut: int = 0
    encoded: tuple[int, ...] = ()
    expert_ranks: int = 1
    looked_up: bool = False

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def piece_numel(self) -> int:
        """A shard with its padding. A scalar is one row, which every rank holds."""
        sizes = list(self.shape or (1,))
        sizes[self.cut] = own_rows(sizes[self.cut], self.ranks, 0).stop
        return math.prod(sizes)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return cut_strides(self.shape, self.cut)

    @cached_property
    def padded_numel(self) -> int:
        return self.piece_numel * self.ranks

    @cached_property
    def nbytes(self) -> int:
        if self.looked_up:
            return 0
        return self.part_offsets[-1] if self.encoded else self.padded_numel * self.dtype.itemsize

    @cached_property
    def part_offsets(self) -> tuple[int, ...]:
        """Where each part begins, and where the last one ends."""
        return tuple(accumulate((align(size * self.ranks) for size in self.encoded), initial=0))

    @cached_property
    def gradient_nbytes(self) -> int:
        return 0 if self.looked_up else self.padded_numel * self.gradient_dtype.itemsize

    @property
    def sum_dtype(self) -> torch.dtype:
        return self.wider_sum or self.gradient_dtype

    def shard_shape(self, rank: int) -> tuple[int, ...]:
        sizes = list(self.shape)
        if sizes:
            sizes[self.cut] = len(range(sizes[self.cut])[own_rows(sizes[self.cut], self.ranks, rank)])
        return tuple(sizes)

    def own_part(self, full: torch.Tensor, rank: int) -> torch.Tensor:
        """The view of a full weight or gradient that is a rank's shard."""
        return (
            full[(*[slice(None)] * self.cut, own_rows(full.shape[self.cut], self.ranks, rank))] if self.shape else full
        )

    def in_pieces(self, flat: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """Views pieces that lie end to end as the full weight, or one rank's piece as its shard."""
        shape = self.shape if rank is None else self.shard_shape(rank)
        return flat.as_strided(shape, cut_strides(shape, self.cut))

    def narrowed(self) -> Layout:
        """A gradient that was computed in `dtype` loses nothing by travelling in it."""
        if not self.may_narrow or self.dtype == self.sum_dtype:
            return self
        return replace(self, gradient_dtype=self.dtype, wider_sum=self.sum_dtype)

    def read_as(self, dtype: torch.dtype | None) -> Layout:
        """For readers that all cast the weight to `dtype`. It is this very layout, unless gathering the cast pays."""
        pays = self.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16) and not self.encoded
        return replace(self, dtype=dtype) if pays and dtype is not None else self

    @property
    def suits_lookups(self) -> bool:
        """Whether, as an embedding, it could be `looked_up`: a tall table of which every rank holds equal columns."""
        is_plain = self.dtype.is_floating_point and not (self.offload or self.encoded) and self.expert_ranks == 1
        return is_plain and self.cut == 1 and is_tall_table(self.shape, self.ranks)
