"""CUDA's kernels for `yafsdp_compile.passes.attention_ops`: torch's flex attention, which skips the hidden blocks.

Variable-length flash attention would need the number of documents on the host, and cannot skip keys inside one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from yafsdp_compile import _torch
from yafsdp_compile.passes.ops import library

# The table of blocks is a square too, so blocks grow with the sequence.
_LEAST_BLOCK, _MOST_BLOCKS = 128, 1024


def block_mask(ranges: Tensor, keep: Tensor | None, rows: int, keys: int, size: int) -> BlockMask:
    """It looks at each token once, where `create_block_mask` would look at each pair."""
    first, last = ranges.expand(-1, rows, -1)
    kept, queries = None if keep is None else keep.expand(rows, -1), first.shape[1]

    def is_seen(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (first[row, query] <= key) & (key <= last[row, query])
        return seen if kept is None else seen & kept[row, key]

    def blocks(count: int) -> tuple[Tensor, Tensor]:
        """Where each starts, and its places. The last one repeats its end."""
        starts = torch.arange((count + size - 1) // size, device=ranges.device) * size
        return starts, (starts[:, None] + torch.arange(size, device=ranges.device)).clamp(max=count - 1)

    (query_starts, query_places), (starts, key_places) = blocks(queries), blocks(keys)
    firsts, lasts, ends = first[:, query_places], last[:, query_places], starts + (size - 1)
    some = (firsts.amin(2, True) <= ends) & (lasts.amax(2, True) >= starts)
    full = (firsts.amax(2, True) <= starts) & (lasts.amin(2, True) >= ends) & (query_starts + size <= queries)[:, None]
    if kept is not None:
        some, full = some & kept[:, key_places].any(2)[:, None], full & kept[:, key_places].all(2)[:, None]
    partial = some & ~full
    tables = *_listed(partial), *_listed(full), *_listed(partial.mT), *_listed(full.mT)
    return BlockMask((queries, keys), *tables, BLOCK_SIZE=(size, size), mask_mod=is_seen)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are chosen, and their numbers ahead of the others."""
    flags = chosen[:, None].int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int().contiguous()


def forward(query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, keep: Any, scale: float, size: int) -> Any:
    blocks = block_mask(ranges, keep, query.shape[0], key.shape[1], size)
    query, key, value = (one.transpose(1, 2) for one in (query, key, value))
    result, rest = flex_attention(
        query,
        key,
        value,
        block_mask=blocks,
        scale=scale,
        enable_gqa=True,
        kernel_options=_torch.attention.FLEX_OPTIONS,
        return_aux=AuxRequest(lse=True),
    )
    return result.transpose(1, 2).contiguous(), rest.lse.contiguous()  # type: ignore[union-attr]


def backward(query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, keep: Any, *rest: Any) -> Any:
    scale, result, norms, upstream, size = rest
    blocks = block_mask(ranges, keep, query.shape[0], key.shape[1], size)
    *operands, result, upstream = (one.transpose(1, 2) for one in (query, key, value, result, upstream))
    gradients = _torch.attention.flex_backward(tuple(operands), result, norms, upstream, blocks, scale)
    return tuple(one.transpose(1, 2).contiguous() for one in gradients)


def as_kernel(function: Callable[..., Any], backend: str = "inductor") -> Callable[..., Any]:
    compiled = functools.cache(lambda: _torch.attention.compiled_kernel(function, backend))

    def kernel(*args: Any) -> Any:
        size = max(_LEAST_BLOCK, 1 << ((args[1].shape[1] - 1) // _MOST_BLOCKS).bit_length())
        return compiled()(*args, size)

    return kernel


library.impl("attention", as_kernel(forward), "CUDA")
library.impl("attention_backward", as_kernel(backward), "CUDA")
