"""`shard`: the one-time conversion of a model."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import nearest
from yafsdp_compile.runtime.agreement import agree, digest
from yafsdp_compile.runtime.records import Precision
from yafsdp_compile.sharding import refusals, registry, safety_net, world
from yafsdp_compile.sharding.reads import TensorParallel, install_reads
from yafsdp_compile.sharding.registry import Mark, Sharding
from yafsdp_compile.sharding.retire import repoint_optimizers, retire
from yafsdp_compile.sharding.split import Splitter

Model = TypeVar("Model", bound=nn.Module)

# Counted for each set of ranks, since a rank may also shard models that the others know nothing of.
_model_numbers: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)


def shard(
    model: Model,
    *,
    mesh: DeviceMesh | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    wire_dtype: torch.dtype | None = None,
    secondary_ranks: int | None = None,
    ignore: Iterable[nn.Module | nn.Parameter | str] = (),
) -> Model:
    """Replaces each parameter with this rank's shard of rank 0's value, in place, and returns `model`.

    Call it on every rank. Optimizers that already exist move to the new parameters. A second call shards
    the parameters that were added since, with the same settings.

    Args:
        mesh: one dimension shards; two replicate over the first and shard over the second, which costs
            memory and keeps gathers within the second. By default, all ranks.
        param_dtype: what weights are gathered and computed in. Floating inputs of `model` are cast to it.
            Shards, gradients and optimizer state keep their dtype.
        reduce_dtype: what gradients are summed in. By default `param_dtype`.
        wire_dtype: what gradients are sent in. bfloat16 under a float32 sum halves the bytes of a reduce, which
            then becomes an all-to-all. By default `param_dtype` where that is quicker, and else `reduce_dtype`.
        secondary_ranks: after forward, weights stay sharded over groups of this many ranks, usually one
            host, so that backward gathers within them. Each rank holds 1/`secondary_ranks` of the weights more.
        ignore: modules, parameters or their names that stay as they are. Nobody averages their gradients.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard takes an nn.Module, not {type(model).__name__}.")
    root = _torch.stack.unwrap(model)
    precision = Precision(param_dtype, reduce_dtype, wire_dtype)
    refusals.refuse_wrappers(root.modules())
    refusals.refuse_precision(precision)
    ignored = _ignored_ids(root, ignore)
    fresh = {name: value for name, value in unsharded_parameters(root).items() if id(value) not in ignored}
    refusals.refuse_parameters(fresh)

    earlier = registry.mark_of(root)
    if earlier is not None and mesh is None and secondary_ranks is None and precision == Precision():
        sharding = earlier.sharding
        mesh = sharding.runtime.groups.mesh if sharding.runtime else None
    else:
        mesh = world.find_mesh(mesh, list(fresh.values()))
        sharding = Sharding(None if mesh is None else world.runtime_for(mesh, secondary_ranks), precision)
        if earlier is not None and earlier.sharding != sharding:
            raise ShardingError("The model is already sharded with other settings. Pass them all in one call.")

    splits = {id(value): _tensor_parallel(value) for value in fresh.values()}
    splitter = None
    if mesh is not None and sharding.runtime is not None:
        refusals.refuse_uneven_tensor_parallelism(fresh, mesh)
        splitter = Splitter(sharding.runtime.groups, mesh, world.tensor_parallel_mesh(list(fresh.values())))
        _check_ranks_agree(root, fresh, sharding, splitter)

    safety_net.install()
    _mark(root, sharding, ignored, splits)
    if param_dtype is not None and earlier is None:
        root.register_forward_pre_hook(functools.partial(_cast_inputs, param_dtype), prepend=True, with_kwargs=True)
    if splitter is not None:
        with _torch.dynamo.real_tensors():
            _replace_parameters(root, fresh, splitter)
            _broadcast_buffers(root, splitter)
    return model


def unsharded_parameters(root: nn.Module) -> dict[str, Tensor]:
    """The parameters that no call of `shard` has dealt with, by name."""
    done = set()
    for module in root.modules():
        if (mark := registry.mark_of(module)) is not None:
            for attribute, parameter in _torch.tensors.own_parameters(module).items():
                if mark.sharding.runtime is None or attribute in mark.whole or isinstance(parameter, DTensor):
                    done.add(id(parameter))
    return {name: parameter for name, parameter in root.named_parameters() if id(parameter) not in done}


