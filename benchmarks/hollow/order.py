"""Finds races in a log of `observing`, with a vector clock for each stream and one for the host.

Two pieces of work race if one writes bytes that the other touches, and no chain of events and waits leads from the
first to the second. Only addresses count, so memory that the allocator has handed out again is covered too.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.hollow.log import Call, Collective, Log

HOST = -1
# These take a tensor without touching its memory.
_METADATA = re.compile(r"aten::(is_|new_|set_|resize_|as_strided_|detach_|record_stream|_unsafe_view|_has_|\w+_like$)")

# For each stream, the place in the log of its last work that is known to be done.
Clock = dict[int, int]


class Work(NamedTuple):
    name: str
    stream: int
    place: int
    reads: list[range]
    writes: list[range]

    def __str__(self) -> str:
        return f"{self.name} (call {self.place}, on {'the host' if self.stream == HOST else f'stream {self.stream}'})"


class Race(NamedTuple):
    first: Work
    second: Work
    memory: range

    def __repr__(self) -> str:
        return f"{self.first} and {self.second} share {len(self.memory)} bytes at {self.memory.start:#x} in no order"


def races(log: Log) -> Iterator[Race]:
    """Raises if the log does not say what some kernel touches."""
    clocks: dict[int, Clock] = collections.defaultdict(dict)
    events: dict[str, Clock] = {}
    history: dict[int, list[Work]] = collections.defaultdict(list)
    host = clocks[HOST]
    for item in _work_and_waits(log):
        if isinstance(item, list):
            for first, second in itertools.combinations(item, 2):
                yield from _conflicts(first, second)
            for work in item:
                clock = _merge(clocks[work.stream], host)
                for stream, earlier in history.items():
                    done = clock.get(stream, -1)
                    for other in itertools.takewhile(lambda one, done=done: one.place > done, reversed(earlier)):
                        yield from _conflicts(other, work)
            # The host's work is done before anything that it queues later.
            for work in (work for work in item if work.stream != HOST):
                history[work.stream].append(work)
                clocks[work.stream][work.stream] = work.place
        elif item.kind == "record":
            events[item.details[0]] = dict(clocks[item.stream])
        elif item.kind == "wait":
            _merge(clocks[item.stream], events.get(item.details[0], {}))
        elif item.details[0] == "event":
            _merge(host, events.get(item.details[1], {}))
        else:
            for stream in [item.stream] if item.details[0] == "stream" else list(clocks):
                _merge(host, clocks[stream])


def _merge(clock: Clock, other: Clock) -> Clock:
    clock.update({stream: place for stream, place in other.items() if place > clock.get(stream, -1)})
    return clock


def _conflicts(first: Work, second: Work) -> Iterator[Race]:
    for written, touched in ((first.writes, second.reads + second.writes), (second.writes, first.reads)):
        for a, b in itertools.product(written, touched):
            if a.start < b.stop and b.start < a.stop and a and b:
                yield Race(first, second, range(max(a.start, b.start), min(a.stop, b.stop)))
                return


@dataclass
class _Operator:
    kind: str
    name: str
    reads: list[range] = field(default_factory=list)
    writes: list[range] = field(default_factory=list)
    # Its results and its scratch memory. Its kernels are taken to write them all.
    allocates: list[range] = field(default_factory=list)
    uses_device: bool = False

    @property
    def computes_on_the_host(self) -> bool:
        is_plain = self.kind == "operator" and self.name.startswith("aten::") and not _METADATA.match(self.name)
        return is_plain and not self.uses_device and bool(self.reads or self.writes)


def _work_and_waits(log: Log) -> Iterator[list[Work] | Call]:
    """Each launch as a list of its members, which run at the same time, and the calls that give an order."""
    operators: list[_Operator] = []
    members, depth = [], 0
    for place, call in enumerate(log.calls):
        kind, stream, details = call
        if kind in ("record", "wait", "sync"):
            yield call
        elif kind == "enter":
            operators.append(_Operator(details[0], " ".join(details[1:])))
        elif kind in ("reads", "writes", "allocates") and operators:
            getattr(operators[-1], kind).append(_span(*details[:2]))
            operators[-1].uses_device |= details[2] == "device"
        elif kind == "leave":
            if (last := operators.pop()).computes_on_the_host:
                yield [Work(last.name, HOST, place, last.reads, last.writes)]
            if operators:
                operators[-1].allocates += last.allocates
                operators[-1].uses_device |= last.uses_device
        elif kind in ("kernel", "gemm", "graph"):
            if not operators or kind == "graph":
                raise ValueError(f"The log does not say what call {place} touches: {call}. Record it with `observing`.")
            last = operators[-1]
            yield [Work(last.name, stream, place, list(last.reads), last.writes + last.allocates)]
        elif kind == "copy":
            # CUDA is done with pageable memory when the call returns.
            reads, writes = ([_span(details[3 + i], details[2])] * (details[i] != "pageable") for i in (0, 1))
            yield [Work(f"a copy from {details[0]} to {details[1]}", stream, place, reads, writes)]
        elif kind == "group":
            depth += 1 if details[0] == "start" else -1
        elif kind == "nccl":
            members.append(Collective.of(call))
        # NCCL queues a group's calls at its end.
        if members and not depth:
            yield [Work(f"NCCL's {one.name}", one.stream, place, [one.reads], [one.writes]) for one in members]
            members = []


def _span(start: str, nbytes: str) -> range:
    return range(int(start), int(start) + int(nbytes))
