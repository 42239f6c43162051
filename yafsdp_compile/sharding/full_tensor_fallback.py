"""Gives an operator on shards the meaning that it has on whole tensors, where `DTensor` alone would not."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile._torch.distributed import local_tensor
from yafsdp_compile.distributed.meetings import Activity, agree, digest
from yafsdp_compile.errors import RankMismatchError, ShardingError
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.sharding import device_mesh, host_meshes
from yafsdp_compile.sharding.known_operators import is_partial, is_random

Origin = tuple[Tensor, tuple[Callable[[Tensor], Tensor], ...]]


def shares_memory(view: Tensor, base: Tensor) -> bool:
    inner = local_tensor(view)
    return type(inner) is type(local_tensor(base)) and inner.untyped_storage() is local_tensor(base).untyped_storage()


def replicated(tensor: DTensor) -> Tensor:
    return _torch.distributed.wrap_as(_torch.distributed.local_as(tensor), tensor, None)


def scalar(tensor: DTensor) -> Tensor:
    """The value of a one-element tensor. If each rank has only a term of it, all must be asking."""
    _meet([tensor], "item()")
    return _all_of(tensor)


def settled(term: DTensor) -> Tensor:
    _meet([term], "a sum")
    return replicated(term)


def _all_of(tensor: Any) -> Tensor:
    if tensor.dtype != torch.bool or not is_partial(tensor):
        return _torch.distributed.local_as(tensor)
    counts = _torch.distributed.wrap_as(local_tensor(tensor).long(), tensor, tensor.placements)
    return _torch.distributed.local_as(counts).bool()


def _meet(tensors: Sequence[Any], operator: str, plain: Sequence[Tensor] = ()) -> None:
    """Before these are gathered. Ranks that do something else, or have other `plain` operands, make this an error."""
    spread = next((one for one in tensors if plain or not all(each.is_replicate() for each in one.placements)), None)
    if spread is None or (runtime := _runtime_of(spread)) is None:
        return
    facts = {"about to run": f"{operator} of a sharded tensor"}
    remedy = (
        "This needs every rank's part of a sharded tensor, so every rank must ask for it. Compute it outside "
        "`if rank == 0:`, or use .to_local() for this rank's part."
    )
    if plain:
        remedy += " For indices that differ between ranks, read `module.weight` inside a module's forward."
        _compare(runtime, facts | {"hash of its indices": " ".join(map(_hash, plain))}, remedy)
    elif not runtime.coordinator.contracts.between_meetings:
        _compare(runtime, facts, remedy)


def _hash(tensor: Tensor) -> str:
    copy = tensor.flatten().to("cpu", copy=True)
    return hashlib.blake2b(ctypes.string_at(copy.data_ptr(), copy.nbytes), digest_size=8).hexdigest()


def _compare(runtime: Runtime, facts: dict[str, str], remedy: str, votes: Sequence[int] = ()) -> list[int] | None:
    if runtime.coordinator.contracts.between_meetings:
        return agree(runtime.groups.side, digest(facts), facts.copy, remedy, votes)
    return runtime.meet(Activity.OTHER, facts, votes, remedy=remedy)


def as_plain(term: DTensor) -> Tensor:
    """Its gradient is the mean of the ranks', since each may weigh the term by its own data."""
    if (numbers := getattr(term, "_numbers", 0)) and (runtime := _runtime_of(term)) is not None:
        remedy = (
            "A term of the loss was computed from shards with a number that differs between ranks, so each shard "
            "would get one rank's alone. Reduce to a scalar first, and multiply that by the number as a tensor: "
            "weight.square().sum() * torch.tensor(factor). For a scalar parameter, use shard(model, replicate=[...])."
        )
        facts = {"about to run": "a term of the loss over shards", "hash of its numbers": f"{numbers:x}"}
        _compare(runtime, facts, remedy)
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


