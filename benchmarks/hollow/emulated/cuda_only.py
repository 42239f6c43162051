"""The operators that have no kernel on CPUs, or one that takes less than CUDA's, written out for CPU tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
# How many keys before and after its own place a query sees. A negative number stands for all.
Window = tuple[int, int]


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, window: Window, scale: float, shift: int = 0) -> Tensor:
    """Heads come before tokens. `shift` is the key at the first query's own place."""
    scores = q.float() @ _for_each_head(k, q).mT * scale + (0 if bias is None else bias)
    ahead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None] - shift
    before, after = (math.inf if reach < 0 else reach for reach in window)
    return scores.masked_fill((ahead < -before) | (ahead > after), -math.inf)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.float().repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _forward(q: Tensor, v: Tensor, scores: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
    if dropout:
        raise NotImplementedError("Attention with dropout is not emulated.")
    return scores.softmax(-1).nan_to_num() @ _for_each_head(v, q), scores.logsumexp(-1)


def _backward(upstream: Tensor, operands: Any, result: Tensor, logs: Tensor, scores: Tensor, scale: float) -> Any:
    """Like the real kernels, it relies on the result and the logarithms that it is given."""
    (q, k, v), upstream = operands, upstream.float()
    weights = (scores - logs[..., : q.shape[-2], None]).exp().nan_to_num()
    slopes = weights * (upstream @ _for_each_head(v, q).mT - (upstream * result).sum(-1, keepdim=True)) * scale
    gradients = slopes @ _for_each_head(k, q), slopes.mT @ q.float(), weights.mT @ upstream
    return [torch.empty_like(x).copy_(g.unflatten(-3, (x.shape[-3], -1)).sum(-3)) for x, g in zip(operands, gradients)]


def _causal(is_causal: bool) -> Window:
    return -1, 0 if is_causal else -1


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _no_random_state() -> tuple[Tensor, Tensor]:
    return torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)


def _flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    result, logs = _forward(q, v, _scores(q, k, None, _causal(causal), _scale(q, scale)), dropout)
    lengths = None, None, q.shape[2], k.shape[2]
    return torch.empty_like(q).copy_(result), logs, *lengths, *_no_random_state(), q.new_empty(0)


def _flash_backward(upstream, q, k, v, result, logs, *rest, scale=None):
    scores = _scores(q, k, None, _causal(rest[5]), scale := _scale(q, scale))
    return tuple(_backward(upstream, (q, k, v), result, logs, scores, scale))


def _efficient(q, k, v, bias, wants_logs, dropout=0.0, causal=False, *, scale=None):
    result, logs = _forward(q, v, _scores(q, k, bias, _causal(causal), _scale(q, scale)), dropout)
    result = result.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    logs = F.pad(logs, (0, -q.shape[2] % 32))[..., : None if wants_logs else 0]
    return result, logs, torch.tensor(0), torch.tensor(0)