def _ignored_ids(root: nn.Module, ignore: Iterable[Any]) -> set[int]:
    named: dict[str, Any] = dict(root.named_modules(remove_duplicate=False))
    named.update(root.named_parameters(remove_duplicate=False))
    known = {id(value) for value in named.values()}
    ids: set[int] = set()
    for item in [ignore] if isinstance(ignore, (str, Tensor, nn.Module)) else ignore:
        if isinstance(item, str) and item not in named:
            raise ValueError(f"ignore names {item!r}, which the model lacks. Did you mean {nearest(item, named)!r}?")
        item = named[item] if isinstance(item, str) else item
        if id(item) not in known:
            raise ValueError(f"ignore holds a {type(item).__name__} that is not part of the model.")
        ids.update(map(id, item.parameters() if isinstance(item, nn.Module) else [item]))
    return ids


def _tensor_parallel(parameter: Tensor) -> TensorParallel | None:
    if not isinstance(parameter, DTensor):
        return None
    return TensorParallel(
        parameter.device_mesh, parameter.placements, tuple(_torch.distributed.local_tensor(parameter).shape)
    )


def _check_ranks_agree(root: nn.Module, fresh: dict[str, Tensor], sharding: Sharding, splitter: Splitter) -> None:
    def describe(name: str, tensor: Tensor) -> str:
        notes = " frozen" * (isinstance(tensor, nn.Parameter) and not tensor.requires_grad) + " meta" * tensor.is_meta
        return f"{name} {list(tensor.shape)} {tensor.dtype}{notes}"

    intent = {
        "about to run": "shard()",
        "parameters": [describe(*item) for item in fresh.items()],
        "buffers": [describe(*item) for item in root.named_buffers()],
        "settings": f"{sharding.precision}, {splitter.groups.topology}",
    }
    remedy = "Build the same model on every rank, and pass shard() the same arguments."
    agree(splitter.groups.side, digest(intent), lambda: intent, remedy)


def _mark(root: nn.Module, sharding: Sharding, ignored: set[int], splits: dict[int, TensorParallel | None]) -> None:
    earlier = registry.mark_of(root)
    number = earlier.model if earlier else next(_model_numbers[sharding.runtime and sharding.runtime.groups.side])
    numel = earlier.model_numel if earlier else sum(parameter.numel() for parameter in root.parameters())
    for path, module in root.named_modules():
        own = _torch.tensors.own_parameters(module)
        path = ".".join(part for part in path.split(".") if part != "_orig_mod")
        mark = registry.mark_of(module) or Mark(sharding, path, number, numel)
        whole = {name for name, value in own.items() if id(value) in ignored and id(value) not in splits}
        registry.set_mark(module, replace(mark, whole=mark.whole | whole))
        if reads := {name: splits[id(value)] for name, value in own.items() if id(value) in splits}:
            install_reads(module, mark.sharding.precision.param_dtype, reads)


def _replace_parameters(root: nn.Module, fresh: dict[str, Tensor], splitter: Splitter) -> None:
    replacements = {}
    for old in fresh.values():
        replacements[id(old)] = new = nn.Parameter(splitter.shard(old), old.requires_grad)
        vars(new).update({key: value for key, value in vars(old).items() if key not in vars(new)})
        _torch.tensors.copy_hooks(old, new)
    repoint_optimizers(replacements, splitter.shard)
    for module in root.modules():
        own = _torch.tensors.own_parameters(module)
        own.update({name: replacements[id(old)] for name, old in own.items() if id(old) in replacements})
        if isinstance(module, nn.RNNBase):
            _torch.tensors.refresh_rnn(module)
    for name, old in fresh.items():
        retire(old, name)


def _broadcast_buffers(root: nn.Module, splitter: Splitter) -> None:
    for buffer in root.buffers():
        if not buffer.is_meta and not isinstance(buffer, DTensor) and buffer.layout == torch.strided:
            value = splitter.from_first_rank(buffer)
            if value.device != buffer.device:
                buffer.data = value
            elif not torch.equal(value, buffer):
                buffer.copy_(value)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _torch.tensors.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
