"""The forward and the backward of torch's attention kernels, each by itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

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
    """To be called inside an operator. Its numbers stay constants, and it never falls back to running eagerly."""
    settings = torch._dynamo.config.patch(specialize_int=True, specialize_float=True, recompile_limit=_MOST_VARIANTS)
    compiled = settings(torch.compile(function, backend=backend, fullgraph=True))
    # An operator runs with keys of the dispatcher turned off that tracing needs. A new thread has the usual ones.
    with ThreadPoolExecutor(1) as pool:
        sets = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
        usual = [pool.submit(one).result() for one in sets]

    def kernel(*args: Any) -> Any:
        with (
            _disable_current_modes(),
            torch.inference_mode(False),
            torch._C._ForceDispatchKeyGuard(*usual),
            torch.no_grad(),
        ):
            return compiled(*(one.detach() if isinstance(one, Tensor) else one for one in args))

    return kernel
