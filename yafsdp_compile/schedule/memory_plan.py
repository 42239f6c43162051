"""What was planned for `peak_memory`, as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Treatment:
    """Of one piece. It saves `saved` bytes where it could have saved `usual`, and `recomputed` names the operators.

    `share` is torch's budget for activations, and `head` the mode of its loss, if it has one.
    """

    name: str
    first_weight: str
    share: float
    head: str | None
    offloaded: bool
    saved: int
    usual: int
    recomputed: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    """`parts` add up to the planned peak, and `curve` has the simulated seconds of the best plans for other peaks.

    The arena may take `room` bytes, and `no_sync` holds gradients back only if it `may_defer`.
    """

    target: int
    parts: dict[str, int]
    seconds: float
    treatments: tuple[Treatment, ...]
    room: int
    may_defer: bool
    curve: tuple[tuple[int, float], ...]

    @property
    def peak(self) -> int:
        return sum(self.parts.values())
