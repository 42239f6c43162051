"""Pickles any state with a reference in the place of each tensor, so that the tensors can be saved as shards.

The pickle is the state's *outline*. It says all that the state holds, so a load needs no live object as a template.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Reference(NamedTuple):
    """It is stored as a plain tuple, so new fields go last, with defaults."""

    # The entry that holds the values. A tensor that torch's format cannot hold, such as a sparse one, is pickled here.
    source: str | bytes
    # It comes back on the mesh of this parameter, and without `placements` as an optimizer would make it for that.
    parameter: str | None = None
    # For each dimension of the mesh: the dimension that is cut, `None` for a replica, or how terms are reduced.
    placements: tuple[int | str | None, ...] | None = None
    mesh_shape: tuple[int, ...] = ()
    is_cpu: bool = True
    requires_grad: bool = False
    is_parameter: bool = False


def dumps(value: Any, refer: Callable[[Tensor], Reference]) -> bytes:
    """`refer` is called once for each tensor."""
    # Holding the tensors keeps their ids from being reused.
    known: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, one: Any) -> Any:
            if not isinstance(one, Tensor):
                return None
            if id(one) not in known:
                known[id(one)] = one, tuple(refer(one))
            return known[id(one)][1]

    Pickler(file := io.BytesIO(), protocol=4).dump(value)
    # A class is freed only by the collector, and must not keep the tensors until then.
    known.clear()
    return file.getvalue()


def loads(outline: bytes, read: Callable[[Reference], Tensor]) -> Any:
    known: dict[int, Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, fields: Any) -> Tensor:
            if id(fields) not in known:
                known[id(fields)] = read(Reference(*fields))
            return known[id(fields)]

    value = Unpickler(io.BytesIO(outline)).load()
    known.clear()
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """At any depth, in any object."""
    found: list[Tensor] = []
    dumps(value, lambda tensor: found.append(tensor) or Reference(""))  # type: ignore[func-returns-value]
    return found


def pickled(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def unpickled(data: bytes) -> Any:
    """torch's format is itself made of pickles, so a checkpoint must be trusted in any case."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
