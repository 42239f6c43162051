"""The operators of a library's kernel that Dynamo may not trace. `kernels/opaque.py` runs it, also on fake tensors.

`call` is the text of an `OpaqueCall`. The results are a handle on the host, the kernel's own results, and what else it
saves for backward. So the graph holds all of its memory, and may save, offload or recompute that.
"""

from __future__ import annotations

import ast
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yafsdp_compile.passes.ops import define, library

kernel = define("opaque_kernel(Tensor[] operands, str call) -> Tensor[]")
kernel_backward = define(
    "opaque_kernel_backward(Tensor[] operands, str call, Tensor[] saved, Tensor?[] upstreams) -> Tensor[]"
)


class OpaqueCall(NamedTuple):
    """The `arguments` are by position or name. The operands take the `places` among them, in order.

    The rest number operands or results: those that want gradients, those that the kernel writes its results over,
    and those that are `differentiable`. The library's `version` keeps stale code out of the cache.
    """

    module: str
    function: str
    version: str
    arguments: dict[int | str, Any]
    places: tuple[int | str, ...]
    autocast: str
    trained: tuple[int, ...]
    overwritten: tuple[int, ...] = ()
    differentiable: tuple[int, ...] = ()
    results: int = 0

    def __str__(self) -> str:
        return repr(tuple(self))


@functools.cache
def read_call(text: str) -> OpaqueCall:
    return OpaqueCall(*ast.literal_eval(text))


@torch.library.register_fake(kernel_backward, lib=library)
def _(operands: list[Tensor], call: str, *_: Any) -> list[Tensor]:
    return [torch.empty_like(operands[number]) for number in read_call(call).trained]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    (operands, ctx.call), (handle, *results) = inputs, output
    call, ctx.count = read_call(ctx.call), len(operands)
    ctx.save_for_backward(*operands, handle, *results[call.results :])
    ctx.mark_non_differentiable(handle, *(one for at, one in enumerate(results) if at not in call.differentiable))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstreams: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    call, tensors = read_call(ctx.call), list(ctx.saved_tensors)
    given = [upstreams[1 + at] if at in call.differentiable else None for at in range(call.results)]
    found = {}
    if any(one is not None for one in given):
        found = dict(zip(call.trained, kernel_backward(tensors[: ctx.count], ctx.call, tensors[ctx.count :], given)))
    return [*map(found.get, range(ctx.count))], None


torch.library.register_autograd(kernel, _differentiate, setup_context=_remember, lib=library)
