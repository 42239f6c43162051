"""Moves values between a whole tensor and this rank's shard of it. A plain tensor is its own shard."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.streams import host_empty
from yafsdp_compile.encodings.packed import Packed
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.sharding import host_meshes, registry
from yafsdp_compile.sharding.device_mesh import has_other_ranks
from yafsdp_compile.weights import ranks


def device_of(model: nn.Module) -> torch.device:
    """Where the model's meta tensors get their storage, except for offloaded shards."""
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            return torch.empty(0, device=host_meshes.device_mesh_of(parameter).device_type).device
    real = [parameter.device for parameter in model.parameters() if not parameter.is_meta]
    if len(real) < len(list(model.parameters())) and has_other_ranks():
        raise ShardingError(
            "The model is on the meta device and not sharded, so every rank would hold all of it. "
            "Call yafsdp_compile.shard(model) first."
        )
    # A single process has no mesh, and its shards are plain tensors.
    return real[0] if real else torch.empty(0, device=default_device()).device


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def packing_of(tensor: Tensor) -> Packed | None:
    """If `tensor` holds the bytes of a quantized weight."""
    record = registry.record_of(tensor) if tensor.dtype == torch.uint8 else None
    return record.encoding if record is not None and isinstance(record.encoding, Packed) else None


def as_stored(tensor: Tensor) -> Tensor:
    """A meta tensor like the one that an unquantized checkpoint would have for it."""
    if (packed := packing_of(tensor)) is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return packed.from_stored(torch.empty(packed.shape, dtype=packed.dtype, device="meta"))


def allocate(like: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    shape = like.to_local().shape if isinstance(like, DTensor) else like.shape
    if device.type != "meta" and host_meshes.original_of(like) is not None:
        return host_empty(shape, dtype or like.dtype, device)
    return torch.empty(shape, dtype=dtype or like.dtype, device=device)


def cut(source: Any, like: Tensor, shard: Tensor) -> Tensor:
    """Copies this rank's part of `like` from `source`, a whole tensor in memory or in a file, into `shard`."""
    if like.ndim == 0:
        return shard.copy_(source[...])
    if shard.numel():
        for box in itertools.product(*(_runs(like, dim) for dim in range(like.ndim))):
            in_whole, in_shard = zip(*box)
            shard[in_shard] = source[in_whole]
    return shard


def _runs(like: Tensor, dim: int) -> list[tuple[slice, slice]]:
    """The stretches of `dim` that this rank holds, each as a slice of the whole and of the shard."""
    if not isinstance(like, DTensor) or all(getattr(p, "dim", None) != dim for p in like.placements):
        return [(slice(None), slice(None))]
    # Torch shards the indices themselves, so this is right for any placement, strided ones included.
    indices = torch.arange(like.shape[dim]).view([-1 if d == dim else 1 for d in range(like.ndim)])
    placements = [p if getattr(p, "dim", None) == dim else Replicate() for p in like.placements]
    own = distribute_tensor(indices, like.device_mesh, placements, src_data_rank=None).to_local().flatten()
    edges = [0, *((own.diff() != 1).nonzero().flatten() + 1).tolist(), len(own)]
    return [(slice(int(own[a]), int(own[b - 1]) + 1), slice(a, b)) for a, b in itertools.pairwise(edges)]


def shaped_like(shard: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, DTensor):
        return shard
    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(shard, mesh, placements, shape=like.shape, stride=like.stride())


def state_for(value: Tensor, parameter: Tensor) -> Tensor:
    """Laid out as an optimizer would have made it for `parameter`. It stays unfilled if `value` is a meta tensor."""
    if value.shape == parameter.shape:
        local = allocate(parameter, parameter.device).to(value.dtype)
        return shaped_like(local if value.is_meta else cut(value, parameter, local), parameter)
    # Factored state, such as Adafactor's, is small and held by every rank.
    local = torch.empty_like(value, device=parameter.device) if value.is_meta else value.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor) and value.ndim:
        return DTensor.from_local(local, parameter.device_mesh, [Replicate()] * parameter.device_mesh.ndim)
    return local


def gather(tensor: Tensor) -> Tensor:
    """The whole tensor, on every rank's device. It may share memory with `tensor`."""
    tensor = tensor.detach()
    with ranks.collective():
        return host_meshes.on_device(tensor).full_tensor() if isinstance(tensor, DTensor) else tensor


def equalize_replicas(shard: Tensor, like: Tensor) -> None:
    """One seed does not give the same numbers on different kinds of processor, or from NumPy."""
    if isinstance(like, DTensor) and shard.numel():
        for dim, placement in enumerate(like.placements):
            if placement.is_replicate():
                with ranks.collective():
                    dist.broadcast(shard, group=like.device_mesh.get_group(dim), group_src=0)


@torch.no_grad()
def install(tensor: Tensor, shard: Tensor) -> None:
    """Sets the values of `tensor`. It stays the same object, so ties and optimizers still hold it."""
    value = shaped_like(shard, tensor)
    if tensor.is_meta:
        _torch.tensors.become(tensor, value.detach().requires_grad_(tensor.requires_grad))
    else:
        tensor.copy_(value)