def gathered(tensor: DTensor, device: torch.device) -> Tensor:
    """All of it. A shard that was moved off its mesh's device goes back there to be gathered."""
    _meet([tensor], "arithmetic with a plain tensor")
    local = local_tensor(tensor).to(tensor.device_mesh.device_type)
    return _all_of(_torch.distributed.wrap_as(local, tensor, tensor.placements)).to(device)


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
        value = _torch.distributed.wrap_as(local_tensor(value), like, value.placements)
    return _torch.distributed.local_as(value, like.placements).detach().contiguous()


def is_from_elsewhere(value: Any) -> bool:
    return isinstance(value, DTensor) and id(value.device_mesh) not in device_mesh.meshes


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
    if any(runtime.meet(Activity.OTHER, {"about to run": "a load of shards"}, [is_foreign], remedy=remedy) or ()):
        raise ShardingError(
            "This state was saved by one rank and holds only that rank's shards, so the others cannot load it. Call "
            "yafsdp_compile.save_checkpoint(folder, model, optimizer) and load_checkpoint on every rank. For the "
            "weights alone there is also yafsdp_compile.export."
        )


def refuse_partial_save(tensor: DTensor) -> None:
    """It is about to be pickled. Only a file of each rank's own holds all of it between them."""
    is_cut = any(size > 1 for _, size in _place(tensor, tensor.device_mesh))
    if not is_cut or _torch.tensors.is_fake(local_tensor(tensor)) or (runtime := _runtime_of(tensor)) is None:
        return
    remedy = (
        "A rank holds only its own shards, so the file would lack the others. Call "
        "yafsdp_compile.save_checkpoint(folder, model, optimizer) or yafsdp_compile.export(model, folder) on every "
        "rank, or call torch.save inside `with yafsdp_compile.unsharded(model):`."
    )
    file = _torch.checkpoints.file_being_saved()
    if threading.current_thread() is not threading.main_thread():
        # A meeting here would mix with those of training. Other pickles pass shards on, as for `dcp.async_save`.
        if file is not None:
            raise ShardingError(f"A thread cannot know that all ranks save their shards. {remedy}")
        return
    name = file if isinstance(file, str) else getattr(file, "name", None)
    own = digest(os.path.abspath(name) if isinstance(name, str) else dist.get_rank())
    try:
        votes = _compare(runtime, {"about to run": "a save of shards"}, remedy, [own, -own])
    except RankMismatchError:
        raise
    except RuntimeError as error:
        raise ShardingError(f"The other ranks have not joined this save of shards. {remedy}") from error
    if votes and votes[0] == -votes[1]:
        raise ShardingError(f"All ranks are saving their shards to {name}, where one's would remain. {remedy}")


def _place(tensor: DTensor, mesh: Any) -> list[tuple[int, int]]:
    places = zip(mesh.get_coordinate() or (), mesh.shape, tensor.placements)
    return [(index, size) for index, size, placement in places if not placement.is_replicate()]


