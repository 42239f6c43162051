"""The forward and the backward of torch's attention kernels, each by itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
# The kernel for few queries has no backward to match, and would be one more reason to compile.
FLEX_OPTIONS: Any = {"BACKEND": "TRITON"}
_BACKWARD_OPTIONS = {
    **FLEX_OPTIONS,
    **dict.fromkeys(("PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS", "OUTPUT_MAX"), False),
    **dict.fromkeys(("WRITE_DQ", "OUTPUT_LOGSUMEXP"), True),
}
_MOST_VARIANTS = 256


def _unchanged(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score


def flex_backward(
    operands: tuple[Tensor, ...], result: Tensor, norms: Tensor, upstream: Tensor, blocks: Any, scale: float
) -> tuple[Tensor, ...]:
    """For Dynamo to trace. `norms` are natural logarithms, as `flex_attention` returns them."""
    for one in (*operands, result, upstream):
        torch._dynamo.mark_static(one, 1)
        torch._dynamo.mark_static(one, 3)
    tensors = *operands, result, norms / math.log(2), upstream, torch.zeros_like(norms)
    return torch.ops.higher_order.flex_attention_backward(
        *tensors, _unchanged, None, blocks.as_tuple(), scale, _BACKWARD_OPTIONS, (), ()
    )[:3]


def compiled_kernel(function: Callable[..., Any], backend: str = "inductor") -> Callable[..., Any]:
    """Its numbers stay constants, and it never falls back to running eagerly."""
    settings = torch._dynamo.config.patch(specialize_int=True, specialize_float=True, recompile_limit=_MOST_VARIANTS)
    return settings(torch.compile(function, backend=backend, fullgraph=True))
