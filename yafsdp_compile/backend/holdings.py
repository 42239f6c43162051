"""What a rank holds on its device whatever the plan: shards, their gradients, optimizer state and buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Optimizer

from yafsdp_compile import _torch
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.retire import live_objects


class Share(NamedTuple):
    """A rank's part of one parameter. `states` counts the optimizer's tensors of that size.

    An optimizer that is `batched` makes a temporary for all its parameters at once, and one that is `fused` none.
    """

    nbytes: int
    trained: bool
    layout: Layout | None
    states: int = 2
    batched: bool = False
    fused: bool = True
    on_device: bool = True


@dataclass(frozen=True)
class Holdings:
    """`others` are the bytes of buffers and of all else that is there. `host` is what activations may pin."""

    shares: tuple[Share, ...]
    others: int
    shard_dtype: torch.dtype
    capacity: int
    host: int
    tiled_loss: bool = False

    @property
    def layouts(self) -> list[Layout]:
        return [share.layout for share in self.shares if share.layout is not None]

    @property
    def resident(self) -> int:
        """Gradients count throughout, as they do from the second microbatch on."""
        return sum(one.nbytes * (1 + one.trained * (1 + one.states)) for one in self.shares if one.on_device)

    @property
    def optimizer_scratch(self) -> int:
        stepped = [one for one in self.shares if one.trained and one.on_device and not one.fused]
        largest = max((one.nbytes for one in stepped), default=0)
        return max(sum(one.nbytes for one in stepped if one.batched), 3 * largest)

    @property
    def full_gradients(self) -> int:
        """What `no_sync` would add."""
        return sum(one.nbytes * one.layout.ranks for one in self.shares if one.trained and one.layout is not None)


def live_holdings(runtime: Runtime) -> Holdings:
    """Of all models on this mesh. A parameter that no optimizer has yet is taken to be for the default AdamW."""
    device = runtime.groups.device
    marks = {module: registry.mark_of(module) for module in registry.marked_modules()}
    modules = [module for module, mark in marks.items() if mark is not None and mark.sharding.runtime is runtime]
    parameters = {id(one): one for module in modules for one in module.parameters(recurse=False)}
    optimizers = [optimizer for optimizer in live_objects(Optimizer) if "param_groups" in vars(optimizer)]
    groups = {id(one): (each, group) for each in optimizers for group in each.param_groups for one in group["params"]}
    shares, counted = [], list[Any]()
    for key, parameter in parameters.items():
        record, (optimizer, group) = registry.record_of(parameter), groups.get(key, (None, {}))
        nbytes = record.layout.piece_numel * parameter.itemsize if record else _local(parameter).nbytes
        batched = device.type != "cpu" if group.get("foreach") is None else group["foreach"]
        facts = (
            _states(optimizer, group),
            batched,
            bool(group.get("fused")),
            not (record and record.offload),
        )
        shares.append(Share(nbytes, parameter.requires_grad, record.layout if record else None, *facts))
        counted += [parameter, parameter.grad, optimizer.state.get(parameter) if optimizer else None]
        counted += [record.kept, runtime.encoder.sent.get(record)] if record else []
    if device.type == "cpu":
        others = _bytes_on(device, (buffer for module in modules for buffer in module.buffers(recurse=False)))
    else:
        known = _bytes_on(device, [*counted, runtime.conductor.effects.arena.memory])
        others = max(0, torch.get_device_module(device).memory_allocated(device) - known)
    dtype = max(parameters.values(), key=lambda one: one.numel() * one.requires_grad).dtype
    capacities = runtime.groups.capacity, runtime.groups.host_capacity // 2
    tiled_loss = any(mark.tiled_loss for mark in map(marks.get, modules) if mark)
    return Holdings(tuple(shares), others, dtype, *capacities, tiled_loss)


def _states(optimizer: Optimizer | None, group: Mapping[str, Any]) -> int:
    return int(bool(group["momentum"])) if isinstance(optimizer, SGD) else 2 + bool(group.get("amsgrad"))


def _local(tensor: Tensor) -> Tensor:
    return _torch.distributed.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def _bytes_on(device: torch.device, values: Iterable[Any]) -> int:
    tensors = {id(one): _local(one) for one in _torch.tensors.tree_leaves(list(values)) if isinstance(one, Tensor)}
    return sum(one.numel() * one.itemsize for one in tensors.values() if one.device.type == device.type)
