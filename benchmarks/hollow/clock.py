"""Replays a step's work on a clock, at the prices of the simulator's cost model. It is a simulation.

A kernel starts when its stream is free and the host has queued it. `check_clock` compares it with real steps.
"""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import NamedTuple

from benchmarks.hollow.log import Call, Collective
from benchmarks.hollow.work import Kernel
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.hardware import PROFILES, Hardware
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.simulation.kernels import kernel_seconds
from yafsdp_compile.simulation.network import Network

H100 = PROFILES["h100-80gb"]
# Fitted: for a collective the host takes about 1 ms, with all Python around it. The planner counts only the call.
_AROUND_COLLECTIVE = 4


class Times(NamedTuple):
    """The seconds of a step, and those in which the link and the host are busy."""

    step: float
    link: float
    host: float


def with_one_link(bytes_per_second: float) -> Hardware:
    """H100s that all reach each other at this rate."""
    link = replace(H100.within_host, bandwidth=bytes_per_second, latency=0.0)
    return replace(H100, ranks_per_host=2**20, within_host=link)


def replay(work: list[Kernel | Call], hardware: Hardware = H100) -> Times:
    """The host may run ahead into the next step, so the second of two counts."""
    clock = _Clock(hardware, {one.stream for one in work})
    return Times(*(second - first for first, second in zip(clock.run(work), clock.run(work))))


def without_host(work: list[Kernel | Call], communicator: int, hardware: Hardware = H100) -> tuple[float, float]:
    """The seconds of a step that no host holds up, and those of them that the communicator's collectives cost."""
    calls = (one for one in work if isinstance(one, Call) and one.kind == "nccl")
    theirs = {id(call) for call in calls if Collective.of(call).communicator == communicator}
    hardware = replace(hardware, launch_seconds=0.0)
    step = replay(work, hardware).step
    return step, step - replay([one for one in work if id(one) not in theirs], hardware).step


class _Clock:
    def __init__(self, hardware: Hardware, streams: set[int]) -> None:
        self.hardware, self.costs = hardware, Costs(hardware, MeshPlan.of(1))
        self.free, self.events = dict.fromkeys(streams, 0.0), collections.defaultdict(float)
        # Each stream asks at its own times how busy the link is.
        self.networks = {stream: Network(self.costs) for stream in streams}
        self.now = self.link = self.host = 0.0

    def run(self, work: list[Kernel | Call]) -> Times:
        members, depth = [], 0
        for one in work:
            if isinstance(one, Kernel):
                self._compute(one.stream, kernel_seconds(self.hardware, *one[1:]))
            elif one.kind == "group":
                depth += 1 if one.details[0] == "start" else -1
            elif one.kind == "nccl":
                members.append(Collective.of(one))
            else:
                self._call(*one)
            if members and not depth:
                self._send(members)
                members = []
        return Times(max(self.now, *self.free.values()), self.link, self.host)

    def _call(self, kind: str, stream: int, details: tuple[str, ...]) -> None:
        if kind == "record":
            self.events[details[0]] = self.free[stream]
        elif kind == "wait":
            self.free[stream] = max(self.free[stream], self.events[details[0]])
        elif kind == "sync":
            ends = {"event": self.events[details[-1]], "stream": self.free[stream]}
            self.now = max(self.now, ends.get(details[0], max(self.free.values())))
        elif kind == "copy" and details[:2] == ("device", "device"):
            self._compute(stream, kernel_seconds(self.hardware, 0, 2 * int(details[2])))
        elif kind == "copy":
            self._compute(stream, self.hardware.kernel_seconds + int(details[2]) / self.hardware.host_bandwidth)

    def _spend(self, seconds: float) -> None:
        self.now, self.host = self.now + seconds, self.host + seconds

    def _compute(self, stream: int, seconds: float) -> None:
        self._spend(self.hardware.launch_seconds)
        self.free[stream] = self.networks[stream].compute(max(self.free[stream], self.now), seconds)

    def _send(self, members: list[Collective]) -> None:
        """A launch is priced as one collective of all its bytes."""
        first = members[0]
        is_direct = first.name in ("send", "receive", "keep", "alltoall")
        price = self.costs.collective(first.ranks, direct=is_direct)
        self._spend(_AROUND_COLLECTIVE * price.host)
        nbytes, ready = (
            sum(one.sent_bytes for one in members) / (price.sent or 1),
            max(self.free[first.stream], self.now),
        )
        for network in self.networks.values():
            start, end = network.occupy(ready, price, nbytes, False)
        self.free[first.stream], self.link = end, self.link + end - start
