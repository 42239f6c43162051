"""Gives an operator on shards the meaning that it has on whole tensors, where `DTensor` alone would not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.schedule.turns import Aim
from yafsdp_compile.sharding import host_meshes, world

Origin = tuple[Tensor, tuple[Callable[[Tensor], Tensor], ...]]

# In-place operators that go by a position in the whole tensor.
_POSITIONAL = ("index_", "scatter", "put_", "masked_scatter_", "tril_", "triu_", "renorm_", "eye")
_local = _torch.distributed.local_tensor


def is_partial(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements)


def shares_memory(view: Tensor, base: Tensor) -> bool:
    inner = _local(view)
    return type(inner) is type(_local(base)) and inner.untyped_storage() is _local(base).untyped_storage()


def replicated(tensor: DTensor) -> Tensor:
    return _torch.distributed.wrap_as(_torch.distributed.local_as(tensor), tensor, None)


def scalar(tensor: DTensor) -> Tensor:
    """The value of a one-element tensor. If each rank has only a term of it, all must be asking."""
    if all(placement.is_replicate() for placement in tensor.placements):
        return _local(tensor)
    if (runtime := _runtime_of(tensor)) is not None and not runtime.conductor.contracts.in_stretch:
        remedy = (
            "A norm, sum or test of a sharded tensor has a term on each rank, so every rank must ask for its value. "
            "Call .item() outside `if rank == 0:`, or use .to_local() for this rank's term."
        )
        runtime.halt(Aim.OTHER, {"about to run": "item() of a sharded tensor"}, remedy=remedy)
    if tensor.dtype != torch.bool:
        return _torch.distributed.local_as(tensor)
    counts = _torch.distributed.wrap_as(_local(tensor).long(), tensor, tensor.placements)
    return _torch.distributed.local_as(counts).bool()


def as_plain(term: DTensor) -> Tensor:
    """Its gradient is the mean of the ranks', since each may weigh the term by its own data."""
    value, mesh = term.full_tensor(), term.device_mesh

    def average(gradient: Tensor) -> Tensor:
        gradient = gradient / mesh.size()
        for group in mesh.get_all_groups():
            dist.all_reduce(gradient, group=group)
        return gradient

    if value.requires_grad:
        value.register_hook(average)
    return value.clone()


