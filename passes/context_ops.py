"""The operators with which the ranks of a context group share a sequence. The runtime gives the kernels.

Each of the `ranks` holds a run of ceil(tokens / ranks) places. Those past the end, or outside a slice, repeat a real
token, so that they compute something finite, and they reach no result. `group` tells the runtime which ranks are meant.

Every derivative here is the plain adjoint. All ranks compute the same loss, so a rank's tokens get `ranks` times their
gradient, and the mean over all ranks that each weight's reduce takes is the gradient of one process.
`dynamo/whole_gradients.py` keeps that from any code that could tell.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops
from yafsdp_compile.passes.ops import composite, define, library
from yafsdp_compile.passes.strides import in_order, order_of

_GROUP = "int ranks, int group"
# `span` is `Tokens.span`.
_PART = f"Tensor x, int dim, SymInt[] span, {_GROUP}"

# The first dimension counts ranks, except in the result of a reduce and the operand of a gather. For the planner, an
# exchange says how many bytes it has for each token.
all_to_all, all_gather, reduce_scatter = EXCHANGES = tuple(
    define(f"{name}(Tensor x, {_GROUP}, int token_bytes) -> Tensor")
    for name in ("all_to_all", "all_gather", "reduce_scatter")
)
# Adds `len(places)` for each earlier rank. So no graph holds a rank's number, and all share Inductor's cache.
own_places = define("own_places(Tensor places, int group) -> Tensor")
# Cuts a dimension, or fills it with zeros or with `repeats` of its last element, whose gradient must be zero.
resize = define("resize(Tensor x, int dim, SymInt size, bool repeats) -> Tensor")

torch.library.register_fake(all_to_all, lambda x, *_: x.new_empty(x.shape), lib=library)
torch.library.register_fake(all_gather, lambda x, ranks, *_: x.new_empty(ranks, *x.shape), lib=library)
torch.library.register_fake(reduce_scatter, lambda x, *_: x.new_empty(x.shape[1:]), lib=library)
torch.library.register_fake(own_places, lambda places, _: torch.empty_like(places), lib=library)


@torch.library.register_fake(resize, lib=library)
def _(x: Tensor, dim: int, size: int, repeats: bool) -> Tensor:
    return x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :])


def _register_adjoint(operator: Any, adjoint: Any, settings: Any = lambda x, *rest: rest) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.settings = settings(*inputs)

    def differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return adjoint(gradient.contiguous(), *ctx.settings), None, None, None

    torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=library)


_register_adjoint(all_to_all, all_to_all)
_register_adjoint(all_gather, reduce_scatter)
_register_adjoint(resize, resize, lambda x, dim, *_: (dim, x.shape[dim], False))


def _resized(x: Tensor, dim: int, size: int) -> Tensor:
    """torch's own slices and pads would compile again when the tokens begin or cease to divide."""
    return x if _torch.graphs.is_surely(x.shape[dim] == size) else resize(x, dim, size, True)


