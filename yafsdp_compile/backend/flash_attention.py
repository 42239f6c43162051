"""Brings what transformers tells its attention functions of a batch's sequences into the graph.

With `attn_implementation="flash_attention_2"` and its like, their own code finds the boundaries on the host, which
breaks the graph in every layer. While this backend traces, an operator finds them, and `attend` calls the same kernel.
With "sdpa" they would drop the number and length of the documents. At all other times only their code runs.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.kernels.attention import sequences
from yafsdp_compile.passes import attention_ops

_EDGES, _BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")
# The keywords that `attend` takes into account, and those that models hand on though no attention reads them.
_KNOWN = frozenset(
    [
        *(*_EDGES, *_BOUNDS, "dropout", "is_causal", "position_ids", "scaling", "sliding_window"),
        *("cache_position", "labels", "logits_to_keep", "num_items_in_batch", "output_attentions"),
        *("output_hidden_states", "output_router_logits", "return_dict", "seq_idx", "shift_labels", "use_cache"),
    ]
)
# They change from batch to batch, and would otherwise each be a reason to compile again.
_DYNAMIC = r".*\['(cu_seq_lens|max_length)_[qk]'\]$"
_MASKS = "transformers.masking_utils"
_tracings: list[None] = []


@contextlib.contextmanager
def traceable(modules: Iterable[nn.Module]) -> Iterator[None]:
    configs = (vars(module).get("config") for module in modules)
    for name in {str(getattr(config, "_attn_implementation", "")) for config in configs}:
        if "flash" in name:
            _register_flash(name)
        elif name == "sdpa":
            _register_sdpa()
    # If their caller runs uncompiled, so does attention. Traced, these would make it a mask that it can do without.
    for name, function in vars(sys.modules[_MASKS]).items() if _MASKS in sys.modules else ():
        if name.startswith("create_") and getattr(function, "__module__", "") == _MASKS:
            _torch.dynamo.start_no_graph_in(function, or_below=True)
    _tracings.append(None)
    try:
        with _torch.attention.also_dynamic(_DYNAMIC):
            yield
    finally:
        _tracings.pop()


@torch.compiler.assume_constant_result
def _is_ours() -> bool:
    return bool(_tracings)


@functools.cache
def _register_sdpa() -> None:
    """It stays registered, because Dynamo's guards look the functions up."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **given: Any
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() and _is_ours() and attention_mask is not None and _has_lengths(given):
            attention_ops.bound_documents(attention_mask, len(given["cu_seq_lens_q"]) - 1, _longest(query, given))
        return sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **given)

    if AttentionInterface().get("sdpa") is sdpa_attention_forward:
        AttentionInterface.register("sdpa", attention)


@functools.cache
def _register_flash(name: str) -> None:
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
            return _attend(name, (query, key, value), attention_mask, is_causal, dtype, given).transpose(1, 2), None
        # The mask may come from a graph. To their code, one that hides nothing is not the same as none.
        if (
            attention_mask is not None
            and attention_mask.shape[-1] == key.shape[2]
            and (_has_lengths(given) or _may_show_documents(given.get("position_ids"), query))
            and attention_mask.all()
        ):
            attention_mask = None
        return flash_attention_forward(module, query, key, value, attention_mask, **given)

    def kernel(
        query: Tensor, key: Tensor, value: Tensor, edges: Tensor, longest: int, window: Any, scale: float
    ) -> Any:
        config = SimpleNamespace(_attn_implementation=name, _is_quantized=True, dtype=query.dtype)
        operands = (one.transpose(0, 1)[None] for one in (query, key, value))
        settings = {"scaling": scale, "is_causal": window[1] == 0, "sliding_window": None if window[0] < 0 else window}
        lengths = dict(zip(_EDGES, edges)) | dict.fromkeys(_BOUNDS, longest)
        return flash_attention_forward(SimpleNamespace(config=config), *operands, None, **settings, **lengths)[0][0]

    sequences.kernels[name] = kernel
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)


@functools.cache
def register_sequences(name: str) -> None:
    """An implementation for one row of sequences with no mask, as a vision tower has. It needs no other library."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any) -> Any:
        is_causal = module.is_causal if given.get("is_causal") is None else given["is_causal"]
        if attention_mask is None and _has_lengths(given) and _is_usual(query, key, value, None, given):
            device = query.device.type
            is_cast = torch.is_autocast_enabled(device) and query.dtype != torch.float64
            dtype = torch.get_autocast_dtype(device) if is_cast else query.dtype
            kernel = "" if attention_ops.has_flash_kernel(query, value, dtype) else None
            return _attend(kernel, (query, key, value), None, is_causal, dtype, given).transpose(1, 2), None
        if (edges := given.get("cu_seq_lens_q")) is not None:
            places = torch.arange(query.shape[2], device=query.device)
            numbers = torch.searchsorted(edges.to(places), places, right=True)
            attention_mask = ((numbers[:, None] == numbers) & ((places[:, None] >= places) | (not is_causal)))[
                None, None
            ]
        return sdpa_attention_forward(module, query, key, value, attention_mask, **given)

    AttentionInterface.register(name, attention)


def _may_show_documents(positions: Tensor | None, query: Tensor) -> bool:
    return positions is not None and len(query) == 1 and positions.shape[-1] > 1


def _has_lengths(given: dict[str, Any]) -> bool:
    return all(given.get(name) is not None for name in (*_EDGES, *_BOUNDS))


def _longest(query: Tensor, given: dict[str, Any]) -> int:
    """A bound that is on the device is of no use to the host."""
    if any(isinstance(given[name], Tensor) for name in _BOUNDS):
        return query.shape[0] * query.shape[2]
    return torch.sym_max(*(given[name] for name in _BOUNDS))


def _is_usual(query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, given: dict[str, Any]) -> bool:
    rows, _, length, _ = query.shape
    positions = given.get("position_ids")
    return (
        all(name in _KNOWN or given[name] is None for name in given)
        and key.shape[2] == length
        and (keep is None or (keep.shape == (rows, length) and keep.dtype == torch.bool))
        and (_has_lengths(given) or not _may_show_documents(positions, query) or positions.shape == (1, length))  # type: ignore[union-attr]
        and (not _has_lengths(given) or given["cu_seq_lens_q"].shape == given["cu_seq_lens_k"].shape)
        and not given.get("dropout")
        and not isinstance(given.get("sliding_window"), tuple)
        and not attention_ops.why_unsupported(query, value, query.dtype)
    )


def _attend(
    name: str | None, operands: Any, keep: Any, is_causal: bool, dtype: torch.dtype, given: dict[str, Any]
) -> Tensor:
    """Without the `name` of a kernel for sequences, it takes one for ranges."""
    query, positions = operands[0], given.get("position_ids")
    rows, _, length, _ = query.shape
    if _has_lengths(given):
        described = None, [given[each] for each in _EDGES], _longest(query, given)
    else:
        described = positions if _may_show_documents(positions, query) else None, [], length  # type: ignore[assignment]
    edges, extent = attention_ops.find_sequences(query.device, rows, length, keep, *described)
    reach = -1 if given.get("sliding_window") is None else given["sliding_window"] - 1
    window = [reach, 0 if is_causal else reach]
    ranges = attention_ops.sequence_ranges(edges, rows, length, keep, window)
    more = () if name is None else (None, edges, extent, window, name)
    return attention_ops.attend(*operands, ranges, keep, given.get("scaling"), dtype, *more)