def leads(plain: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
    """Whether plain tensors are what an operator works on, and not merely its scalar arguments."""
    return any(one.ndim for one in plain) or (bool(targets) and not isinstance(targets[0], DTensor))


def run_plain(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = _torch.tensors.tree_map_only(DTensor, scalar, (args, kwargs))
    return func(*args, **kwargs)


def on_one_mesh(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[DTensor]
) -> tuple[Any, Any] | None:
    """Experts have a mesh of their own, and a scalar such as a norm may pass from either mesh to the other."""
    home = max(tensors, key=lambda one: one.ndim > 0)
    strangers = [one for one in tensors if one.device_mesh != home.device_mesh]
    if any(one.ndim for one in strangers):
        return None
    # The norms of all parameters take one collective for each mesh.
    alike: dict[object, list[DTensor]] = {}
    for one in tensors if func is torch.ops.aten.stack.default else strangers:
        alike.setdefault((one.device_mesh, one.placements, one.dtype), []).append(one)
    moved = {}
    for group in alike.values():
        values = _torch.distributed.local_as(torch.stack([*group]))
        moved.update({id(one): _torch.distributed.replica_on(value, home) for one, value in zip(group, values)})
    return _torch.tensors.tree_map_only(DTensor, lambda one: moved.get(id(one), one), (args, kwargs))


def part_for(tensor: DTensor, value: Tensor) -> Tensor:
    """What this rank holds of `value`, if it is placed as `tensor` is. Of a plain one, that is its own rows."""
    if not isinstance(value, DTensor):
        return _torch.distributed.cut_like(value.detach().expand(tensor.shape), tensor)
    refuse_other_ranks_shards([(tensor, value)])
    return recut(value, tensor)


def recut(value: Any, like: DTensor) -> Tensor:
    """This rank's part of `value` under the placements of `like`. A mesh from a file has no working groups."""
    if is_from_elsewhere(value) and value.device_mesh.shape == like.device_mesh.shape and value.shape == like.shape:
        value = _torch.distributed.wrap_as(_local(value), like, value.placements)
    return _torch.distributed.local_as(value, like.placements).detach().contiguous()


def is_from_elsewhere(value: Any) -> bool:
    return isinstance(value, DTensor) and id(value.device_mesh) not in world.meshes


def is_on_twin(tensor: DTensor, value: Any) -> bool:
    """Whether the two are on the same mesh, except that one is offloaded."""
    if not isinstance(value, DTensor) or value.device_mesh is tensor.device_mesh:
        return False
    return value.device_mesh != tensor.device_mesh and len({*map(host_meshes.device_mesh_of, (tensor, value))}) == 1


def refuse_other_ranks_shards(pairs: Iterable[tuple[Any, Any]]) -> None:
    """In each pair, a shard is about to take a value."""
    loaded = [(tensor, value) for tensor, value in pairs if isinstance(tensor, DTensor) and is_from_elsewhere(value)]
    if not loaded or (runtime := _runtime_of(loaded[0][0])) is None:
        return
    is_foreign = any(_place(value, value.device_mesh) != _place(value, tensor.device_mesh) for tensor, value in loaded)
    remedy = "Load on every rank."
    if any(runtime.halt(Aim.OTHER, {"about to run": "a load of shards"}, [is_foreign], remedy=remedy) or ()):
        raise ShardingError(
            "This state was saved by one rank and holds only that rank's shards, so the others cannot load it. Save "
            "with torch.distributed.checkpoint or yafsdp_compile.export on every rank, or have rank 0 save the "
            "state_dict inside `with yafsdp_compile.unsharded(model):`."
        )


def _place(tensor: DTensor, mesh: Any) -> list[tuple[int, int]]:
    places = zip(mesh.get_coordinate() or (), mesh.shape, tensor.placements)
    return [(index, size) for index, size, placement in places if not placement.is_replicate()]


def must_run_whole(func: Any, first: Any, targets: Sequence[Any]) -> bool:
    if any(getattr(target, "_origin", None) for target in targets):
        return True
    positional, random = _kind(func)
    if positional and targets and isinstance(targets[0], DTensor):
        return True
    # On an accelerator DTensor gives each rank its own part of the random stream.
    return random and isinstance(first, DTensor) and first.is_cpu


def has_plain_mask(func: Any, args: Sequence[Any]) -> bool:
    """Newer versions of torch turn `shard[mask] = value` into this operator."""
    return func.overloadpacket is torch.ops.aten.masked_fill_ and not isinstance(args[1], DTensor)


@functools.cache
def _kind(func: Any) -> tuple[bool, bool]:
    return func.__name__.startswith(_POSITIONAL), torch.Tag.nondeterministic_seeded in func.tags


def run_whole(func: Any, args: Sequence[Any], kwargs: dict[str, Any], targets: Sequence[Any]) -> Any:
    """Runs an operator on whole tensors, and keeps this rank's part of what it writes or returns."""
    first, bases = args[0], {}
    ignores_values = _kind(func)[1] and (targets or "_like" in func.__name__) and not getattr(first, "_origin", None)

    def whole(tensor: Any) -> Tensor:
        base, steps = getattr(tensor, "_origin", None) or (tensor, ())
        if id(base) not in bases:
            empty = ignores_values and base is first
            bases[id(base)] = _local(base).new_empty(base.shape) if empty else _torch.distributed.local_as(base).clone()
        return functools.reduce(lambda value, step: step(value), steps, bases[id(base)])

    args, kwargs = _torch.tensors.tree_map_only(DTensor, whole, (args, kwargs))
    result = func(*args, **kwargs)
    for target in targets:
        if isinstance(target, DTensor):
            for tensor in (target, *(getattr(target, "_origin", None) or ())[:1]):
                _local(tensor).copy_(_torch.distributed.cut_like(whole(tensor), tensor))
    if targets:
        return None if result is None else targets[0]

    def placed(value: Tensor) -> Tensor:
        if value.shape != first.shape:
            raise ShardingError(f"{func} cannot draw from a sharded tensor. Pass it tensor.full_tensor().")
        return _torch.distributed.wrap_as(_torch.distributed.cut_like(value, first), first, first.placements)

    return _torch.tensors.tree_map_only(Tensor, placed, result)


def adds_to_term(total: Any, other: Any) -> bool:
    return is_partial(total) and total.ndim > 0 and isinstance(other, DTensor) and other.placements != total.placements


def add_to_term(total: DTensor, other: DTensor, alpha: float = 1) -> Tensor:
    """Autograd adds a sharded gradient to one that `no_sync` has left in full."""
    _local(total).add_(_torch.distributed.cut_like(_torch.distributed.local_as(other), total), alpha=alpha)
    return total


def _runtime_of(tensor: DTensor) -> Runtime | None:
    groups = host_meshes.device_mesh_of(tensor).get_all_groups()
    fitting = (one for one in world.runtimes.values() if all(g in groups for g in one.groups.mesh.get_all_groups()))
    return next(fitting, None)
