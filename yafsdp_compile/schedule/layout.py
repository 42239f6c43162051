"""What the passes know about a parameter."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch

# Offsets in the arena are multiples of this, which suits every dtype, vector loads and NCCL.
ALIGNMENT = 256


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Layout:
    """A full weight, split by rows over `ranks` ranks.

    `dtype` is what is gathered and computed with, and `gradient_dtype` is what is sent in a reduce.
    `name` is for reports and errors: it never reaches a graph.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    gradient_dtype: torch.dtype
    ranks: int
    name: str = field(default="", compare=False)

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def padded_numel(self) -> int:
        """The size once rows are added to give every rank an equal share. A scalar is one row."""
        rows = self.shape[0] if self.shape else 1
        return -(-rows // self.ranks) * self.ranks * math.prod(self.shape[1:])

    @cached_property
    def nbytes(self) -> int:
        return self.padded_numel * self.dtype.itemsize

    @cached_property
    def gradient_nbytes(self) -> int:
        return self.padded_numel * self.gradient_dtype.itemsize
