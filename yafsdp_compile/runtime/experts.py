"""The ranks among which a layer's experts are divided, and the kernels that send tokens between them."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import Activity
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.distributed.streams import Job
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.passes import expert_ops, ops
from yafsdp_compile.runtime.player import active
from yafsdp_compile.runtime.runtime import Runtime

expert_groups: list[ExpertGroup] = []


class ExpertGroup:
    """Each `ranks` neighbours hold all experts between them, and exchange tokens over `mesh`.

    The ranks that hold the same experts shard them, and are the `groups`.
    """

    def __init__(self, runtime: Runtime, ranks: int) -> None:
        self.runtime, self.ranks, self.number, whole = runtime, ranks, len(expert_groups), runtime.groups.mesh
        if whole.size() != dist.get_world_size():
            raise ShardingError("expert_ranks needs a mesh of all ranks, and so cannot join tensor parallelism.")
        names = (*("experts_replicate", "experts_shard")[-whole.ndim :], "experts")
        places = whole.mesh.view(*whole.shape[:-1], -1, ranks)
        root = DeviceMesh(whole.device_type, places, mesh_dim_names=names)
        self.mesh, self.groups = root[names[-1]], Groups(root[names[:-1]], None)
        # On one stream, the collectives of all communicators run in the order in which every rank starts them.
        self.groups.streams, self._group = runtime.groups.streams, self.mesh.get_group()
        # A rank that left the contract could send zeros for its gradients, but could not run its experts.
        runtime.coordinator.contracts.is_wary = True
        expert_groups.append(self)

    @classmethod
    def of(cls, runtime: Runtime, ranks: int) -> ExpertGroup:
        return next((one for one in expert_groups if (one.runtime, one.ranks) == (runtime, ranks)), None) or cls(
            runtime, ranks
        )

    def all_to_all(self, received: Tensor, sent: Tensor, receiving: Any = None, sending: Any = None) -> None:
        def job() -> Job[None]:
            yield [
                dist.all_to_all_single(received, sent, receiving, sending, self._group, not self.groups.streams.queues)
            ]

        if not active:
            self.runtime.meet(Activity.OTHER, {"about to run": "an exchange of tokens"})
        self.runtime.player.exchange(job())


# After a graph break in a layer of experts, these are called where Dynamo would trace them.
@_torch.dynamo.never_traced
def _route(counts: Tensor, total: int, ranks: int, group: int) -> tuple[Tensor, Tensor]:
    sent = counts.contiguous().view(ranks, -1)
    received = torch.empty_like(sent)
    expert_groups[group].all_to_all(received, sent)
    # The host waits here for the device, once in each layer's forward.
    sizes = torch.stack([sent, received]).sum(2).cpu()
    count = int(sizes[1].sum())
    experts = counts.new_zeros(count + expert_ops.SPARE_ROWS)
    own = torch.arange(sent.shape[1], device=counts.device).repeat(ranks)
    experts[:count] = own.repeat_interleave(received.view(-1), output_size=count)
    return sizes, experts


@_torch.dynamo.never_traced
def _exchange(rows: Tensor, sizes: Tensor | None, count: int, ranks: int, group: int, back: bool) -> Tensor:
    sent, received = [[count // ranks] * ranks] * 2 if sizes is None else sizes.tolist()[:: -1 if back else 1]
    result = rows.new_empty(count, *rows.shape[1:])
    result[sum(received) :].zero_()
    expert_groups[group].all_to_all(result[: sum(received)], rows[: sum(sent)].contiguous(), received, sent)
    return result


ops.library.impl("route", _route, "CompositeExplicitAutograd")
ops.library.impl("exchange", _exchange, "CompositeExplicitAutograd")
