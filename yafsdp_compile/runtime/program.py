"""The collectives of one graph, read back from the graph that will run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch.fx import Graph

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.nodes import arguments
from yafsdp_compile.runtime.agreement import digest
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.schedule.layout import Layout, align


@dataclass(frozen=True)
class Settings:
    """The options that matter at run time. `summary` is what ranks compare."""

    transport: str = "auto"
    check_ranks: bool = True
    memory_budget: int | None = None
    summary: str = ""


@dataclass(frozen=True)
class Step:
    kind: str
    weights: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """It holds nothing that depends on batch shapes, so ranks that compiled apart can compare theirs."""

    weights: tuple[Layout, ...]
    steps: tuple[Step, ...]
    arena_bytes: int
    backward: bool
    settings: Settings | None = None

    @classmethod
    def of(cls, graph: Graph, weights: tuple[Layout, ...], backward: bool, settings: Settings) -> Program:
        steps = []
        arena_bytes = 0
        for node in graph.nodes:
            if node.meta.get("yafsdp_arena"):
                arena_bytes = node.meta["val"].nbytes
            elif node.target in ops.ARENA_OPS and node.target not in ops.GRADIENT_WRITES:
                steps.append(Step(node.target.__name__.split(".")[0], *map(tuple, arguments(node)[2:4])))
        return cls(weights, tuple(steps), arena_bytes, backward, settings)

    def members(self, kind: str) -> list[int]:
        return list(dict.fromkeys(index for step in self.steps if step.kind == kind for index in step.weights))


@dataclass(frozen=True)
class Placed:
    """The weights of one collective, and where they lie in the arena."""

    records: tuple[Record, ...]
    weights: tuple[Layout, ...]
    offsets: tuple[int, ...]
    start: int
    end: int

    @property
    def names(self) -> list[str]:
        return [record.name for record in self.records]

    def overlaps(self, other: Placed) -> bool:
        return self.start < other.end and other.start < self.end

    @cached_property
    def _hash(self) -> int:
        return hash((self.records, self.offsets))

    def __hash__(self) -> int:
        return self._hash


class Bound:
    """A program together with the parameters that one call site runs it on. Equal blocks share the program."""

    def __init__(self, program: Program, records: Sequence[Record]) -> None:
        self.program, self.records = program, records
        self.runs = 0
        self._placed: dict[tuple[object, ...], Placed] = {}

    def place(self, weights: Sequence[int], offsets: Sequence[int], gradient: bool) -> Placed:
        key = (gradient, *weights, *offsets)
        if key not in self._placed:
            members = tuple(self.program.weights[index] for index in weights)
            sizes = [weight.gradient_nbytes if gradient else weight.nbytes for weight in members]
            end = max(offset + size for offset, size in zip(offsets, sizes))
            records = tuple(self.records[index] for index in weights)
            self._placed[key] = Placed(records, members, tuple(offsets), min(offsets), end)
        return self._placed[key]

    def _starts(self, steps: Sequence[Step]) -> list[tuple[Step, Placed]]:
        starts = [step for step in steps if step.weights]
        return [(step, self.place(step.weights, step.offsets, step.kind == "reduce_start")) for step in starts]

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(step.kind for step in self.program.steps)

    @cached_property
    def prologue(self) -> list[Placed]:
        """The gathers that start before anything else happens. The graph before may start them."""
        steps = self.program.steps
        count = next((i for i, step in enumerate(steps) if step.kind != "gather_start"), len(steps))
        return [placed for _, placed in self._starts(steps[:count])]

    @cached_property
    def reusable(self) -> list[Placed]:
        """The gathers whose range nothing touches before them, so that an earlier call's result may do."""
        starts = self._starts(self.program.steps)
        return [
            placed
            for position, (step, placed) in enumerate(starts)
            if step.kind == "gather_start" and not any(placed.overlaps(old) for _, old in starts[:position])
        ]

    @cached_property
    def used(self) -> list[Record]:
        indices = {index for step in self.program.steps for index in step.weights}
        return [self.records[index] for index in sorted(indices)]

    @cached_property
    def fingerprint(self) -> int:
        program = self.program
        steps = [
            (step.kind, step.offsets, [(self.records[i].model, self.records[i].name) for i in step.weights])
            for step in program.steps
        ]
        return digest((steps, program.arena_bytes, program.backward, self.summary))

    @property
    def summary(self) -> str:
        return self.program.settings.summary if self.program.settings else "not compiled"

    def names(self, kind: str) -> list[str]:
        records = [self.records[index] for index in self.program.members(kind)]
        return [record.name + (f" (of model {record.model + 1})" if record.model else "") for record in records]


def single_gather(record: Record) -> Bound:
    """The program of a read that no graph covers."""
    weight = record.weight
    steps = (Step("gather_start", (0,), (0,)), Step("gather_wait"))
    return Bound(Program((weight,), steps, align(weight.nbytes), backward=False), [record])


def single_reduce(record: Record) -> Bound:
    weight = record.weight
    steps = (Step("reduce_start", (0,), (0,)), Step("reduce_defer"))
    return Bound(Program((weight,), steps, align(weight.gradient_nbytes), backward=True), [record])
