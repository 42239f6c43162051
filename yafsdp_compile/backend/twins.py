"""Compares two modules as Python objects, down to everything but the values of their tensors."""

from __future__ import annotations

import functools
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch

_BY_VALUE = (int, float, complex, str, bytes, range, torch.dtype, torch.device)
_MOST_LEVELS = 64


def twin_objects(first: object, second: object, read: Collection[str]) -> set[int] | None:
    """The ids of all objects that are one's own, if the two are alike in each attribute whose name is `read`."""
    pairs: dict[int, Any] = {}
    # Bound methods and the like are made on demand, and their ids must not be used again.
    alive = []

    def alike(one: Any, other: Any, level: int) -> bool:
        if one is other:
            return True
        if type(one) is not type(other) or level > _MOST_LEVELS:
            return False
        if isinstance(one, _BY_VALUE):
            return repr(one) == repr(other)
        if id(one) in pairs or id(other) in pairs:
            return pairs.get(id(one)) is other
        pairs[id(one)], pairs[id(other)] = other, one
        parts = _parts(one, read), _parts(other, read)
        alive.append(parts)
        if parts[0] is None or parts[1] is None or len(parts[0]) != len(parts[1]):
            return False
        return all(alike(*pair, level + 1) for pair in zip(parts[0], parts[1]))

    return set(pairs) if alike(first, second, 0) else None


def _parts(value: Any, read: Collection[str]) -> list[Any] | None:
    own = getattr(value, "__dict__", None)
    named = [part for name, one in (own or {}).items() if name in read for part in (name, one)]
    if isinstance(value, Tensor):
        local = _torch.distributed.local_tensor(value)
        spread = [repr(value.placements), value.device_mesh] if isinstance(value, DTensor) else []
        strides = local.stride() if local.layout == torch.strided else None
        return [
            repr((value.shape, local.shape, strides, value.dtype, value.device, value.requires_grad)),
            *spread,
            *named,
        ]
    if isinstance(value, dict):
        return [*value, *value.values(), *named]
    if isinstance(value, (tuple, list)):
        return [*value, *named]
    if isinstance(value, (set, frozenset)):
        return [repr(sorted(value))] if all(type(one) is str for one in value) else None
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        return [
            value.__code__,
            id(value.__globals__),
            value.__closure__,
            value.__defaults__,
            value.__kwdefaults__,
            *named,
        ]
    if isinstance(value, types.CellType):
        return None if value == types.CellType() else [value.cell_contents]
    # Other classes that are not written in Python keep their state where it cannot be seen.
    has_slots = any(vars(kind).get("__slots__") for kind in type(value).__mro__)
    return named if own is not None and type(value).__new__ is object.__new__ and not has_slots else None
