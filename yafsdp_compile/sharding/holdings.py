"""Finds what a rank holds on its device now: shards, their gradients, optimizer state and all else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from yafsdp_compile import _torch
from yafsdp_compile._torch.distributed import local_tensor
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.schedule.memory import Holdings, Share
from yafsdp_compile.sharding import registry


def live_holdings(runtime: Runtime) -> Holdings:
    """Of all models on this mesh. A parameter that no optimizer has yet is taken to be for the default AdamW."""
    device = runtime.groups.device
    modules = registry.marks_on(runtime)
    parameters = {id(one): one for module in modules for one in module.parameters(recurse=False)}
    optimizers = _torch.optimizers.live_optimizers()
    groups = {id(one): (each, group) for each in optimizers for group in each.param_groups for one in group["params"]}
    shares, counted = {}, list[Any]()
    for key, parameter in parameters.items():
        record, (optimizer, group) = registry.record_of(parameter), groups.get(key, (None, {}))
        batched = device.type != "cpu" if group.get("foreach") is None else group["foreach"]
        facts = _states(optimizer, group), batched, bool(group.get("fused"))
        shares[parameter] = Share.of(parameter, record.layout if record else None, *facts)
        counted += [parameter, parameter.grad, optimizer.state.get(parameter) if optimizer else None]
        counted += [record.kept, runtime.encoder.sent.get(record)] if record else []
    if device.type == "cpu":
        others = _bytes_on(device, [buffer for module in modules for buffer in module.buffers(recurse=False)])
    else:
        known = _bytes_on(device, [*counted, runtime.player.arena.memory])
        others = max(0, torch.get_device_module(device).memory_allocated(device) - known)
    capacities = runtime.groups.capacity, runtime.groups.host_capacity // 2
    tiled_loss = any(mark.tiled_loss for mark in modules.values())
    return Holdings.of(shares, others, *capacities, tiled_loss)


def _states(optimizer: Optimizer | None, group: Mapping[str, Any]) -> int:
    return int(bool(group["momentum"])) if isinstance(optimizer, SGD) else 2 + bool(group.get("amsgrad"))


def _bytes_on(device: torch.device, values: list[Any]) -> int:
    tensors = {id(one): local_tensor(one) for one in _torch.tensors.tree_leaves(values) if isinstance(one, Tensor)}
    return sum(one.numel() * one.itemsize for one in tensors.values() if one.device.type == device.type)
