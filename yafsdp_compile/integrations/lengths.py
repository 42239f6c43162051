"""Tells Dynamo before the first batch that lengths will vary. It would learn that only by compiling a second time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from yafsdp_compile import _torch

_SAMPLED_ROWS = 64


def lengths_vary(dataset: Any) -> bool:
    """Only stored rows of tokens are looked at. Reading a row through the user's code could draw random numbers."""
    if (type(dataset).__module__, type(dataset).__name__) != ("datasets.arrow_dataset", "Dataset"):
        return False
    names = [name for name in dataset.column_names if name.endswith("_ids")]
    columns = dataset.with_format(None, names)[:_SAMPLED_ROWS].values() if names else ()
    return any(len({len(row) for row in column if isinstance(row, list)}) > 1 for column in columns)


def mark_lengths(batch: Any) -> None:
    if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor) and ids.ndim == 2:
        for value in batch.values():
            if isinstance(value, Tensor) and value.shape[:2] == ids.shape:
                _torch.attention.maybe_mark_dynamic(value, 1)
