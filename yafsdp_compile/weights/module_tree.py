"""A model as its author wrote it: the modules without their wrappers, and where each tensor sits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing


@dataclass(frozen=True, eq=False)
class Slot:
    """One name of a parameter or buffer. A tied tensor has several."""

    name: str
    module: nn.Module
    table: dict[str, Any]
    key: str
    tensor: Tensor


def slots(model: nn.Module) -> list[Slot]:
    return [
        Slot(f"{path}.{key}" if path else key, module, table, key, tensor)
        for path, module in model.named_modules()
        for table in (_torch.tensors.own_parameters(module), _torch.tensors.own_buffers(module))
        for key, tensor in table.items()
        if tensor is not None
    ]


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter and buffer once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's state dict, holding the parameters and buffers themselves."""
    state = model.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in distinct_tensors(model).values()}
    for name, value in state.items():
        if id(value) not in own:
            raise ShardingError(
                f"The state dict's entry {name} is neither a parameter nor a buffer. "
                "Use torch.distributed.checkpoint for a model with extra state or state-dict hooks."
            )
    return state


def require_values(state: Mapping[str, Any]) -> None:
    if empty := [name for name, value in state.items() if isinstance(value, Tensor) and value.is_meta]:
        raise ShardingError(f"These are on the meta device: {listing(empty)}. Call initialize() or load() first.")


def children_first(module: nn.Module) -> list[nn.Module]:
    """The order of `Module.apply`, with a shared module listed once."""
    return [*dict.fromkeys(below for child in module.children() for below in children_first(child)), module]


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """Takes out the wrappers of the model and its blocks for a while: they would show in the names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a module or its torch.compile wrapper, not {type(model).__name__}.")
    model = _inner(model)
    wrappers = [
        (parent, key, child)
        for parent in model.modules()
        for key, child in _torch.tensors.children(parent).items()
        if child is not None and _inner(child) is not child
    ]
    try:
        for parent, key, child in wrappers:
            _torch.tensors.children(parent)[key] = _inner(child)
        yield model
    finally:
        for parent, key, child in wrappers:
            _torch.tensors.children(parent)[key] = child


def _inner(module: nn.Module) -> nn.Module:
    for name in _torch.tensors.WRAPPED_MODULE_NAMES:
        if (wrapped := _torch.tensors.children(module).get(name)) is not None:
            return _inner(wrapped)
    return module
