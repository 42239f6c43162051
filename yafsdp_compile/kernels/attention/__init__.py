"""The kernels of `yafsdp_compile.passes.attention_ops`. Importing this registers them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.kernels.attention import flex, products, sequences, tapes, tiles
from yafsdp_compile.passes.attention_ops import AttentionOperands, new_handle
from yafsdp_compile.passes.ops import library

# Each hears of every forward call.
listeners: list[Callable[[AttentionOperands], None]] = []


def _taped_kernel(given: AttentionOperands) -> tuple[tapes.Kernel, tuple[Tensor, ...]] | None:
    """On a GPU, a fused kernel and what it differentiates."""
    if given.edges is not None:
        settings = given.edges, given.extent, given.window, given.kernel, given.scale
        return functools.partial(sequences.attend, *settings), given.trained
    if not given.query.is_cuda or not flex.takes(given.query, given.value):
        return None
    trained = given.trained if given.sinks is None else (*given.trained, given.sinks)
    return functools.partial(flex.attend, given._replace(query=None, key=None, value=None, sinks=None)), trained  # type: ignore[arg-type]


def _plain_kernel(given: AttentionOperands) -> Any:
    return tiles if given.query.is_cpu and not given.cap and not given.is_flat else products


def _forward(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    given = AttentionOperands(*operands)
    for listener in () if given.is_flat else listeners:
        listener(given)
    if taped := _taped_kernel(given):
        return tapes.forward(*taped)
    result, norms, handle = _plain_kernel(given).forward(given)
    if given.sinks is not None:
        # A sink is one more term of the denominator. With that in the norms and the result, backward is the usual one.
        total = torch.logaddexp(norms, given.sinks.to(norms.dtype)[:, None])
        result, norms = (result * (norms - total).exp().mT[..., None]).to(result.dtype).contiguous(), total
    return result, norms, handle


def _backward(*args: Any) -> tuple[Tensor, ...]:
    place = AttentionOperands._fields.index("sinks")
    given, (result, norms, tape, upstream) = AttentionOperands(*args[:place], *args[place + 4 :]), args[place:][:4]
    if taped := _taped_kernel(given):
        gradients = tapes.backward(*taped, result, norms, tape, upstream)
    else:
        gradients = _plain_kernel(given).backward(given, result, norms, upstream)
        if given.sinks is not None:
            means = (upstream.to(norms.dtype) * result).sum(-1).mT
            gradients += (-((given.sinks[:, None] - norms).exp() * means).sum((0, 2)).to(given.sinks.dtype),)
    return (*gradients, result.new_empty(0))[:4]


for _key in ("CPU", "CUDA"):
    library.impl("attention", _forward, _key)
    library.impl("attention_backward", _backward, _key)
library.impl("new_cache", lambda *_: new_handle(), "CompositeExplicitAutograd")
for _kernel in (sequences.find_sequences, sequences.find_documents):
    library.impl(_kernel.__name__, _kernel, "CompositeExplicitAutograd")
