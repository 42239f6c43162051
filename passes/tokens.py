"""Where a tensor has the tokens of a sequence, or of a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from yafsdp_compile import _torch


@dataclass(frozen=True)
class Tokens:
    """The dimension `dim` holds `outer` runs of `length` tokens, with `inner` elements for each token.

    They are the tokens from `start` on, of a sequence of `total`. All five are sympy's expressions.
    """

    dim: int
    outer: Any
    inner: Any
    start: Any
    length: Any
    total: Any

    @classmethod
    def whole(cls, dim: int, size: Any) -> Tokens:
        one, total = sympy.Integer(1), _torch.graphs.expression(size)
        return cls(dim, one, one, sympy.Integer(0), total, total)

    @property
    def span(self) -> tuple[Any, ...]:
        return self.outer, self.inner, self.start, self.length, self.total

    @property
    def is_alone(self) -> bool:
        """Whether its dimension holds nothing else."""
        return bool(self.outer == self.inner == 1)

    def at(self, dim: int) -> Tokens:
        return replace(self, dim=dim)

    def over(self, dim: int, size: Any) -> Tokens | None:
        """For a dimension with more or fewer elements for each token, if they come out even."""
        inner = _quotient(_torch.graphs.expression(size), self.outer * self.length)
        return None if inner is None else replace(self, dim=dim, inner=inner)

    def fits(self, shape: Sequence[Any]) -> bool:
        return are_equal(shape[self.dim], self.outer * self.length * self.inner)

    def own_shape(self, shape: Sequence[Any], ranks: int) -> list[Any]:
        """That of a rank's part."""
        own = self.outer * _torch.graphs.divided_up(self.total, ranks) * self.inner
        return [own if dim == self.dim else _torch.graphs.expression(size) for dim, size in enumerate(shape)]

    def reshaped(self, old: Sequence[Any], new: Sequence[Any]) -> Tokens | None:
        """Nothing, if the new shape cuts through the tokens."""
        stride, sizes = self.inner * _product(old[self.dim + 1 :]), list(map(_torch.graphs.expression, new))
        for dim in reversed(range(len(new))):
            inner = _quotient(stride, _product(new[dim + 1 :]))
            if inner is not None and (outer := _quotient(sizes[dim], inner * self.length)) is not None:
                return replace(self, dim=dim, outer=outer, inner=inner)
        # sympy may not see that later sizes, such as a number of chunks and their length, multiply to the same.
        runs = self.outer * _product(old[: self.dim])
        for dim in range(len(new)):
            outer = _quotient(runs, _product(new[:dim]))
            if outer is not None and (inner := _quotient(sizes[dim], outer * self.length)) is not None:
                return replace(self, dim=dim, outer=outer, inner=inner)
        return None


@dataclass(frozen=True)
class Grid:
    """Where a tensor has a batch's `rows`, and their `length`. One without `rows` is the same for all of them."""

    rows: Tokens | None
    length: Tokens

    @classmethod
    def of_operand(cls, operand: Any) -> Grid:
        """Of attention."""
        return cls(Tokens.whole(0, operand.shape[0]), Tokens.whole(2, operand.shape[2]))

    @classmethod
    def follow(cls, proof: Any, given: Mapping[int, Grid]) -> list[Grid | None] | None:
        """As a `Recording` does. Nothing, if a tensor has one value for a whole row."""
        lengths = proof.follow({place: one.length for place, one in given.items()})
        seeds = {place: one.rows for place, one in given.items() if one.rows}
        rows = proof.follow(seeds) if seeds else lengths and [None] * len(lengths)
        if not lengths or not rows or any(across and not along for across, along in zip(rows, lengths)):
            return None
        return [along and cls(across, along) for across, along in zip(rows, lengths)]

    @property
    def dims(self) -> tuple[int | None, int] | None:
        """Nothing, if they hold anything else."""
        rows, length = self.rows, self.length
        if rows is None or rows.dim != length.dim:
            are_alone = length.is_alone and (rows is None or rows.is_alone)
            return (None if rows is None else rows.dim, length.dim) if are_alone else None
        is_flat = rows.outer == length.inner == 1 and are_equal(rows.inner, length.length)
        return (rows.dim, rows.dim) if is_flat else None

    def packed_shape(self, shape: Sequence[Any], count: Any) -> list[Any]:
        """With one row of `count` tokens."""
        sizes = list(map(_torch.graphs.expression, shape))
        for tokens, size in ((self.rows, 1), (self.length, _torch.graphs.expression(count))):
            if tokens is not None:
                sizes[tokens.dim] = sympy.cancel(sizes[tokens.dim] / tokens.length) * size
        return sizes


def are_equal(a: Any, b: Any) -> bool:
    """For all values of the symbols."""
    a, b = map(_torch.graphs.expression, (a, b))
    return bool(a == b or sympy.expand(a - b) == 0)


def _product(sizes: Sequence[Any]) -> Any:
    return sympy.Mul(*map(_torch.graphs.expression, sizes))


def _quotient(a: Any, b: Any) -> Any:
    """Nothing, unless it is a whole number."""
    quotient = a / b if (a / b).is_integer else sympy.cancel(a / b)
    return quotient if quotient.as_numer_denom()[1] == 1 and quotient != 0 else None
