"""`explain`, and the settings that it reads from its arguments and the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.backend.lowering import Target
from yafsdp_compile.backend.options import parse_options
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.report.formats import Report
from yafsdp_compile.report.live import latest_step
from yafsdp_compile.report.planned_shards import find_weights
from yafsdp_compile.report.tracing import Setup, trace_model
from yafsdp_compile.schedule.hardware import default_hardware
from yafsdp_compile.schedule.memory import Holdings, Share
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.sharding import refusals, registry
from yafsdp_compile.sharding.placements import Placer

_DEFAULT_WORLD_SIZE = 8


def explain(
    model: nn.Module,
    /,
    *args: Any,
    world_size: int | None = None,
    options: Mapping[str, Any] | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    wire_dtype: torch.dtype | None = None,
    replicas: int | None = None,
    secondary_ranks: int | None = None,
    device: str | torch.device | None = None,
    offload: bool = False,
    placement: Placer | None = None,
    expert_ranks: int | None = None,
    context_ranks: int | None = None,
    optimizer_bytes: float | None = None,
    **kwargs: Any,
) -> Report:
    """Reports what the backend makes of `model(*args, **kwargs)`, and simulates a training step.

    It runs in one process, never communicates, and leaves the model as it is. The model may be on the meta
    device. With no inputs, it reports the graphs that a compiled model ran in its latest step.

    The inputs are one rank's batch, or with `context_ranks` one group's. A keyword that `shard` has means the same.

    Args:
        world_size: by default that of the sharded model, else that of the process group, else 8.
        options: as for `torch.compile`.
        replicas: the first dimension of a two-dimensional mesh.
        device: the device type to plan for. If this machine lacks it, the CPU's operators stand in.
        optimizer_bytes: the optimizer's state for each trained element. By default it is AdamW's.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain takes an nn.Module, not {type(model).__name__}.")
    precision = Precision(param_dtype, reduce_dtype, wire_dtype)
    settings = replicas, secondary_ranks, device, placement, expert_ranks, context_ranks
    if args or kwargs:
        setup = find_setup(model, world_size, options, precision, *settings, offload, optimizer_bytes)
        trace, holdings = trace_model(model, args, kwargs, setup), setup.holdings
        if not any(region.graphs.weights for region in trace.regions):
            raise ShardingError(f"This call of {type(model).__name__} reads no parameter, so nothing is sharded.")
    elif precision != Precision() or any(
        one is not None for one in (world_size, options, *settings, offload or None, optimizer_bytes)
    ):
        raise TypeError(
            "Without inputs, explain reports what has run, and takes no settings. Pass example inputs as well."
        )
    else:
        trace = latest_step(model)
        records = {one: registry.record_of(one) for one in model.parameters()}
        holdings = Holdings.of(
            {one: Share.of(one, record.layout if record else None) for one, record in records.items()}
        )

    title, parameters = type(_torch.stack.unwrap(model)).__name__, sum(one.numel() for one in model.parameters())
    return Report(title=title, parameters=parameters, holdings=holdings, **vars(trace))


def find_setup(
    model: nn.Module,
    world_size: int | None,
    options: Mapping[str, Any] | None,
    precision: Precision,
    replicas: int | None = None,
    secondary_ranks: int | None = None,
    device: str | torch.device | None = None,
    placement: Placer | None = None,
    expert_ranks: int | None = None,
    context_ranks: int | None = None,
    offload: bool = False,
    optimizer_bytes: float | None = None,
) -> Setup:
    """Checks the settings. Those left out are the ones that the model was sharded with, if it was."""
    parsed = parse_options(options)
    refusals.refuse_precision(precision)
    refusals.refuse_wrappers(model.modules())
    mark = registry.mark_of(_torch.stack.unwrap(model))
    runtime = None if mark is None else mark.sharding.runtime
    if mark is not None and precision == Precision():
        precision = mark.sharding.precision
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ShardingError(f"{name} has no shape yet. Run the model once before you explain it.")
        if isinstance(parameter, DTensor) and not (
            runtime and parameter.device_mesh.size() == runtime.groups.mesh.size()
        ):
            raise ShardingError(
                f"{name} is split by tensor parallelism, which cannot be traced in one process. Run the compiled "
                f"model for a step, and call explain(model) without inputs."
            )

    if runtime is not None and world_size is None:
        known = runtime.groups.topology
        world_size = known.world_size
        replicas, secondary_ranks = replicas or known.replicas, secondary_ranks or known.secondary_ranks
        context_ranks = context_ranks or known.context_ranks
    elif world_size is None:
        in_group = dist.is_initialized() and dist.get_world_size() > 1
        world_size = dist.get_world_size() if in_group else _DEFAULT_WORLD_SIZE
    topology = MeshPlan.of(world_size, 1 if replicas is None else replicas, secondary_ranks, context_ranks)
    if world_size == 1:
        raise ValueError("A single rank shards nothing. Pass a world_size of 2 or more.")

    own = next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))
    own = own if runtime is None else runtime.groups.device
    try:
        wanted = own if device is None or torch.device(device).type in (own.type, "meta") else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be a device type such as 'cpu' or 'cuda', not {device!r}.") from None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # The CPU has fused attention too, whereas the meta device falls back to the full matrix of scores.
    traced = wanted if accelerator is not None and accelerator.type == wanted.type else torch.device("cpu")
    if runtime is not None and topology == runtime.groups.topology.on_hosts(None):
        topology = runtime.groups.topology
        hardware = parsed.hardware or (runtime.groups.hardware if wanted == own else default_hardware(wanted))
    else:
        hardware = parsed.hardware or default_hardware(wanted)
        topology = topology.on_hosts(hardware.ranks_per_host)
    numel = sum(parameter.numel() for parameter in model.parameters())
    buffers = sum(buffer.numel() * buffer.itemsize for buffer in model.buffers())
    weights = find_weights(model, topology.shard_ranks, precision, offload, placement, expert_ranks)
    shares = {one: Share.of(one, weights[id(one)].layout if id(one) in weights else None) for one in model.parameters()}
    if optimizer_bytes is not None:
        shares = {one: share._replace(state=optimizer_bytes / one.itemsize) for one, share in shares.items()}
    # A host is taken to have as much to spare for each device as that device has.
    holdings = Holdings.of(shares, buffers, hardware.memory_bytes, hardware.memory_bytes)
    return Setup(parsed, Target(topology, hardware, numel), precision, traced, holdings, weights)
