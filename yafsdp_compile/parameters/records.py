"""What the runtime remembers about each sharded parameter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.encodings.base import Encoding
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.schedule.layout import Layout


@dataclass(frozen=True)
class Precision:
    """The dtypes given to `shard`. The first defaults to the parameter's, and the second to the first."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    wire_dtype: torch.dtype | None = None

    def resolve(self, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
        if not dtype.is_floating_point:
            return dtype, dtype, dtype
        compute = self.param_dtype or dtype
        return compute, self.reduce_dtype or compute, self.wire_dtype or self.reduce_dtype or compute

    def layout(self, shape: tuple[int, ...], dtype: torch.dtype, ranks: int, name: str) -> Layout:
        compute, total, wire = self.resolve(dtype)
        may_narrow = self.wire_dtype is None and total == torch.promote_types(compute, total)
        return Layout(shape, compute, wire, ranks, name, None if total == wire else total, may_narrow)


@dataclass(eq=False)
class Record:
    """`shape` is that of the full weight, which under tensor or expert parallelism is this rank's part of it.

    `reference` is a weak one to the parameter, so that compiled code does not keep a deleted model alive.
    `model_numel` counts the whole model. `kept` is what forward leaves for backward to gather from, by dtype.
    With `offload`, the parameter and its gradient are on the host, and not on `groups.device`.
    `groups` are the ranks that share the weight: the `mesh_groups`, or for experts some of them. With an `encoding`,
    the parameter stands for a tensor subclass. `block` is the path of the repeated block that it lies in.
    """

    reference: Callable[[], Tensor | None]
    name: str
    model: int
    shape: tuple[int, ...]
    precision: Precision
    mesh_groups: Groups
    model_numel: int
    dtype: torch.dtype
    groups: Groups
    offload: bool = False
    cut: int = 0
    encoding: Encoding | None = None
    block: str | None = None
    deferring: bool = False
    kept: dict[torch.dtype, Tensor] = field(default_factory=dict)

    @property
    def live(self) -> Tensor:
        if (parameter := self.reference()) is None:
            raise ShardingError(f"{self.name} was deleted or converted before its backward ran.")
        return parameter

    @property
    def shard(self) -> Tensor:
        return _torch.distributed.local_tensor(self.live)

    @property
    def layout(self) -> Layout:
        layout, ranks = self.precision.layout(self.shape, self.dtype, self.groups.ranks, self.name), self.groups.ranks
        encoded = self.encoding.sent_bytes if self.encoding else ()
        shares = self.mesh_groups.ranks // ranks
        return replace(layout, offload=self.offload, cut=self.cut, encoded=encoded, expert_ranks=shares)

    def kept_like(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in self.kept or self.kept[dtype].shape != piece.shape:
            self.kept[dtype] = torch.empty_like(piece)
        return self.kept[dtype]
