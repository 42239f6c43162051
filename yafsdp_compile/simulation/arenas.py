"""What each simulated arena holds, and from when until when."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.nodes import arguments
from yafsdp_compile.schedule.layout import Layout


@dataclass(frozen=True)
class Range:
    """The bytes of the arena that one collective, or one write of gradients, covers."""

    region: int
    gradients: bool
    weights: tuple[int, ...]
    start: int
    end: int
    bucket: int = field(compare=False)

    @classmethod
    def of(cls, node: Node, region: int, weights: Sequence[Layout]) -> Range:
        is_write, gradients = node.target in ops.GRADIENT_WRITES, node.target is not ops.gather_start
        bucket = -1 if is_write else arguments(node)[1]
        members, offsets = arguments(node)[1:3] if is_write else arguments(node)[2:4]
        sizes = [weights[i].gradient_nbytes if gradients else weights[i].nbytes for i in members]
        end = max(offset + size for offset, size in zip(offsets, sizes))
        return cls(region, gradients, tuple(members), min(offsets), end, bucket)

    def overlaps(self, other: Range) -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(eq=False)
class Content:
    """A range in use: first written at `since`, its collective over at `done`, last needed at `until`."""

    range: Range
    arena: Arena
    since: float
    done: float
    until: float


@dataclass(eq=False)
class Arena:
    nbytes: int
    contents: dict[Range, Content] = field(default_factory=dict)

    def holds(self, part: Range) -> bool:
        return part in self.contents

    def weights(self) -> list[Range]:
        return [part for part in self.contents if not part.gradients]

    def clear(self) -> None:
        self.contents.clear()
