"""The kernels of `yafsdp_compile.passes.attention_ops`. Importing this registers them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from yafsdp_compile.kernels.attention import flex, sequences, tapes, tiles
from yafsdp_compile.passes.attention_ops import AttentionOperands, new_handle
from yafsdp_compile.passes.ops import library

# Each hears of every forward call.
listeners: list[Callable[[AttentionOperands], None]] = []


def _cuda_kernel(given: AttentionOperands) -> tapes.Kernel:
    if given.edges is None:
        return functools.partial(flex.attend, given.ranges, given.keep, given.cache, given.scale)
    return functools.partial(sequences.attend, given.edges, given.extent, given.window, given.kernel, given.scale)


def _forward(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    given = AttentionOperands(*operands)
    for listener in listeners:
        listener(given)
    return tapes.forward(_cuda_kernel(given), given.trained) if given.query.is_cuda else tiles.forward(given)


def _backward(*args: Any) -> tuple[Tensor, ...]:
    *operands, result, norms, tape, upstream = args
    if (given := AttentionOperands(*operands)).query.is_cuda:
        return tapes.backward(_cuda_kernel(given), given.trained, result, norms, tape, upstream)
    return tiles.backward(given, result, norms, upstream)


for _key in ("CPU", "CUDA"):
    library.impl("attention", _forward, _key)
    library.impl("attention_backward", _backward, _key)
library.impl("new_cache", lambda *_: new_handle(), "CompositeExplicitAutograd")
for _kernel in (sequences.find_sequences, sequences.find_documents):
    library.impl(_kernel.__name__, _kernel, "CompositeExplicitAutograd")
