"""Refuses values that a narrower dtype would silently turn into inf, or wrap around."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from yafsdp_compile.errors import ShardingError


def narrows(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether `source` has values beyond the range of `target`. A mask may be stored in any dtype."""
    if source == target or torch.bool in (source, target):
        return False
    old, new = _limits(source), _limits(target)
    return old.min < new.min or old.max > new.max or (_is_integer(target) and not _is_integer(source))


def check_range(name: str, values: Tensor, dtype: torch.dtype) -> None:
    for value in _extremes(values, finite=not _is_integer(dtype)):
        if not _fits(value, dtype):
            limits = _limits(dtype)
            raise ShardingError(
                f"{name} holds {value:g} in the checkpoint, and the model's {dtype} goes from {limits.min:g} to "
                f"{limits.max:g}. Build the model, or this tensor, in {values.dtype}."
            )


def _extremes(values: Tensor, finite: bool) -> list[float]:
    if not values.numel():
        return []
    if values.is_complex():
        values = torch.view_as_real(values)
    if not values.is_floating_point() and not values.is_signed() and values.itemsize > 1:
        # Torch can store wide unsigned integers, but not compare them.
        return [max(values.flatten().tolist())]
    if values.itemsize == 1:
        values = values.float()
    ends = [end.item() for end in values.aminmax()]
    if finite and not all(map(math.isfinite, ends)):
        return _extremes(values.nan_to_num(0, 0, 0), finite=False)
    return ends


def _fits(value: float, dtype: torch.dtype) -> bool:
    limits = _limits(dtype)
    if isinstance(limits, torch.iinfo):
        return limits.min - 1 < value < limits.max + 1
    # Just past the limit a value is rounded to it. Some dtypes give the limit for any value past it.
    cast = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
    return abs(value) <= limits.max or abs(cast - value) <= limits.eps * limits.max / 2


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _limits(dtype: torch.dtype) -> torch.iinfo | torch.finfo:
    return torch.iinfo(dtype) if _is_integer(dtype) else torch.finfo(dtype)
