"""What the rest of the package knows of a parameter that was a tensor subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.passes import ops


class Part(NamedTuple):
    """A plain tensor, at an offset in the bytes that are gathered."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int


class Encoding(ABC):
    """The parameter that is sharded is a plain tensor. A module that reads it gets the subclass again."""

    parts: tuple[Part, ...]
    # What a rank sends of each part, if it does not send its shard.
    sent_bytes: tuple[int, ...] = ()

    @property
    @abstractmethod
    def plain_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def fits(self, parameter: Tensor) -> bool:
        """Whether it is of the kind that this encoding was made for."""

    @abstractmethod
    def plain(self, parameter: Tensor) -> Tensor:
        """What is sharded."""

    @abstractmethod
    def original(self, plain: Tensor) -> nn.Parameter:
        """Undoes `plain`."""

    @abstractmethod
    def assemble(self, tensors: Sequence[Tensor]) -> Tensor:
        """What a module computes with, from the tensors of `parts`."""

    def from_bytes(self, raw: Tensor) -> Tensor:
        return self.assemble([ops.part_of(raw, *part) for part in self.parts])

    def methods(self, base: Any) -> dict[str, Any]:
        """Those of the module that must go another way."""
        return {}

    @property
    def number(self) -> int:
        """What stands for it in a graph. Equal encodings have the same, so that equal blocks share their code."""
        if self not in _known:
            _known.append(self)
        return _known.index(self)


_known: list[Encoding] = []


@torch.compiler.allow_in_graph
def decoded(weight: Tensor, number: int) -> Tensor:
    """Follows the read of such a parameter in a graph. Outside one, the read has given the subclass already."""
    return _Decode.apply(weight, _known[number]) if _torch.tensors.is_fake(weight) else weight


class _Decode(torch.autograd.Function):
    """Only the parts of `weight` are ever read. It takes the gradient, which has its shape and dtype."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, encoding: Encoding) -> Tensor:
        return encoding.assemble([ops.part(weight, list(shape), *rest) for shape, *rest in encoding.parts])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
