"""Lets transformers' models compile whole with `attn_implementation="flash_attention_2"` and its like.

Their own code finds the boundaries of documents on the host, which breaks the graph in every layer. While this backend
traces, the same boundaries are found on the device and go to `attend`. At all other times their code runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile.passes import attention_ops

# With one of these, their kernel computes something that ours does not.
_THEIRS_ALONE = ("softcap", "s_aux", "block_table")
_tracings: list[None] = []


@contextlib.contextmanager
def traceable(modules: Iterable[nn.Module]) -> Iterator[None]:
    configs = (vars(module).get("config") for module in modules)
    for name in {str(getattr(config, "_attn_implementation", "")) for config in configs}:
        if "flash" in name:
            _register(name)
    _tracings.append(None)
    try:
        yield
    finally:
        _tracings.pop()


@torch.compiler.assume_constant_result
def _is_ours() -> bool:
    return bool(_tracings)


@functools.cache
def _register(name: str) -> None:
    """It stays registered, because Dynamo's guards look the functions up."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.flash_attention import flash_attention_forward, get_target_dtype
    from transformers.masking_utils import flash_attention_mask

    if (AttentionInterface().get(name), AttentionMaskInterface().get(name)) != (
        flash_attention_forward,
        flash_attention_mask,
    ):
        return

    def mask(
        batch_size: int, q_length: int, kv_length: int, *args: Any, attention_mask: Any = None, **kwargs: Any
    ) -> Any:
        if attention_mask is not None and torch.compiler.is_dynamo_compiling() and _is_ours():
            return attention_mask[:, -kv_length:]
        return flash_attention_mask(batch_size, q_length, kv_length, *args, attention_mask=attention_mask, **kwargs)

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _is_ours() and _is_usual(query, key, value, attention_mask, given):
            is_causal = module.is_causal if given.get("is_causal") is None else given["is_causal"]
            dtype = get_target_dtype(query, module) or query.dtype
            ranges = _ranges(query, attention_mask, is_causal, given)
            result = attention_ops.attend(query, key, value, ranges, attention_mask, given.get("scaling"), dtype)
            return result.transpose(1, 2), None
        # The mask may come from a graph. To their code, one that hides nothing is not the same as none.
        if (
            attention_mask is not None
            and attention_mask.shape[-1] == key.shape[2]
            and _is_packed(given)
            and attention_mask.all()
        ):
            attention_mask = None
        return flash_attention_forward(module, query, key, value, attention_mask, **given)

    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)


def _is_packed(given: dict[str, Any]) -> bool:
    positions = given.get("position_ids")
    return _has_lengths(given) or (positions is not None and len(positions) == 1 and positions.shape[-1] > 1)


def _has_lengths(given: dict[str, Any]) -> bool:
    return all(
        given.get(name) is not None for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    )


def _is_usual(query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, given: dict[str, Any]) -> bool:
    rows, _, length, _ = query.shape
    positions = given.get("position_ids")
    return (
        key.shape[2] == length
        and (keep is None or (keep.shape == (rows, length) and keep.dtype == torch.bool))
        and (positions is None or (positions.ndim == 2 and positions.shape[1] == length))
        and given.get("cu_seq_lens_q") is given.get("cu_seq_lens_k")
        and not given.get("dropout")
        and not isinstance(given.get("sliding_window"), tuple)
        and all(given.get(name) is None for name in _THEIRS_ALONE)
        and not attention_ops.why_unsupported(query, value, query.dtype)
    )


def _ranges(query: Tensor, keep: Tensor | None, is_causal: bool, given: dict[str, Any]) -> Tensor:
    """Padding that hides anything overrides the documents. It is skipped by a window, and gives zeros."""
    rows, _, length, _ = query.shape
    places = torch.arange(rows * length, device=query.device).view(rows, length)
    documents = torch.zeros_like(places)
    if _has_lengths(given):
        documents = torch.searchsorted(given["cu_seq_lens_q"].long(), places, right=True)
    elif rows == 1 and (positions := given.get("position_ids")) is not None:
        documents = (positions == positions.min()).cumsum(1)
    documents = documents if keep is None else documents * keep.all()
    first, last = attention_ops.key_ranges(places, length, length, None, 0 if is_causal else None, documents)
    if (window := given.get("sliding_window")) is not None:
        counts = places if keep is None else keep.cumsum(1)
        first = torch.maximum(first, torch.searchsorted(counts, counts - (window - 1)))
        last = torch.minimum(last, torch.searchsorted(counts, counts + (window - 1), right=True) - 1)
    return torch.stack([first, last if keep is None else torch.where(keep, last, -1)]).int()
