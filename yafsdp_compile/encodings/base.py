"""What the rest of the package knows of a parameter that was a tensor subclass."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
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


class Recipe(NamedTuple):
    """How to put a subclass together from plain tensors. `inner` has each one's recipe, or `None` if it is plain."""

    kind: Any
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]
    inner: tuple[tuple[str, Recipe | None], ...]

    @classmethod
    def of(cls, tensor: Any) -> Recipe:
        names, context = tensor.__tensor_flatten__()
        inner = ((name, getattr(tensor, name)) for name in names)
        recipes = tuple((name, cls.of(one) if _torch.tensors.wraps_others(one) else None) for name, one in inner)
        return cls(type(tensor), _on(context, torch.device("meta")), tensor.shape, tensor.stride(), recipes)

    def build(self, leaves: Iterator[Tensor]) -> Tensor:
        inner = {name: next(leaves) if recipe is None else recipe.build(leaves) for name, recipe in self.inner}
        context = _on(self.context, next(iter(inner.values())).device)
        return self.kind.__tensor_unflatten__(inner, context, self.shape, self.strides)


def leaves_of(tensor: Any) -> list[Tensor]:
    if not _torch.tensors.wraps_others(tensor):
        return [tensor.detach()]
    return [leaf for name in tensor.__tensor_flatten__()[0] for leaf in leaves_of(getattr(tensor, name))]


def _on(context: Any, device: torch.device) -> Any:
    """Some subclasses note their device there, and a model is often quantized on another than it trains on."""
    if type(context) is dict:
        return {key: _on(value, device) for key, value in context.items()}
    if dataclasses.is_dataclass(context) and isinstance(getattr(context, "device", None), torch.device):
        return dataclasses.replace(context, device=device)  # type: ignore[type-var]
    return device if isinstance(context, torch.device) else context
