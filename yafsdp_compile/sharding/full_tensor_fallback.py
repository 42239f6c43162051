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
from yafsdp_compile.errors import RankMismatchError, ShardingError, mixed_tensors
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.sharding import device_mesh, host_meshes, known_operators
from yafsdp_compile.sharding.known_operators import is_partial, is_random

aten = torch.ops.aten
Origin = tuple[Tensor, tuple[Callable[[Tensor], Tensor], ...]]


def run(
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    leaves: list[Any],
    plain: list[Tensor],
    targets: list[Any],
    trains: bool,
    writes_view: bool,
) -> Any:
    """Of the arguments, or `leaves`, some are `plain` tensors and some the `targets` of writes.

    If a shard `trains`, autograd is recording. If it `writes_view`, a target is a view that had to gather.
    """
    first = args[0]
    if plain and trains and any(one.requires_grad for one in plain):
        raise mixed_tensors(func)
    is_on_plain = plain and (any(one.ndim for one in plain) or (targets and not isinstance(targets[0], DTensor)))
    if is_on_plain and not trains and not any(one.ndim for one in leaves if isinstance(one, DTensor)):
        # The sharded tensors are merely its scalar arguments.
        args, kwargs = _torch.tensors.tree_map_only(DTensor, _scalar, (args, kwargs))
        return func(*args, **kwargs)
    if func is aten._local_scalar_dense.default:
        return _scalar(first).item()
    if func is aten.copy_.default and isinstance(first, DTensor) and not writes_view and _is_foreign(args[1], first):
        local_tensor(first).copy_(part_for(first, args[1]))
        return first
    adds_to_term = func is aten.add_.Tensor and is_partial(first) and first.ndim and isinstance(args[1], DTensor)
    if adds_to_term and args[1].placements != first.placements:
        # Autograd adds a sharded gradient to one that `no_sync` has left in full.
        local_tensor(first).add_(_torch.distributed.cut_like(_torch.distributed.local_as(args[1]), first), **kwargs)
        return first
    # A write may go by plain indices or a mask, which ranks then compare.
    indexes = bool(plain and targets) and any(one.ndim and not one.is_floating_point() for one in plain)
    has_plain_values = bool(plain) and not indexes and any(one.numel() > 1 for one in plain)
    if writes_view or indexes or not known_operators.is_known(func, args, kwargs, leaves):
        if has_plain_values and not writes_view:
            raise mixed_tensors(func)
        return _run_unknown(func, args, kwargs)
    if known_operators.rounds_terms(func, first, kwargs):
        _meet([term := func(*args, **{**kwargs, "dtype": torch.float32})], "a sum")
        return _replicated(term).to(first.dtype)
    try:
        result = func(*args, **kwargs)
    except Exception as error:
        has_no_rule = isinstance(error, NotImplementedError) or "Sharding propagation failed" in str(error)
        if func is aten._foreach_copy_.default or (has_no_rule and not func.is_view and not has_plain_values):
            return _run_unknown(func, args, kwargs)
        if func.is_view and not all(placement.is_replicate() for placement in first.placements):
            # DTensor refuses some views across ranks, such as of each row.
            return func(_replicated(first), *args[1:], **kwargs)
        if any(one.numel() > 1 for one in plain):
            raise mixed_tensors(func) from error
        raise
    if func is aten.linalg_vector_norm.default and not result.ndim and is_partial(first):
        # A norm of norms, as in clipping. It is needed whole at once, and often logged on one rank only.
        return _replicated(result)
    return result


def split_foreach(call: Callable[[list[Any]], Any], args: Sequence[Any], keys: Sequence[object]) -> Any:
    """Makes one `call` for each key, with the positions of a foreach operator's lists that have it."""
    parts: dict[object, list[int]] = {}
    for place, key in enumerate(keys):
        parts.setdefault(key, []).append(place)
    results: dict[int, Tensor] = {}
    for places in parts.values():
        part = [[arg[at] for at in places] if type(arg) is list and len(arg) == len(keys) else arg for arg in args]
        results.update(zip(places, call(part) or ()))
    return [results[place] for place in sorted(results)] or None


def updates_whole_copy(func: Any, args: Sequence[Any], targets: Sequence[Tensor]) -> bool:
    """Whether it mixes shards into plain tensors of their shapes, as an average from before the sharding does."""
    is_mixing = known_operators.plain_name(func) in ("add", "sub", "lerp", "copy")
    return is_mixing and not any(isinstance(one, DTensor) for one in targets) and bool(_whole_copies(args))


