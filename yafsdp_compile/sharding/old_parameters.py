"""Moves optimizers over to the sharded parameters, and makes any other use of an old one fail."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError


def repoint_optimizers(
    replacements: Mapping[int, nn.Parameter], shard: Callable[[Tensor, Tensor], Tensor] | None
) -> None:
    """`replacements` maps the id of each old parameter to its successor.

    `shard(value, old)` cuts a tensor of its state. Without that, the state is dropped.
    """
    for optimizer in _torch.optimizers.live_optimizers():
        for group in optimizer.param_groups:
            parameters = group["params"]
            for position, old in enumerate(parameters):
                if id(old) not in replacements:
                    continue
                parameters[position] = new = replacements[id(old)]
                if (state := optimizer.state.pop(old, None)) is not None and shard is not None:
                    optimizer.state[new] = _moved(state, old, new, shard)


def map_state(function: Callable[[Tensor], Tensor], state: Any) -> Any:
    """Applies it to the tensors at any depth of what an optimizer keeps for a parameter, but for its count of steps."""
    if not isinstance(state, dict):
        return _torch.tensors.tree_map_only(Tensor, function, state)
    mapped = copy.copy(state)
    mapped.update({key: map_state(function, value) for key, value in state.items() if key != "step"})
    return mapped


def _moved(state: Any, old: Tensor, new: Tensor, shard: Callable[[Tensor, Tensor], Tensor]) -> Any:
    state = map_state(lambda value: shard(value, old) if value.shape == old.shape else value, state)
    # A fused optimizer keeps its count of steps beside the parameter, which may just have left for the host.
    return _torch.tensors.tree_map_only(Tensor, Tensor.cpu, state) if new.is_cpu else state


def retire(old: Tensor, name: str) -> None:
    if old.requires_grad:
        # An autograd graph from before the sharding may still lead here.
        old.register_hook(lambda _: _refuse(name))
    old.grad = None
    if type(old) is nn.Parameter:
        old.data = old.new_empty(0)
        old.__class__ = RetiredParameter
        vars(old)["retired_name"] = name
    elif isinstance(old, DTensor):
        _torch.distributed.local_tensor(old).data = _torch.distributed.local_tensor(old).new_empty(0)


class RetiredParameter(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Tools that walk over every tensor in the process may still ask what this one is.
        if getattr(getattr(func, "__self__", None), "__name__", None) in ("shape", "dtype", "device"):
            with _torch.tensors.plain_tensor_methods():
                return func(*args)
        retired = next(leaf for leaf in _torch.tensors.tree_leaves((args, kwargs)) if type(leaf) is cls)
        _refuse(vars(retired)["retired_name"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{vars(self)['retired_name']}, from before the model was sharded>"


def _refuse(name: str) -> torch.Tensor:
    raise ShardingError(
        f"This is the parameter {name} from before the model was sharded; the model now has a new one. Ask the "
        f"model for its parameters again, or call yafsdp_compile.shard(model) before anything uses them."
    )
