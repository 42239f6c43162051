"""Has Lightning and Fabric take each context group for one device."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch import Tensor, nn
from torchmetrics.utilities.distributed import gather_all_tensors

from yafsdp_compile import _torch
from yafsdp_compile.integrations.seeds import share_random_state


class GroupedStrategy:
    """Goes in front of a strategy. Its `world_size` and `global_rank` still count ranks, as the launchers need."""

    def context_ranks(self) -> int:
        raise NotImplementedError

    def join_groups(self: Any, model: nn.Module) -> None:
        """Call it on all ranks."""
        if (ranks := self.context_ranks()) > 1:
            share_random_state(ranks, self.root_device)
            _peers(ranks, dist.group.WORLD)
            for metric in model.modules():
                if isinstance(metric, torchmetrics.Metric) and metric.dist_sync_fn is metric.process_group is None:
                    # A process group there would keep the model from being copied.
                    metric.dist_sync_fn = functools.partial(_gather_among_groups, ranks)

    def among_groups(self, group: Any) -> Any:
        """In place of all ranks, one of each context group."""
        ranks = self.context_ranks()
        return _peers(ranks, dist.group.WORLD) if ranks > 1 and group in (None, dist.group.WORLD) else group

    @property
    def distributed_sampler_kwargs(self: Any) -> dict[str, Any]:
        return {"num_replicas": self.world_size // (ranks := self.context_ranks()), "rank": self.global_rank // ranks}

    def process_dataloader(self: Any, dataloader: Any) -> Any:
        if (ranks := self.context_ranks()) > 1 and isinstance(dataloader, torch.utils.data.DataLoader):
            dataloader.in_order, seeding = True, dataloader.worker_init_fn
            will_get_one = seeding is None and int(os.environ.get("PL_SEED_WORKERS", "0"))
            if will_get_one or getattr(seeding, "func", seeding) is pl_worker_init_function:
                dataloader.worker_init_fn = functools.partial(pl_worker_init_function, rank=self.global_rank // ranks)
        return dataloader

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return super().all_gather(tensor, self.among_groups(group), sync_grads)  # type: ignore[misc]

    def reduce_boolean_decision(self: Any, decision: bool, all: bool = True) -> bool:
        """Each rank has a vote, since Lightning asks this way whether all see one file."""
        votes = torch.tensor(int(decision), device=self.root_device)
        dist.all_reduce(votes)
        return bool(votes == self.world_size if all else votes)


@functools.cache
@_torch.distributed.one_gloo_worker()
def _peers(ranks: int, world: Any) -> Any:
    """The ranks that have this one's place in their groups."""
    return dist.new_subgroups_by_enumeration([[*range(place, world.size(), ranks)] for place in range(ranks)])[0]


def _gather_among_groups(ranks: int, tensor: Tensor, group: Any = None) -> list[Tensor]:
    return gather_all_tensors(tensor, _peers(ranks, dist.group.WORLD))
