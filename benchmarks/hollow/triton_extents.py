"""Bounds what a kernel of Inductor's reads and writes, by interval arithmetic on its source.

A kernel gets a whole window of the arena, and has the offset of a weight in its code, so its arguments say too little.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Mapping
from typing import NamedTuple

Interval = tuple[float, float]
ANYTHING: Interval = -math.inf, math.inf
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
_ASSERTED = re.compile(r"index out of bounds: 0 <= (\w+) < (\w+)")


class Reach(NamedTuple):
    """The first and the last element, counted from a pointer."""

    pointer: str
    writes: bool
    first: float
    last: float


def reaches(source: str, pointers: set[str], numbers: Mapping[str, int]) -> list[Reach]:
    """`pointers` and `numbers` are its arguments. A use of a pointer that is not understood reaches everywhere."""
    walker = _Walker(pointers, {name: (value, value) for name, value in numbers.items()})
    for statement in _body(source):
        walker.visit(statement)
    return walker.found


@functools.cache
def _body(source: str) -> list[ast.stmt]:
    return ast.parse(source).body[0].body


class _Walker(ast.NodeVisitor):
    """Inductor assigns a variable before each use in straight code, and masks an index that passes its `numel`."""

    def __init__(self, pointers: set[str], values: dict[str, Interval]) -> None:
        self.pointers, self.values, self.found = pointers, values, []

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        (target, *others), value = node.targets, self._value(node.value)
        if others or not isinstance(target, ast.Name):
            self._forget(*node.targets)
        elif index := re.fullmatch(r"([xyz]|r\d_)index", target.id):
            self.values[target.id] = 0, self.values.get(f"{index[1]}numel", ANYTHING)[1] - 1
        else:
            self.values[target.id] = value

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.generic_visit(node)
        self._forget(node.target)

    def visit_For(self, node: ast.For | ast.While) -> None:
        """What a loop assigns may come from its last round."""
        self._forget(node)
        self.generic_visit(node)

    visit_While = visit_For

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        before = self.values
        for branch in (node.body, node.orelse):
            self.values = dict(before)
            for statement in branch:
                self.visit(statement)
        self._forget(node)

    def visit_Call(self, node: ast.Call) -> None:
        name, arguments = ast.unparse(node.func), node.args
        if name == "tl.device_assert" and (bound := _ASSERTED.search(ast.unparse(node))):
            self.values[bound[1]] = 0, self._value(ast.parse(bound[2], mode="eval").body)[1] - 1
        address = arguments[0] if name in ("tl.load", "tl.store") or name.startswith("tl.atomic_") else None
        match address:
            case ast.BinOp(ast.Name(pointer), ast.Add(), offset) if pointer in self.pointers:
                self.found.append(Reach(pointer, name != "tl.load", *self._value(offset)))
                for child in (offset, *arguments[1:], *node.keywords):
                    self.visit(child)
            case _:
                self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if node.id in self.pointers:
            self.found.append(Reach(node.id, not node.id.startswith("in_ptr"), *ANYTHING))

    def _forget(self, *nodes: ast.AST) -> None:
        for child in (child for node in nodes for child in ast.walk(node)):
            if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
                self.values.pop(child.id, None)

    def _value(self, node: ast.expr) -> Interval:
        match node:
            case ast.Constant(int(value)):
                return value, value
            case ast.Name(name):
                return self.values.get(name, ANYTHING)
            case ast.UnaryOp(ast.USub(), operand):
                low, high = self._value(operand)
                return -high, -low
            case ast.BinOp(left, kind, right):
                return _combine(kind, self._value(left), self._value(right))
            case ast.Call(ast.Attribute(ast.Name("tl"), "full"), [_, value, *_]):
                return self._value(value)
            case ast.Call(ast.Attribute(ast.Name("tl"), "broadcast_to"), [value, *_]):
                return self._value(value)
            case ast.Call(ast.Attribute(value, "broadcast_to")):
                return self._value(value)
        return ANYTHING


def _combine(kind: ast.operator, left: Interval, right: Interval) -> Interval:
    if isinstance(kind, (ast.Mod, ast.FloorDiv)) and (left[0] < 0 or right[0] <= 0):
        return ANYTHING
    if isinstance(kind, ast.Mod):
        return 0, min(left[1], right[1] - 1)
    if type(kind) not in _OPERATORS or not all(map(math.isfinite, (*left, *right))):
        return ANYTHING
    corners = [_OPERATORS[type(kind)](a, b) for a in left for b in right]
    return min(corners), max(corners)
