"""The kernels of `yafsdp_compile.passes.attention_ops`. Importing this registers them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from yafsdp_compile.kernels.attention import flex, sequences, tapes, tiles
from yafsdp_compile.passes import attention_ops
from yafsdp_compile.passes.ops import library

# Each hears of every forward call: its query, key and value, and then its boundaries.
listeners: list[Callable[..., None]] = []


def _cuda_kernel(ranges: Tensor, keep: Any, cache: Any, edges: Tensor | None, *rest: Any) -> tapes.Kernel:
    if edges is None:
        return functools.partial(flex.attend, ranges, keep, cache, rest[-1])
    return functools.partial(sequences.attend, edges, *rest)


def _on_cuda(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return tapes.forward(_cuda_kernel(*args[3:]), args[:3])


def _backward_on_cuda(*args: Any) -> tuple[Tensor, ...]:
    return tapes.backward(_cuda_kernel(*args[3:-4]), args[:3], *args[-4:])


def _announced(kernel: Callable[..., Any], *args: Any) -> Any:
    for listener in listeners:
        listener(*args)
    return kernel(*args)


for _key, _forward, _backward in (
    ("CPU", tiles.attention, tiles.attention_backward),
    ("CUDA", _on_cuda, _backward_on_cuda),
):
    library.impl("attention", functools.partial(_announced, _forward), _key)
    library.impl("attention_backward", _backward, _key)
library.impl("new_cache", lambda *_: attention_ops.new_handle(), "CompositeExplicitAutograd")
for _kernel in (sequences.find_sequences, sequences.find_documents):
    library.impl(_kernel.__name__, _kernel, "CompositeExplicitAutograd")
