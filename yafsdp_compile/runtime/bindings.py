"""A program on the parameters of one call site, and how ranks describe it to each other."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from yafsdp_compile.runtime.agreement import Intent, digest
from yafsdp_compile.runtime.records import Record
from yafsdp_compile.schedule.calls import Binding
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.program import Kind


@dataclass(frozen=True, eq=False)
class Settings:
    """The options that matter at run time. `summary` is what ranks compare."""

    hardware: Hardware
    transport: str = "auto"
    check_ranks: bool = True
    memory_budget: int | None = None
    summary: str = "not compiled"
    fits_peak: bool = False


@dataclass(eq=False)
class Bound(Binding):
    """Code that is not compiled has no `settings` of its own, and follows the latest."""

    keys: tuple[Record, ...]
    settings: Settings | None = None

    @cached_property
    def fingerprint(self) -> int:
        """It holds nothing that depends on batch shapes, so ranks that compiled apart can compare theirs."""
        program, names = self.program, [(record.model, record.name) for record in self.keys]
        steps = [(each.kind, each.offsets, [names[index] for index in each.weights]) for each in program.collectives]
        dtypes = [program.layouts[index].gradient_dtype for index in program.members("reduce_start")]
        dtypes += [program.layouts[index].dtype for index in program.members("gather_start")]
        return digest((steps, dtypes, program.backward, program.exchanges, self.summary))

    @cached_property
    def reduced(self) -> list[tuple[int, Record]]:
        return [(index, self.keys[index]) for index in self.program.members("reduce_start")]

    @cached_property
    def reduced_models(self) -> set[int]:
        return {record.model for _, record in self.reduced}

    @property
    def summary(self) -> str:
        return self.settings.summary if self.settings else Settings.summary

    def names(self, kind: Kind) -> list[str]:
        records = [self.keys[index] for index in self.program.members(kind)]
        return [record.name + (f" (of model {record.model + 1})" if record.model else "") for record in records]

    def describe(self) -> Intent:
        return {
            "about to run": "backward" if self.program.backward else "forward",
            "about to gather": self.names("gather_start"),
            "about to reduce": self.names("reduce_start"),
            "options": self.summary,
            # Training and evaluation gather the same weights by different plans.
            "plan": f"{self.fingerprint:x} for {self.keys[0].name}",
        }
