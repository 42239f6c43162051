"""Attention on a CPU: torch's own kernel, on one document or tile at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.passes.attention_ops import AttentionOperands, new_handle
from yafsdp_compile.passes.loss_ops import wide

# The queries in a tile that needs a mask. Documents shorter than `_SHORT` share one, which saves calls.
_TILE, _SHORT = 256, 32


class _Tile(NamedTuple):
    """`queries` and `keys` index tensors that have heads before tokens."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    is_causal: bool = False
    mask: Tensor | None = None


def forward(given: AttentionOperands) -> tuple[Tensor, Tensor, Tensor]:
    (query, key, value), scale = _heads_first(*given.trained), given.scale
    result, norms = torch.zeros_like(query), query.new_zeros(query.shape[:-1], dtype=wide(query.dtype))
    for tile in _tiles(given.ranges, given.keep, key.shape[2], query.dtype):
        result[tile.queries], norms[tile.queries] = _torch.attention.cpu_forward(
            query[tile.queries], key[tile.keys], value[tile.keys], 0.0, tile.is_causal, attn_mask=tile.mask, scale=scale
        )
    return _tokens_first(result, given.value), norms, new_handle()


def backward(given: AttentionOperands, result: Tensor, norms: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
    query, key, value, result, upstream = _heads_first(*given.trained, result, upstream)
    totals = [torch.zeros_like(query), *(torch.zeros_like(one, dtype=wide(one.dtype)) for one in (key, value))]
    for tile in _tiles(given.ranges, given.keep, key.shape[2], query.dtype):
        queries, keys = tile.queries, tile.keys
        operands = upstream[queries], query[queries], key[keys], value[keys], result[queries], norms[queries]
        parts = _torch.attention.cpu_backward(*operands, 0.0, tile.is_causal, attn_mask=tile.mask, scale=given.scale)
        for total, place, part in zip(totals, (queries, keys, keys), parts):
            total[place].add_(part)
    return tuple(_tokens_first(total.to(query.dtype), like) for total, like in zip(totals, given.trained))


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """torch's kernel wants all heads equally wide."""
    width = max(one.shape[-1] for one in tensors)
    padded = (one if one.shape[-1] == width else F.pad(one, (0, width - one.shape[-1])) for one in tensors)
    return [one.transpose(1, 2) for one in padded]


def _tokens_first(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.transpose(1, 2)[..., : like.shape[-1]].contiguous()


def _tiles(ranges: Tensor, keep: Tensor | None, keys: int, dtype: torch.dtype) -> Iterator[_Tile]:
    """They cover each query that sees a key, once."""
    keep = torch.ones(1, keys, dtype=torch.bool, device="cpu") if keep is None else keep
    count = max(ranges.shape[1], len(keep))
    ranges, keep = ranges.expand(-1, count, -1), keep.expand(count, -1)

    def masked(rows: slice, start: int, end: int) -> Iterator[_Tile]:
        for queries in (slice(at, min(at + _TILE, end)) for at in range(start, end, _TILE)):
            first, last = ranges[:, rows, queries, None]
            if (low := max(int(first.min()), 0)) <= (high := int(last.max())):
                places = torch.arange(low, high + 1, device="cpu")
                seen = (first <= places) & (places <= last) & keep[rows, None, low : high + 1]
                mask = torch.where(seen, 0.0, -torch.inf).to(dtype)[:, None]
                yield _Tile((rows, slice(None), queries), (rows, slice(None), slice(low, high + 1)), False, mask)

    if keys <= _TILE:
        yield from masked(slice(None), 0, ranges.shape[2])
        return
    for row in range(count):
        rows, (first, last), done = slice(row, row + 1) if count > 1 else slice(None), ranges[:, row], 0
        starts = (first[1:] > last[:-1]).nonzero()[:, 0] + 1
        for start, end in itertools.pairwise([0, *starts.tolist(), len(first)]):
            if end - start >= _SHORT and (length := _causal_length(first[start:end], last[start:end], keep[row])):
                yield from masked(rows, done, start)
                low, done = int(first[start]), start + length
                yield _Tile(
                    (rows, slice(None), slice(start, done)), (rows, slice(None), slice(low, low + length)), True
                )
        yield from masked(rows, done, len(first))


def _causal_length(first: Tensor, last: Tensor, keep: Tensor) -> int:
    """How many of these queries, from the first on, are plain causal attention. Too few count as none."""
    is_causal = (first == first[0]) & (last == first[0] + torch.arange(len(first), device="cpu")) & keep[last]
    length = int(is_causal.cumprod(0).sum())
    return length if length >= _SHORT else 0
