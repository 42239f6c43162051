"""The planners' inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Price:
    """The time of a collective on its link, and of the one that must follow it `then`, if any.

    If they `overlap`, that one runs beside the next collective of this kind.
    `ramp` is the part of `latency` in which NCCL fills its pipeline, and `host` what the caller spends. For each
    byte, a rank puts `sent` on the wire, and `crossing` leave its host. A busy link takes `core_share` of compute.
    """

    latency: float
    per_byte: float
    ramp: float = 0.0
    host: float = 0.0
    sent: float = 0.0
    crossing: float = 0.0
    core_share: float = 0.0
    then: Price | None = None
    overlap: bool = False

    def own_seconds(self, nbytes: float) -> float:
        moving = self.per_byte * nbytes
        # NCCL cuts a larger message into larger chunks, so filling takes longer. docs/planning.md gives the fit.
        return self.latency + moving + max(0.0, 1.5 * (self.ramp**2 * moving) ** (1 / 3) - self.ramp)

    def seconds(self, nbytes: float) -> float:
        """What one more adds to a long series."""
        both = self.own_seconds(nbytes), self.then.seconds(nbytes) if self.then else 0.0
        return max(both) if self.overlap else sum(both)


@dataclass(frozen=True)
class Prices:
    """An `exchange` of tokens has so many `rows` in the batch at which a product takes as long as its gather."""

    forward_gather: Price
    backward_gather: Price
    reduce: Price
    exchange: Price | None = None
    rows: float = 0.0


@dataclass(frozen=True)
class Bucket:
    """Weights that travel together. `trained` are those that get a gradient.

    The pool holds the small weights of the whole graph, and stays gathered throughout.
    """

    weights: tuple[int, ...]
    trained: tuple[int, ...]
    nbytes: int
    gradient_nbytes: int
    pool: bool = False


@dataclass(frozen=True)
class Stage:
    """A run of compute that reads the same buckets and completes the same buckets' gradients.

    `work` stands for its compute, in bytes of weight that take part in a matrix product. `first` and `last` are its
    extent in the graph's list of nodes; no decision depends on them. It sends `exchanged` bytes for each row of tokens.
    """

    backward: bool
    reads: tuple[int, ...] = ()
    gradients: tuple[int, ...] = ()
    work: float = 0.0
    first: int = 0
    last: int = 0
    exchanged: int = 0


# The stage of one node, before there are buckets: it numbers the weights themselves.
Access = Stage
EventKind = Literal["gather_start", "gather_wait", "reduce_start", "reduce_wait", "reduce_defer"]


@dataclass(frozen=True)
class Event:
    """A `kept` gather finds its bucket where forward left it, so it normally moves nothing."""

    kind: EventKind
    bucket: int
    offset: int
    kept: bool = False


@dataclass(frozen=True)
class Policy:
    """How far ahead gathers start and how long reduces run, both in stages.

    With `fill`, a graph begins by starting every gather that finds its range free. The graph before it can
    then start those early. With `slots`, offsets are multiples of a bucket's size, which leaves no gaps between
    equal buckets. Weights count from the bottom of the arena; gradients, and what needs most of it, from the top.
    """

    prefetch: int
    reduces_in_flight: int
    keep: bool = True
    fill: bool = False
    slots: bool = False


@dataclass(frozen=True)
class Plan:
    """`events[i]` run before `stages[i]`, and the last entry after all stages."""

    buckets: tuple[Bucket, ...]
    stages: tuple[Stage, ...]
    events: tuple[tuple[Event, ...], ...]
    arena_bytes: int
    policy: Policy
