"""Cuts a tensor into this rank's shard."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from yafsdp_compile import _torch
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.schedule.layout import own_rows
from yafsdp_compile.sharding import device_mesh, host_meshes
from yafsdp_compile.sharding.sharded_tensor import adopt


class Splitter:
    """Shards over `mesh`, which is the data-parallel one. `inner` is that of tensor or expert parallelism."""

    def __init__(self, groups: Groups, mesh: DeviceMesh, inner: DeviceMesh | None) -> None:
        self.groups, self.mesh, self.inner = groups, mesh, inner
        # Parameters outside tensor parallelism go on the joint mesh too, or stock clipping cannot add norms.
        self.joint = mesh if inner is None else _torch.distributed.join_meshes(mesh, inner)
        device_mesh.meshes[id(self.joint)] = self.joint

    def from_first_rank(self, tensor: Tensor) -> Tensor:
        """The first data-parallel rank's value. A buffer may differ across tensor-parallel ranks on purpose."""
        return self._broadcast(tensor, self.mesh.get_all_groups())

    def _broadcast(self, tensor: Tensor, groups: list[dist.ProcessGroup]) -> Tensor:
        local = _torch.distributed.local_tensor(tensor)
        if local.is_meta:
            return local.detach()
        value = local.detach().to(self.groups.device, copy=True, memory_format=torch.contiguous_format)
        for group in groups if value.numel() else ():
            # As bytes, since NCCL lacks some dtypes.
            dist.broadcast(value.view(-1).view(torch.uint8), group=group, group_src=0)
        return value

    def shard(self, tensor: Tensor, cut: int, offload: bool) -> DTensor:
        groups = self.mesh.get_all_groups()
        if self.inner is not None and (not isinstance(tensor, DTensor) or tensor.placements[0].is_replicate()):
            groups.append(self.inner.get_group())
        rows, mesh = self._broadcast(tensor, groups), self.joint
        if rows.ndim:
            rows = rows.movedim(cut, 0)[own_rows(rows.shape[cut], self.groups.ranks, self.groups.rank)].movedim(0, cut)
        if offload:
            local = host_meshes.to_host(rows, self.groups.device)
            mesh = host_meshes.host_mesh_of(mesh, self.groups.device)
            device_mesh.meshes[id(mesh)] = mesh
        else:
            local = rows.clone(memory_format=torch.contiguous_format)
        return adopt(_placed(local, mesh, self._placements(tensor, cut), tensor))

    def own_experts(self, stack: Tensor) -> DTensor:
        """This rank's share of the first rank's experts. `shard` then makes all who hold that share agree."""
        assert self.inner is not None
        whole = self._broadcast(stack, [self.inner.get_group()])
        return _placed(whole.chunk(self.inner.size())[self.inner.get_local_rank()], self.inner, (Shard(0),), stack)

    def _placements(self, tensor: Tensor, cut: int) -> tuple[Placement, ...]:
        inner: tuple[Placement, ...] = ()
        rows: Placement = Shard(cut) if tensor.ndim else Replicate()
        if self.inner is not None:
            inner = tensor.placements if isinstance(tensor, DTensor) else (Replicate(),)
            if inner[0].is_shard(cut):
                # The inner mesh cut that dimension first, although it comes last.
                rows = _torch.distributed.StridedShard(cut, split_factor=self.inner.size())
        return (*[Replicate()] * (self.mesh.ndim - 1), rows, *inner)


def _placed(local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], whole: Tensor) -> DTensor:
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=stride)
