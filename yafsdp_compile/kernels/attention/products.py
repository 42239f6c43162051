"""Attention as plain products, on some queries at a time. It serves what no fused kernel takes, on any device."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from yafsdp_compile.passes.attention_ops import AttentionOperands, new_handle
from yafsdp_compile.passes.loss_ops import wide

_QUERIES = 128


def forward(given: AttentionOperands) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = _grouped(given, *given.trained)
    result, norms = query.new_zeros(*query.shape[:-1], value.shape[-1]), query.new_zeros(query.shape[:-1])
    for queries, keys, scores, _ in _tiles(given, query, key):
        norms[..., queries] = own = scores.logsumexp(-1).nan_to_num(neginf=0)
        result[..., queries, :] = (scores - own[..., None]).exp_() @ value[..., keys, :]
    return _ungrouped(result, given.query), norms.flatten(1, 2), new_handle()


def backward(given: AttentionOperands, result: Tensor, norms: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
    query, key, value, result, upstream = _grouped(given, *given.trained, result, upstream)
    totals, norms = [torch.zeros_like(one) for one in (query, key, value)], norms.view(query.shape[:-1])
    means = (upstream * result).sum(-1, keepdim=True)
    for queries, keys, scores, slopes in _tiles(given, query, key):
        weights, own = (scores - norms[..., queries, None]).exp_(), upstream[..., queries, :]
        totals[2][..., keys, :] += (weights.mT @ own).sum(2, keepdim=True)
        weights *= (own @ value[..., keys, :].mT - means[..., queries, :]) * slopes
        totals[0][..., queries, :] = weights @ key[..., keys, :]
        totals[1][..., keys, :] += (weights.mT @ query[..., queries, :]).sum(2, keepdim=True)
    return tuple(_ungrouped(total, given.query) for total in totals)


def _grouped(given: AttentionOperands, *tensors: Tensor) -> list[Tensor]:
    """As [rows, heads of the keys, heads that share one of those, tokens, width]."""
    return [one.to(wide(one.dtype)).transpose(1, 2).unflatten(1, (given.key.shape[2], -1)) for one in tensors]


def _ungrouped(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.flatten(1, 2).transpose(1, 2).to(like.dtype).contiguous()


def _tiles(
    given: AttentionOperands, query: Tensor, key: Tensor
) -> Iterator[tuple[slice, slice, Tensor, Tensor | float]]:
    """Some queries, their keys, the scores, and the slopes of those over the products."""
    for queries in (slice(start, start + _QUERIES) for start in range(0, query.shape[-2], _QUERIES)):
        (first, last), keys = given.ranges[:, :, queries, None], slice(0, key.shape[-2])
        if query.is_cpu:
            # On a GPU the host would have to wait for these.
            keys = slice(max(int(first.min()), 0), min(int(last.max()) + 1, keys.stop))
        if keys.start >= keys.stop:
            continue
        places = torch.arange(keys.start, keys.stop, device=query.device)
        seen = (first <= places) & (places <= last) & (True if given.keep is None else given.keep[:, None, keys])
        scores, slopes = query[..., queries, :] @ key[..., keys, :].mT * given.scale, given.scale
        if given.cap:
            capped = (scores / given.cap).tanh_()
            scores, slopes = capped * given.cap, (1 - capped.square()) * slopes  # type: ignore[assignment]
        yield queries, keys, torch.where(seen[:, None, None], scores * (not given.is_flat), -torch.inf), slopes
