"""Variable-length flash attention, and the kernels that find its sequences."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.passes.attention_ops import edges_shape


def _torchs_own(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, longest: int, window: tuple[int, int], scale: float
) -> Tensor:
    """Its queries and keys have the same edges. It prefers cuDNN's kernel only if they are one tensor."""
    own, grouped = edges[0], {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
    return varlen_attn(query, key, value, own, own, longest, longest, scale=scale, window_size=window, **grouped)  # type: ignore[return-value,arg-type]


# By their names. The backend adds those that users have chosen for their models.
kernels: dict[str, Callable[..., Tensor]] = {"": _torchs_own}
# While a sharded graph runs, the last of these takes a message and a flag on the device, and raises later if it is set.
late_checks: list[Callable[[Callable[[], str], Tensor], None]] = []


def attend(
    edges: Tensor, extent: Tensor, window: Sequence[int], kernel: str, scale: float, *operands: Tensor
) -> Tensor:
    count, longest = extent.tolist()
    flat = (one.flatten(0, 1) for one in operands)
    result = kernels[kernel](*flat, edges[:, : count + 1], longest, tuple(window), scale)
    return result.unflatten(0, operands[0].shape[:2])


def find_sequences(
    device: torch.device,
    rows: int,
    length: int,
    keep: Tensor | None,
    positions: Tensor | None,
    given: Sequence[Tensor],
    longest: int,
) -> tuple[Tensor, Tensor]:
    """Only for `positions` does the host wait, since nothing else tells it how many sequences there may be."""
    places = torch.arange(edges_shape(rows, length, given)[1], device=device)
    if given:
        count = len(given[0]) - 1
        edges = torch.stack([*given])[:, places.clamp(max=count)]
    elif positions is not None:
        edges = _edges_of((positions.flatten() == positions.min()) | (places[:length] == 0), places)
        count, longest = torch.stack([(edges < length).sum(), edges.diff().max()]).clamp(1, length).tolist()
    else:
        edges, count, longest = places.clamp(max=rows) * length, rows, length
    if keep is not None:
        # A row's padding is a sequence too. A kernel leaves undefined what no sequence covers.
        row = (places // 2).clamp(max=rows)
        kept = torch.cat([keep.sum(1), places[:1]])[row]
        padded = row * length + places % 2 * kept
        edges = torch.where(keep.all(), edges, padded) if given or positions is not None else padded
        count, longest = max(count, 2 * rows), max(longest, length)
    return _as_results(edges, count, longest)


def find_documents(documents: Tensor, count: int, longest: int) -> tuple[Tensor, Tensor]:
    rows, length = documents.shape
    count, longest = min(max(count, rows), rows * length), min(max(longest, 1), length)
    starts = torch.ones_like(documents, dtype=torch.bool, memory_format=torch.contiguous_format)
    torch.ne(documents[:, 1:], documents[:, :-1], out=starts[:, 1:])
    edges = _edges_of(starts.flatten(), torch.arange(edges_shape(rows, length)[1], device=documents.device))
    is_beyond = (edges[count] < rows * length) | (edges.diff().max() > longest)
    message = functools.partial(_beyond_message, count, longest)
    if late_checks:
        late_checks[-1](message, is_beyond)
    elif is_beyond:
        raise ShardingError(message())
    return _as_results(edges, count, longest)


def _beyond_message(count: int, longest: int) -> str:
    return (
        f"A batch's cu_seq_lens_q and max_length_q promised at most {count} documents of at most {longest} tokens, but "
        f"its position_ids show more or longer ones, so attention has left tokens out. Discard this step, and correct "
        f"those two arguments or leave them out."
    )


def _edges_of(starts: Tensor, places: Tensor) -> Tensor:
    """Where each flag is set, and from then on the number of flags."""
    return torch.searchsorted(starts.cumsum(0), places + 1)


def _as_results(edges: Tensor, count: int, longest: int) -> tuple[Tensor, Tensor]:
    return edges.expand(2, -1).int().contiguous(), torch.tensor([count, longest], device="cpu")
