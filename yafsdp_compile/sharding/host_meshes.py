"""The meshes of offloaded shards: like the model's own, but on the CPU, with gloo groups over the same ranks.

NCCL cannot reduce a CPU tensor. On a host mesh, whatever `DTensor` does with a shard needs no device: the norm in
clipping, `full_tensor`, a checkpoint. Gathers and reduces of a step never use it.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.streams import host_empty

_host_meshes: dict[tuple[object, ...], DeviceMesh] = {}
# The mesh that each of them stands for, and this rank's device in it.
_originals: dict[DeviceMesh, tuple[DeviceMesh, torch.device]] = {}


def host_mesh_of(mesh: DeviceMesh, device: torch.device) -> DeviceMesh:
    """All ranks of `mesh` must ask for it together."""
    key = (mesh, *mesh.get_all_groups())
    if key not in _host_meshes:
        timeout = _torch.distributed.group_timeout(mesh.get_group(0), device)
        groups = [_gloo_group(mesh, dim, timeout) for dim in range(mesh.ndim)]
        # Meshes compare by ranks and names, and on a CPU this one must not pass for its original.
        names = tuple(f"{name}_host" for name in mesh.mesh_dim_names or ("replicate", "shard")[-mesh.ndim :])
        group = groups if mesh.ndim > 1 else groups[0]
        _host_meshes[key] = DeviceMesh.from_group(group, "cpu", mesh.mesh, mesh_dim_names=names)
    _originals[_host_meshes[key]] = mesh, device
    return _host_meshes[key]


def original_of(tensor: Any) -> tuple[DeviceMesh, torch.device] | None:
    """Only an offloaded shard has one, and what is computed from such."""
    return _originals.get(tensor.device_mesh) if _originals and isinstance(tensor, DTensor) else None


def device_mesh_of(tensor: DTensor) -> DeviceMesh:
    return original[0] if (original := original_of(tensor)) else tensor.device_mesh


def on_device(tensor: DTensor) -> DTensor:
    """What the shard would be if it were not offloaded, so that it gathers over the fast links. It may be a copy."""
    if (original := original_of(tensor)) is None:
        return tensor
    mesh, device = original
    local = _torch.distributed.local_tensor(tensor).detach().to(device)
    return DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())


def to_host(local: Tensor, device: torch.device) -> Tensor:
    """A copy that `device` can read while the host goes on."""
    if local.is_meta:
        return local.new_empty(local.shape)
    return host_empty(local.shape, local.dtype, device).copy_(local.detach())


def kept_on_host(tensor: Tensor) -> Tensor:
    """`tensor`, unless it is an offloaded shard that something has taken out of pinned memory."""
    if (original := original_of(tensor)) is None or (local := _torch.distributed.local_tensor(tensor)).is_meta:
        return tensor
    _, device = original
    if local.is_cpu and (device.type == "cpu" or not local.numel() or local.is_pinned()):
        return tensor
    return _torch.distributed.wrap_like(to_host(local, device), tensor)


@_torch.distributed.one_gloo_worker()
def _gloo_group(mesh: DeviceMesh, dim: int, timeout: timedelta) -> dist.ProcessGroup:
    own, world = dist.get_process_group_ranks(mesh.get_group(dim)), dist.group.WORLD
    assert world is not None
    # With a bound device, the ranks outside a new group would ask NCCL for a split that those inside never join.
    if mesh.size() == world.size() and (len(own) == world.size() or world.bound_device_id is None):
        parts = mesh.mesh.movedim(dim, -1).reshape(-1, len(own)).tolist()
        return dist.new_subgroups_by_enumeration(parts, timeout, "gloo")[0]  # type: ignore[return-value]
    return dist.new_group(own, timeout, "gloo", use_local_synchronization=True)  # type: ignore[return-value]
