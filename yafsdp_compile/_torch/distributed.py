"""DTensor and process groups."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["StridedShard"]


def local_tensor(tensor: Tensor) -> Tensor:
    return tensor._local_tensor  # type: ignore[attr-defined]


def wrap_like(local: Tensor, model: Tensor) -> Tensor:
    """`DTensor.from_local` with the layout of `model`, at a tenth of the cost."""
    return DTensor(local, model._spec, requires_grad=False)  # type: ignore[attr-defined,call-arg,arg-type]


def finish_collective(tensor: Tensor) -> Tensor:
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def join_meshes(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate([outer, inner])


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout  # type: ignore[attr-defined]


def group_backend(group: dist.ProcessGroup, device: torch.device) -> str:
    return group._get_backend(device).name().lower()


def group_devices(group: dist.ProcessGroup) -> set[str]:
    return {device.type for device in group._device_types}


def unlisted_gloo_group(name: str, ranks: list[int], timeout: timedelta) -> dist.ProcessGroup:
    """A group that only `ranks` make, and that torch does not count.

    `new_group` names a group by how many came before it, so it hangs if ranks have made different numbers.
    """
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    place = ranks.index(dist.get_rank()), len(ranks)
    group, kind = dist.ProcessGroup(store, *place), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, *place, timeout))
    return group


def all_gather_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> dist.Work:
    options = torch._C._distributed_c10d.AllgatherOptions()
    options.asyncOp = True
    call = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return call(outputs, inputs, options)


def reduce_scatter_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> dist.Work:
    options = dist.ReduceScatterOptions()
    options.asyncOp = True
    call = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return call(outputs, inputs, options)
