"""DTensor and process groups."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["StridedShard"]

# Before, DTensor's path in C++ passes over the `__torch_dispatch__` of a subclass.
SUBCLASS_SEES_OPERATORS = torch.__version__ >= "2.13"
_LAZY = "TORCH_GLOO_LAZY_INIT"


def local_tensor(tensor: Tensor) -> Tensor:
    """A plain tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def local_tensors(tensors: Sequence[Any]) -> list[Tensor]:
    return [tensor._local_tensor for tensor in tensors]


def are_like_shards(tensors: Sequence[Any]) -> bool:
    """Whether all are `DTensor`s of one shape that are cut alike, along one dimension. It is quick."""
    first = getattr(tensors[0], "_spec", None)
    if first is None or len(first.placements) != 1 or type(first.placements[0]) is not Shard:
        return False
    for tensor in tensors[1:]:
        spec = getattr(tensor, "_spec", None)
        if spec is None or spec.placements != first.placements or spec.tensor_meta.shape != first.tensor_meta.shape:
            return False
    return True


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


def set_local(tensor: Any, local: Tensor) -> None:
    tensor._local_tensor = local


def make_replica(tensor: Any, whole: Tensor) -> None:
    """Changes its placements in place."""
    tensor._local_tensor, tensor._spec = whole, _spec(tensor, None, whole.dtype)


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


def adopt_job_timeout(group: dist.ProcessGroup, device: torch.device) -> None:
    """A mesh makes its groups with torch's default time-out, whatever the job's is. Another one is the user's."""
    c10d, world = dist.distributed_c10d, dist.group.WORLD
    assert world is not None
    if group_timeout(group, device) in (c10d.default_pg_timeout, c10d.default_pg_nccl_timeout):
        own = device if device.type in group_devices(world) else world._device_types[0]
        set_timeout: Any = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout
        set_timeout(group_timeout(world, own), group)


def group_backend(group: dist.ProcessGroup, device: torch.device) -> str:
    return group._get_backend(device).name().lower()


def group_devices(group: dist.ProcessGroup) -> set[str]:
    return {device.type for device in group._device_types}


def blocking_collective() -> tuple[str, list[int]] | None:
    """The collective that the main thread is in, and its ranks, if none of them can leave before all have come."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None or frame.f_globals is not vars(dist.distributed_c10d):
        return None
    if not (name := frame.f_code.co_name).startswith(("barrier", "all_", "reduce_scatter")):
        return None
    # Our own groups for meetings are not listed.
    group: Any = frame.f_locals.get("group") or dist.group.WORLD
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else (name, [*ranks])


def collectives_issued() -> dict[str, int]:
    """How many collectives this rank has queued in each of its groups for GPUs, by the group's name."""
    cuda, groups = torch.device("cuda"), list(dist.distributed_c10d._world.pg_map)
    backends: Any = {group.group_name: group._get_backend(cuda) for group in groups if cuda in group._device_types}
    return {
        name: one._get_sequence_number_for_group() for name, one in backends.items() if "nccl" in one.name().lower()
    }


class _Gloo(dist.ProcessGroupGloo):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
        gloo: Any = type(self)
        options, interfaces = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
        devices = [gloo.create_device(interface=name) for name in interfaces if name]
        options._devices, options._threads, options._timeout = devices or [gloo.create_default_device()], 1, timeout
        super().__init__(store, rank, size, options)


@contextlib.contextmanager
def one_gloo_worker() -> Iterator[None]:
    """The gloo groups that are made in this context get one worker thread, in place of two.

    Two note each finished collective in one string, with no lock (`ProcessGroupGloo::runLoop`). That can corrupt the
    heap when many small collectives run on a busy host.
    """
    c10d: Any = dist.distributed_c10d
    usual, c10d.ProcessGroupGloo = c10d.ProcessGroupGloo, _Gloo
    try:
        yield
    finally:
        c10d.ProcessGroupGloo = usual


@contextlib.contextmanager
def lazy_gloo() -> Iterator[None]:
    """The gloo groups that are made in this context connect two ranks when they first talk, and not all at once."""
    before, os.environ[_LAZY] = os.environ.get(_LAZY), "1"
    try:
        with one_gloo_worker():
            yield
    finally:
        os.environ.pop(_LAZY) if before is None else os.environ.update({_LAZY: before})


def unlisted_gloo_group(name: str, ranks: list[int], timeout: timedelta) -> dist.ProcessGroup:
    """A lazy group that only `ranks` make, and that torch does not count.

    `new_group` names a group by how many came before it, so it hangs if ranks have made different numbers.
    """
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    place = ranks.index(dist.get_rank()), len(ranks)
    group, kind = dist.ProcessGroup(store, *place), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    with lazy_gloo():
        group._register_backend(torch.device("cpu"), kind, _Gloo(store, *place, timeout))
    return group
