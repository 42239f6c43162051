"""The type of shards and their gradients: a `DTensor` that acts as the whole tensor would, or refuses.

It has no `__torch_function__`, so reading an attribute costs nothing. What an operator returns has its type too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.runtime.experts import teams
from yafsdp_compile.runtime.records import Writes
from yafsdp_compile.sharding import host_meshes, refusals, wholes

aten = torch.ops.aten
_PLAIN = (Tensor, nn.Parameter)


class Sharded(DTensor):
    # Whether writing to this changes a parameter. If a view had to gather, its base and the steps that lead from it.
    _views_parameter = False
    _origin: wholes.Origin | None = None

    @classmethod
    @_torch.dynamo.never_traced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ShardingError(
                f"A sharded tensor of shape {list(self.shape)} cannot take data of shape {list(value.shape)}. Resize "
                f"parameters before sharding, or inside `with yafsdp_compile.unsharded(model):`."
            )
        Writes.count += _changes_parameter(self)
        local = wholes.part_for(self, value).contiguous()
        new = _torch.distributed.wrap_as(local, self, self.placements)
        _torch.distributed.set_data(self, host_meshes.kept_on_host(new) if self.is_cpu else new)

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Tensor:  # type: ignore[override]
        # A compiled optimizer insists on the type that it was traced with.
        return adopt(DTensor.__tensor_unflatten__(*args))

    def _stable_hash_for_caching(self) -> str:
        # Under DTensor's key, which all ranks share, a compiled optimizer would load the code for another rank's shard.
        _torch.caches.bypass("The code for a shard depends on the rank.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # A copy of the mesh would pass for one from a file.
        memo.setdefault(id(self.device_mesh), self.device_mesh)
        return super().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files hold plain `DTensor`s, which open without this package."""
        plain = DTensor.from_local(
            _torch.distributed.local_tensor(self).detach(),
            self.device_mesh,
            self.placements,
            shape=self.shape,
            stride=self.stride(),
        ).requires_grad_(self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key not in vars(Sharded)})
        return plain.__reduce_ex__(protocol)

    if not _torch.distributed.SUBCLASS_SEES_OPERATORS:
        # `nn.Parameter` and `deepcopy` insist on getting the same type back.

        def detach(self) -> Tensor:
            return adopt(Tensor.detach(self))

        def clone(self, **kwargs: Any) -> Tensor:  # type: ignore[override]
            return adopt(Tensor.clone(self, **kwargs))