def _places(span: Sequence[int], ranks: int, group: int, device: torch.device) -> Tensor:
    """Where this rank's tokens lie in the whole tensor. Some may be outside it."""
    *_, start, _, total = span
    return own_places(torch.arange((total + ranks - 1) // ranks, device=device), group) - start


@composite(f"({_PART}) -> Tensor")
def own_tokens(x: Tensor, dim: int, span: Sequence[int], ranks: int, group: int) -> Tensor:
    """This rank's part of a tensor that all hold."""
    outer, inner, _, length, _ = span
    places = _places(span, ranks, group, x.device).clamp(0, length - 1)
    part = x.unflatten(dim, (outer, length, inner)).index_select(dim + 1, places).flatten(dim, dim + 2)
    return in_order(part, order_of(x))


@composite(f"({_PART}, Scalar fill) -> Tensor")
def only_real(x: Tensor, dim: int, span: Sequence[int], ranks: int, group: int, fill: Any) -> Tensor:
    """A part with `fill` in the places that are not in the whole tensor."""
    outer, inner, _, length, _ = span
    places = _places(span, ranks, group, x.device)
    is_outside = ((places < 0) | (places >= length))[:, None].expand(outer, -1, inner)
    return x.masked_fill(is_outside.reshape(x.shape[dim], *[1] * (x.ndim - dim - 1)), fill)


@composite(f"({_PART}, bool at_end) -> Tensor")
def repeat_edge(x: Tensor, dim: int, span: Sequence[int], ranks: int, group: int, at_end: bool) -> Tensor:
    """A part in which the places before a slice repeat its first token, or those after it its last.

    The tokens that it has dropped could have an infinite slope later on, and their gradient of zero would become NaN.
    """
    *_, start, length, _ = span
    own, places = x.shape[dim], _places(span, ranks, group, x.device)
    edge = places.new_full((1,), start + length - 1 if at_end else start)
    token = all_gather(x.detach().index_select(dim, edge % own).contiguous(), ranks, group, 0)
    is_outside = (places >= length if at_end else places < 0).view(own, *[1] * (x.ndim - dim - 1))
    return in_order(torch.where(is_outside, token.index_select(0, edge // own)[0], x), order_of(x))


@composite(f"({_PART}) -> Tensor")
def all_tokens(x: Tensor, dim: int, span: Sequence[int], ranks: int, group: int) -> Tensor:
    """The whole tensor, from each rank's part."""
    return in_order(_assembled(all_gather(x.contiguous(), ranks, group, 0), dim, span, ranks), order_of(x))


def _assembled(parts: Tensor, dim: int, span: Sequence[int], ranks: int) -> Tensor:
    outer, inner, start, length, total = span
    parts = parts.unflatten(dim + 1, (outer, (total + ranks - 1) // ranks, inner))
    whole = _resized(parts.movedim(0, dim + 1).flatten(dim + 1, dim + 2), dim + 1, start + length)
    return whole.narrow(dim + 1, start, length).flatten(dim, dim + 2)


@composite(f"({_PART}, int new_dim, SymInt[] new_span) -> Tensor")
def recut(x: Tensor, dim: int, span: Sequence[int], ranks: int, group: int, new_dim: int, new_span: Any) -> Tensor:
    """This rank's part along another dimension, such as the heads'. The new span is no slice."""
    outer, inner, _, length, _ = new_span
    own, at = (length + ranks - 1) // ranks, new_dim + 1
    parts = _resized(x.unflatten(new_dim, (outer, length, inner)), at, ranks * own).unflatten(at, (ranks, own))
    parts = all_to_all(parts.movedim(at, 0).flatten(at, at + 2).contiguous(), ranks, group, 0)
    return in_order(_assembled(parts, dim, span, ranks), order_of(x))


@composite(f"(Tensor earlier, {_PART}) -> Tensor")
def join_slices(earlier: Tensor, x: Tensor, dim: int, span: Sequence[int], ranks: int, group: int) -> Tensor:
    """The part of two slices that follow each other. The `span` is the second's."""
    is_earlier = _places(span, ranks, group, x.device) < 0
    return torch.where(is_earlier.view(x.shape[dim], *[1] * (x.ndim - dim - 1)), earlier, x)


@composite("(Tensor x, Tensor weight, Tensor? bias, int dilation, int groups, int ranks=1, int group=0) -> Tensor")
def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, groups: int, ranks: int = 1, group: int = 0
) -> Tensor:
    """A convolution over each token and those before it. With `ranks`, `x` is a part, and they share their last few."""
    reach = (int(weight.shape[2]) - 1) * dilation
    before = x.new_zeros(*x.shape[:2], reach)
    if ranks > 1:
        count = reach if x.shape[2] >= reach else x.shape[2]
        ends = all_gather(x.narrow(2, x.shape[2] - count, count).contiguous(), ranks, group, 0)
        first = own_places(torch.arange(1, device=x.device), group) * count
        ends = torch.cat([before, ends.movedim(0, 2).flatten(2)], 2)
        # Its derivative adds atomically, which not every card can do in 16 bits.
        ends = ends.to(torch.promote_types(x.dtype, torch.float32))
        before = ends.index_select(2, first + torch.arange(reach, device=x.device)).to(x.dtype)
    return F.conv1d(torch.cat([before, x], 2), weight, bias, dilation=dilation, groups=groups)


@composite(f"(Tensor x, {_GROUP}) -> Tensor")
def sum_over_ranks(x: Tensor, ranks: int, group: int) -> Tensor:
    """Each adds in the same order, so all get the same bits."""
    return all_gather(x.contiguous(), ranks, group, 0).sum(0, dtype=x.dtype)


@composite(f"(Tensor x, {_GROUP}, Device device) -> Tensor")
def first_ranks(x: Tensor, ranks: int, group: int, device: torch.device) -> Tensor:
    """The first rank's tensor. It goes through `device` in parts, so that nobody holds one from each rank."""
    part = all_to_all(_in_parts(x.to(device), ranks), ranks, group, 0)[0]
    whole = resize(all_gather(part, ranks, group, 0).flatten(), 0, x.numel(), False)
    return in_order(whole.view(x.shape).to(x.device), order_of(x)).clone()


# A copy of a tensor that all hold. Its gradient becomes that of one process, on each rank.
shared = define(f"shared(Tensor x, {_GROUP}, int token_bytes) -> Tensor")
torch.library.register_fake(shared, lambda x, *_: torch.empty_like(x), lib=library)
_register_adjoint(
    shared,
    lambda x, *rest: (
        all_gather(reduce_scatter(_in_parts(x / rest[0], rest[0]), *rest), *rest).flatten()[: x.numel()].view(x.shape)
    ),
)


def _in_parts(x: Tensor, ranks: int) -> Tensor:
    size = (x.numel() + ranks - 1) // ranks
    return resize(x.flatten(), 0, size * ranks, False).view(ranks, size)


@composite(
    "(Tensor query, Tensor key, Tensor value, Tensor? ranges, Tensor? keep, Tensor? mask, float dropout, "
    f"bool is_causal, float? scale, ScalarType dtype, SymInt queries, SymInt keys, {_GROUP}, "
    f"{attention_ops.EXTRAS}) -> Tensor"
)
def attend_across(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    """Attention over all `queries` and `keys`, of which the operands are this rank's. The mask is whole.

    Ranks exchange tokens for heads, as in DeepSpeed's Ulysses. If they cannot all have heads of their own, those that
    have the same heads each take a part of every rank's queries, so that a causal mask leaves them equal work.
    """
    ranges, keep, mask, dropout, is_causal, scale, dtype, queries, keys, ranks, group, *extras = rest
    heads, key_heads, own = int(query.shape[1]), int(key.shape[1]), query.shape[2]
    parts = ranks // (head_groups := math.gcd(ranks, heads))
    each, run = heads // head_groups, (own + parts - 1) // parts

    def exchange(x: Tensor) -> Tensor:
        """Of the shape [ranks, rows, tokens, heads, width]."""
        return all_to_all(x.contiguous(), ranks, group, ranks * int(x.shape[3]) * int(x.shape[4]) * x.itemsize)

    def for_all_tokens(x: Tensor) -> Tensor:
        x = x.to(dtype).transpose(1, 2).unsqueeze(3)
        x = x.expand(-1, -1, -1, heads // key_heads // math.gcd(heads // key_heads, each), -1).flatten(2, 3)
        x = (
            x.unflatten(2, (head_groups, x.shape[2] // head_groups))
            .movedim(2, 0)
            .expand(parts, *[-1] * 5)
            .flatten(0, 1)
        )
        return _resized(exchange(x).movedim(0, 1).flatten(1, 2), 1, keys).transpose(1, 2)

    x = (
        _resized(query.to(dtype).transpose(1, 2), 1, parts * run)
        .unflatten(2, (head_groups, each))
        .unflatten(1, (parts, run))
    )
    x = exchange(x.permute(1, 3, 0, 2, 4, 5).flatten(0, 1)).movedim(0, 1).flatten(1, 2)
    query, key, value = (
        (x if parts > 1 else _resized(x, 1, queries)).transpose(1, 2),
        *map(for_all_tokens, (key, value)),
    )

    mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
    if mask is not None and mask.shape[1] != 1:
        mask = mask.index_select(1, own_places(torch.arange(each, device=mask.device), group) % heads)
    extras, scores = extras[:5], extras[5:]
    if scores and (sinks := scores[0]) is not None:
        scores[0] = sinks.index_select(0, own_places(torch.arange(each, device=sinks.device), group) % heads)
    if parts > 1:
        part = own_places(torch.arange(1, device=query.device), group) // head_groups
        within = (part * run + torch.arange(run, device=query.device)).clamp(max=own - 1)
        places = (torch.arange(ranks, device=query.device)[:, None] * own + within).flatten().clamp(max=queries - 1)
        if mask is not None and mask.shape[2] != 1:
            mask = mask.index_select(2, places)
        if is_causal and (dropout or attention_ops.why_unsupported(query, value, dtype)):
            mask = torch.arange(keys, device=query.device) <= places[:, None]
        elif is_causal:
            ranges = attention_ops.key_ranges(query, queries, keys, None, 0, None)
        ranges, is_causal = None if ranges is None else ranges.index_select(2, places), False
        # These hold for all queries, and not for a part of them.
        extras = [None, None, None, [], ""]

    if ranges is not None:
        x = attention_ops.attend(query, key, value, ranges, keep, scale, dtype, *extras, *scores)
    else:
        if mask is not None and key.shape[1] != each:
            # The kernels that take a mask take no grouped heads.
            key, value = (one.repeat_interleave(each // one.shape[1], 1) for one in (key, value))
        grouped = bool(key.shape[1] != each)
        x = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=grouped)

    x = exchange(_resized(x.transpose(1, 2), 1, ranks * run).unflatten(1, (ranks, run)).movedim(1, 0))
    x = x.unflatten(0, (parts, head_groups)).permute(2, 0, 3, 1, 4, 5).flatten(3, 4).flatten(1, 2)
    return _resized(x, 1, own).contiguous().transpose(1, 2)
