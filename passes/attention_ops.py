"""The operators of attention that takes the boundaries of its mask, and never the mask. The runtime gives the kernels.

Query q of row b sees key k if `ranges[0, b, q] <= k <= ranges[1, b, q]` and `keep[b, k]`. Either may have one row for
all. A query that sees no key gives zeros, as in `scaled_dot_product_attention`.

The same may also be said in sequences, as variable-length flash attention takes them. The rows then lie end to end,
each with the tokens that it keeps first. Sequence i has the queries from `edges[0, i]` to `edges[0, i + 1]`, and its
keys are likewise in `edges[1]`. The `extent` is on the host: the number of sequences, and a bound on their length. The
`window` is how many keys a query sees before and after its own place, or -1 for all. `kernel` names the user's own.

With ranges, a score may become `cap * tanh(score / cap)`, and each head's softmax may have one more term, the
exponential of its entry in `sinks`. If the call `is_flat`, all scores count as zero, but keep their derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile.passes.loss_ops import wide
from yafsdp_compile.passes.ops import composite, define, library

# What `attend` may be told besides.
_SCORES = "Tensor? sinks=None, float cap=0., bool is_flat=False"
EXTRAS = f"Tensor? cache=None, Tensor? edges=None, Tensor? extent=None, int[] window=[], str kernel='', {_SCORES}"
EXTRA_NAMES = "cache", "edges", "extent", "window", "kernel", "sinks", "cap", "is_flat"
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? ranges, Tensor? keep, Tensor? cache, Tensor? edges, "
    "Tensor? extent, int[] window, str kernel, float scale"
)
# Flex attention takes no narrower heads.
_NARROWEST = 16

# These two take heads after tokens. The other results are for backward alone: the logarithm of each softmax's
# denominator, and a tensor on the host that stands for whatever else the kernel has kept.
attention = define(f"attention({_OPERANDS}, {_SCORES}) -> (Tensor, Tensor, Tensor)")
attention_backward = define(
    f"attention_backward({_OPERANDS}, Tensor result, Tensor norms, Tensor tape, Tensor upstream, {_SCORES}) -> "
    f"(Tensor, Tensor, Tensor, Tensor)"
)
# A handle on the host, under which a kernel keeps what it derives from these for all the layers that share them.
new_cache = define("new_cache(Tensor ranges, Tensor? keep) -> Tensor")
# These two give edges and an extent. The first finds the sequences that transformers would give flash attention: what
# `keep` leaves of each row if it hides anything, else those `given`, else those that `positions` show, else the rows.
find_sequences = define(
    "find_sequences(Device device, SymInt rows, SymInt length, Tensor? keep, Tensor? positions, Tensor[] given, "
    "SymInt longest) -> (Tensor, Tensor)"
)
# The runs of equal numbers in each row. More than `count` of them, or one over `longest`, is the user's error.
find_documents = define("find_documents(Tensor documents, SymInt count, SymInt longest) -> (Tensor, Tensor)")


class AttentionOperands(NamedTuple):
    """What `attention` takes, and `attention_backward` first. It has `ranges`, or else `edges` and what follows."""

    query: Tensor
    key: Tensor
    value: Tensor
    ranges: Any = None
    keep: Tensor | None = None
    cache: Tensor | None = None
    edges: Tensor | None = None
    extent: Any = None
    window: Sequence[int] = ()
    kernel: str = ""
    scale: float = 1.0
    sinks: Tensor | None = None
    cap: float = 0.0
    is_flat: bool = False

    @property
    def trained(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value


def why_unsupported(query: Tensor, value: Tensor, dtype: torch.dtype) -> str:
    """Nothing, if there is a kernel."""
    if query.device.type not in ("cpu", "cuda"):
        return f"there is no such kernel for {query.device.type}"
    if any(size == 0 for size in (*query.shape, *value.shape)):
        return "it is empty"
    if query.is_cuda and dtype == torch.float64:
        return "flex attention takes float32 or less"
    if query.is_cuda and torch.cuda.get_device_capability(query.device)[0] < 8:
        return "flex attention is used only from the Ampere GPUs on"
    return ""


def has_flash_kernel(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Whether torch's `varlen_attn` takes them, forward and backward, on every GPU that is not unsupported."""
    width = int(query.shape[-1])
    fits = width == int(value.shape[-1]) and width % 8 == 0 and (width <= 192 or width == 256)
    return (
        query.is_cuda and fits and dtype in (torch.float16, torch.bfloat16) and torch.backends.cuda.flash_sdp_enabled()
    )


