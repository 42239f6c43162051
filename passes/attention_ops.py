"""The operators of attention that takes the boundaries of its mask, and never the mask. The runtime gives the kernels.

Query q of row b sees key k if `ranges[0, b, q] <= k <= ranges[1, b, q]` and `keep[b, k]`. Either may have one row for
all. A query that sees no key gives zeros, as in `scaled_dot_product_attention`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.passes.loss_ops import wide
from yafsdp_compile.passes.ops import composite, define, library

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor ranges, Tensor? keep"
# The widths of a head for which flex attention has kernels.
_NARROWEST, _WIDEST = 16, 256

# These two take heads after tokens. The second result is the logarithm of each softmax's denominator.
attention = define(f"attention({_OPERANDS}, float scale) -> (Tensor, Tensor)")
attention_backward = define(
    f"attention_backward({_OPERANDS}, float scale, Tensor result, Tensor norms, Tensor upstream) -> "
    f"(Tensor, Tensor, Tensor)"
)


def why_unsupported(query: Tensor, value: Tensor, dtype: torch.dtype) -> str:
    """Nothing, if there is a kernel."""
    if query.device.type not in ("cpu", "cuda"):
        return f"there is no such kernel for {query.device.type}"
    fits = all(_NARROWEST <= one.shape[-1] <= _WIDEST for one in (query, value)) if query.is_cuda else True
    if query.is_cuda and (dtype == torch.float64 or not fits):
        return f"flex attention takes heads of {_NARROWEST} to {_WIDEST} numbers, in float32 or less"
    return ""


@composite("(Tensor like, SymInt queries, SymInt keys, int? before, int? after, Tensor? documents) -> Tensor")
def key_ranges(
    like: Tensor, queries: int, keys: int, before: int | None, after: int | None, documents: Tensor | None
) -> Tensor:
    """Each query sees so many keys `before` and `after` its own place, in its document. Those must not decrease."""
    places = torch.arange(queries, device=like.device)[None]
    first = (places - (queries if before is None else before)).clamp(min=0)
    last = (places + (keys if after is None else after)).clamp(max=keys - 1)
    if documents is not None:
        documents = documents.contiguous()
        first = torch.maximum(first, torch.searchsorted(documents, documents))
        last = torch.minimum(last, torch.searchsorted(documents, documents, right=True) - 1)
    return torch.stack([first, last]).int()


@composite(f"({_OPERANDS}, float? scale, ScalarType dtype) -> Tensor")
def attend(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, keep: Tensor | None, scale: Any, dtype: torch.dtype
) -> Tensor:
    """It takes heads before tokens, as `scaled_dot_product_attention` does, and grouped ones too."""
    operands = (one.to(dtype).transpose(1, 2).contiguous() for one in (query, key, value))
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    return attention(*operands, ranges, keep, scale)[0].transpose(1, 2)


@torch.library.register_fake(attention, lib=library)
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = query.shape
    norms = query.new_empty(batch, heads, tokens, dtype=wide(query.dtype))
    return query.new_empty(batch, tokens, heads, value.shape[-1]), norms


@torch.library.register_fake(attention_backward, lib=library)
def _(*operands: Any) -> tuple[Tensor, ...]:
    return tuple(one.new_empty(one.shape) for one in operands[:3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-1], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.scale = inputs[-1]


def _differentiate(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *operands, result, norms = ctx.saved_tensors
    return *attention_backward(*operands, ctx.scale, result, norms, upstream.contiguous()), None, None, None


torch.library.register_autograd(attention, _differentiate, setup_context=_remember, lib=library)
