"""The process groups of one data-parallel mesh."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.runtime.agreement import agree, digest
from yafsdp_compile.schedule.hardware import Topology

# Meshes over the same ranks share one, so ranks that chose different meshes can still tell each other.
_sides: dict[tuple[object, ...], dist.ProcessGroup] = {}


class Groups:
    """`shard` splits a weight, `replica` joins equal shards, `secondary` regathers in backward.

    `side` spans the whole mesh and always runs on CPU, so ranks can compare notes without the device.
    """

    def __init__(self, mesh: DeviceMesh, secondary_ranks: int | None) -> None:
        self.mesh = mesh
        self.device = torch.device(mesh.device_type)
        if self.device.type != "cpu":
            self.device = torch.device(mesh.device_type, torch.accelerator.current_device_index())
        self.shard = mesh.get_group(mesh.ndim - 1)
        self.replica = mesh.get_group(0) if mesh.ndim == 2 and mesh.size(0) > 1 else None
        self.ranks, self.rank = self.shard.size(), self.shard.rank()
        self.topology = Topology(self.ranks, mesh.size() // self.ranks, secondary_ranks)
        self.backend = _torch.distributed.group_backend(self.shard, self.device)
        rows: list[list[int]] = mesh.mesh.reshape(-1, self.ranks).tolist()
        if any(row != sorted(row) for row in rows):
            # A process group sorts its ranks and a checkpoint does not, so they would disagree on who holds what.
            raise ShardingError(f"The ranks that share a weight must be in increasing order, but the mesh has {rows}.")
        if self.backend == "gloo" and self.device.type != "cpu":
            raise ShardingError(
                f"The model is on {self.device}, but its process group is gloo's, which can gather only CPU "
                f'tensors here. Use init_process_group("nccl"), or keep the model on the CPU.'
            )

        timeout = _torch.distributed.group_timeout(self.shard, self.device)
        self.side = _side_group(sorted(rank for row in rows for rank in row), timeout)
        intent = {"about to run": "shard()", "layout": f"{self.topology}, mesh {digest(rows):x}"}
        agree(self.side, digest(intent), intent.copy, "Pass shard() the same mesh and secondary_ranks on every rank.")
        self.secondary: dist.ProcessGroup | None = None
        if secondary_ranks is not None:
            self.secondary = _own_group(mesh.mesh.reshape(-1, secondary_ranks).tolist(), timeout, self.backend)


def _side_group(ranks: list[int], timeout: timedelta) -> dist.ProcessGroup:
    key = (dist.group.WORLD, *ranks)
    if key not in _sides:
        try:
            _sides[key] = _torch.distributed.unlisted_gloo_group(f"yafsdp/{digest(ranks):x}", ranks, timeout)
        except RuntimeError as error:
            raise ShardingError(
                f"Rank {dist.get_rank()} could not join the gloo group in which ranks check that they agree. Call "
                f"shard() on every rank of the mesh. On several hosts, set GLOO_SOCKET_IFNAME to an interface "
                f"through which they reach each other. The cause here: {error}"
            ) from error
    return _sides[key]


def _own_group(parts: list[list[int]], timeout: timedelta, backend: str) -> dist.ProcessGroup:
    """Makes a process group of the part that this rank is in."""
    if sum(map(len, parts)) == dist.get_world_size():
        # Every rank is here, so all can take part, as NCCL needs when it splits the job's communicator.
        return dist.new_subgroups_by_enumeration(parts, timeout, backend)[0]
    own = next(part for part in parts if dist.get_rank() in part)
    return dist.new_group(own, timeout, backend, use_local_synchronization=True)
