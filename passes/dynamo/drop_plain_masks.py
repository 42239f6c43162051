"""Takes away an attention mask that is provably the causal one, or that hides nothing.

transformers leaves such a mask out when it runs eagerly, but builds it while it is traced. With a mask, attention
cannot use the flash kernel, computes the hidden half too, and keeps a square of the length in each layer.

The proof writes each element of a tensor as a formula in its indices, so it holds for all sizes and allocates nothing.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import example, nodes_of

_COMPARISONS = {
    operator.eq: sympy.Eq,
    operator.ne: sympy.Ne,
    operator.le: sympy.Le,
    operator.lt: sympy.Lt,
    operator.ge: sympy.Ge,
    operator.gt: sympy.Gt,
}


class _Unknown(Exception):
    pass


def drop_plain_masks(graph: DynamoGraph) -> None:
    """y = attention(q, k, v, attn_mask=columns <= rows)    ->    y = attention(q, k, v, is_causal=True)"""
    formulas = _Formulas(module := graph.module)
    for node in module.graph.nodes:
        if _torch.graphs.is_checkpoint(node):
            _drop_inside(node, getattr(module, node.args[0].target), formulas)
        elif isinstance(mask := node.kwargs.get("attn_mask"), Node):
            _drop(node, mask, mask, formulas)
    for node in reversed(module.graph.nodes):
        if not node.users and node in formulas.known:
            module.graph.erase_node(node)
    if formulas.known:
        module.recompile()


def _drop_inside(call: Node, body: GraphModule, formulas: _Formulas) -> None:
    inputs = list(zip(body.graph.find_nodes(op="placeholder"), call.args[1:]))
    for place, (inner, outer) in reversed(list(enumerate(inputs, 1))):
        if sum(_drop(user, inner, outer, formulas) for user in list(inner.users)):
            if not inner.users:
                call.args = call.args[:place] + call.args[place + 1 :]
                body.graph.erase_node(inner)
            body.recompile()


def _drop(node: Node, mask: Node, source: Any, formulas: _Formulas) -> bool:
    """`source` is the mask in the outer graph."""
    is_attention = node.target is F.scaled_dot_product_attention and node.kwargs.get("attn_mask") is mask
    if not is_attention or len(node.args) > 3 or node.kwargs.get("is_causal", False) is not False:
        return False
    try:
        formula = formulas.of(source)
    except _Unknown:
        return False
    is_causal = formula in (sympy.Le(_index(-1), _index(-2)), sympy.Ge(_index(-2), _index(-1)))
    if not is_causal and formula is not sympy.true:
        return False
    node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": is_causal}
    return True


def _index(dimension: int) -> Any:
    """Dimensions count from the last, as in broadcasting."""
    return sympy.Symbol(f"i{-dimension}", integer=True, nonnegative=True)


class _Formulas:
    def __init__(self, module: GraphModule) -> None:
        self.module, self.known = module, dict[Node, Any]()

    @functools.cached_property
    def written(self) -> set[int]:
        tensors = (tensor for node in nodes_of(self.module) for tensor in _torch.graphs.maybe_written(node))
        return set(map(_torch.tensors.storage_id, tensors))

    def of(self, node: Any) -> Any:
        if type(node) is int:
            return sympy.Integer(node)
        if not isinstance(node, Node) or not isinstance(value := example(node), Tensor):
            raise _Unknown
        if node not in self.known:
            if value.dtype not in (torch.int64, torch.bool) or node.op not in ("call_function", "call_method"):
                raise _Unknown
            formula = self._compute(node, value)
            if _torch.tensors.storage_id(value) in self.written:
                raise _Unknown
            # So a broadcast changes no formula.
            ones = [d for d in range(-value.ndim, 0) if _torch.graphs.is_surely(value.shape[d] == 1)]
            self.known[node] = formula.xreplace({_index(d): sympy.Integer(0) for d in ones})
        return self.known[node]

    def _number(self, node: Any) -> Any:
        if not isinstance(formula := self.of(node), sympy.Expr):
            raise _Unknown
        return formula

    def _compute(self, node: Node, value: Tensor) -> Any:
        target, args, kwargs = node.target, node.args, node.kwargs
        if target is torch.arange and len(args) in (1, 2) and kwargs.keys() <= {"device", "dtype"}:
            return _index(-1) + (self._number(args[0]) if len(args) == 2 else 0)
        if target == "new_ones" and value.dtype == torch.bool:
            return sympy.true
        if target in ("expand", "to", "contiguous") and example(args[0]).dtype == value.dtype:
            return self.of(args[0])
        if target == "unsqueeze" and len(args) == 2 and type(place := args[1]) is int:
            return self._item(args[0], (*[slice(None)] * (place % value.ndim), None), value)
        if target is operator.getitem:
            return self._item(args[0], args[1] if isinstance(args[1], tuple) else args[1:], value)
        if target in (operator.add, operator.sub):
            return target(*map(self._number, args))  # type: ignore[operator]
        if target in _COMPARISONS:
            return _within(_COMPARISONS[target](*map(self._number, args)), value.shape)  # type: ignore[index]
        if target is operator.and_ and value.dtype == torch.bool:
            return sympy.And(*map(self.of, args))
        if target == "cumsum" and self.of(args[0]) in (sympy.false, sympy.Integer(0)):
            return sympy.Integer(0)
        if target is torch.diff and len(args) == 1 and kwargs.keys() == {"prepend", "dim"} and kwargs["dim"] == -1:
            row, last = self._number(args[0]), _index(-1)
            step = row.subs(last, last + 1) - row
            is_one = _torch.graphs.is_surely(example(kwargs["prepend"]).shape[-1] == 1)
            if is_one and step.is_Integer and row.subs(last, 0) - self._number(kwargs["prepend"]) == step:
                return step
        raise _Unknown

    def _item(self, source: Any, key: tuple[Any, ...], value: Tensor) -> Any:
        formula, count = self.of(source), example(source).ndim
        if len(key) == count and all(getattr(example(part), "dtype", None) == torch.int64 for part in key):
            places = list(map(self._number, key))
        else:
            places = []
            for dimension, part in enumerate(key, -value.ndim):
                if part is not None and not (isinstance(part, slice) and part.step is None):
                    raise _Unknown
                places += [] if part is None else [_index(dimension) + self._number(part.start or 0)]
            places += map(_index, range(len(places) - count, 0))
        # A negative one counts from the end.
        if not all(place.is_nonnegative for place in places):
            raise _Unknown
        return formula.xreplace({_index(d): place for d, place in enumerate(places, -count)})


def _within(comparison: Any, shape: torch.Size) -> Any:
    """A sliding window hides nothing if it is no shorter than the sequence."""
    if not isinstance(comparison, sympy.Gt):
        return comparison
    window = comparison.lhs - comparison.rhs - _index(-1) + _index(-2)
    return sympy.true if window.is_Integer and _torch.graphs.is_surely(shape[-2] <= int(window)) else comparison
