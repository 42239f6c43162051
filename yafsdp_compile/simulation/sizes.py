"""The bytes and FLOPs of FX nodes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils.flop_counter import flop_registry

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops, context_ops, expert_ops, loss_ops, ops
from yafsdp_compile.passes.graphs import Graphs

# For a size that depends on the data and has no upper bound.
_UNKNOWN_SIZE = 1024
OUR_ATTENTION = attention_ops.attention, attention_ops.attention_backward
# Where their two factors are among their arguments.
_OUR_PRODUCTS: dict[Any, slice] = {ops.write_matmul: slice(3, 5), loss_ops.add_product: slice(1, 3)}
_ceilings: dict[Any, int] = {}
_actual: dict[Any, int] = {}


def at_hint(size: Any) -> int:
    """Evaluates a dynamic size's sympy expression at the traced batch. Unlike `int`, it adds no guard."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if _actual and size.node.expr.free_symbols <= _actual.keys():
        return int(size.node.expr.xreplace(_actual))
    if size.node.hint is not None:
        return int(size.node.hint)
    if (guess := _routed(size, expert_ops.EXPECTED_SIZES, at_hint)) is not None:
        return guess
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper  # type: ignore[union-attr]
    return int(upper) if upper < 2**40 else _UNKNOWN_SIZE


def _routed(size: Any, table: str, value: Callable[[Any], int]) -> int | None:
    """A size that follows from a routing, by one of the shape environment's tables."""
    known = getattr(size.node.shape_env, table, {})
    given = {key: value(one) for key, one in known.items() if key in size.node.expr.free_symbols}
    return int(guess) if given and (guess := size.node.expr.subs(given)).is_number else None


def at_most(symbols: Sequence[torch.SymInt], ceilings: Sequence[int]) -> Any:
    """In this context, bytes are counted for these values of the symbols."""
    return mock.patch.dict(_ceilings, zip((symbol.node.expr for symbol in symbols), ceilings))


def at_values(values: Mapping[Any, int]) -> Any:
    """In this context, these sympy symbols have other values than in the traced batch."""
    return mock.patch.dict(_actual, values)


def at_ceiling(size: Any) -> int:
    """Memory is planned for these sizes, and time for those `at_hint`."""
    if isinstance(size, torch.SymInt) and (room := _routed(size, expert_ops.PLANNED_SIZES, at_ceiling)) is not None:
        return room
    if _ceilings and isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= _ceilings.keys():
        return max(int(size.node.expr.subs(_ceilings)), at_hint(size))
    return at_hint(size)


def shape_of(tensor: Tensor) -> torch.Size:
    return torch.Size(map(at_hint, tensor.shape))


def tensors_of(node: Node) -> list[Tensor]:
    # Some versions of torch give no value to a call that keeps a seed, but only to the items of its result.
    if (value := node.meta.get("val")) is None:
        return [one for user in node.users if user.target is operator.getitem for one in tensors_of(user)]
    return [item for item in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(item, Tensor)]


def nbytes(node: Node) -> int:
    """The bytes of the node's results."""
    return sum(map(tensor_bytes, tensors_of(node)))


def filled_bytes(node: Node) -> int:
    """Without the room that an even routing leaves empty."""
    is_routed = _torch.graphs.depends_on_data
    return sum(tensor_bytes(one, at_hint if is_routed(one) else at_ceiling) for one in tensors_of(node))


def exchanged_bytes(node: Node) -> int:
    """Of all ranks' parts, as a collective is priced."""
    if node.target in expert_ops.MOVES:
        rows, count = node.all_input_nodes[0].meta["val"], map_arg(node.args[3], lambda one: one.meta["val"])
        return max(at_hint(rows.shape[0]), at_hint(count)) * shape_of(rows)[1:].numel() * rows.itemsize
    return nbytes(node if node.target is context_ops.all_gather else node.all_input_nodes[0])


def tensor_bytes(tensor: Tensor, value: Callable[[Any], int] = at_ceiling) -> int:
    """Elements that an `expand` repeats count once."""
    strides = tensor.stride() if tensor.layout == torch.strided else (1,) * tensor.ndim
    sizes = (size if at_hint(stride) else min(size, 1) for size, stride in zip(map(value, tensor.shape), strides))
    return math.prod(sizes) * tensor.dtype.itemsize