def edges_shape(rows: int, length: int, given: Sequence[Tensor] = ()) -> tuple[int, int]:
    """There is room for any sequences. The last edge is repeated to fill it."""
    return 2, rows * (length + 1) + (given[0].shape[0] if given else 1)


@composite("(Tensor mask, SymInt count, SymInt longest) -> Tensor")
def bound_documents(mask: Tensor, count: int, longest: int) -> Tensor:
    """It computes nothing. It tells `replace_masks` what the batch says of the documents in this mask."""
    return mask.new_empty(0)


@composite("(Tensor like, SymInt queries, SymInt keys, int? before, int? after, Tensor? documents) -> Tensor")
def key_ranges(
    like: Tensor, queries: int, keys: int, before: int | None, after: int | None, documents: Tensor | None
) -> Tensor:
    """Each query sees so many keys `before` and `after` its own place, in its document. Those must not decrease."""
    places = torch.arange(queries, device=like.device)[None]
    first = (places - (queries if before is None else before)).clamp(min=0)
    last = (places + (keys if after is None else after)).clamp(max=keys - 1)
    if documents is not None:
        documents = documents.contiguous()
        first = torch.maximum(first, torch.searchsorted(documents, documents))
        last = torch.minimum(last, torch.searchsorted(documents, documents, right=True) - 1)
    return torch.stack([first, last]).int()


@composite("(Tensor ranges, Tensor? keep, SymInt keys) -> Tensor")
def blind_ranges(ranges: Tensor, keep: Tensor | None, keys: int) -> Tensor:
    """All keys for each query that sees none, and none for the others."""
    kept = torch.ones(1, keys, dtype=torch.bool, device=ranges.device) if keep is None else keep
    rows = torch.sym_max(ranges.shape[1], kept.shape[0])
    before, (first, last) = F.pad(kept.cumsum(1), (1, 0)).expand(rows, -1), ranges.long().expand(-1, rows, -1)
    sees = before.gather(1, (last + 1).clamp(0, keys)) > before.gather(1, first.clamp(0, keys))
    return torch.stack([torch.where(sees, keys, 0), torch.where(sees, -1, keys - 1)]).int()


@composite("(Tensor edges, SymInt rows, SymInt length, Tensor? keep, int[] window) -> Tensor")
def sequence_ranges(edges: Tensor, rows: int, length: int, keep: Tensor | None, window: Sequence[int]) -> Tensor:
    """The ranges of sequences that each lie within a row."""
    starts = torch.arange(rows, device=edges.device)[:, None] * length
    order = torch.arange(length, device=edges.device).expand(rows, -1) if keep is None else _kept_first(keep)
    places, (of_queries, of_keys) = starts + _inverse(order), edges.long()
    ends = torch.searchsorted(of_queries, places, right=True).clamp(1, edges.shape[1] - 1)
    first, last = of_keys[ends - 1], of_keys[ends] - 1
    # A sequence's last query is at the place of its last key.
    own, (before, after) = places + of_keys[ends] - of_queries[ends], window
    first = first if before < 0 else torch.maximum(first, own - before)
    last = last if after < 0 else torch.minimum(last, own + after)
    sees = (first <= last) & (places < of_queries[-1]) & (True if keep is None else keep)
    first, last = (order.gather(1, (one - starts).clamp(0, length - 1)) for one in (first, last))
    return torch.stack([first, torch.where(sees, last, -1)]).int()


