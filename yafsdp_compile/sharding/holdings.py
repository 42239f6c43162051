"""Finds what a rank holds on its device now: shards, their gradients, optimizer state and all else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Muon, Optimizer

from yafsdp_compile import _torch
from yafsdp_compile._torch.distributed import local_tensor
from yafsdp_compile.encodings.base import leaves_of
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.schedule.memory import Holdings, Share
from yafsdp_compile.sharding import registry

# The bytes of an element of a moment, by the end of the optimizer's name.
_TORCHAO = {"8bit": 1, "4bit": 0.5, "WFp8": 1, "mFp8": 1}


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
        # A hook may only watch. One that steps has an optimizer for its parameter alone.
        is_alone = optimizer is not None and [len(each["params"]) for each in optimizer.param_groups] == [1]
        frees = is_alone and _torch.tensors.is_stepped_in_backward(parameter)
        facts = _state(optimizer, group, parameter), batched and not frees, bool(group.get("fused")), not frees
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


def _state(optimizer: Optimizer | None, group: Mapping[str, Any], parameter: Tensor) -> float:
    """Before its first step, an optimizer that is not known is taken to keep what AdamW does."""
    shard = local_tensor(parameter)
    if optimizer is not None and optimizer.state.get(parameter) and (nbytes := _bytes_on(shard.device, [shard])):
        return _bytes_on(shard.device, [optimizer.state[parameter]]) / nbytes
    name, moments = type(optimizer).__name__, 2 + bool(group.get("amsgrad"))
    if type(optimizer).__module__.startswith("torchao.") and name[-4:] in _TORCHAO:
        # It quantizes only a shard of whole blocks, each of which has a scale.
        block = vars(optimizer)["block_size"]
        is_narrow = shard.numel() >= 4096 and shard.numel() % block == 0
        return moments * (_TORCHAO[name[-4:]] + 4 / block) / shard.itemsize if is_narrow else moments
    return int(bool(group["momentum"])) if isinstance(optimizer, (SGD, Muon)) else moments


def _bytes_on(device: torch.device, values: list[Any]) -> int:
    tensors = {id(one): one for one in _torch.tensors.tree_leaves(values) if isinstance(one, Tensor)}
    plain = (inner for one in tensors.values() for inner in leaves_of(local_tensor(one)))
    return sum(one.numel() * one.itemsize for one in plain if one.device.type == device.type)
