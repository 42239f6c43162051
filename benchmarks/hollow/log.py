"""The log of what a process asks of the device, and counts over it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# By their numbers in nccl.h.
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3 float8_e5m2"
_REDUCTIONS = {-1: None, 0: "sum", 1: "product", 2: "max", 3: "min", 4: "average"}


class Call(NamedTuple):
    """The `details` of each `kind`. Stream 0 is the default one, and is also given where a call has none.

    kernel            its name
    gemm              m, n and k, or else "batched" or "lt"
    copy              the kinds of memory that it is from and to, the bytes, the source and the target
    nccl              see `Collective`
    group             "start" or "end"
    record, wait      the event
    sync              what the host waits for: "stream", "device", "free", or "event" and the event
    malloc, pin       the bytes
    register, window  the communicator, the address and the bytes
    message           nothing; it goes to another rank's CPU
    """

    kind: str
    stream: int
    details: tuple[str, ...] = ()


class Collective(NamedTuple):
    """One call of NCCL. `nbytes` is one rank's piece for a gather or a scatter, and otherwise the whole buffer."""

    name: str  # gather, scatter, allreduce, alltoall, broadcast, send, receive, or keep: a send to oneself
    stream: int
    communicator: int
    ranks: int
    nbytes: int
    source: int
    target: int
    dtype: str
    reduction: str | None

    @classmethod
    def of(cls, call: Call) -> Collective:
        *numbers, dtype, reduction = map(int, call.details[1:])
        return cls(call.details[0], call.stream, *numbers, _DTYPES.split()[dtype], _REDUCTIONS.get(reduction, "custom"))

    @property
    def sent_bytes(self) -> float:
        others = self.ranks - 1
        shares = {"gather": others, "scatter": others, "receive": 0, "keep": 0}
        shares |= {"allreduce": 2 * others / self.ranks, "alltoall": others / self.ranks}
        return self.nbytes * shares.get(self.name, 1)

    @property
    def reads(self) -> range:
        nbytes = self.nbytes * (self.ranks if self.name == "scatter" else 1)
        return range(self.source, self.source + nbytes if self.source else 0)

    @property
    def writes(self) -> range:
        nbytes = self.nbytes * (self.ranks if self.name == "gather" else 1)
        return range(self.target, self.target + nbytes if self.target else 0)


@dataclass
class Log:
    calls: list[Call] = field(default_factory=list, repr=False)

    def of_kind(self, *kinds: str) -> list[Call]:
        return [call for call in self.calls if call.kind in kinds]

    @property
    def collectives(self) -> list[Collective]:
        return [Collective.of(call) for call in self.of_kind("nccl")]

    @property
    def launches(self) -> list[list[Collective]]:
        """A launch is one NCCL group, or one call outside any group."""
        launches, members, depth = [], [], 0
        for call in self.of_kind("group", "nccl"):
            if call.kind == "group":
                depth += 1 if call.details[0] == "start" else -1
            else:
                members.append(Collective.of(call))
            if members and not depth:
                launches.append(members)
                members = []
        return launches

    @property
    def sent_bytes(self) -> int:
        return round(sum(one.sent_bytes for one in self.collectives))

    @property
    def host_waits(self) -> int:
        return len(self.of_kind("sync"))

    @property
    def kernels(self) -> list[str]:
        """Their names, as C++ mangles them."""
        return [call.details[0] for call in self.of_kind("kernel")]

    @property
    def registered(self) -> list[tuple[int, range]]:
        """Each communicator and the addresses that were registered with it."""
        numbers = (map(int, call.details) for call in self.of_kind("register", "window"))
        return [(communicator, range(start, start + nbytes)) for communicator, start, nbytes in numbers]


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(None)
    if not hasattr(loaded, "hollow_stop"):
        raise RuntimeError("This process has no hollow GPU. Start it with benchmarks.hollow.run.")
    loaded.hollow_stop.restype = ctypes.c_char_p
    return loaded


@contextlib.contextmanager
def recording() -> Iterator[Log]:
    """The log is filled at the end. Meanwhile the device lags: no event is done until the host has waited for it."""
    log = Log()
    library().hollow_start()
    try:
        yield log
    finally:
        lines = map(str.split, library().hollow_stop().decode().splitlines())
        log.calls += [Call(kind, int(stream), tuple(details)) for kind, stream, *details in lines]


# For each number of rows that a rank's experts have room for, how many an even routing fills.
FILLED: dict[int, int] = {}


def filled(tensor: Any) -> int:
    """The elements that a kernel touches if it reads on the device how many rows there are."""
    return math.prod(FILLED.get(size, size) for size in tensor.shape)
