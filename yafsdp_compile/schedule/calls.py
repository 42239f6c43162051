"""A program on particular weights, and at a particular place in the arena."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.program import Instruction, Program


@dataclass(eq=False)
class Binding:
    """`keys` stand for the weights of one call site. Equal blocks share the program and differ in these."""

    program: Program
    keys: tuple[Any, ...]

    @cached_property
    def block(self) -> object:
        """What tells the repeated block that all its weights lie in, if there is one."""
        return None


class Call(NamedTuple):
    """One run of a program. It is `in_backward` while autograd runs, and so is a recomputed forward.

    The first call of a forward or of a backward `opens` it. `unsent` has a bit for each weight whose gradient
    `no_sync` holds back, and `merges` says that gradients which were held back now travel too. `trains` tells
    apart the steps that begin with the same program. `idle` has a bit for each weight that no gradient has reached.
    A backward opens with the number of `anchors` that it will reach, so ranks know at once if theirs differ.
    Before one that `checks_batch`, the ranks of each context group compare their batches.
    """

    binding: Binding
    in_backward: bool = False
    opens: bool = False
    unsent: int = 0
    merges: bool = False
    trains: bool = False
    idle: int = 0
    anchors: int = 0
    checks_batch: bool = False

    @property
    def opens_forward(self) -> bool:
        return self.opens and not self.in_backward


@dataclass(eq=False)
class Range:
    """The bytes of the arena that a collective or a write covers. Equal ranges are one object.

    One with `members` is those gathers in one launch.
    """

    instruction: Instruction
    keys: tuple[Any, ...]
    layouts: tuple[Layout, ...]
    start: int
    end: int
    members: tuple[Range, ...] = ()

    @cached_property
    def offloaded(self) -> bool:
        """Whether any of these weights has its shard on the host."""
        return any(layout.offload for layout in self.layouts)

    @cached_property
    def copies(self) -> tuple[tuple[Any, object], ...]:
        """Each weight with its dtype. One graph may gather a weight's cast, and another the weight as it is."""
        return tuple((key, layout.dtype) for key, layout in zip(self.keys, self.layouts))

    def overlaps(self, other: Range) -> bool:
        return self.start < other.end and other.start < self.end


def joined(parts: Sequence[Range]) -> Range:
    keys, layouts = sum((part.keys for part in parts), ()), sum((part.layouts for part in parts), ())
    offsets = sum((part.instruction.offsets for part in parts), ())
    instruction = Instruction("gather_start", -1, tuple(range(len(keys))), offsets)
    new = Range(instruction, keys, layouts, min(x.start for x in parts), max(x.end for x in parts), tuple(parts))
    return _ranges.setdefault(new.members, new)


_ranges: weakref.WeakValueDictionary[object, Range] = weakref.WeakValueDictionary()


class CallPlan:
    """A binding whose weights lie `base` bytes into the arena, and whose gradients are moved by `shift`.

    `ahead[i]` are gathers of later calls, which start once `i` of this program's own collectives have.
    """

    def __init__(self, binding: Binding, base: int = 0, shift: int = 0) -> None:
        self.binding, self.base, self.shift = binding, base, shift
        self.starts = [self.place(instruction) for instruction in binding.program.starts]
        self.prologue = self.starts[: len(binding.program.prologue)]
        self.ahead: list[list[Range]] = [[] for _ in range(len(self.starts) + 1)]
        self.writes: dict[tuple[int, ...], Range] = {}

    @classmethod
    def alone(cls, binding: Binding) -> CallPlan:
        """For a call whose neighbours are not known."""
        return cls(binding, 0, 0 if binding.program.weight_bytes else -binding.program.gradient_extent[0])

    @cached_property
    def arena_bytes(self) -> int:
        return max((part.end for part in self.starts), default=0)

    def place(self, instruction: Instruction) -> Range:
        program, moved = self.binding.program, self.shift if instruction.gradients else self.base
        start, end = program.extent(instruction)
        keys = tuple(self.binding.keys[index] for index in instruction.weights)
        layouts = tuple(program.layouts[index] for index in instruction.weights)
        instruction = replace(instruction, offsets=tuple(offset + moved for offset in instruction.offsets))
        weights = tuple((one.shape, one.dtype, one.ranks, one.offload, one.looked_up) for one in layouts)
        form = layouts if instruction.gradients else weights
        # An empty range must not seem to lie inside another.
        new = Range(instruction, keys, layouts, *((start + moved, end + moved) if start < end else (0, 0)))
        return _ranges.setdefault((instruction, keys, form), new)

    @cached_property
    def reusable(self) -> list[Range]:
        return first_gathers(self.starts)


def first_gathers(ranges: Iterable[Range]) -> list[Range]:
    """The gathers whose range nothing touches before them, so that what lies there already may do."""
    ranges = list(dict.fromkeys(ranges))
    return [
        part
        for position, part in enumerate(ranges)
        if not part.instruction.gradients and not any(map(part.overlaps, ranges[:position]))
    ]
