"""Loads a distributed checkpoint that was cut in any other way.

torch slices each saved shard before it copies it, and quantized optimizer states can be sliced only by whole rows of
blocks. So a shard that is needed in part is first read whole into a plain tensor.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem


def load_shards(state: dict[str, Any], folder: Path) -> None:
    dcp.load(state, checkpoint_id=folder, planner=_WholeShards(), no_dist=not dist.is_initialized())


class _WholeShards(dcp.DefaultLoadPlanner):
    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
        self._parts: dict[object, ReadItem] = {}
        return dataclasses.replace(plan, items=[self._widened(item) for item in plan.items])

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        if (part := self._parts.get(_key(read_item))) is None:
            return super().resolve_tensor(read_item)
        return torch.empty(read_item.lengths, dtype=super().resolve_tensor(part).dtype, device="cpu")

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        if (part := self._parts.get(_key(read_item))) is not None:
            box = tuple(slice(start, start + size) for start, size in zip(part.storage_offsets, part.lengths))
            super().resolve_tensor(part).detach().copy_(tensor[box])

    def _widened(self, item: ReadItem) -> ReadItem:
        if item.type is not LoadItemType.TENSOR:
            return item
        saved: Any = self.metadata.state_dict_metadata[item.storage_index.fqn]  # type: ignore[union-attr]
        sizes = saved.chunks[item.storage_index.index].sizes
        if sizes == item.lengths:
            return item
        self._parts[_key(item)] = item
        return dataclasses.replace(item, storage_offsets=torch.Size([0] * len(sizes)), lengths=sizes)


def _key(item: ReadItem) -> object:
    return item.dest_index, item.storage_index
