"""Takes a tensor subclass apart into plain tensors and puts it together again, by `__tensor_flatten__`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yafsdp_compile import _torch


class Recipe(NamedTuple):
    """`inner` has the recipe of each tensor inside, or `None` for a plain one."""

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
