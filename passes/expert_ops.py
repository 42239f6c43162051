"""The operators that take tokens to the ranks of their experts, and back. The runtime gives their kernels.

`ranks` is how many share a layer's experts, and `group` tells the runtime which those are.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.passes import ops

# The rows of zeros that follow the tokens that a rank receives. With them no size is ever 0 or 1, so one graph
# serves every step, and a rank that gets no token still has a gradient to reduce.
SPARE_ROWS = 2
# The attributes of a shape environment that hold what its unknown sizes are expected to be, and what is planned for.
EXPECTED_SIZES, PLANNED_SIZES = "yafsdp_expected_sizes", "yafsdp_planned_sizes"
# Where a rank's rows follow the routing, its memory is planned for so many times its even share.
UNEVEN = 2
# The share of a device's memory that the room for any routing may take.
ROOM_SHARE = 1 / 8

# Takes each token's experts, of which a rank has so many of its `own`. Returns a `Routing`. If it is told the bytes
# that the experts need for each row, it may send every token to every rank, and make room for any routing.
ops.library.define(
    "route(Tensor chosen, int own, int row_bytes, int ranks, int group) -> (Tensor, Tensor, Tensor, Tensor)"
)
route = torch.ops.yafsdp.route.default
# Returns `count` rows. On the way `back`, a token's are added up. Without `sizes`, each rank is sent equally many.
_EXCHANGE = "(Tensor rows, Tensor? sizes, Tensor? places, SymInt count, int ranks, int group, bool back) -> Tensor"
exchange = ops.define(f"exchange{_EXCHANGE}")
# The same in two steps, of which the first gives a handle. The second takes the rows again, so that they stay.
exchange_start = ops.define(f"exchange_start{_EXCHANGE}", torch.Tag.flexible_layout)
exchange_wait = ops.define(
    "exchange_wait(Tensor handle, Tensor rows, SymInt count) -> Tensor", torch.Tag.flexible_layout
)
MOVES = exchange, exchange_start
EXCHANGES = route, *MOVES
# Takes the experts of the tokens that have come, counted from 1. Gives a row to each choice of one of this rank's, in
# their order. Returns the choice of each of so many `rows`, the row of each choice or -1, and where each expert's end.
sort_choices = ops.define(
    "sort_choices(Tensor chosen, Tensor sizes, SymInt rows, int own, int group) -> (Tensor, Tensor, Tensor)"
)


class Routing(NamedTuple):
    """`sizes` are on the host. `places` has the row in which each token goes to each rank, or -1.

    The last two have only their lengths: those of the tokens that come, and of the rows for this rank's experts.
    """

    sizes: Tensor
    places: Tensor
    arrivals: Tensor
    rows: Tensor


@ops.composite("(Tensor own, int ranks, int group) -> Tensor")
def all_experts(own: Tensor, ranks: int, group: int) -> Tensor:
    """A whole stack of experts, from each rank's share."""
    copies = own.repeat(ranks, *[1] * (own.ndim - 1))
    return exchange(copies, None, None, len(copies), ranks, group, False)


@ops.composite("(Tensor stack, Tensor left, Tensor right, float scale) -> Tensor")
def adapted(stack: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """A stack of experts with LoRA, in its own dtype. `factor_adapters` spares a grouped product this sum."""
    with torch.autocast(stack.device.type, enabled=False):
        return torch.baddbmm(stack, left.to(stack.dtype), right.to(stack.dtype), alpha=scale)


# A contiguous copy. Inductor would lay out one of its own as it likes, which a grouped product may refuse.
in_rows = ops.define("in_rows(Tensor factor) -> Tensor")
ops.library.impl("in_rows", lambda one: one.clone(memory_format=torch.contiguous_format), "CompositeExplicitAutograd")
torch.library.register_fake(in_rows, lambda factor: factor.new_empty(factor.shape), lib=ops.library)
torch.library.register_autograd(in_rows, lambda _, gradient: gradient, lib=ops.library)


@torch.library.register_fake(route, lib=ops.library)
def _(chosen: Tensor, own: int, row_bytes: int, ranks: int, group: int) -> tuple[Tensor, ...]:
    tokens, each = chosen.shape[0], int(chosen.shape[1])
    arrivals, rows = (_torch.graphs.unknown_size(chosen, SPARE_ROWS) for _ in range(2))
    reached = ranks if row_bytes else ranks - math.floor(ranks * (1 - 1 / ranks) ** each)
    most = ranks * min(each, own)
    expected = reached * tokens, each * tokens
    planned = min(UNEVEN * reached, ranks) * tokens, (most if row_bytes else min(UNEVEN * each, most)) * tokens
    for name, values in ((EXPECTED_SIZES, expected), (PLANNED_SIZES, planned)):
        vars(rows.node.shape_env).setdefault(name, {}).update(zip((arrivals.node.expr, rows.node.expr), values))
    places = chosen.new_empty(tokens, ranks, dtype=torch.int32)
    sizes = torch.empty(3, ranks, dtype=torch.int64, device="cpu")
    return sizes, places, *(chosen.new_empty(count, dtype=torch.uint8) for count in (arrivals, rows))


@torch.library.register_fake(sort_choices, lib=ops.library)
def _(chosen: Tensor, sizes: Tensor, rows: int, own: int, group: int) -> tuple[Tensor, ...]:
    return tuple(chosen.new_empty(shape, dtype=torch.int32) for shape in (rows, chosen.shape, own))


def _rows_like(rows: Tensor, count: int) -> Tensor:
    return rows.new_empty(count, *rows.shape[1:])


torch.library.register_fake(exchange, lambda rows, *rest: _rows_like(rows, rest[2]), lib=ops.library)
torch.library.register_fake(exchange_start, lambda *_: torch.empty(1, device="cpu"), lib=ops.library)
torch.library.register_fake(exchange_wait, lambda _, *rest: _rows_like(*rest), lib=ops.library)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, sizes, places, _, ranks, group, back = inputs
    ctx.save_for_backward(sizes, places)
    ctx.reverse = rows.shape[0], ranks, group, not back


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return exchange(gradient, *ctx.saved_tensors, *ctx.reverse), *[None] * 6


torch.library.register_autograd(exchange, _differentiate, setup_context=_remember, lib=ops.library)