def _efficient_backward(
    upstream, q, k, v, bias, result, logs, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    if wanted[3]:
        raise NotImplementedError("The gradient of attention's bias is not emulated.")
    scores = _scores(q, k, bias, _causal(causal), scale := _scale(q, scale))
    gradients = _backward(upstream, (q, k, v), result, logs, scores, scale)
    return *(one.transpose(1, 2).contiguous().transpose(1, 2) for one in gradients), None


def _sequences(q, k, edges, key_edges, longest, longest_keys, causal, options) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each one's queries, keys and scores. The real kernel would leave out the tokens past a wrong bound."""
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    assert edges.dtype == key_edges.dtype == torch.int32 and edges.is_contiguous() and key_edges.is_contiguous()
    before, after = (
        -1 if (reach := options.get(f"window_size_{side}")) is None else reach for side in ("left", "right")
    )
    spans = ([slice(*pair) for pair in itertools.pairwise(one.tolist())] for one in (edges, key_edges))
    for queries, keys in zip(*spans, strict=True):
        counts = queries.stop - queries.start, keys.stop - keys.start
        if 0 < counts[0] <= longest and counts[1] <= longest_keys:
            pair, window = (q[queries].transpose(0, 1), k[keys].transpose(0, 1)), (before, 0 if causal else after)
            yield queries, keys, _scores(*pair, None, window, _scale(q, options.get("scale")), counts[1] - counts[0])


def _varlen(q, k, v, edges, key_edges, longest, longest_keys, dropout, causal, debug, **options):
    """What no sequence covers is NaN."""
    result, logs = torch.full_like(q, math.nan), torch.full((q.shape[1], len(q)), math.nan)
    for queries, keys, scores in _sequences(q, k, edges, key_edges, longest, longest_keys, causal, options):
        found, logs[:, queries] = _forward(q[queries].transpose(0, 1), v[keys].transpose(0, 1), scores, dropout)
        result[queries] = found.transpose(0, 1)
    return result, logs, *_no_random_state(), q.new_empty(0)


def _varlen_backward(upstream, q, k, v, result, logs, *rest, **options):
    gradients = [torch.full_like(x, math.nan) for x in (q, k, v)]
    for queries, keys, scores in _sequences(q, k, *rest[:4], rest[5], options):
        given = upstream[queries], q[queries], k[keys], v[keys], result[queries]
        slope, *operands, own = (x.transpose(0, 1) for x in given)
        parts = _backward(slope, operands, own, logs[:, queries], scores, _scale(q, options.get("scale")))
        for gradient, place, part in zip(gradients, (queries, keys, keys), parts):
            gradient[place] = part.transpose(0, 1)
    return tuple(gradients)


def _wide_product(*args: Any, beta: float = 1, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    *start, a, b, dtype = args
    result = (alpha * (a.float() @ b.float()) + (beta * start[0] if start and beta else 0)).to(dtype)
    return result if out is None else out.copy_(result)


def _in_float32(product: Any) -> Any:
    """As on tensor cores. Most CPUs would also take a hundred times as long in 16 bits."""

    def compute(*args: Tensor, out: Tensor | None = None, **factors: float) -> Tensor:
        is_narrow = {x.dtype for x in args} in ({torch.float16}, {torch.bfloat16})
        result = product(*(x.float() if is_narrow else x for x in args), **factors).to(args[0].dtype)
        return result if out is None else (out if out.numel() else out.resize_(result.shape)).copy_(result)

    return compute


def _rms_norm(x, shape, weight, eps):
    squares = x.float().square().mean(list(range(-len(shape), 0)), True)
    scale = (squares + (eps or torch.finfo(torch.float32).eps)).rsqrt()
    return (x * scale * (1 if weight is None else weight)).to(x.dtype), scale


def _rms_norm_backward(upstream, x, shape, scale, weight, wanted):
    normal, slope = x * scale, upstream.float() * (1 if weight is None else weight)
    gradient = scale * (slope - normal * (slope * normal).mean(list(range(-len(shape), 0)), True))
    return gradient.to(x.dtype), None if weight is None else (upstream * normal).sum_to_size(shape).to(weight.dtype)


def _widening(softmax: Any) -> Any:
    return lambda x, dim, widens: softmax(x, dim, torch.float32 if widens else None)


def _narrowing(backward: Any) -> Any:
    return lambda upstream, result, dim, dtype: backward(upstream, result, dim, upstream.dtype).to(dtype)


_PRODUCTS = aten.mm, aten.bmm, aten.addmm, aten.baddbmm
KERNELS = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._flash_attention_forward.default: _varlen,
    aten._flash_attention_backward.default: _varlen_backward,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten._softmax.default: _widening(torch.softmax),
    aten._log_softmax.default: _widening(torch.log_softmax),
    aten._softmax_backward_data.default: _narrowing(aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: _narrowing(aten._log_softmax_backward_data),
    aten.histc.default: lambda x, *rest: x.double().histc(*rest).to(x.dtype),
    # These two have one kernel for all devices, which would go on to CUDA's.
    aten.copy_.default: aten.copy_.default,
    aten.convolution.default: aten.convolution.default,
    **{getattr(product, form): _in_float32(product) for product in _PRODUCTS for form in ("default", "out")},
    **{getattr(product, form): _wide_product for product in _PRODUCTS for form in ("dtype", "dtype_out")},
}
