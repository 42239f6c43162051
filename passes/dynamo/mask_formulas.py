"""Writes each element of an attention mask as a formula in its indices, and reads its boundaries from that.

So a proof holds for all sizes and allocates nothing. A tensor that depends on the batch is an unknown function.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.nodes import arguments, attention_arguments, called, example, nodes_of

_COMPARISONS = {"eq": sympy.Eq, "ne": sympy.Ne, "le": sympy.Le, "lt": sympy.Lt, "ge": sympy.Ge, "gt": sympy.Gt}


def _index(dimension: int) -> Any:
    """Dimensions count from the last, as in broadcasting."""
    return sympy.Symbol(f"i{-dimension}", integer=True, nonnegative=True)


_ROW, _QUERY, _KEY = _index(-4), _index(-2), _index(-1)


class _Unknown(Exception):
    pass


@dataclass(frozen=True)
class Boundaries:
    """A query sees so many keys `before` and `after` it, within its run of `documents`, where `keep` is not zero."""

    before: int | None = None
    after: int | None = None
    documents: Node | None = None
    keep: Node | None = None


class Formulas:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.known, self._data = editor, dict[Node, Any](), dict[Any, Node]()

    def masked_attentions(self) -> Iterator[tuple[Node, dict[str, Any], Boundaries | None]]:
        """Each call of torch's attention that has a mask, with its arguments, and with its boundaries if it has any."""
        for node in self.editor.in_their_modes():
            if isinstance(mask := (given := attention_arguments(node)).get("attn_mask"), Node):
                yield node, given, self.boundaries(mask) if given["is_causal"] is False else None

    def boundaries(self, mask: Node) -> Boundaries | None:
        """Nothing, unless the mask is surely made of these."""
        try:
            if example(mask).dtype != torch.bool:
                return None
            terms = set(sympy.And.make_args(self._of(mask))) - {sympy.true}
        except _Unknown:
            return None
        shape, found = (1, 1, 1, *example(mask).shape)[-4:], dict[str, Any]()
        for term in list(terms):
            if isinstance(term, sympy.Ne) and term.rhs == 0 and (node := self._along_keys(term.lhs, shape)):
                kind = "keep"
            elif isinstance(term, sympy.Eq) and (node := self._documents(term, shape)):
                kind = "documents"
            else:
                continue
            if found.setdefault(kind, node) is not node:
                return None
            terms.remove(term)
        steps = self._steps(found.get("documents"), shape)
        for term in terms:
            if not isinstance(term, (sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt)):
                return None
            # What the term keeps from falling below zero.
            slack = sympy.expand((term.gts - term.lts).xreplace(steps)) - int(isinstance(term, (sympy.Lt, sympy.Gt)))
            side, reach = (
                ("after", slack - _QUERY + _KEY) if slack.coeff(_KEY) < 0 else ("before", slack + _QUERY - _KEY)
            )
            if not reach.is_Integer:
                return None
            if not _torch.graphs.is_surely(shape[-1 if side == "after" else -2] <= int(reach) + 1):
                found[side] = min(int(reach), found.get(side, int(reach)))
        return Boundaries(**found)

    def counts_up(self, positions: Node) -> bool:
        """Whether each is surely one more than the one before it."""
        try:
            return (self._number(positions) - _KEY).is_Integer
        except _Unknown:
            return False

    def is_written(self, node: Node) -> bool:
        return _torch.tensors.storage_id(example(node)) in self._written

    def _along_keys(self, value: Any, shape: tuple[Any, ...]) -> Node | None:
        """The tensor of which a formula reads one element for each row and key."""
        if (node := self._data.get(value.func)) is None or value.args[-1:] != (_KEY,):
            return None
        *rows, keys = example(node).shape
        owners = [(place, size) for place, size in zip(value.args, rows) if not _torch.graphs.is_surely(size == 1)]
        by_rows = [place == _ROW and _torch.graphs.is_surely(size == shape[0]) for place, size in owners]
        return node if by_rows in ([], [True]) and _torch.graphs.is_surely(keys == shape[-1]) else None

    def _documents(self, term: Any, shape: tuple[Any, ...]) -> Node | None:
        """Only a running count of flags is sure to keep each document in one piece."""
        key, query = term.args if term.lhs.has(_KEY) else term.args[::-1]
        node = self._along_keys(key, shape)
        is_pair = _torch.graphs.is_surely(shape[-1] == shape[-2]) and key.xreplace({_KEY: _QUERY}) == query
        if node is None or not is_pair or not _runs_along_last(node, "cumsum"):
            return None
        return node if example(node.args[0]).dtype == torch.bool and example(node).dtype == torch.int64 else None

    def _steps(self, documents: Node | None, shape: tuple[Any, ...]) -> dict[Any, Any]:
        """If documents end where positions do not rise by one, a position within one is its index plus a base."""
        flags: Any = documents and arguments(documents)[0]
        if not flags or called(flags) != "ne" or flags.args[1:] != (1,) or not _is_difference(steps := flags.args[0]):
            return {}
        try:
            for node in (flags, steps):
                self._of(node)
            position = self._number(steps.args[0])
        except _Unknown:
            return {}
        if example(steps).ndim > 2:
            return {}
        key, base = position.xreplace({_index(-2): _ROW}), sympy.Dummy(integer=True)
        key = key.xreplace({_ROW: sympy.Integer(0)}) if _torch.graphs.is_surely(shape[0] == 1) else key
        return {key: base + _KEY, key.xreplace({_KEY: _QUERY}): base + _QUERY} if key.has(_KEY) else {}

    @functools.cached_property
    def _written(self) -> set[int]:
        tensors = (tensor for node in nodes_of(self.editor.module) for tensor in _torch.graphs.maybe_written(node))
        return set(map(_torch.tensors.storage_id, tensors))

    def _of(self, node: Any) -> Any:
        if type(node) is int:
            return sympy.Integer(node)
        if not isinstance(node, Node) or not isinstance(value := example(node), Tensor):
            raise _Unknown
        if (node := self.editor.outermost(node)) not in self.known:
            is_plain = value.layout == torch.strided and not _torch.tensors.wraps_others(value)
            if value.dtype not in (torch.int64, torch.bool) or not is_plain or self.is_written(node):
                raise _Unknown
            try:
                formula = self._compute(node, value)
            except _Unknown:
                function = sympy.Function(f"data{len(self._data)}", integer=True)
                self._data[function], formula = node, function(*map(_index, range(-value.ndim, 0)))
                formula = sympy.Ne(formula, 0) if value.dtype == torch.bool else formula
            # So a broadcast changes no formula.
            ones = [d for d in range(-value.ndim, 0) if _torch.graphs.is_surely(value.shape[d] == 1)]
            self.known[node] = formula.xreplace({_index(d): sympy.Integer(0) for d in ones})
        return self.known[node]

    def _number(self, node: Any) -> Any:
        if not isinstance(formula := self._of(node), sympy.Expr):
            raise _Unknown
        return formula

    def _compute(self, node: Node, value: Tensor) -> Any:
        name, args, kwargs, is_flag = called(node), arguments(node), node.kwargs, value.dtype == torch.bool
        if name == "arange" and len(args) in (1, 2) and kwargs.keys() <= {"device", "dtype"}:
            return _KEY + (self._number(args[0]) if len(args) == 2 else 0)
        if name in ("new_ones", "ones") and is_flag:
            return sympy.true
        if name in ("expand", "to", "contiguous") and example(args[0]).dtype == value.dtype:
            return self._of(args[0])
        if name == "unsqueeze" and len(args) == 2 and type(place := args[1]) is int:
            return self._item(args[0], (*[slice(None)] * (place % value.ndim), None), value)
        if name == "getitem":
            return self._item(args[0], args[1] if isinstance(args[1], tuple) else args[1:], value)
        if name in ("add", "sub") and len(args) == 2 and not kwargs:
            return getattr(operator, name)(*map(self._number, args))
        if name == "abs":
            return sympy.Abs(self._number(args[0]), evaluate=False)
        if name in _COMPARISONS and len(args) == 2:
            left, right = map(self._number, args)
            if len((left - right).atoms(sympy.core.function.AppliedUndef)) == 1:
                # Such as `mask > 0`, which is itself the flags.
                raise _Unknown
            sides = [left.args[0], -left.args[0]] if isinstance(left, sympy.Abs) and name in ("le", "lt") else [left]
            return sympy.And(*(_COMPARISONS[name](side, right) for side in sides))
        if name in ("and_", "logical_and") and all(getattr(example(one), "dtype", None) == torch.bool for one in args):
            return sympy.And(*map(self._of, args))
        if name == "tril" and is_flag and type(diagonal := [*args[1:], kwargs.get("diagonal", 0)][0]) is int:
            return sympy.And(self._of(args[0]), sympy.Le(_KEY, _QUERY + diagonal))
        if name == "triu" and is_flag and type(diagonal := [*args[1:], kwargs.get("diagonal", 0)][0]) is int:
            return sympy.And(self._of(args[0]), sympy.Ge(_KEY, _QUERY + diagonal))
        if name in ("invert", "logical_not") and example(args[0]).dtype == torch.bool:
            return self._negated(self._of(args[0]))
        if name == "cumsum" and self._of(args[0]) in (sympy.false, sympy.Integer(0)):
            return sympy.Integer(0)
        if _is_difference(node):
            row = self._number(args[0])
            step = row.subs(_KEY, _KEY + 1) - row
            if step.is_Integer and row.subs(_KEY, 0) - self._number(kwargs["prepend"]) == step:
                return step
        raise _Unknown

    @staticmethod
    def _negated(formula: Any) -> Any:
        """A tensor of flags stays one by itself, so that its negation can be the keys to keep."""
        if isinstance(formula, sympy.Ne) and formula.rhs == 0:
            raise _Unknown
        return sympy.Not(formula)

    def _item(self, source: Any, key: tuple[Any, ...], value: Tensor) -> Any:
        formula, count = self._of(source), example(source).ndim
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


def _runs_along_last(node: Node, name: str) -> bool:
    dim = [*node.args[1:], node.kwargs.get("dim")][0]
    return called(node) == name and bool(node.args) and dim in (-1, example(node).ndim - 1)


def _is_difference(node: Node) -> bool:
    """Of each element from the one before it, in a result as long as the input."""
    is_diff = len(node.args) == 1 and node.kwargs.keys() == {"prepend", "dim"} and _runs_along_last(node, "diff")
    return is_diff and _torch.graphs.is_surely(example(node.kwargs["prepend"]).shape[-1] == 1)
