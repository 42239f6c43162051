"""What a simulation returns. Times are in seconds from the start of forward, and bytes are one rank's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from yafsdp_compile.schedule.step import Step

Lane = Literal["compute", "gather", "reduce", "all_reduce", "tokens", "upload", "download", "wait"]


@dataclass(frozen=True)
class Span:
    """`region` is a position in the simulated list, and `weights` index that region's weights.

    A compute span runs from one collective's start or wait to the next, and lists the weights that it
    reads or differentiates. A wait span is a time when compute stands still for `bucket`.
    """

    lane: Lane
    name: str
    start: float
    end: float
    backward: bool
    region: int
    bucket: int | None
    weights: tuple[int, ...]


@dataclass(frozen=True)
class Occupancy:
    """A range of the arena, from its first write to its last read. Several arenas lie end to end."""

    region: int
    bucket: int
    kind: Literal["weights", "gradients"]
    offset: int
    nbytes: int
    start: float
    end: float
    weights: tuple[int, ...]


@dataclass(frozen=True)
class Timeline:
    """One forward and backward, without the optimizer.

    `compute_seconds` is the step if traffic were free, and `exposed_seconds` the rest: waits and, on CPUs,
    the time that traffic takes from the cores. `bytes_between_hosts` is the mean over a host's ranks.
    `memory` holds `(time, bytes)` at the highest point of each compute span. `step` is what was played.
    """

    spans: tuple[Span, ...]
    step_seconds: float
    compute_seconds: float
    exposed_seconds: float
    peak_bytes: int
    bytes_sent: int
    bytes_between_hosts: int
    occupancy: tuple[Occupancy, ...]
    arena_bytes: int = 0
    memory: tuple[tuple[float, int], ...] = ()
    step: Step | None = field(default=None, compare=False)

    @property
    def figures(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if isinstance(value, (int, float))}
