"""The memory model: what a rank holds whatever the plan, and what was planned for `peak_memory`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yafsdp_compile.schedule.hardware import USABLE_SHARE
from yafsdp_compile.schedule.layout import Layout

_SPARE_SHARE = 0.85


@dataclass(frozen=True)
class Treatment:
    """Of one piece. It saves `saved` bytes where it could have saved `usual`, and `recomputed` names the operators.

    `share` is torch's budget for activations, and `head` the mode of its loss, if it has one. Its MLPs may be
    `tiled` along the tokens.
    """

    name: str
    first_weight: str
    share: float
    head: str | None
    offloaded: bool
    saved: int
    usual: int
    recomputed: tuple[str, ...]
    tiled: bool = False


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    """`parts` add up to the planned peak, and `curve` has the simulated seconds of the best plans for other peaks.

    The arena may take `room` bytes, and `no_sync` holds gradients back only if it `may_defer`. `front` has the bytes of
    activations and the seconds of compute for each choice of what to save.
    """

    target: int
    parts: dict[str, int]
    seconds: float
    treatments: tuple[Treatment, ...]
    room: int
    may_defer: bool
    curve: tuple[tuple[int, float], ...]
    front: tuple[tuple[int, float], ...]

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


class Share(NamedTuple):
    """A rank's part of one parameter. The optimizer's `state` has so many bytes for each of its bytes.

    An optimizer that is `batched` makes a temporary for all its parameters at once, and one that is `fused` none.
    One that steps in backward keeps no gradient.
    """

    nbytes: int
    trained: bool
    layout: Layout | None
    state: float = 2
    batched: bool = False
    fused: bool = True
    keeps_gradient: bool = True

    @classmethod
    def of(cls, parameter: Tensor, layout: Layout | None, *optimizer: Any) -> Share:
        """By default it is trained by a fused AdamW."""
        numel, is_packed = (layout.piece_numel, layout.dtype == torch.uint8) if layout else (parameter.numel(), False)
        return cls(numel * (1 if is_packed else parameter.itemsize), parameter.requires_grad, layout, *optimizer)

    @property
    def on_device(self) -> bool:
        return not (self.layout and self.layout.offload)


@dataclass(frozen=True)
class Holdings:
    """`others` are the bytes of buffers and of all else that is there. `host` is what activations may pin."""

    shares: tuple[Share, ...]
    shard_dtype: torch.dtype = torch.float32
    others: int = 0
    capacity: int = 0
    host: int = 0
    tiled_loss: bool = False

    @classmethod
    def of(cls, parameters: Mapping[Any, Share], *rest: Any) -> Holdings:
        largest = max(parameters, key=lambda one: one.numel() * one.requires_grad, default=None)
        return cls(tuple(parameters.values()), torch.float32 if largest is None else largest.dtype, *rest)

    @property
    def layouts(self) -> list[Layout]:
        return [share.layout for share in self.shares if share.layout is not None]

    @property
    def stored(self) -> int:
        """Shards and optimizer state."""
        return sum(round(one.nbytes * (1 + one.trained * one.state)) for one in self.shares if one.on_device)

    @property
    def gradients(self) -> int:
        return sum(one.nbytes for one in self.shares if one.trained and one.on_device and one.keeps_gradient)

    @property
    def resident(self) -> int:
        """Gradients count throughout, as they do from the second microbatch on."""
        return self.stored + self.gradients

    @property
    def optimizer_scratch(self) -> int:
        stepped = [one for one in self.shares if one.trained and one.on_device and not one.fused]
        largest = max((one.nbytes for one in stepped), default=0)
        return max(sum(one.nbytes for one in stepped if one.batched), 3 * largest)

    @property
    def full_gradients(self) -> int:
        """What `no_sync` would add."""
        return sum(one.nbytes * one.layout.ranks for one in self.shares if one.trained and one.layout is not None)


def usable(capacity: int, is_spare: bool = False) -> int:
    """What `peak_memory="auto"` stands for. Nobody has asked for `"spare"`, so it leaves the allocator more gaps."""
    return int(capacity * (_SPARE_SHARE if is_spare else USABLE_SHARE))
