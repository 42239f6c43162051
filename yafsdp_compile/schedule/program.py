"""What a graph asks of the executor, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, Literal

from yafsdp_compile.schedule.layout import Layout, align

Kind = Literal[
    "gather_start", "gather_wait", "look_up", "exchange", "write", "add", "reduce_start", "reduce_wait", "reduce_defer"
]


@dataclass(frozen=True)
class Instruction:
    """`weights` index the program's layouts, and lie at `offsets` in the arena. A wait has only its bucket.

    An exchange takes tokens to or from so many `ranks`, in rows of `row_bytes`: to their experts, or to their heads of
    attention if it is `in_context`.
    """

    kind: Kind
    bucket: int = -1
    weights: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    ranks: int = 1
    row_bytes: int = 0
    in_context: bool = False

    @property
    def writes(self) -> bool:
        """A "write" puts gradients in the arena, and an "add" adds to one that is there."""
        return self.kind in ("write", "add")

    @cached_property
    def gradients(self) -> bool:
        return self.writes or self.kind.startswith("reduce")


@dataclass(frozen=True)
class Count:
    """A formula of sympy's. Each symbol is the argument at a position, or its size in a dimension."""

    formula: Any
    sources: tuple[tuple[Any, int, int | None], ...] = ()

    def of(self, args: Sequence[Any]) -> int:
        values = {symbol: args[at] if dim is None else args[at].shape[dim] for symbol, at, dim in self.sources}
        return int(self.formula.xreplace(values))


@dataclass(frozen=True)
class Program:
    """It exchanges at most so many `rows` of a table at a time, if its arguments tell."""

    layouts: tuple[Layout, ...]
    instructions: tuple[Instruction, ...]
    backward: bool
    rows: Count | None = field(default=None, compare=False)

    def extent(self, instruction: Instruction) -> tuple[int, int]:
        """The first byte of the arena that the instruction covers, and the one after its last."""
        layouts = (self.layouts[index] for index in instruction.weights)
        sizes = (layout.gradient_nbytes if instruction.gradients else layout.nbytes for layout in layouts)
        return min(instruction.offsets), align(max(map(sum, zip(instruction.offsets, sizes))))

    @cached_property
    def starts(self) -> tuple[Instruction, ...]:
        return tuple(each for each in self.instructions if each.kind.endswith("start"))

    @cached_property
    def collectives(self) -> tuple[Instruction, ...]:
        """Those of weights and gradients, but for the writes, whose order can depend on batch shapes."""
        return tuple(each for each in self.instructions if not each.writes and each.kind != "exchange")

    @cached_property
    def exchanges(self) -> bool:
        return any(each.kind == "exchange" for each in self.instructions)

    @cached_property
    def has_tables(self) -> bool:
        """Whether it exchanges rows of a table, or of its gradient."""
        return bool(self.lookups) or any(self.layouts[index].looked_up for index in self.members("reduce_start"))

    @cached_property
    def routes(self) -> tuple[int, ...]:
        """For each exchange with experts, how many starts come before it. A context group may repeat its own."""
        counts = accumulate(each.kind.endswith("start") for each in self.instructions)
        steps = zip(self.instructions, counts)
        return tuple(int(count) for each, count in steps if each.kind == "exchange" and not each.in_context)

    @cached_property
    def lookups(self) -> tuple[tuple[int, int], ...]:
        """For each exchange of a table's rows, how many starts follow it, and the table."""
        order = [each for each in self.instructions if each.kind.endswith(("start", "look_up"))]
        return tuple(
            (sum(later.kind != "look_up" for later in order[position:]), each.weights[0])
            for position, each in enumerate(order)
            if each.kind == "look_up"
        )

    @cached_property
    def prologue(self) -> tuple[Instruction, ...]:
        """The gathers that start before anything else happens. An earlier graph may start them."""
        return tuple(takewhile(lambda each: each.kind == "gather_start", self.collectives))

    @cached_property
    def weight_bytes(self) -> int:
        """How much of the arena the graph reads. It reaches its gradients only through the executor."""
        return max((self.extent(each)[1] for each in self.starts if not each.gradients), default=0)

    @cached_property
    def gradient_extent(self) -> tuple[int, int]:
        extents = [self.extent(each) for each in self.starts if each.gradients] or [(0, 0)]
        return min(start for start, _ in extents), max(end for _, end in extents)

    @property
    def arena_bytes(self) -> int:
        return max(self.weight_bytes, self.gradient_extent[1])

    def members(self, kind: Kind) -> list[int]:
        return list(dict.fromkeys(index for each in self.starts if each.kind == kind for index in each.weights))


def one_bucket(layouts: tuple[Layout, ...], gathers: bool, reduced: tuple[int, ...] | None, lends: bool) -> Program:
    """A forward, or a backward of the `reduced` weights. If it `lends`, gradients take the room of the weights read."""
    *offsets, end = accumulate((align(layout.nbytes) for layout in layouts), initial=0)
    instructions = [Instruction("look_up", -1, (0,))] * (gathers and layouts[0].looked_up)
    if gathers:
        gather = Instruction("gather_start", 0, tuple(range(len(layouts))), tuple(offsets))
        instructions += [gather, Instruction("gather_wait", 0)]
    if reduced:
        sizes = (align(layouts[index].gradient_nbytes) for index in reduced[:-1])
        reduce = Instruction(
            "reduce_start", 0, reduced, tuple(accumulate(sizes, initial=0 if gathers and lends else end))
        )
        instructions += [reduce, Instruction("reduce_defer", 0)]
    return Program(layouts, tuple(instructions), backward=reduced is not None)
