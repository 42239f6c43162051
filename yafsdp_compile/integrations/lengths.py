"""Tells the compiler before the first batch that lengths will vary, and how far. It would learn by compiling again."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.passes.padding_ops import LARGEST

# So many standard deviations above its mean, the sum of a batch's lengths is rare. It costs one more compilation.
_RARE = 5


class Lengths(NamedTuple):
    """Of a dataset's rows."""

    longest: int
    mean: float
    deviation: float

    @classmethod
    def of(cls, dataset: Any, limit: int | None = None) -> Lengths | None:
        """Nothing, unless stored rows of tokens differ. Reading a row through the user's code could draw numbers."""
        if (type(dataset).__module__, type(dataset).__name__) != ("datasets.arrow_dataset", "Dataset"):
            return None
        import pyarrow.compute

        found = {
            name: torch.tensor(pyarrow.compute.list_value_length(dataset.data[name]).fill_null(0).to_numpy())
            for name in ("input_ids", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")
            if name in dataset.column_names and hasattr(dataset.data[name].type, "value_type")
        }
        prompts = found.pop("prompt_ids", 0)
        rows = [found["input_ids"]] if "input_ids" in found else [prompts + one for one in found.values()]
        lengths = torch.cat([*rows, torch.zeros(1)]).clamp(max=limit or math.inf)
        if (lengths := lengths[lengths > 0]).unique().numel() < 2:
            return None
        return cls(int(lengths.max()), lengths.mean().item(), lengths.std().item())

    def of_rows(self, count: int) -> int:
        """The most tokens to expect in so many."""
        return min(count * self.longest, math.ceil(count * self.mean + _RARE * self.deviation * math.sqrt(count)))


def mark_size(tensor: Tensor, dim: int, largest: int | None) -> None:
    _torch.attention.maybe_mark_dynamic(tensor, dim)
    if largest is not None:
        setattr(tensor, LARGEST, {dim: largest})


def mark_lengths(batch: Any, lengths: Lengths | None, rows: int) -> None:
    """A batch of fewer than its usual `rows` may hold them end to end."""
    if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor) and ids.ndim == 2:
        count = rows if len(ids) == 1 and "attention_mask" not in batch else 1
        largest = lengths and max(lengths.longest, lengths.of_rows(count))
        for value in batch.values():
            if isinstance(value, Tensor) and value.shape[:2] == ids.shape:
                mark_size(value, 1, largest)
