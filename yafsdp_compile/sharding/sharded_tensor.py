"""The type of shards and their gradients: a `DTensor` that acts as the whole tensor would, or refuses.

It has no `__torch_function__`, so reading an attribute costs nothing. What an operator returns has its type too.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import digest
from yafsdp_compile.errors import ShardingError, mean_gradient
from yafsdp_compile.parameters.changes import Writes, stamp
from yafsdp_compile.runtime.experts import expert_groups
from yafsdp_compile.sharding import full_tensor_fallback, host_meshes, known_operators

aten = torch.ops.aten
_PLAIN = (Tensor, nn.Parameter)


class Sharded(DTensor):
    # The parameter that this is a view of.
    _viewed: weakref.ref[Tensor] | None = None
    # If a view had to gather: its base and the steps that lead from it, and the state of the base at the time.
    _origin: full_tensor_fallback.Origin | None = None
    _as_of: object = None
    # A hash of the plain numbers that it was computed with, if it has a gradient.
    _numbers = 0
    # If it follows from what `autograd.grad` returned for a parameter: that parameter.
    _mean_for: weakref.ref[Tensor] | None = None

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
        _note_writes([self], leaves_version=False)
        local = full_tensor_fallback.part_for(self, value).contiguous()
        new = _torch.distributed.wrap_as(local, self, self.placements)
        _torch.distributed.set_data(self, host_meshes.kept_on_host(new) if self.is_cpu else new)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        _refresh([self])
        return super().redistribute(*args, **kwargs)

    def to_local(self, **kwargs: Any) -> Tensor:  # type: ignore[override]
        _refresh([self])
        return super().to_local(**kwargs)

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
        _refresh([self])
        notes = {key: vars(self).pop(key) for key in vars(self).keys() & vars(Sharded).keys()}
        try:
            return super().__deepcopy__(memo)
        finally:
            vars(self).update(notes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files hold plain `DTensor`s, which open without this package."""
        full_tensor_fallback.refuse_partial_save(self)
        _refresh([self])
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
            leaves = _torch.tensors.tree_leaves((args, kwargs))
            # Divided experts have a mesh of their own.
            is_mixed = bool(expert_groups) and len({leaf.device_mesh for leaf in leaves if type(leaf) is Term}) > 1
            if is_mixed or func is Tensor.backward or any(type(leaf) in _PLAIN for leaf in leaves):
                args, kwargs = _torch.tensors.tree_map_only(Term, full_tensor_fallback.as_plain, (args, kwargs))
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
    spans_meshes = bool(expert_groups) and len({one.device_mesh for one in ours}) > 1
    targets = _torch.tensors.written_by(func, args, kwargs)
    means = [one for one in ours if one._mean_for is not None and not _is_grad(one)]
    is_grad_enabled = torch.is_grad_enabled()
    trains = is_grad_enabled and any(one.requires_grad for one in ours)
    is_arithmetic = plain and not (means or trains or (is_grad_enabled and any(one.requires_grad for one in plain)))
    if is_arithmetic and full_tensor_fallback.updates_whole_copy(func, args, targets):
        _refresh(ours)
        return full_tensor_fallback.run_for_whole_copy(func, args, kwargs)
    if (plain or spans_meshes) and known_operators.is_foreach(func):
        # Once for the shards of each mesh, and once for parameters that are whole.
        meshes = [getattr(one, "device_mesh", None) for one in args[0]]
        if len(set(meshes)) > 1:
            return full_tensor_fallback.split_foreach(lambda part: func(*part, **kwargs), args, meshes)
    if spans_meshes and (moved := full_tensor_fallback.on_one_mesh(func, args, kwargs, ours)) is not None:
        return _dispatch(func, *moved)
    if means and not known_operators.is_linear_in(func, means):
        raise mean_gradient(func)
    gathered = [one for one in ours if one._origin is not None]
    if gathered and not func.is_view:
        _refresh(gathered)
    if targets:
        _note_writes(targets, leaves_version=not known_operators.is_foreach(func))
    writes_view = bool(gathered) and any(getattr(target, "_origin", None) for target in targets)
    with _as_dtensors(ours):
        result = full_tensor_fallback.run(func, args, kwargs, leaves, plain, targets, trains, writes_view)
    numbers = _hash_of_numbers(leaves) if trains else 0
    source = args[0] if func.is_view and type(args[0]) in _OURS else None
    results = result if type(result) in (list, tuple) else (result,)
    for position, one in enumerate(results):
        if type(one) is DTensor:
            one.__class__ = Term if trains and not one.ndim and func is not aten.detach.default else Sharded
            if source is not None:
                step = functools.partial(_view, func, args[1:], kwargs, position if results is result else None)
                _note_view(one, source, step)
        if numbers and type(one) in _OURS:
            one._numbers = numbers
        if means and not targets and type(one) in _OURS and known_operators.keeps_values(func):
            one._mean_for = means[position % len(means)]._mean_for
    return result


def _is_grad(tensor: Any) -> bool:
    """In `.grad`, the mean over the ranks is what DDP has too."""
    if (parameter := tensor._mean_for()) is None or parameter.grad is tensor:
        tensor._mean_for = None
    return tensor._mean_for is None


def _hash_of_numbers(leaves: Sequence[Any]) -> int:
    """`DTensor` takes them to be the same on all ranks, which they must prove before the result joins a loss."""
    found = [one._numbers for one in leaves if type(one) in _OURS and one._numbers]
    found += [one for one in leaves if isinstance(one, (int, float, complex))]
    found += [one.item() for one in leaves if type(one) in _PLAIN and one.numel() == 1]
    return digest(found) if found else 0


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


def _parameter_behind(tensor: Any) -> Tensor | None:
    return tensor if _torch.tensors.is_marked_parameter(tensor) else tensor._viewed and tensor._viewed()


def _note_writes(targets: Sequence[Any], leaves_version: bool) -> None:
    """A write between a forward and its backward must raise the parameter's version, so that backward sees it."""
    Writes.to_any += 1
    if type(targets[0]) in _OURS and _parameter_behind(targets[0]) is not None:
        Writes.count += 1
        if not (leaves_version and targets[0]._viewed is None) and not _torch.stack.model_is_running():
            parameters = (_parameter_behind(one) for one in targets if type(one) in _OURS)
            torch.autograd.graph.increment_version([one for one in parameters if one is not None])


def _state_of(base: Tensor) -> object:
    """It changes whenever the values may have. Gradients are added to outside any operator of ours."""
    return Writes.to_any, stamp([base, _torch.distributed.local_tensor(base)])


def _refresh(tensors: Sequence[Any]) -> None:
    for view in [one for one in tensors if one._origin is not None]:
        if view._as_of != (state := _state_of(view._origin[0])):
            full_tensor_fallback.refresh(view)
            view._as_of = state


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any], position: int | None, base: Tensor) -> Tensor:
    view = func(base, *args, **kwargs)
    return view if position is None else view[position]


def _note_view(view: Any, source: Sharded, step: Callable[[Tensor], Tensor]) -> None:
    if (parameter := _parameter_behind(source)) is not None:
        view._viewed = weakref.ref(parameter)
    own, theirs = map(_torch.distributed.local_tensor, (view, source))
    if source._origin or type(own) is not type(theirs) or own.untyped_storage() is not theirs.untyped_storage():
        base, steps = source._origin or (source, ())
        view._origin, view._as_of = (base, (*steps, step)), source._as_of or _state_of(base)
