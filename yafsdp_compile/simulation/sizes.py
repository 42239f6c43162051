"""The bytes and FLOPs of FX nodes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils.flop_counter import flop_registry

from yafsdp_compile.passes import ops

# For a size that depends on the data and has no upper bound.
_UNKNOWN_SIZE = 1024


def at_hint(size: Any) -> int:
    """Evaluates a dynamic size's sympy expression at the traced batch. Unlike `int`, it adds no guard."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        return int(size.node.hint)
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper < 2**40 else _UNKNOWN_SIZE


def shape_of(tensor: Tensor) -> torch.Size:
    return torch.Size(map(at_hint, tensor.shape))


def tensors_of(node: Node) -> list[Tensor]:
    value = node.meta.get("val")
    return [item for item in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(item, Tensor)]


def nbytes(node: Node) -> int:
    """The bytes of the node's results. Elements that an `expand` repeats count once."""
    total = 0
    for tensor in tensors_of(node):
        strides = tensor.stride() if tensor.layout == torch.strided else (1,) * tensor.ndim
        sizes = (size if at_hint(stride) else min(size, 1) for size, stride in zip(shape_of(tensor), strides))
        total += math.prod(sizes) * tensor.dtype.itemsize
    return total


def is_attention(node: Node) -> bool:
    return getattr(node.target, "__name__", "").startswith("_scaled_dot_product")


def flops(node: Node) -> float:
    """The multiplies and adds of a matrix product, a convolution or attention. Other nodes have none."""
    packet = getattr(node.target, "overloadpacket", None)
    is_grouped = getattr(packet, "__name__", "") == "_grouped_mm"
    if not (packet in flop_registry or node.target is ops.write_matmul or is_attention(node) or is_grouped):
        return 0
    values = map_arg((node.args, node.kwargs, node), lambda arg: arg.meta.get("val"))
    concrete: Any = map_aggregate(values, _concrete)
    args, kwargs, result = concrete
    if node.target is ops.write_matmul:
        return flop_registry[torch.ops.aten.mm](*args[3:5])
    if is_attention(node):
        return _attention_flops(node, args, kwargs)
    if is_grouped:
        # Each row or column meets one expert, however they are routed.
        left, right = args[:2]
        return 2 * (left.numel() if right.ndim == 3 else left.shape[-2:].numel()) * right.shape[-1]
    return flop_registry[packet](*args, **kwargs, out_val=result)


def _concrete(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(shape_of(value), dtype=value.dtype, device="meta")
    return at_hint(value) if isinstance(value, torch.SymInt) else value


def _attention_flops(node: Node, args: Any, kwargs: Any) -> float:
    """torch's registry lacks the CPU kernel, and charges for the half that a causal mask skips."""
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    given = {**dict(zip(names, args)), **kwargs}
    query, key, value = given["query"], given["key"], given["value"]
    scores = math.prod(query.shape[:-1]) * key.shape[-2] * (0.5 if given.get("is_causal") else 1)
    # Backward computes the scores again, and then two products for each one in forward.
    with_keys, with_values = (3, 2) if "backward" in str(node.target) else (1, 1)
    return 2 * scores * (with_keys * query.shape[-1] + with_values * value.shape[-1])
