"""What the runtime remembers about each sharded parameter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.schedule.layout import Layout

if TYPE_CHECKING:
    from yafsdp_compile.runtime.runtime import Runtime


@dataclass(frozen=True)
class Precision:
    """The dtypes given to `shard`. Each defaults to the one before it, and the first to the parameter's."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    wire_dtype: torch.dtype | None = None

    def resolve(self, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
        if not dtype.is_floating_point:
            return dtype, dtype, dtype
        compute = self.param_dtype or dtype
        return compute, self.reduce_dtype or compute, self.wire_dtype or self.reduce_dtype or compute

    def weight(self, shape: tuple[int, ...], dtype: torch.dtype, ranks: int, name: str) -> Layout:
        compute, _, wire = self.resolve(dtype)
        return Layout(shape, compute, wire, ranks, name)


@dataclass(eq=False)
class Record:
    """`shape` is that of the full weight, which under tensor parallelism is this rank's part of it.

    `parameter` becomes `None` when the model is deleted, so that compiled code does not keep it alive.
    """

    parameter: Tensor | None
    name: str
    model: int
    shape: tuple[int, ...]
    precision: Precision
    runtime: Runtime
    seen: tuple[int, int] | None = None
    deferring: bool = False
    secondary: Tensor | None = None
    secondary_epoch: int = -1

    @property
    def live(self) -> Tensor:
        if self.parameter is None:
            raise RuntimeError(f"The model that owned {self.name} was deleted before its backward ran.")
        return self.parameter

    @property
    def shard(self) -> Tensor:
        return _torch.distributed.local_tensor(self.live)

    @property
    def weight(self) -> Layout:
        return self.precision.weight(self.shape, self.live.dtype, self.runtime.groups.ranks, self.name)

    def changed(self) -> bool:
        """Whether the parameter was written to since this was last asked. Writes through `.data` hide."""
        if self.parameter is None:
            return False
        before, self.seen = self.seen, (_torch.tensors.version(self.parameter), self.runtime.resets)
        return before != self.seen
