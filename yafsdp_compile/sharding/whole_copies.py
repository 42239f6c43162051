"""Lets a whole copy of a weight follow the shard, as an average that was made before the sharding does."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.sharding import full_tensor_fallback

_OPERATORS = frozenset(["add", "sub", "lerp", "copy"])


class Update(NamedTuple):
    """`like` has the form of the shard that a copy has met, and none of its memory. An average adds in place."""

    like: DTensor
    is_average: bool


# By the storage of each copy that has met a shard since they were last looked at.
updates: weakref.WeakKeyDictionary[torch.UntypedStorage, Update] = weakref.WeakKeyDictionary()


def follows(func: Any, args: Sequence[Any], targets: Sequence[Tensor]) -> bool:
    """Whether it mixes shards and plain tensors of their shapes, and writes to no shard."""
    if _name(func) not in _OPERATORS or any(isinstance(one, DTensor) for one in targets):
        return False
    return any(map(_is_mixed, _calls(args)))


def run(func: Any, args: Sequence[Any], kwargs: dict[str, Any], writes: bool) -> Any:
    """Gathers one shard at a time. What it returns is plain."""
    results, is_foreach = list[Any](), type(args[0]) is list
    for call in _calls(args):
        if _is_mixed(call):
            plain, shard = (next(one for one in call[:2] if isinstance(one, DTensor) == kind) for kind in (False, True))
            call = [
                full_tensor_fallback.gathered(one, plain.device) if isinstance(one, DTensor) else one for one in call
            ]
            _note(plain, shard, writes and _name(func) != "copy")
        result = func(*([one] if type(arg) is list else one for one, arg in zip(call, args)), **kwargs)
        results += (result or ()) if is_foreach else [result]
    return (results or None) if is_foreach else results[0]


def _note(plain: Tensor, shard: DTensor, is_average: bool) -> None:
    if is_average or plain.untyped_storage() not in updates:
        empty = _torch.distributed.local_tensor(shard).new_empty(0)
        like: Any = _torch.distributed.wrap_as(empty, shard, shard.placements)
        updates[plain.untyped_storage()] = Update(like, is_average)


def _name(func: Any) -> str:
    return func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")


def _calls(args: Sequence[Any]) -> list[list[Any]]:
    """The arguments for each position of a foreach operator's lists."""
    count = len(args[0]) if type(args[0]) is list else 1
    return [[arg[place] if type(arg) is list else arg for arg in args] for place in range(count)]


def _is_mixed(call: Sequence[Any]) -> bool:
    first, second = call[:2]
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)) or first.shape != second.shape or not first.ndim:
        return False
    return isinstance(first, DTensor) != isinstance(second, DTensor)
