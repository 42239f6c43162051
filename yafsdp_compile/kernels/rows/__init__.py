"""The kernels of `yafsdp_compile.passes.row_ops`. Where a host knows the rows, they are plain torch."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.passes import ops, row_ops  # noqa: F401  (it defines the operators)
from yafsdp_compile.passes.loss_ops import wide

HAS_TRITON = importlib.util.find_spec("triton") is not None


def _bounded(x: Tensor) -> Any:
    """The kernels in Triton, if they take this tensor. They add in float32."""
    takes = HAS_TRITON and x.is_cuda and x.dtype == torch.bfloat16 and x.numel()
    return importlib.import_module("yafsdp_compile.kernels.rows.bounded") if takes else None


@ops.kernel
def take_rows(x: Tensor, sources: Tensor, places: Tensor, ends: Tensor, clears: bool) -> Tensor:
    if not clears and (bounded := _bounded(x)):
        return bounded.take_rows(x, sources, ends)
    is_empty = torch.arange(len(sources), device=x.device) >= ends[-1]
    return x.index_select(0, sources).masked_fill_(is_empty[:, None], 0)


@ops.kernel
def sum_rows(x: Tensor, sources: Tensor | None, places: Tensor, ends: Tensor | None, clears: bool) -> Tensor:
    """It adds in one order, so a step can be repeated."""
    if bounded := _bounded(x):
        return bounded.sum_rows(x, places)
    total = x.new_zeros(len(places), x.shape[1], dtype=wide(x.dtype))
    for column in places.T if len(x) else ():
        total += x.index_select(0, column.clamp(min=0)).masked_fill_(column[:, None] < 0, 0)
    return total.to(x.dtype)


for _name in ("add_rows", "gate_rows", "gate_rows_backward"):
    ops.library.impl(_name, lambda *args, name=_name: getattr(_bounded(args[0]), name)(*args), "CUDA")
