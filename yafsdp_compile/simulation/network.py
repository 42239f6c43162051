"""The links of one rank. Each serves collectives in the order in which they start."""

from __future__ import annotations

from collections import defaultdict, deque

from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.planning.types import Price

# However busy the link, the operating system leaves compute some of the core.
_LEAST_COMPUTE = 0.02


class Network:
    """A CPU has a link within its host and one between hosts. On a GPU it is the streams that take turns."""

    def __init__(self, costs: Costs) -> None:
        self.on_cpu, self.concurrent = costs.hardware.device == "cpu", costs.topology.concurrent
        self.bytes_sent = self.bytes_between_hosts = 0.0
        self._free: dict[bool | str, float] = defaultdict(float)
        # When each link will be moving bytes, and what share of compute that takes.
        self._busy: dict[bool | str, deque[tuple[float, float, float]]] = defaultdict(deque)

    def send(self, now: float, price: Price, nbytes: float, all_reduce: bool = False) -> tuple[float, float]:
        """Queues a collective, and returns its start and end."""
        self.bytes_sent += price.sent * nbytes
        self.bytes_between_hosts += price.crossing * nbytes
        return self.occupy(now, price, nbytes, self.link_of(price, all_reduce))

    def link_of(self, price: Price, all_reduce: bool = False) -> bool:
        # Of two levels, it is the one between hosts that must share the adapters with the gathers.
        return price.crossing > 0 if self.on_cpu else (all_reduce or price.then is not None) and self.concurrent

    def occupy(self, now: float, price: Price, nbytes: float, lane: bool | str) -> tuple[float, float]:
        """Queues a transfer. Copies to and from the host have a lane each."""
        start = max(now, self._free[lane])
        end = self._free[lane] = start + price.own_seconds(nbytes)
        if price.core_share:
            self._busy[lane].append((start, end, price.core_share))
        return start, end

    def compute(self, now: float, seconds: float) -> float:
        """When work that would take `seconds` alone ends, if it starts now and shares its core with traffic."""
        while True:
            speed, change = 1.0, float("inf")
            for queue in self._busy.values():
                while queue and queue[0][1] <= now:
                    queue.popleft()
                if queue:
                    start, end, share = queue[0]
                    speed -= share * (start <= now)
                    change = min(change, end if start <= now else start)
            speed = max(speed, _LEAST_COMPUTE)
            if now + seconds / speed <= change:
                return now + seconds / speed
            now, seconds = change, seconds - (change - now) * speed
