"""The operators on the rows of a rank's experts. `kernels/rows` gives their kernels.

There may be room for more rows than a routing has filled. Only the device knows how many those are: the last of the
`ends` of the experts' rows. On a GPU the rows after that are neither read nor written, as by a grouped product.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.passes.ops import define, library

# Each is the other's adjoint. `sources` has the token of each row, and `places` the rows of each token, or -1.
# For code that would read all the room, the first `clears` the rest of it.
_MOVE = "(Tensor x, Tensor? sources, Tensor places, Tensor? ends, bool clears) -> Tensor"
take_rows, sum_rows = (define(name + _MOVE, torch.Tag.flexible_layout) for name in ("take_rows", "sum_rows"))
add_rows = define("add_rows(Tensor a, Tensor b, Tensor ends) -> Tensor")
# An activation of each row times its weight. If it `is_gated`, that of the first half multiplies the second too.
_GATE = "Tensor x, Tensor weights, Tensor ends, str activation, bool is_gated"
gate_rows = define(f"gate_rows({_GATE}) -> Tensor")
gate_rows_backward = define(f"gate_rows_backward(Tensor upstream, {_GATE}) -> (Tensor, Tensor)")

torch.library.register_fake(take_rows, lambda x, sources, *_: x.new_empty(sources.shape[0], x.shape[1]), lib=library)
torch.library.register_fake(sum_rows, lambda x, _, places, *__: x.new_empty(places.shape[0], x.shape[1]), lib=library)
torch.library.register_fake(add_rows, lambda a, *_: a.new_empty(a.shape), lib=library)
torch.library.register_fake(
    gate_rows, lambda x, *rest: x.new_empty(x.shape[0], x.shape[1] // (1 + rest[-1])), lib=library
)
torch.library.register_fake(
    gate_rows_backward, lambda _, *rest: tuple(one.new_empty(one.shape) for one in rest[:2]), lib=library
)


def _register_adjoint(operator: Any, adjoint: Any) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:4])
        ctx.clears = inputs[4]

    def differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return adjoint(gradient, *ctx.saved_tensors, ctx.clears), *[None] * 4

    torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=library)


def _remember_gate(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.kind = inputs[3:]


def _differentiate_gate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *gate_rows_backward(gradient, *ctx.saved_tensors, *ctx.kind), None, None, None


_register_adjoint(take_rows, sum_rows)
_register_adjoint(sum_rows, take_rows)
torch.library.register_autograd(gate_rows, _differentiate_gate, setup_context=_remember_gate, lib=library)
