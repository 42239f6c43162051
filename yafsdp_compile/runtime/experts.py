"""The ranks among which a layer's experts are divided, and the kernels that send tokens between them."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from yafsdp_compile import _torch
from yafsdp_compile.collectives.tokens import TokenExchange
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.passes import expert_ops, ops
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
        groups, names = runtime.groups, (*("experts_replicate", "experts_shard")[-whole.ndim :], "experts")
        made = [*whole.get_all_groups()[:-1], groups.neighbours(ranks, counterparts=True), groups.token_group(ranks)]
        places = whole.mesh.view(*whole.shape[:-1], -1, ranks)
        root = DeviceMesh.from_group(made, whole.device_type, places, mesh_dim_names=names)
        self.mesh, self.groups = root[names[-1]], Groups(root[names[:-1]], None)
        # On one stream, the collectives of all communicators run in the order in which every rank starts them.
        self.groups.streams = groups.streams
        expert_groups.append(self)

    @classmethod
    def of(cls, runtime: Runtime, ranks: int) -> ExpertGroup:
        return next((one for one in expert_groups if (one.runtime, one.ranks) == (runtime, ranks)), None) or cls(
            runtime, ranks
        )


# After a graph break in a layer of experts, these are called where Dynamo would trace them.
@ops.kernel
@_torch.dynamo.never_traced
def route(counts: Tensor, total: int, ranks: int, group: int) -> tuple[Tensor, Tensor]:
    sent = counts.contiguous().view(ranks, -1)
    received = expert_groups[group].runtime.exchange(TokenExchange("all_to_all", ranks, torch.empty_like(sent), sent))
    # The host waits here for the device, once in each layer's forward.
    sizes = torch.stack([sent, received]).sum(2).cpu()
    count = int(sizes[1].sum())
    experts = counts.new_zeros(count + expert_ops.SPARE_ROWS)
    own = torch.arange(sent.shape[1], device=counts.device).repeat(ranks)
    experts[:count] = own.repeat_interleave(received.view(-1), output_size=count)
    return sizes, experts


@ops.kernel
@_torch.dynamo.never_traced
def exchange(rows: Tensor, sizes: Tensor | None, count: int, ranks: int, group: int, back: bool) -> Tensor:
    sent, received = [[count // ranks] * ranks] * 2 if sizes is None else sizes.tolist()[:: -1 if back else 1]
    result = rows.new_empty(count, *rows.shape[1:])
    result[sum(received) :].zero_()
    width, operands = rows.shape[1:].numel(), (result[: sum(received)], rows[: sum(sent)].contiguous())
    splits = [width * one for one in received], [width * one for one in sent]
    expert_groups[group].runtime.exchange(TokenExchange("all_to_all", ranks, *operands, splits))
    return result
