"""The operators that `DTensor` is known to compute on shards as they are computed on whole tensors.

Any other runs on whole tensors. tests/sharding/test_known_operators.py holds both ways to torch's own samples.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard

from yafsdp_compile import _torch

aten = torch.ops.aten


class Kind(enum.Enum):
    """The names of operators, by when they are known to be right."""

    ALWAYS = (
        "_local_scalar_dense empty_like full_like is_pinned is_same_size new_empty new_empty_strided new_full new_ones "
        "new_zeros ones_like _pin_memory record_stream zero_ zeros_like"
    )
    # If its tensors have one shape, or are scalars.
    LINEAR = "_to_copy add add_ clone copy_ div div_ mul mul_ neg neg_ sub sub_"
    # And if none of them is a sum that still has a term on each rank.
    ELEMENTWISE = "fill_ masked_fill masked_fill_"
    # If it gives a scalar.
    SUM = "sum"
    # And if all ranks hold equally much, so that none has an empty shard or a larger share of a mean.
    EVEN = "amax amin max mean min"
    NORM = "linalg_vector_norm _foreach_norm"
    # If its tensors are scalars.
    STACK = "stack"
    # These give a number for each tensor of a list, unlike other foreach operators.
    NEVER = "_foreach_max _foreach_powsum"


_KINDS = {name: kind for kind in Kind for name in kind.value.split()}
_ADDING = {aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, aten.linalg_vector_norm.default}


@functools.cache
def is_foreach(func: Any) -> bool:
    return func.__name__.startswith(("_foreach_", "_fused_", "_amp_foreach_"))


@functools.cache
def is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def plain_name(func: Any) -> str:
    """The same for its foreach form and its form in place."""
    return func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")


@functools.cache
def _kind(func: Any) -> Kind:
    if func.namespace != "aten" or func.is_view or torch.Tag.inplace_view in func.tags:
        return Kind.ALWAYS
    if (kind := _KINDS.get(func.overloadpacket.__name__)) is not None:
        return kind
    if is_foreach(func):
        return Kind.ALWAYS
    return Kind.ELEMENTWISE if torch.Tag.pointwise in func.tags and not is_random(func) else Kind.NEVER


def is_known(func: Any, args: Sequence[Any], kwargs: dict[str, Any], leaves: Sequence[Any]) -> bool:
    """`leaves` are the arguments, with lists unpacked."""
    if (kind := _kind(func)) is Kind.ALWAYS:
        return True
    tensors = [one for one in leaves if isinstance(one, Tensor)]
    if kind is Kind.LINEAR or kind is Kind.ELEMENTWISE:
        # As in an optimizer's step, which has thousands of these.
        if _torch.distributed.are_like_shards(tensors):
            return True
        return _are_aligned(func, kwargs, tensors, kind is Kind.LINEAR)
    if kind is Kind.STACK:
        return not any(one.ndim for one in tensors)
    if kind is Kind.NEVER:
        # On an accelerator DTensor gives each rank its own part of the random stream.
        fills = is_random(func) and func.overloadpacket.__name__.endswith(("_", "_like"))
        return fills and not tensors[0].is_cpu and len(tensors) == 1
    given = dict(zip((one.name for one in _torch.tensors.schema(func).arguments), args)) | kwargs
    if given.get("dim") not in (None, []) or given.get("keepdim") or "out" in given or "other" in given:
        return False
    if kind is Kind.NORM:
        return 0 < given.get("ord", 2) < math.inf or (given["ord"] == math.inf and all(map(_is_even, tensors)))
    if kind is Kind.SUM:
        # torch 2.13 adds up the ranks' terms of norms as if they were terms of sums.
        return all(type(one) is Partial for one in getattr(tensors[0], "placements", ()) if one.is_partial())
    return _is_even(tensors[0])


def is_linear_in(func: Any, operands: Sequence[Tensor]) -> bool:
    """Whether its result for the mean of such operands is the mean of its results. A step along them counts too."""
    if (name := plain_name(func)) in ("mul", "div"):
        return len(operands) == 1 or is_foreach(func)
    return not keeps_values(func) or func.is_view or name in ("_to_copy", "add", "clone", "copy", "neg", "sub")


def keeps_values(func: Any) -> bool:
    """Whether its result depends on the values of its operands."""
    name = func.overloadpacket.__name__
    return name == "_local_scalar_dense" or _KINDS.get(name) is not Kind.ALWAYS


def rounds_terms(func: Any, first: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a known reduction would round each rank's term to a narrow dtype, and not only the sum."""
    adds = func in _ADDING and kwargs.get("dtype") is None
    return adds and first.ndim > 0 and first.dtype in (torch.bfloat16, torch.float16) and not is_partial(first)


def is_partial(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements)


def _are_aligned(func: Any, kwargs: dict[str, Any], tensors: Sequence[Any], is_linear: bool) -> bool:
    first = kwargs.get("out", tensors[0])
    shapes = {one.shape for one in tensors if one.ndim}
    if len(shapes) > 1:
        return False
    sharded = [one for one in tensors if isinstance(one, DTensor)]
    if any(map(is_partial, sharded)):
        # Rounding is not linear.
        rounds = kwargs.get("rounding_mode") or not (kwargs.get("dtype") or first.dtype).is_floating_point
        if not is_linear or rounds:
            return False
        if _torch.tensors.schema(func).is_mutable and is_partial(first):
            # As `no_sync` leaves it, a gradient may be scaled, or take one that is like it.
            scales = func.overloadpacket in (aten.mul_, aten.div_) and not any(map(is_partial, tensors[1:]))
            adds = func.overloadpacket in (aten.add_, aten.sub_, aten.copy_) and len(sharded) == 2
            is_alike = adds and sharded[0].placements == sharded[1].placements
            terms = (one for one in first.placements if one.is_partial())
            is_sum = all(type(one) is Partial and one.reduce_op == "sum" for one in terms)
            return is_sum and (is_alike or (scales and not any(one.ndim for one in tensors[1:])))
    # What is written to keeps its placements, and so must not be whole where the others are cut.
    is_cut = [any(not placement.is_replicate() for placement in one.placements) for one in sharded if one.ndim]
    return not _torch.tensors.schema(func).is_mutable or not isinstance(first, DTensor) or not any(is_cut) or is_cut[0]


def _is_even(tensor: Any) -> bool:
    sizes = list(tensor.shape)
    for ranks, placement in zip(tensor.device_mesh.shape, tensor.placements):
        if type(placement) is Shard and sizes[placement.dim] % ranks == 0:
            sizes[placement.dim] //= ranks
        elif not placement.is_replicate():
            return False
    return all(sizes)
