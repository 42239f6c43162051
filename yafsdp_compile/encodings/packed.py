"""Frozen quantized weights. All the tensors of one lie in a vector of bytes, which any number of ranks can share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from yafsdp_compile.encodings.base import Encoding, Part, Recipe, leaves_of
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.passes.ops import part_of
from yafsdp_compile.schedule.layout import align


@dataclass(frozen=True)
class Packed(Encoding):
    """`shape` and `dtype` are those of the weight before it was quantized."""

    parts: tuple[Part, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def leaves(self, parameter: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def quantize(self, weight: Tensor) -> Tensor:
        """Has the subclass's own library quantize a weight as this one was."""

    def dequantize(self, raw: Tensor) -> Tensor:
        weight = self.from_bytes(raw)
        if type(weight) is Tensor:
            return weight
        # torchao's NF4 has a method of that name which does something else.
        return weight.get_original_weight() if hasattr(weight, "get_original_weight") else weight.dequantize()

    def from_stored(self, weight: Tensor) -> Tensor:
        """The weight to quantize, given its tensor in a checkpoint, and the reverse."""
        return weight

    @property
    def plain_shape(self) -> tuple[int, ...]:
        shape, dtype, offset = self.parts[-1]
        return (offset + align(math.prod(shape) * dtype.itemsize),)

    def plain(self, parameter: Tensor) -> Tensor:
        raw = torch.zeros(self.plain_shape, dtype=torch.uint8, device=parameter.device)
        if not raw.is_meta:
            if parts_for(leaves := self.leaves(parameter)) != self.parts:
                raise ShardingError(f"A {type(parameter).__name__} holds other tensors than {self.parts}.")
            for part, leaf in zip(self.parts, leaves):
                part_of(raw, *part).copy_(leaf)
        return raw

    def __hash__(self) -> int:
        return hash(self.parts)


def parts_for(leaves: Sequence[Tensor]) -> tuple[Part, ...]:
    offsets = accumulate((align(leaf.nbytes) for leaf in leaves), initial=0)
    return tuple(Part(tuple(leaf.shape), leaf.dtype, offset) for leaf, offset in zip(leaves, offsets))


@dataclass(frozen=True)
class Flattened(Packed):
    """A subclass that `torch.compile` can trace, such as torchao's."""

    recipe: Recipe
    __hash__ = Packed.__hash__

    @classmethod
    def of(cls, parameter: Tensor) -> Flattened:
        return cls(parts_for(leaves_of(parameter)), tuple(parameter.shape), parameter.dtype, Recipe.of(parameter))

    def fits(self, parameter: Tensor) -> bool:
        return type(parameter) is self.recipe.kind and self.of(parameter) == self

    def leaves(self, parameter: Tensor) -> list[Tensor]:
        return leaves_of(parameter)

    def assemble(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.recipe.build(iter(tensors))

    def original(self, plain: Tensor) -> nn.Parameter:
        return nn.Parameter(self.from_bytes(plain), requires_grad=False)

    def quantize(self, weight: Tensor) -> Tensor:
        empty = self.assemble([weight.new_empty(part.shape, dtype=part.dtype) for part in self.parts])
        empty.copy_(weight.to(self.dtype))
        return empty
