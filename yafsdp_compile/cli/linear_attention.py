"""Stands in for the delta rule of transformers' linear attention, whose loop over chunks no graph should hold."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor, nn

_NAME, _CHUNK = "torch_chunk_gated_delta_rule", 64


@contextlib.contextmanager
def without_loops(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for home in {sys.modules[type(one).__module__] for one in model.modules()}:
            if hasattr(home, _NAME):
                stack.enter_context(mock.patch.object(home, _NAME, _products))
        yield


def _products(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    """Those of the chunked algorithm, for all chunks at once. Only their sizes mean anything."""
    length, heads = value.shape[1:3]

    def in_chunks(x: Tensor) -> Tensor:
        x = x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)
        return F.pad(x.transpose(1, 2), (0, 0, 0, -length % _CHUNK)).unflatten(2, (-1, _CHUNK))

    query, key, value, factors = map(in_chunks, (query, key, value, (g * beta).to(value.dtype)[..., None]))
    mixing = (key @ key.mT) * factors
    states = key.mT @ (value := mixing @ value)
    value = value - (mixing @ key) @ states
    result = query @ states + (query @ key.mT) @ value
    return result.flatten(2, 3)[:, :, :length].transpose(1, 2).contiguous(), None
