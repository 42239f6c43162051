"""The operators that take tokens to the ranks of their experts, and back. The runtime gives their kernels.

`ranks` is how many share a layer's experts, and `group` tells the runtime which those are.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.passes import ops

# The rows of zeros that follow the tokens that a rank receives. With them no size is ever 0 or 1, so one graph
# serves every step, and a rank that gets no token still has a gradient to reduce.
SPARE_ROWS = 2
# The attribute of a shape environment that holds what its unknown sizes are expected to be.
EXPECTED_SIZES = "yafsdp_expected_sizes"

# Takes this rank's number of tokens for each expert, `total` in all. Returns, on the CPU, how many rows go to each rank
# and come from it, and for each row that comes, its expert among this rank's own.
ops.library.define("route(Tensor counts, SymInt total, int ranks, int group) -> (Tensor, Tensor)")
# Returns `count` rows. Without `sizes`, each rank is sent equally many.
ops.library.define("exchange(Tensor rows, Tensor? sizes, SymInt count, int ranks, int group, bool back) -> Tensor")
EXCHANGES = route, exchange = torch.ops.yafsdp.route.default, torch.ops.yafsdp.exchange.default


@ops.composite("(Tensor own, int ranks, int group) -> Tensor")
def all_experts(own: Tensor, ranks: int, group: int) -> Tensor:
    """A whole stack of experts, from each rank's share."""
    copies = own.repeat(ranks, *[1] * (own.ndim - 1))
    return exchange(copies, None, len(copies), ranks, group, False)


@ops.composite("(Tensor stack, Tensor left, Tensor right, float scale) -> Tensor")
def adapted(stack: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """A stack of experts with LoRA, in its own dtype. `factor_adapters` spares a grouped product this sum."""
    with torch.autocast(stack.device.type, enabled=False):
        return torch.baddbmm(stack, left, right, alpha=scale)


# A contiguous copy. Inductor would lay out one of its own as it likes, which a grouped product may refuse.
in_rows = ops.define("in_rows(Tensor factor) -> Tensor")
ops.library.impl("in_rows", lambda one: one.clone(memory_format=torch.contiguous_format), "CompositeExplicitAutograd")
torch.library.register_fake(in_rows, lambda factor: factor.new_empty(factor.shape), lib=ops.library)
torch.library.register_autograd(in_rows, lambda _, gradient: gradient, lib=ops.library)


@torch.library.register_fake(route, lib=ops.library)
def _(counts: Tensor, total: int, ranks: int, group: int) -> tuple[Tensor, Tensor]:
    count = _torch.graphs.unknown_size(counts, SPARE_ROWS)
    vars(count.node.shape_env).setdefault(EXPECTED_SIZES, {})[count.node.expr] = total
    return torch.empty(2, ranks, dtype=torch.int64, device="cpu"), counts.new_empty(count)


@torch.library.register_fake(exchange, lib=ops.library)
def _(rows: Tensor, sizes: Tensor | None, count: int, ranks: int, group: int, back: bool) -> Tensor:
    return rows.new_empty(count, *rows.shape[1:])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, sizes, _, ranks, group, back = inputs
    ctx.save_for_backward(sizes)
    ctx.reverse = rows.shape[0], ranks, group, not back


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return exchange(gradient, *ctx.saved_tensors, *ctx.reverse), None, None, None, None, None


torch.library.register_autograd(exchange, _differentiate, setup_context=_remember, lib=ops.library)
