"""Where a tensor has the tokens of a sequence that ranks divide."""

from __future__ import annotations

from collections.abc import Sequence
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
        return None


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