def repeated_operators(graphs: Graphs) -> tuple[str, ...]:
    """The matrix products, convolutions and attention that backward computes again."""
    nodes = graphs.backward.graph.nodes if graphs.backward else ()
    again = (node for node in nodes if node.meta.get("partitioner_tag") == "is_forward" and flops(node))
    return tuple("attention" if is_attention(node) else node.target.__name__.partition(".")[0] for node in again)


def chunked_costs(node: Node) -> tuple[float, int, int]:
    """For an operator of a chunked loss: its FLOPs, the bytes that it moves, and those that it needs meanwhile."""
    hidden, weight = (arg.meta["val"] for arg in node.all_input_nodes[:2])
    rows, (classes, width) = at_ceiling(hidden.shape[0]), shape_of(weight)
    wanted: Any = (False, False) if node.target is loss_ops.row_losses else node.args[-1]
    own, wide, is_capped = hidden.itemsize, loss_ops.wide(hidden.dtype).itemsize, bool(node.args[5])
    if node.target is loss_ops.row_gradients:
        columns = min(loss_ops.chunk_columns((classes, width)), classes)
        chunk, chunks, total = rows * columns, -(-classes // columns), rows * width * wanted[0]
    else:
        count = max(min(loss_ops.chunk_rows((classes, width), node.target is loss_ops.summed_loss), rows), 1)
        chunk, chunks, total = count * classes, -(-rows // count), classes * width * wanted[1]
    is_narrow = own < wide
    # On a CPU, a narrow product is made before it is added to the total.
    needs = chunk * (wide + own * is_narrow + wide * is_capped) + total * (wide + own * hidden.is_cpu) * is_narrow
    passes = 4 if node.target is loss_ops.row_losses else 8
    moved = rows * classes * (passes + 6 * is_capped) * wide + 2 * chunks * total * wide
    return 2 * at_hint(hidden.shape[0]) * classes * width * (1 + sum(wanted[:2])), moved, needs


def _call_of(node: Node) -> tuple[Any, tuple[Any, ...]]:
    """The operator and its arguments. One that may draw, and is recomputed, lies inside a call that keeps the seed."""
    place = next((place for place, one in enumerate(node.args[:2]) if _torch.tensors.is_operator(one)), None)
    return (node.target, node.args) if place is None else (node.args[place], node.args[place + 1 :])


def is_attention(node: Node) -> bool:
    target = _call_of(node)[0]
    return target in OUR_ATTENTION or getattr(target, "__name__", "").startswith("_scaled_dot_product")


def flops(node: Node) -> float:
    """The multiplies and adds of a matrix product, a convolution or attention. Other nodes have none."""
    packet = getattr(node.target, "overloadpacket", None)
    is_grouped = getattr(packet, "__name__", "") == "_grouped_mm"
    if not (packet in flop_registry or node.target in _OUR_PRODUCTS or is_attention(node) or is_grouped):
        return 0
    target, operands = _call_of(node)
    values = map_arg((operands, node.kwargs, node), lambda arg: arg.meta.get("val"))
    concrete: Any = map_aggregate(values, _concrete)
    args, kwargs, result = concrete
    if node.target in _OUR_PRODUCTS:
        return flop_registry[torch.ops.aten.mm](*args[_OUR_PRODUCTS[node.target]])
    if is_attention(node):
        return _attention_flops(target, args, kwargs)
    if is_grouped:
        # Each row or column meets one expert, however they are routed.
        left, right = args[:2]
        return 2 * (left.numel() if right.ndim == 3 else left.shape[-2:].numel()) * right.shape[-1]
    return flop_registry[packet](*args, **kwargs, out_val=result)


def _concrete(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(shape_of(value), dtype=value.dtype, device="meta")
    return at_hint(value) if isinstance(value, torch.SymInt) else value


def _attention_flops(target: Any, args: Any, kwargs: Any) -> float:
    """torch's registry lacks the CPU kernel, and charges for the half that a causal mask skips."""
    names = [argument.name for argument in _torch.tensors.schema(target).arguments]
    given = {**dict(zip(names, args)), **kwargs}
    query, key, value = given["query"], given["key"], given["value"]
    # Boundaries are not known ahead, so a row counts as one causal document.
    keys = key.shape[1] / 2 if target in OUR_ATTENTION else key.shape[-2] / (2 if given.get("is_causal") else 1)
    scores = math.prod(query.shape[:-1]) * keys * (not given.get("is_flat"))
    # Backward computes the scores again, and then two products for each one in forward.
    with_keys, with_values = (3, 2) if "backward" in str(target) else (1, 1)
    return 2 * scores * (with_keys * query.shape[-1] + with_values * value.shape[-1])