class Term(Sharded):
    """A scalar that is computed from parameters with gradients on, such as a penalty. It can join a rank's loss."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.tensors.plain_tensor_methods():
            if any(type(leaf) in _PLAIN for leaf in _torch.tensors.tree_leaves((args, kwargs))):
                args, kwargs = _torch.tensors.tree_map_only(Term, wholes.as_plain, (args, kwargs))
            return func(*args, **(kwargs or {}))


_OURS = (Sharded, Term)
_torch.distributed.allow_foreach(Sharded)


def adopt(tensor: Any) -> Any:
    if type(tensor) is DTensor:
        tensor.__class__ = Sharded
    return tensor


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    leaves = [leaf for arg in (*args, *kwargs.values()) for leaf in (arg if type(arg) is list else (arg,))]
    ours, plain = [one for one in leaves if type(one) in _OURS], [one for one in leaves if type(one) in _PLAIN]
    if ours and _torch.tensors.is_fake(_torch.distributed.local_tensor(ours[0])):
        with _as_dtensors(ours):
            result = func(*args, **kwargs)
        return adopt(result) if func is aten.detach.default else result
    spans_meshes = bool(teams) and len({one.device_mesh for one in ours}) > 1
    if (plain or spans_meshes) and _is_foreach(func) and len({*map(_home, args[0])}) > 1:
        return _by_homes(func, args, kwargs)
    if spans_meshes and (moved := wholes.on_one_mesh(func, args, kwargs, ours)) is not None:
        return _dispatch(func, *moved)
    targets = _torch.tensors.written_by(func, args, kwargs)
    if targets and type(targets[0]) in _OURS:
        Writes.count += _changes_parameter(targets[0])
    trains = torch.is_grad_enabled() and any(one.requires_grad for one in ours)
    with _as_dtensors(ours):
        result = _run(func, args, kwargs, ours, plain, targets, trains)
    source = args[0] if func.is_view and type(args[0]) in _OURS else None
    results = result if type(result) in (list, tuple) else (result,)
    for position, one in enumerate(results):
        if type(one) is DTensor:
            one.__class__ = Term if trains and not one.ndim and func is not aten.detach.default else Sharded
            if source is not None:
                step = functools.partial(_view, func, args[1:], kwargs, position if results is result else None)
                _note_view(one, source, step)
    return result


def _run(
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    ours: list[Any],
    plain: list[Tensor],
    targets: list[Any],
    trains: bool,
) -> Any:
    first = args[0]
    if plain:
        if trains and any(one.requires_grad for one in plain):
            raise refusals.mixed_tensors(func)
        if not trains and not any(one.ndim for one in ours) and wholes.leads(plain, targets):
            return wholes.run_plain(func, args, kwargs)
    if func is aten._local_scalar_dense.default:
        return wholes.scalar(first).item()
    if func is aten.copy_.default and isinstance(first, DTensor) and not getattr(first, "_origin", None):
        source = args[1]
        is_foreign = wholes.is_from_elsewhere(source) or wholes.is_on_twin(first, source)
        if type(source) in _PLAIN or (is_foreign and source.shape == first.shape):
            _torch.distributed.local_tensor(first).copy_(wholes.part_for(first, source))
            return first
    if wholes.must_run_whole(func, first, targets) or wholes.has_plain_mask(func, args):
        return wholes.run_whole(func, args, kwargs, targets)
    if func is aten.add_.Tensor and wholes.adds_to_term(first, args[1]):
        return wholes.add_to_term(first, args[1], **kwargs)
    try:
        result = func(*args, **kwargs)
    except Exception as error:
        if func.is_view and not all(placement.is_replicate() for placement in first.placements):
            # DTensor refuses some views across ranks, such as of each row.
            return func(wholes.replicated(first), *args[1:], **kwargs)
        if any(one.numel() > 1 for one in plain):
            raise refusals.mixed_tensors(func) from error
        raise
    if func is aten.linalg_vector_norm.default and not result.ndim and wholes.is_partial(first):
        # A norm of norms, as in clipping. It is needed whole at once, and often logged on one rank only.
        return wholes.replicated(result)
    return result


@contextlib.contextmanager
def _as_dtensors(tensors: list[Any]) -> Iterator[None]:
    """DTensor's path in C++ takes only its own type."""
    kinds = [type(one) for one in tensors]
    for one in tensors:
        one.__class__ = DTensor
    try:
        yield
    finally:
        for one, kind in zip(tensors, kinds):
            one.__class__ = kind


@functools.cache
def _is_foreach(func: Any) -> bool:
    return func.__name__.startswith(("_foreach_", "_fused_", "_amp_foreach_"))


def _home(tensor: Any) -> object:
    return getattr(tensor, "device_mesh", None)


def _by_homes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a foreach operator once for the shards of each mesh in its lists, and once for parameters that are whole."""
    count, results, homes = len(args[0]), dict[int, Tensor](), [*map(_home, args[0])]
    for home in dict.fromkeys(homes):
        places = [place for place, one in enumerate(homes) if one == home]
        half = [[arg[place] for place in places] if type(arg) is list and len(arg) == count else arg for arg in args]
        results.update(zip(places, func(*half, **kwargs) or ()))
    return [results[place] for place in range(count)] if results else None


def _changes_parameter(tensor: Any) -> bool:
    return tensor._views_parameter or isinstance(tensor, nn.Parameter)


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any], position: int | None, base: Tensor) -> Tensor:
    view = func(base, *args, **kwargs)
    return view if position is None else view[position]


def _note_view(view: Any, source: Sharded, step: Callable[[Tensor], Tensor]) -> None:
    if _changes_parameter(source):
        view._views_parameter = True
    if source._origin is not None or not wholes.shares_memory(view, source):
        base, steps = source._origin or (source, ())
        view._origin = base, (*steps, step)