@composite(
    f"(Tensor query, Tensor key, Tensor value, Tensor ranges, Tensor? keep, float? scale, ScalarType dtype, "
    f"{EXTRAS}) -> Tensor"
)
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    keep: Tensor | None,
    scale: Any,
    dtype: torch.dtype,
    cache: Tensor | None = None,
    edges: Tensor | None = None,
    extent: Tensor | None = None,
    window: Sequence[int] = (),
    kernel: str = "",
    *scores: Any,
) -> Tensor:
    """It takes heads before tokens, as `scaled_dot_product_attention` does, and grouped ones too."""
    operands = [one.to(dtype).transpose(1, 2) for one in (query, key, value)]
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale

    def run(**boundaries: Any) -> Tensor:
        query, key, value = map(Tensor.contiguous, operands)
        return attention(*AttentionOperands(query, key, value, scale=scale, **boundaries)[:-3], *scores)[0]

    if edges is None or not query.is_cuda:
        if is_narrow := query.is_cuda and any(one.shape[-1] < _NARROWEST for one in operands):
            operands = [F.pad(one, (0, max(_NARROWEST - int(one.shape[-1]), 0))) for one in operands]
        result = run(ranges=ranges, keep=keep, cache=cache)
        return (result[..., : value.shape[-1]].contiguous() if is_narrow else result).transpose(1, 2)
    if keep is not None:
        order = _kept_first(keep)
        operands = [_Reordered.apply(one, order) for one in operands]
    result = run(edges=edges, extent=extent, window=window, kernel=kernel)
    if keep is not None:
        result = torch.where(keep[..., None, None], _Reordered.apply(result, _inverse(order)), 0)
    return result.transpose(1, 2)


def _kept_first(keep: Tensor) -> Tensor:
    """For each place of a row, the token that goes there."""
    kept = keep.cumsum(1)
    hidden = kept[:, -1:] + torch.arange(keep.shape[1], device=keep.device) - kept
    return _inverse(torch.where(keep, kept - 1, hidden))


def _inverse(order: Tensor) -> Tensor:
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return order.new_zeros(order.shape).scatter(1, order, places)


class _Reordered(torch.autograd.Function):
    """Its derivative is a gather too, where that of any other gather adds up atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return x.gather(1, order[..., None, None].expand_as(x))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream.gather(1, _inverse(*ctx.saved_tensors)[..., None, None].expand_as(upstream)), None


def _edges_and_extent(device: torch.device, *sizes: Any) -> tuple[Tensor, Tensor]:
    edges = torch.empty(edges_shape(*sizes), dtype=torch.int32, device=device)
    return edges, torch.empty(2, dtype=torch.int64, device="cpu")


@torch.library.register_fake(find_sequences, lib=library)
def _(device: torch.device, rows: int, length: int, keep: Any, positions: Any, given: Any, longest: int) -> Any:
    return _edges_and_extent(device, rows, length, given)


@torch.library.register_fake(find_documents, lib=library)
def _(documents: Tensor, count: int, longest: int) -> Any:
    return _edges_and_extent(documents.device, *documents.shape)


@torch.library.register_fake(attention, lib=library)
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, _ = query.shape
    norms = query.new_empty(batch, heads, tokens, dtype=wide(query.dtype))
    return query.new_empty(batch, tokens, heads, value.shape[-1]), norms, new_handle()


def new_handle() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


torch.library.register_fake(new_cache, lambda *_: new_handle(), lib=library)


@torch.library.register_fake(attention_backward, lib=library)
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sinks = [*rest[12:], None][0]
    return tuple(query.new_empty(0) if one is None else one.new_empty(one.shape) for one in (query, key, value, sinks))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.window, ctx.kernel, ctx.scale, sinks, ctx.cap, ctx.is_flat = inputs
    ctx.save_for_backward(*tensors, sinks, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    *tensors, sinks, result, norms, tape = ctx.saved_tensors
    operands, scores = (*tensors, ctx.window, ctx.kernel, ctx.scale), (sinks, ctx.cap, ctx.is_flat)
    if upstream is None:
        return (None,) * len((*operands, *scores))
    *gradients, of_sinks = attention_backward(*operands, result, norms, tape, upstream.contiguous(), *scores)
    return *gradients, *[None] * (len(operands) - len(gradients)), None if sinks is None else of_sinks, None, None


torch.library.register_autograd(attention, _differentiate, setup_context=_remember, lib=library)
