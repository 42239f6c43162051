"""DTensor and process groups."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["StridedShard"]

# Before, DTensor's path in C++ passes over the `__torch_dispatch__` of a subclass.
SUBCLASS_SEES_OPERATORS = torch.__version__ >= "2.13"
_LAZY = "TORCH_GLOO_LAZY_INIT"


def local_tensor(tensor: Tensor) -> Tensor:
    return tensor._local_tensor  # type: ignore[attr-defined]


def local_tensors(tensors: Sequence[Any]) -> list[Tensor]:
    return [tensor._local_tensor for tensor in tensors]


def wrap_like(local: Tensor, model: Tensor) -> Tensor:
    """`DTensor.from_local` with the layout of `model`, at a tenth of the cost."""
    # `__init__` does nothing, slowly.
    return DTensor.__new__(type(model), local, model._spec, requires_grad=False)  # type: ignore[attr-defined,call-arg,arg-type]


def local_as(tensor: Any, placements: Sequence[Placement] | None = None) -> Tensor:
    """This rank's part under other placements, by default all of it. Autograd takes no part."""
    return _moved(tensor._local_tensor, tensor._spec, _spec(tensor, placements, tensor.dtype))


def cut_like(whole: Tensor, model: Any) -> Tensor:
    """This rank's part of a tensor that all ranks have, placed as `model` is."""
    return _moved(whole, _spec(model, None, whole.dtype), _spec(model, model.placements, whole.dtype))


def wrap_as(local: Tensor, model: Any, placements: Sequence[Placement] | None) -> Tensor:
    """Like `wrap_like`, in the dtype of `local`, and replicated unless there are `placements`."""
    return DTensor.__new__(type(model), local, _spec(model, placements, local.dtype), requires_grad=False)  # type: ignore[call-arg,arg-type]


def replica_on(value: Tensor, model: Any) -> Tensor:
    """A tensor that all ranks have, as one of the type and mesh of `model`."""
    mesh, meta = model.device_mesh, TensorMeta(value.shape, value.stride(), value.dtype)
    spec = DTensorSpec(mesh, (Replicate(),) * mesh.ndim, meta)
    return DTensor.__new__(type(model), value, spec, requires_grad=False)  # type: ignore[call-arg,arg-type]


def local_box(tensor: Any, coordinate: Sequence[int]) -> tuple[slice, ...]:
    """The part of a whole tensor that the rank at this place in its mesh holds."""
    mesh, placements = tensor.device_mesh, tensor.placements
    sizes, starts = _compute_local_shape_and_global_offset(tensor.shape, mesh.shape, list(coordinate), placements)
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))


def _spec(model: Any, placements: Sequence[Placement] | None, dtype: torch.dtype) -> DTensorSpec:
    mesh = model.device_mesh
    meta = TensorMeta(model.shape, model.stride(), dtype)
    return DTensorSpec(mesh, tuple(placements or [Replicate()] * mesh.ndim), meta)


def _moved(local: Tensor, old: DTensorSpec, new: DTensorSpec) -> Tensor:
    return finish_collective(redistribute_local_tensor(local, old, new))


def set_data(tensor: Any, value: Any) -> None:
    """What `tensor.data = value` should do. torch copies only what C++ knows of."""
    Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
    tensor._local_tensor, tensor._spec = value._local_tensor, value._spec


def allow_foreach(kind: Any) -> None:
    """Optimizers and clipping choose their foreach kernels by exact type, from lists that DTensor joins in this way."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    for known in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        known.append(kind)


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
    """A group that only `ranks` make, and that torch does not count. It connects two ranks when they first talk.

    `new_group` names a group by how many came before it, so it hangs if ranks have made different numbers.
    """
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    place = ranks.index(dist.get_rank()), len(ranks)
    group, kind = dist.ProcessGroup(store, *place), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    # gloo reads this when it makes its device. Asking for a device ourselves would ignore GLOO_SOCKET_IFNAME.
    before = os.environ.get(_LAZY)
    os.environ[_LAZY] = "1"
    try:
        group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, *place, timeout))
    finally:
        os.environ.pop(_LAZY) if before is None else os.environ.update({_LAZY: before})
    return group


# Unless it is `asynchronous`, NCCL runs a collective on the current stream, and there may be no work to wait for.


def all_gather_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor], asynchronous: bool) -> Any:
    options = torch._C._distributed_c10d.AllgatherOptions()
    options.asyncOp = asynchronous
    call = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return call(outputs, inputs, options)


def reduce_scatter_coalesced(
    group: Any, outputs: Sequence[Tensor], inputs: list[Tensor], average: bool, asynchronous: bool
) -> Any:
    options = dist.ReduceScatterOptions()
    options.reduceOp, options.asyncOp = dist.ReduceOp.AVG if average else dist.ReduceOp.SUM, asynchronous  # type: ignore[assignment]
    call = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return call(outputs, inputs, options)


def all_to_all_coalesced(group: Any, outputs: Sequence[Sequence[Tensor]], inputs: list[list[Tensor]]) -> list[Any]:
    """Several all-to-alls in one launch, on the current stream. Each has a tensor for each rank."""
    options, device = dist.AllToAllOptions(), inputs[0][0].device
    options.asyncOp = False
    group._start_coalescing(device)
    for pair in zip(outputs, inputs):
        group.alltoall(*pair, options)
    return [group._end_coalescing(device)]


def registered_memory(group: dist.ProcessGroup, device: torch.device, nbytes: int) -> tuple[Tensor, Any] | None:
    """Bytes from NCCL's allocator, and their pool, if this machine gains from registering them."""
    backend: Any = group._get_backend(device)
    if not backend.supports_tensor_alloc(device):
        return None
    pool = torch.cuda.MemPool(backend.mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
    backend.register_mem_pool(pool)
    return memory, pool


def deregister_pool(group: dist.ProcessGroup, device: torch.device, pool: Any) -> None:
    torch.cuda.synchronize(device)
    group._get_backend(device).deregister_mem_pool(pool)  # type: ignore[attr-defined]
