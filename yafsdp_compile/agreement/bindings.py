"""A program on the parameters of one call site, and how ranks describe it to each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from yafsdp_compile.distributed.meetings import Intent, digest
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.schedule.calls import Binding
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.program import Instruction, Kind, Program


@dataclass(frozen=True, eq=False)
class RunOptions:
    """The options that matter at run time. `summary` is what ranks compare."""

    hardware: Hardware
    transport: str = "auto"
    check_ranks: bool = True
    memory_budget: int | None = None
    summary: str = "not compiled"
    fits_peak: bool = False


@dataclass(eq=False)
class Bound(Binding):
    """Code that is not compiled has no `settings` of its own, and follows the latest.

    An exchange of tokens outside the graphs that read weights has no `keys`, and a `purpose` in their place.
    """

    keys: tuple[Record, ...]
    settings: RunOptions | None = None
    purpose: str = ""

    @cached_property
    def fingerprint(self) -> int:
        """It holds nothing that depends on batch shapes, so ranks that compiled apart can compare theirs."""
        program, names = self.program, [(record.model, record.name) for record in self.keys]
        steps = [(each.kind, each.offsets, [names[index] for index in each.weights]) for each in program.collectives]
        dtypes = [program.layouts[index].gradient_dtype for index in program.members("reduce_start")]
        dtypes += [program.layouts[index].dtype for index in program.members("gather_start")]
        return digest((steps, dtypes, program.backward, program.routes, self.summary, self.purpose))

    @cached_property
    def block(self) -> object:
        blocks = {(record.model, record.block) for record in self.keys}
        return blocks.pop() if len(blocks) == 1 and self.keys[0].block is not None else None

    @cached_property
    def reduced(self) -> list[tuple[int, Record]]:
        return [(index, self.keys[index]) for index in self.program.members("reduce_start")]

    @cached_property
    def reduced_models(self) -> set[int]:
        return {record.model for _, record in self.reduced}

    @property
    def summary(self) -> str:
        return self.settings.summary if self.settings else RunOptions.summary

    def names(self, kind: Kind) -> list[str]:
        records = [self.keys[index] for index in self.program.members(kind)]
        return [record.name + (f" (of model {record.model + 1})" if record.model else "") for record in records]

    def describe(self) -> Intent:
        if self.purpose:
            return {"about to run": self.purpose}
        return {
            "about to run": "backward" if self.program.backward else "forward",
            "about to gather": self.names("gather_start"),
            "about to reduce": self.names("reduce_start"),
            "options": self.summary,
            # Training and evaluation gather the same weights by different plans.
            "plan": f"{self.fingerprint:x} for {self.keys[0].name}",
        }


# Gives the records that go by these model numbers and names, if it can tell them all.
Find = Callable[[Sequence[tuple[int, str]]], tuple[Record, ...] | None]


class Bindings:
    """Those of one mesh. `on_deletion` is called when some have been dropped because their models are gone."""

    def __init__(self, find: Find, on_deletion: Callable[[], None]) -> None:
        self.find, self._on_deletion, self.known = find, on_deletion, dict[object, Bound]()

    def exchange(self, purpose: str) -> Bound:
        if purpose not in self.known:
            self.known[purpose] = Bound(Program((), (Instruction("exchange"),), False), (), None, purpose)
        return self.known[purpose]

    def bind(self, program: Program, records: tuple[Record, ...], settings: RunOptions | None = None) -> Bound:
        """A graph that was compiled again for other shapes gets the same binding, and so keeps to the contract."""
        new = Bound(program, records, settings)
        key = records, program.collectives, new.fingerprint, tuple(one.dtype for one in program.layouts)
        if key not in self.known and not all(map(is_alive, self.known.values())):
            self.known = {key: bound for key, bound in self.known.items() if is_alive(bound)}
            self._on_deletion()
        return self.known.setdefault(key, new)


def is_alive(binding: Binding) -> bool:
    return all(record.reference() is not None for record in binding.keys)
