"""`no_sync`, `uneven` and `unsharded`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import Activity
from yafsdp_compile.errors import ShardingError, no_storage_message
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime.runtime import runtime_of
from yafsdp_compile.runtime.uneven import following
from yafsdp_compile.sharding import host_meshes, registry, reshard
from yafsdp_compile.sharding.parameter_access import TensorParallel, split_of
from yafsdp_compile.sharding.shard import shard
from yafsdp_compile.sharding.weight_attributes import share_attributes


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Forward calls in this context get a backward that adds to local gradients and reduces nothing.

    The model's next backward outside it reduces the sum. That saves a reduce for each microbatch, and costs each
    rank the gradients in full. Without it, accumulation is just as correct and stays shard-sized. Offloaded
    parameters are reduced in any case.
    """
    records = _records_of(model, "no_sync")
    before = [record.deferring for record in records]
    for record in records:
        record.deferring = True
    try:
        yield
    finally:
        for record, deferring in zip(records, before):
            record.deferring = deferring


@contextlib.contextmanager
def uneven(model: nn.Module) -> Iterator[None]:
    """Lets ranks evaluate or generate a different number of times, while the model stays sharded.

    Every rank must enter it. One that reaches the end goes on sending its shards until all have. So put your own
    collectives, such as a sum of metrics, after it. Inside, ranks may not run a backward.
    """
    with following(_records_of(model, "uneven")):
        yield


@contextlib.contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Gives every rank the whole model, as plain parameters, and runs no collective until the context ends.

    Every rank must enter it. Inside, ranks may generate, evaluate or export as they please, but not train.
    When it ends, each rank keeps its own rows of any changes. A parameter that was replaced by one of another shape
    or dtype is sharded anew, from rank 0's value, and loses its optimizer state. That takes all ranks, so after an
    exception the old one comes back instead.
    """
    records = _records_of(model, "unsharded")
    modules = {module: shards for module in model.modules() if (shards := dict(registry.own_shards(module)))}
    splits = {id(value): split_of(module, name) for module, shards in modules.items() for name, value in shards.items()}
    paths = {name: value for name, value in model.named_parameters(remove_duplicate=False) if id(value) in splits}
    with _torch.dynamo.real_tensors():
        _check_ranks_agree(records)
        wholes = {id(record.live): _gather(record, splits[id(record.live)]) for record in records}
    guards = [_forbid_training(record, wholes[id(record.live)]) for record in records if record.live.requires_grad]
    marks = {module: mark for module in modules if (mark := registry.mark_of(module))}
    for module, shards in modules.items():
        _torch.tensors.own_parameters(module).update({name: wholes[id(value)] for name, value in shards.items()})
        registry.set_mark(module, replace(marks[module], whole=marks[module].whole | shards.keys(), is_gathered=True))
    try:
        yield
    except BaseException:
        with _torch.dynamo.real_tensors():
            reshard.keep_values(reshard.successors(model, modules, paths, wholes))
        for module, shards in modules.items():
            _torch.tensors.own_parameters(module).update(shards)
        raise
    finally:
        for module in modules:
            registry.set_mark(module, marks[module])
    for guard in guards:
        guard.remove()
    with _torch.dynamo.real_tensors():
        reshard.take_back(model, modules, marks, reshard.successors(model, modules, paths, wholes))


def _records_of(model: nn.Module, caller: str) -> list[Record]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module, not {type(model).__name__}.")
    if not any(registry.mark_of(module) for module in model.modules()):
        if _torch.stack.backend_of(model) is None:
            raise ShardingError(f"{caller} needs a sharded model. Call yafsdp_compile.shard(model) first.")
        # The one-liner would shard it at its first call, which is too late for this context.
        shard(model)
    shards = (value for module in model.modules() for _, value in registry.own_shards(module))
    return list({record: None for value in shards if (record := registry.record_of(value))})


def _check_ranks_agree(records: list[Record]) -> None:
    for runtime in dict.fromkeys(runtime_of(record) for record in records):
        names = [record.name for record in records if runtime_of(record) is runtime]
        facts = {"about to run": "unsharded()", "about to gather": names}
        runtime.meet(Activity.OTHER, facts, remedy="Every rank must enter unsharded(model).")
        runtime.end_epoch()


def _gather(record: Record, split: TensorParallel | None) -> nn.Parameter:
    parameter = record.live
    assert isinstance(parameter, DTensor)
    if parameter.is_meta:
        raise ShardingError(no_storage_message(record.name))
    dims = record.mesh_groups.mesh.ndim
    kept = () if split is None else parameter.placements[dims:]
    placements = (Replicate(),) * (parameter.device_mesh.ndim - len(kept)) + kept
    gathered = host_meshes.on_device(cast(DTensor, parameter.detach())).redistribute(None, placements)
    value = _torch.distributed.finish_collective(gathered.to_local()).clone()
    if split is not None:
        value = DTensor.from_local(value, split.mesh, split.placements, shape=gathered.shape, stride=gathered.stride())
    whole = nn.Parameter(value, parameter.requires_grad)
    if record.encoding is not None:
        return record.encoding.original(whole)
    share_attributes(whole, parameter)
    return whole


def _forbid_training(record: Record, whole: Tensor) -> Any:
    def refuse(gradient: Tensor) -> None:
        raise ShardingError(f"The gradient of {record.name} would be lost. Train outside unsharded(model).")

    return whole.register_hook(refuse)
