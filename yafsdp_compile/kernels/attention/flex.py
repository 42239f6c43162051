"""Attention for any ranges on a GPU: torch's flex attention, which skips the hidden blocks."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from yafsdp_compile import _torch
from yafsdp_compile.passes.attention_ops import AttentionOperands

# The table of blocks is a square too, so blocks grow with the sequence.
_LEAST_BLOCK, _MOST_BLOCKS = 128, 1024
# The blocks of FlashAttention-4, by the major number of the compute capability.
_FLASH_BLOCKS = {9: (128, 128), 10: (256, 128)}
# The widest head, and how many heads the shared memory must hold for the smallest tiles.
_WIDEST, _LEAST_HEADS = 512, 96
_ATTRIBUTE = "yafsdp_tables"


def takes(query: Tensor, value: Tensor) -> bool:
    """Whether its smallest tiles fit in shared memory."""
    width = 1 << (max(query.shape[-1], value.shape[-1]) - 1).bit_length()
    shared_bytes = torch.cuda.get_device_properties(query.device).shared_memory_per_block_optin
    return width <= _WIDEST and shared_bytes // (width * query.itemsize) >= _LEAST_HEADS


def attend(given: AttentionOperands, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    ranges, keep, cache = given.ranges, given.keep, given.cache
    card, width = torch.cuda.get_device_properties(query.device), max(query.shape[-1], value.shape[-1])
    size = max(_LEAST_BLOCK, 1 << ((key.shape[1] - 1) // _MOST_BLOCKS).bit_length())
    is_usual = query.itemsize == 2 and query.shape[-1] == value.shape[-1] in (64, 128) and size == _LEAST_BLOCK
    is_usual = is_usual and sinks is None and not given.cap and not given.is_flat
    if is_usual and card.major in _FLASH_BLOCKS and attention.current_flash_attention_impl() == "FA4":
        sizes, options = _FLASH_BLOCKS[card.major], {"BACKEND": "FLASH"}
    else:
        # The kernel for few queries would be one more reason to compile.
        tiles = _tiles(query.itemsize << (width - 1).bit_length(), card.shared_memory_per_block_optin)
        sizes, options = (size, size), {"BACKEND": "TRITON", **tiles}
    known = {} if cache is None else vars(cache.untyped_storage()).setdefault(_ATTRIBUTE, {})
    if (form := (len(query), key.shape[1], sizes)) not in known:
        known[form] = block_tables(ranges, keep, *form)
        for table in known[form]:
            # Their sizes change later than the length does, and would be a reason to compile once more.
            _torch.attention.maybe_mark_dynamic(table, [*range(2, table.ndim)])
    scores = given.scale, given.cap, given.is_flat
    return _compiled()(query, key, value, sinks, ranges, keep, known[form], scores, sizes, options)


def _tiles(head_bytes: int, shared_bytes: int) -> dict[str, Any]:
    """None, where torch's own fit in shared memory. A head is padded to a power of two."""
    heads = shared_bytes // head_bytes
    if heads >= 384:
        return {}
    size = 64 if heads >= 320 else 32 if heads >= 160 else 16
    backward = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), size // 2 if size > 16 else size)
    return {"BLOCK_M": size, "BLOCK_N": size, **backward, "num_stages": 1, "num_warps": 4}


@functools.cache
def _compiled() -> Any:
    return _torch.attention.compiled_kernel(_flex)


def _flex(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, ranges: Tensor, *rest: Any) -> Tensor:
    keep, tables, (scale, cap, is_flat), sizes, options = rest
    first, last = ranges.expand(-1, len(query), -1)
    kept = None if keep is None else keep.expand(len(query), -1)

    def is_seen(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (first[row, query] <= key) & (key <= last[row, query])
        return seen if kept is None else seen & kept[row, key]

    def modified(score: Tensor, *_: Tensor) -> Tensor:
        score = torch.tanh(score / cap) * cap if cap else score
        return score - score.detach() if is_flat else score

    blocks = BlockMask((query.shape[1], key.shape[1]), *tables, BLOCK_SIZE=sizes, mask_mod=is_seen)  # type: ignore[misc]
    query, key, value = (one.transpose(1, 2) for one in (query, key, value))
    operands = query, key, value, modified if cap or is_flat else None, blocks, scale
    if sinks is None:
        return flex_attention(*operands, enable_gqa=True, kernel_options=options).transpose(1, 2)  # type: ignore[union-attr]
    result, more = flex_attention(*operands, enable_gqa=True, kernel_options=options, return_aux=AuxRequest(lse=True))
    return (result * torch.sigmoid(more.lse - sinks[:, None])[..., None]).to(result.dtype).transpose(1, 2)  # type: ignore[union-attr,operator]


def block_tables(ranges: Tensor, keep: Tensor | None, rows: int, keys: int, sizes: tuple[int, int]) -> list[Tensor]:
    """Those of a `BlockMask`. It looks at each token once, where `create_block_mask` would look at each pair."""
    first, last = ranges.expand(-1, rows, -1)
    kept, queries = None if keep is None else keep.expand(rows, -1), first.shape[1]

    def blocks(count: int, size: int) -> tuple[Tensor, Tensor]:
        """Where each starts, and its places. The last one repeats its end."""
        starts = torch.arange(0, count, size, device=ranges.device)
        return starts, (starts[:, None] + torch.arange(size, device=ranges.device)).clamp(max=count - 1)

    (query_starts, query_places), (starts, key_places) = map(blocks, (queries, keys), sizes)
    firsts, lasts, ends = first[:, query_places], last[:, query_places], starts + (sizes[1] - 1)
    some = (firsts.amin(2, True) <= ends) & (lasts.amax(2, True) >= starts)
    is_whole = (query_starts + sizes[0] <= queries)[:, None]
    full = (firsts.amax(2, True) <= starts) & (lasts.amin(2, True) >= ends) & is_whole
    if kept is not None:
        some, full = some & kept[:, key_places].any(2)[:, None], full & kept[:, key_places].all(2)[:, None]
    partial = some & ~full
    return [*_listed(partial), *_listed(full), *_listed(partial.mT), *_listed(full.mT)]


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are chosen, and their numbers ahead of the others."""
    flags = chosen[:, None].int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int().contiguous()