def run_for_whole_copy(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gathers one shard at a time. What it returns is plain."""

    def call(part: Sequence[Any]) -> Any:
        for plain in _whole_copies(part):
            part = _torch.tensors.tree_map_only(DTensor, functools.partial(gathered, device=plain.device), part)
        return func(*part, **kwargs)

    return split_foreach(call, args, range(len(args[0]))) if type(args[0]) is list else call(args)


def _whole_copies(args: Sequence[Any]) -> list[Tensor]:
    """The plain tensors that the first two arguments pair with a shard of their shape."""
    pairs = zip(*args[:2]) if type(args[0]) is type(args[1]) is list else [args[:2]]
    mixed = (pair for a, b in pairs for pair in ((a, b), (b, a)) if isinstance(pair[1], DTensor))
    alike = (one for one, shard in mixed if isinstance(one, Tensor) and one.ndim and one.shape == shard.shape)
    return [one for one in alike if not isinstance(one, DTensor)]


def _replicated(tensor: DTensor) -> Tensor:
    return _torch.distributed.wrap_as(_torch.distributed.local_as(tensor), tensor, None)


def _scalar(tensor: DTensor) -> Tensor:
    """The value of a one-element tensor. If each rank has only a term of it, all must be asking."""
    _meet([tensor], "item()")
    return _all_of(tensor)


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
    for one in tensors if func is aten.stack.default else strangers:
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
    if _is_from_file(value) and value.device_mesh.shape == like.device_mesh.shape and value.shape == like.shape:
        value = _torch.distributed.wrap_as(local_tensor(value), like, value.placements)
    return _torch.distributed.local_as(value, like.placements).detach().contiguous()


def _is_from_file(value: Any) -> bool:
    return isinstance(value, DTensor) and id(value.device_mesh) not in device_mesh.meshes


def _is_foreign(value: Any, tensor: DTensor) -> bool:
    """Whether it is plain, or like `tensor` but from a file, or on the same mesh except that one is offloaded."""
    if not isinstance(value, DTensor):
        return type(value) in (Tensor, torch.nn.Parameter)
    is_apart = value.device_mesh is not tensor.device_mesh and value.device_mesh != tensor.device_mesh
    is_offloaded = is_apart and host_meshes.device_mesh_of(value) == host_meshes.device_mesh_of(tensor)
    return (is_offloaded or _is_from_file(value)) and value.shape == tensor.shape


def refuse_other_ranks_shards(pairs: Iterable[tuple[Any, Any]]) -> None:
    """In each pair, a shard is about to take a value."""
    loaded = [(tensor, value) for tensor, value in pairs if isinstance(tensor, DTensor) and _is_from_file(value)]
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


def _run_whole(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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


def _run_unknown(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A foreach or fused operator runs for each position of its lists, and there often needs no gather."""

    def call(part: list[Any]) -> Any:
        tensors = [item for arg in part if type(arg) is list for item in arg if isinstance(item, Tensor) and item.ndim]
        forms = {(item.shape, getattr(item, "placements", None)) for item in tensors}
        if func is aten._foreach_copy_.default:
            (target,), (source,) = part[:2]
            if isinstance(target, DTensor) and not isinstance(source, DTensor):
                source = _torch.distributed.wrap_as(part_for(target, source), target, target.placements)
            target.copy_(source)
        elif len(forms) != 1 or not _torch.tensors.schema(func).is_mutable or any(map(is_partial, tensors)):
            return _run_whole(func, part, kwargs)
        else:
            local, options = _torch.tensors.tree_map_only(
                DTensor, lambda one: local_tensor(one) if one.ndim else _scalar(one), (part, kwargs)
            )
            if local_tensor(tensors[0]).numel():
                func(*local, **options)

    if known_operators.is_foreach(func):
        return split_foreach(call, args, range(len(args[0])))
    return _run_whole(func, args, kwargs)


def _runtime_of(tensor: DTensor) -> Runtime | None:
    groups = set(host_meshes.device_mesh_of(tensor).get_all_groups())
    return next((one for one in device_mesh.runtimes.values() if groups >= {*one.groups.mesh.get_all_groups()}), None)
