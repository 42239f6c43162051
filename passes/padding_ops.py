"""The operators of a batch without its padding. A place is a token's index in the flattened batch.

A caller that knows its loss puts `RealTokens` on the attention mask, and so promises that it reads no result at a
padded place.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from yafsdp_compile.passes.ops import composite

IGNORED = -100
# A graph joins this set on `places` if it has proved that no row's results depend on the rest of the batch.
ROWS_APART = "_yafsdp_rows_apart"
# On any input: for its dimensions that vary, the sizes that memory is to be planned for.
LARGEST = "_yafsdp_largest"
_MARK = "_yafsdp_real_tokens"


class RealTokens(NamedTuple):
    """`places` ascend, and have no gap within a row. Row i has those from `starts[i]` to `starts[i + 1]`.

    `labelled` has the places of all labels that count, and may have some of -1. The token at each is real, and so is
    the one before it in its row.
    """

    places: Tensor
    starts: Tensor
    labelled: Tensor | None = None

    def mark(self, mask: Tensor) -> None:
        setattr(mask, _MARK, tuple(self))


def are_marked(keywords: dict[str, Any]) -> bool:
    return hasattr(keywords.get("attention_mask"), _MARK)


def announce(keywords: dict[str, Any]) -> None:
    """Brings the `RealTokens` of a model's call into the graph."""
    places, starts, labelled = getattr(mask := keywords["attention_mask"], _MARK)
    real_tokens(mask, places, starts, labelled, None if labelled is None else keywords.get("labels"))


@composite("(Tensor mask, Tensor places, Tensor starts, Tensor? labelled, Tensor? labels) -> Tensor")
def real_tokens(mask: Tensor, *described: Tensor | None) -> Tensor:
    """It computes nothing, and is there for `drop_unlabelled` and `drop_padding` to find."""
    return mask.new_empty(0)


@composite("(Tensor target, Tensor labelled, SymInt length, int shift) -> (Tensor, Tensor)")
def labelled_targets(target: Tensor, labelled: Tensor, length: int, shift: int) -> tuple[Tensor, Tensor]:
    """The places whose targets are the labels `shift` places on, and those targets."""
    places = (labelled - shift).clamp(min=0)
    return places, torch.where((labelled >= 0) & (labelled % length >= shift), target[places], IGNORED)


# `rows_dim` is None for a tensor that is the same for all rows, and `dim` for one whose rows lie end to end.
_WHERE = "Tensor places, int? rows_dim, int dim, SymInt rows, SymInt length"


@composite(f"(Tensor padded, {_WHERE}) -> Tensor")
def unpad(padded: Tensor, places: Tensor, rows_dim: int | None, dim: int, rows: int, length: int) -> Tensor:
    """One row of all real tokens."""
    if rows_dim is None or rows_dim == dim:
        return padded.index_select(dim, places % length if rows_dim is None else places)
    flat = padded.movedim((rows_dim, dim), (0, 1)).flatten(0, 1)
    return flat.index_select(0, places)[None].movedim((0, 1), (rows_dim, dim))


@composite(f"(Tensor real, {_WHERE}) -> Tensor")
def repad(real: Tensor, places: Tensor, rows_dim: int, dim: int, rows: int, length: int) -> Tensor:
    """With zeros."""
    flat = real.movedim(dim, 0) if rows_dim == dim else real.movedim((rows_dim, dim), (0, 1)).squeeze(0)
    padded = flat.new_zeros(rows * length, *flat.shape[1:]).index_copy(0, places, flat)
    if rows_dim == dim:
        return padded.movedim(0, dim)
    return padded.unflatten(0, (rows, length)).movedim((0, 1), (rows_dim, dim))
