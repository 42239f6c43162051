"""The process groups of one data-parallel mesh."""

from __future__ import annotations

import itertools
import logging
import os
from collections import Counter
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from yafsdp_compile import _torch
from yafsdp_compile.distributed import watchdog
from yafsdp_compile.distributed.meetings import agree, attendance, digest
from yafsdp_compile.distributed.memory_limits import device_capacity, host_capacity
from yafsdp_compile.distributed.streams import Streams
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.schedule.hardware import CARDS, default_hardware, on_hosts
from yafsdp_compile.schedule.mesh import MeshPlan

log = logging.getLogger("yafsdp_compile")

# With this set to 1 before its first collective, NCCL starts all communicators' kernels in the host's order.
ORDERED_LAUNCHES = "NCCL_LAUNCH_ORDER_IMPLICIT"
# Meshes over the same ranks share one, so ranks that chose different meshes can still tell each other.
_sides: dict[tuple[object, ...], dist.ProcessGroup] = {}


class Groups:
    """`shard` splits a weight, `replica` joins equal shards, `secondary` regathers in backward.

    Tokens travel among each count of neighbours in `token_ranks`. `side` spans the mesh and runs on CPU, so ranks can
    compare notes without the device.
    `hardware` is the profile that all ranks plan for unless the user names one. The capacities are the least memory
    that any rank had on its device, and on its host, when the groups were made.
    """

    def __init__(self, mesh: DeviceMesh, secondary_ranks: int | None, context_ranks: int = 1) -> None:
        self.mesh = mesh
        self.device = torch.device(mesh.device_type)
        if self.device.type != "cpu":
            self.device = torch.device(mesh.device_type, torch.accelerator.current_device_index())
        self.shard = mesh.get_group(mesh.ndim - 1)
        self.replica = mesh.get_group(0) if mesh.ndim == 2 and mesh.size(0) > 1 else None
        self.ranks, self.rank = self.shard.size(), self.shard.rank()
        self._implementation = _torch.distributed.group_backend(self.shard, self.device)
        # torch has several for NCCL, such as "nccl2".
        self.backend = "nccl" if self._implementation.startswith("nccl") else self._implementation
        rows: list[list[int]] = mesh.mesh.reshape(-1, self.ranks).tolist()
        if any(row != sorted(row) for row in rows):
            # A process group sorts its ranks and a checkpoint does not, so they would disagree on who holds what.
            raise ShardingError(f"The ranks that share a weight must be in increasing order, but the mesh has {rows}.")
        if context_ranks > 1 and mesh.mesh.flatten().tolist() != [*range(dist.get_world_size())]:
            raise ShardingError(
                "context_ranks needs a mesh of all ranks in order, and so cannot join tensor parallelism."
            )
        if self.backend == "gloo" and self.device.type != "cpu":
            raise ShardingError(
                f"The model is on {self.device}, but its process group is gloo's, which can gather only CPU "
                f'tensors here. Use init_process_group("nccl"), or keep the model on the CPU.'
            )

        for group in mesh.get_all_groups():
            _torch.distributed.adopt_job_timeout(group, self.device)
        self.timeout = timeout = _torch.distributed.group_timeout(self.shard, self.device)
        plan, members = (
            MeshPlan.of(mesh.size(), len(rows), secondary_ranks, context_ranks),
            sorted(itertools.chain(*rows)),
        )
        intent = {"about to run": "shard()", "layout": f"{plan} {digest(rows):x}"}
        # Ranks must plan alike, so all take the oldest of their GPUs, and the fullest of their hosts.
        own_host, own = _ranks_on_this_host(self.device), default_hardware(self.device)
        profile = CARDS.index(own)
        votes = [-profile, own_host, -own_host, self.backend == "nccl" and os.environ.get(ORDERED_LAUNCHES) != "1"]
        votes += -device_capacity(self.device, own, own_host), -host_capacity(own, own_host)
        try:
            self.side = _side_group(members, timeout)
            remedy = "Pass shard() the same mesh, secondary_ranks and context_ranks on every rank."
            profile, per_host, fewest, unordered, *least = agree(self.side, digest(intent), intent.copy, remedy, votes)
        except RuntimeError as error:
            if isinstance(error, ShardingError):
                raise
            raise ShardingError(
                f"Rank {dist.get_rank()} could not join the gloo group in which ranks check that they agree. Call "
                f"shard() on every rank of the mesh. On several hosts, set GLOO_SOCKET_IFNAME to an interface "
                f"through which they reach each other. The cause here: {error}"
            ) from error
        if unordered and self.replica is not None and dist.get_rank() == members[0]:
            log.warning("yafsdp: set %s=1 on all ranks, so that all-reduces can overlap gathers.", ORDERED_LAUNCHES)

        self.capacity, self.host_capacity = -least[0], -least[1]
        neighbours = max(Counter(rank // per_host for rank in members).values())
        self.hardware = on_hosts(CARDS[-profile], neighbours)
        # Only groups that the whole job makes together are safe to add unasked.
        even = per_host == -fewest and len(members) == dist.get_world_size()
        counts = {count for row in rows for count in Counter(rank // per_host for rank in row).values()}
        self.topology = plan.on_hosts(counts.pop() if even and len(counts) == 1 else None, not unordered)
        self.streams = Streams(self.device, queues=self.backend != "gloo", concurrent=not unordered)
        if self.backend == "nccl":
            attendance[self.side].is_device_busy = self.streams.is_busy
        attendance[self.side].compares_batches |= context_ranks > 1
        self._connect(self.shard)
        self._made: dict[tuple[int, bool], dist.ProcessGroup] = {}
        self._on_hosts: dict[int, dist.ProcessGroup] = {}
        self.token_ranks: set[int] = set()
        self.secondary = None if plan.secondary_ranks is None else self.neighbours(plan.secondary_ranks)

    def free_bytes(self) -> int:
        """What this rank could allocate now."""
        taken = 0 if self.device.type == "cpu" else self.streams.module.memory_allocated(self.device)
        return device_capacity(self.device, self.hardware, self.hardware.ranks_per_host) - taken

    @cached_property
    def shard_mesh(self) -> DeviceMesh:
        return self.mesh if self.mesh.ndim == 1 else DeviceMesh.from_group(self.shard, self.mesh.device_type)

    @cached_property
    def levels(self) -> tuple[dist.ProcessGroup, dist.ProcessGroup | None]:
        """The ranks of a weight that share this host, and this rank's counterparts on the other hosts, if any."""
        if (count := self.topology.host_ranks) is None:
            return self.shard, None
        return self.neighbours(count), self.neighbours(count, counterparts=True)

    def neighbours(self, count: int, counterparts: bool = False) -> dist.ProcessGroup:
        """The group of this rank's neighbours, or of their `counterparts`. All ranks must first ask for it together."""
        if (count, counterparts) not in self._made:
            places = self.topology.counterparts(count) if counterparts else self.topology.neighbours(count)
            with _torch.distributed.one_gloo_worker():
                self._made[count, counterparts] = self._connect(self._new_group(places))
        return self._made[count, counterparts]

    def token_group(self, count: int) -> dist.ProcessGroup:
        self.token_ranks.add(count)
        return self.neighbours(count)

    def host_group(self, count: int) -> dist.ProcessGroup:
        """A group of those neighbours on CPUs."""
        if count not in self._on_hosts:
            ranks = dist.get_process_group_ranks(own := self.neighbours(count))
            self._on_hosts[count] = _torch.distributed.unlisted_gloo_group(
                f"yafsdp/{own.group_name}", ranks, self.timeout
            )
        return self._on_hosts[count]

    def _new_group(self, places: list[list[int]]) -> Any:
        ranks = self.mesh.mesh.flatten().tolist()
        parts = [[ranks[place] for place in part] for part in places]
        if sum(map(len, parts)) == dist.get_world_size():
            # Every rank is here, so all can take part, as NCCL needs when it splits the job's communicator.
            return dist.new_subgroups_by_enumeration(parts, self.timeout, self._implementation)[0]
        own = next(part for part in parts if dist.get_rank() in part)
        return dist.new_group(own, self.timeout, self._implementation, use_local_synchronization=True)

    def _connect(self, group: Any) -> dist.ProcessGroup:
        """c10d may make a communicator at its first use, which must precede registration and lie outside a launch."""
        if self.backend == "nccl":
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group


def _ranks_on_this_host(device: torch.device) -> int:
    """Launchers number ranks host by host. A wrong answer costs only speed."""
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if (count := os.environ.get(name, "")).isdecimal() and int(count):
            return int(count)
    return dist.get_world_size() if device.type == "cpu" else torch.accelerator.device_count()


def _side_group(ranks: list[int], timeout: timedelta) -> dist.ProcessGroup:
    key = (dist.group.WORLD, *ranks)
    if key not in _sides:
        _sides[key] = _torch.distributed.unlisted_gloo_group(f"yafsdp/{digest(ranks):x}", ranks, timeout)
        watchdog.watch(_sides[key])
    return _sides[key]


def world_side_group() -> dist.ProcessGroup:
    world: Any = dist.group.WORLD
    device = torch.device(min(_torch.distributed.group_devices(world)))
    return _side_group([*range(world.size())], _torch.distributed.group_timeout(world, device))
