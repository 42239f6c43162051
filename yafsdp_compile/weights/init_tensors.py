"""Lets ordinary initialisation code run on a sharded model.

Such code needs whole tensors: it reads fan-in from shapes, zeroes one row, or orthogonalises a matrix. So
each parameter and buffer is replaced by a stand-in of its full shape that owns no memory. The first
operation on a stand-in makes the whole tensor. When the code moves on to another tensor, this rank keeps
its shard and frees the rest; if the code comes back, the shards are gathered. All ranks run the same code
from the same seed, so they agree on the values and on those gathers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.weights import shards

# Memory that is not floating point starts as this byte, where floating point starts as NaN.
_UNWRITTEN_BYTE = 0xA5

_METADATA: set[Any] = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
_METADATA |= {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_meta", "requires_grad")
}


class Draft:
    """The value that initialisation is giving to one tensor. Unless `wanted`, it is thrown away."""

    def __init__(self, name: str, target: Tensor, device: torch.device, open_drafts: list[Draft], wanted: bool) -> None:
        self.name, self.target, self.device, self.wanted = name, target, device, wanted
        # Allocated up front: shards made between short-lived whole tensors would fragment the heap.
        self.shard = shards.allocate(target, device if wanted else torch.device("meta"))
        self.complete = False
        # How often it was written to, other than through `.data`, and how often it was closed.
        self.writes = self.visits = 0
        self._started = False
        self._open_drafts = open_drafts
        self._whole: Tensor | None = None
        self._own_users = self._first_version = 0

    def stand_in(self) -> Tensor:
        hollow = torch.empty((), dtype=self.target.dtype, device=self.device).expand(self.target.shape)
        hollow.requires_grad_(self.target.requires_grad)
        result: Any = hollow.as_subclass(_Parameter if isinstance(self.target, nn.Parameter) else _StandIn)
        result.draft = self
        # transformers skips the tensors that carry this mark.
        result._is_hf_initialized = not self.wanted
        return result

    def open(self) -> Tensor:
        """An alias of the whole tensor, which stays in memory while this or any view of it is alive."""
        if self._whole is None:
            for other in list(self._open_drafts):
                if _torch.tensors.storage_users(other._held()) <= other._own_users:
                    other.close()
            self._whole = self._recall()
            self._own_users = _torch.tensors.storage_users(self._whole)
            self._first_version = _torch.tensors.versions([self._whole])[0]
            self._open_drafts.append(self)
        return self._whole.detach()

    def assign(self, value: Tensor) -> None:
        if value.shape != self.target.shape:
            raise ShardingError(
                f"Initialisation gave {self.name} the shape {list(value.shape)}, "
                f"but the model has {list(self.target.shape)}."
            )
        self.open().copy_(value)

    def close(self) -> None:
        self.writes += _torch.tensors.versions([self._held()])[0] - self._first_version
        self.visits += 1
        if self.wanted:
            shards.cut(self._held(), self.target, self.shard)
            self._started = True
            self.complete = not _has_holes(self._held())
        self._whole = None
        self._open_drafts.remove(self)

    def _held(self) -> Tensor:
        assert self._whole is not None
        return self._whole

    def _recall(self) -> Tensor:
        # Copied, since a gather's own output may be let go by the backend's thread at any time, and
        # ranks that counted different users would close different drafts.
        if self._started:
            known = shards.gather(shards.shaped_like(self.shard, self.target))
        elif not self.wanted and not self.target.is_meta:
            known = shards.gather(self.target)
        else:
            return _unwritten(self.target.shape, self.target.dtype, self.device)
        return known.clone(memory_format=torch.contiguous_format)


class _StandIn(Tensor):
    draft: Draft

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _METADATA:
            with _torch.tensors.plain_tensor_methods():
                return func(*args, **(kwargs or {}))
        if func == Tensor.data.__set__ and isinstance(args[0], _StandIn):  # type: ignore[attr-defined]
            return args[0].draft.assign(args[1])
        opened: list[tuple[Tensor, Tensor]] = []
        result = func(*_open_all(args, opened), **_open_all(kwargs or {}, opened))
        # `module.weight *= 2` assigns the result back, which must then be a parameter.
        return next((stand_in for stand_in, whole in opened if whole is result), result)


class _Parameter(_StandIn, nn.Parameter):  # type: ignore[misc]
    pass


def _open_all(value: Any, opened: list[tuple[Tensor, Tensor]]) -> Any:
    if isinstance(value, _StandIn):
        opened.append((value, value.draft.open()))
        return opened[-1][1]
    if type(value) in (list, tuple):
        return type(value)(_open_all(item, opened) for item in value)
    if type(value) is dict:
        return {key: _open_all(item, opened) for key, item in value.items()}
    return value


def _unwritten(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.full(shape, torch.nan, dtype=dtype, device=device)
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(-1).view(torch.uint8).fill_(_UNWRITTEN_BYTE)
    return tensor


def _has_holes(whole: Tensor) -> bool:
    if whole.is_floating_point() or whole.is_complex():
        return bool(whole.isnan().any())
    if whole.dtype == torch.bool:
        return bool((whole.view(torch.uint8) == _UNWRITTEN_BYTE).any())
    untouched = whole == _unwritten((), whole.dtype, whole.device)
    # A narrow integer may well be given that very value here and there.
    return bool(untouched.any() if whole.itemsize >= 4 else untouched.all())