def run_whole(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator on whole tensors, and keeps this rank's part of what it writes or returns."""
    if torch.Tag.inplace_view in func.tags:
        raise ShardingError(f"{func} cannot change the shape of a sharded tensor in place. Use its form without `_`.")
    first, targets, bases = args[0], _torch.tensors.written_by(func, args, kwargs), dict[int, Tensor]()
    tensors = [one for one in _torch.tensors.tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
    sharded = [one for one in tensors if isinstance(one, DTensor)]
    indices = [one for one in tensors if not isinstance(one, DTensor) and not one.is_floating_point()]
    fills = is_random(func) and len(sharded) == 1 and (targets or "_like" in func.__name__)
    ignores_values = fills and first is sharded[0] and not getattr(first, "_origin", None)
    if not ignores_values:
        _meet([_base(one) for one in sharded], func.overloadpacket.__name__, indices)

    def whole(tensor: Any) -> Tensor:
        base, steps = getattr(tensor, "_origin", None) or (tensor, ())
        if id(base) not in bases:
            bases[id(base)] = local_tensor(base).new_empty(base.shape) if ignores_values else _all_of(base).clone()
        return functools.reduce(lambda value, step: step(value), steps, bases[id(base)])

    plain_args, plain_kwargs = _torch.tensors.tree_map_only(DTensor, whole, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    for target in (one for one in targets if isinstance(one, DTensor)):
        for tensor in (target, _base(target))[: 1 + (target is not _base(target))]:
            _take(tensor, whole(tensor))
    if targets:
        return None if result is None else tuple(targets) if isinstance(result, tuple) else targets[0]

    def placed(value: Tensor) -> Tensor:
        like = next((one for one in sharded if one.shape == value.shape and not is_partial(one)), None)
        if like is None:
            return _torch.distributed.replica_on(value, sharded[0])
        return _torch.distributed.wrap_as(_torch.distributed.cut_like(value, like).clone(), like, like.placements)

    return _torch.tensors.tree_map_only(Tensor, placed, result)


def _take(tensor: Any, whole: Tensor) -> None:
    """A sum that had a term on each rank is whole from then on. Only a gradient that `no_sync` has left stays a sum."""
    if is_partial(tensor) and not (tensor.ndim and whole.is_floating_point()):
        _torch.distributed.make_replica(tensor, whole)
    elif getattr(tensor, "_origin", None):
        # Its memory is a copy in any case, and an expanded one cannot be written to.
        _torch.distributed.set_local(tensor, _torch.distributed.cut_like(whole, tensor))
    else:
        local_tensor(tensor).copy_(_torch.distributed.cut_like(whole, tensor))


def _base(tensor: Any) -> Any:
    return (getattr(tensor, "_origin", None) or (tensor,))[0]


def refresh(view: Any) -> None:
    """Gives a view that had to gather the values that its base has now."""
    base, steps = view._origin
    _meet([base], "a view")
    _take(view, functools.reduce(lambda value, step: step(value), steps, _all_of(base).clone()))


def run_by_position(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a foreach or fused operator that `DTensor` does not know for each position of its lists."""
    count, results = len(args[0]), list[Tensor]()
    for place in range(count):
        one = [[arg[place]] if type(arg) is list and len(arg) == count else arg for arg in args]
        tensors = [item for arg in one if type(arg) is list for item in arg if isinstance(item, Tensor) and item.ndim]
        forms = {(item.shape, getattr(item, "placements", None)) for item in tensors}
        if func is torch.ops.aten._foreach_copy_.default:
            (target,), (source,) = one[:2]
            if isinstance(target, DTensor) and not isinstance(source, DTensor):
                source = _torch.distributed.wrap_as(part_for(target, source), target, target.placements)
            target.copy_(source)
        elif len(forms) == 1 and _torch.tensors.schema(func).is_mutable and not any(map(is_partial, tensors)):
            local, options = _torch.tensors.tree_map_only(
                DTensor, lambda t: local_tensor(t) if t.ndim else scalar(t), (one, kwargs)
            )
            if not tensors or local_tensor(tensors[0]).numel():
                func(*local, **options)
        else:
            results += run_whole(func, one, kwargs) or ()
    return results or None


def adds_to_term(total: Any, other: Any) -> bool:
    return is_partial(total) and total.ndim > 0 and isinstance(other, DTensor) and other.placements != total.placements


def add_to_term(total: DTensor, other: DTensor, alpha: float = 1) -> Tensor:
    """Autograd adds a sharded gradient to one that `no_sync` has left in full."""
    local_tensor(total).add_(_torch.distributed.cut_like(_torch.distributed.local_as(other), total), alpha=alpha)
    return total


def _runtime_of(tensor: DTensor) -> Runtime | None:
    groups = host_meshes.device_mesh_of(tensor).get_all_groups()
    fitting = (
        one for one in device_mesh.runtimes.values() if all(g in groups for g in one.groups.mesh.get_all_groups())
    )
    return next(fitting, None)
