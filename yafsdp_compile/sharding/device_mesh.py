"""Finds or makes the process group and the mesh to shard over."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.process_groups import ORDERED_LAUNCHES, Groups
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.runtime import pipelines
from yafsdp_compile.runtime.context import ContextGroup
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.sharding import registry

log = logging.getLogger("yafsdp_compile")

runtimes: dict[tuple[object, ...], Runtime] = {}
# The meshes that shards are on, by id. A tensor from a file has a copy, with the place of the rank that saved it.
meshes: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()
_trainers_device: ContextVar[torch.device | None] = ContextVar("trainers_device", default=None)


def has_other_ranks() -> bool:
    return (dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))) > 1


def find_mesh(mesh: DeviceMesh | None, parameters: Sequence[Tensor], offload: bool) -> DeviceMesh | None:
    """The data-parallel mesh, or `None` in a plain single process."""
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}. See init_device_mesh.")
    if (split := tensor_parallel_mesh(parameters)) is not None:
        mesh = _remaining_dimensions(mesh or _torch.distributed.root_mesh(split), split)
    if mesh is None:
        return _world_mesh(parameters, offload)
    if mesh.ndim > 2:
        raise ShardingError(
            f"The mesh has {mesh.ndim} data-parallel dimensions. Pass one (shard) or two (replicate, shard)."
        )
    if mesh.get_coordinate() is None:
        raise ShardingError(f"Rank {dist.get_rank()} is not in the mesh {mesh}. Shard only on its ranks.")
    _choose_device(mesh.device_type, parameters, mesh.mesh.flatten().tolist())
    return mesh


def tensor_parallel_mesh(parameters: Sequence[Tensor]) -> DeviceMesh | None:
    meshes = {parameter.device_mesh for parameter in parameters if isinstance(parameter, DTensor)}
    if len(meshes) > 1:
        raise ShardingError("The model's parameters are split over several meshes. Use one tensor-parallel mesh.")
    return meshes.pop() if meshes else None


def _remaining_dimensions(mesh: DeviceMesh, split: DeviceMesh) -> DeviceMesh:
    names = tuple(name for name in mesh.mesh_dim_names or () if name not in (split.mesh_dim_names or ()))
    if not names or split.ndim != 1 or _torch.distributed.root_mesh(mesh) != _torch.distributed.root_mesh(split):
        raise ShardingError(
            "The model is already split with tensor parallelism, so both kinds must be named dimensions of one "
            'mesh: mesh = init_device_mesh(device, (dp, tp), mesh_dim_names=("dp", "tp")), then '
            'parallelize_module(model, mesh["tp"], ...) and shard(model, mesh=mesh["dp"]).'
        )
    return mesh if names == mesh.mesh_dim_names else mesh[names]


def _world_mesh(parameters: Sequence[Tensor], offload: bool) -> DeviceMesh | None:
    devices = {parameter.device for parameter in parameters if not parameter.is_meta}
    if len(devices) > 1:
        raise ShardingError(f"The model is spread over {sorted(map(str, devices))}. Move it to one device.")
    device = devices.pop() if devices else None
    if offload and device is not None and device.type == "cpu":
        # That is where such a model belongs, so it says nothing about where to compute.
        device = None
    if not dist.is_initialized() and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        if offload:
            raise ShardingError(
                "offload=True needs a process group, even of one rank. Launch with `torchrun --nproc-per-node 1`, or "
                "call init_process_group first."
            )
        log.warning("yafsdp: no process group and no torchrun, so this runs as one rank with no communication.")
        return None
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if not dist.is_initialized():
        _make_process_group((_trainers_device.get() or device or accelerator or torch.device("cpu")).type)
    world = dist.group.WORLD
    assert world is not None
    supported = _torch.distributed.group_devices(world)
    # Beside NCCL, gloo is there for checkpoints and objects, and a model on the CPU has only not been moved yet.
    if accelerator and accelerator.type in supported and _torch.distributed.group_backend(world, accelerator) == "gloo":
        accelerator = None
    wishes = _trainers_device.get(), device if device and device.type != "cpu" else None, accelerator
    kind = next((wish.type for wish in wishes if wish is not None and wish.type in supported), "cpu")
    _choose_device(kind, parameters, range(world.size()))
    return DeviceMesh.from_group(world, kind)


@contextlib.contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """In this context the default mesh is on the kind of device that a trainer will put its batches on."""
    token = _trainers_device.set(device)
    try:
        yield
    finally:
        _trainers_device.reset(token)


def _make_process_group(kind: str) -> None:
    os.environ.setdefault(ORDERED_LAUNCHES, "1")
    backend = dist.get_default_backend_for_device(kind)
    # `dcp.async_save` needs gloo too.
    with _torch.distributed.one_gloo_worker() if backend == "gloo" else _torch.distributed.lazy_gloo():
        dist.init_process_group(backend if backend == "gloo" else f"cpu:gloo,{kind}:{backend}")
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())  # type: ignore[func-returns-value]


def _choose_device(kind: str, parameters: Sequence[Tensor], ranks: Collection[int]) -> None:
    """Makes current the process group's device, else the model's, else the user's choice, else the launcher's.

    Device 0 is also where a rank is that has never chosen. So it counts only if the host's first rank has left it.
    """
    if kind == "cpu":
        return
    world, module = dist.group.WORLD, torch.get_device_module(kind)
    assert world is not None
    local = int(os.environ.get("LOCAL_RANK", world.rank() % module.device_count()))
    first, launchers = world.rank() - local, local % module.device_count()
    own = world.bound_device_id or next((p.device for p in parameters if p.device.type == kind), None)
    index = own.index if own is not None else module.current_device() if module.is_initialized() else launchers
    store, place = world.get_group_store(), f"{index} of {os.environ.get('CUDA_VISIBLE_DEVICES')}"
    if local == 0:
        store.set(f"yafsdp/device/{first}", place)
    elif index == 0 and launchers != 0 and world.bound_device_id is None:
        is_taken = store.get(f"yafsdp/device/{first}").decode() == place if first in ranks else own is None
        index = launchers if is_taken else index
    module.set_device(index)


def runtime_for(mesh: DeviceMesh, secondary_ranks: int | None, context_ranks: int | None = None) -> Runtime:
    """Models on the same groups share a runtime, and with it the arena."""
    plan = MeshPlan.of(mesh.size(), mesh.size() // mesh.shape[-1], secondary_ranks, context_ranks)
    key = (*mesh.get_all_groups(), mesh.device_type, plan)
    if key not in runtimes:
        pipelines.install()
        runtimes[key] = Runtime(
            Groups(mesh, plan.secondary_ranks, plan.context_ranks),
            lambda names: registry.find(runtimes[key], names),
            lambda model: registry.find_encoded(runtimes[key], model),
        )
        if plan.context_ranks > 1:
            ContextGroup(runtimes[key])
    return runtimes[key]
