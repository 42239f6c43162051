"""The links of one rank. Each serves collectives in the order in which they start."""

from __future__ import annotations

from collections import deque

from yafsdp_compile.schedule.hardware import Hardware

# However busy the link, the operating system leaves compute some of the core.
_LEAST_COMPUTE = 0.02


class Network:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.bytes_sent = self.bytes_between_hosts = 0.0
        self._free = {"within": 0.0, "between": 0.0}
        # When each link will be moving bytes, and what share of compute that takes.
        self._busy: dict[str, deque[tuple[float, float, float]]] = {"within": deque(), "between": deque()}

    def send(self, now: float, nbytes: float, ranks: int, stride: int = 1, rounds: int = 1) -> tuple[float, float]:
        """Queues a gather or reduce of `nbytes` in full, among `ranks` ranks that lie `stride` apart.

        Returns its start and end. An all-reduce is two rounds.
        """
        hardware, per_host = self.hardware, self.hardware.ranks_per_host
        if ranks == 1:
            return now, now
        sent = rounds * nbytes * (ranks - 1) / ranks
        route, link, crossing = "within", hardware.within_host, 0.0
        seconds, latency = sent / link.bandwidth, (ranks - 1) * link.latency
        if ranks * stride > per_host:
            route, link = "between", hardware.between_hosts
            neighbours = max(1.0, per_host / stride)
            # On CPUs each rank sends to every other directly. A ring leaves each host once.
            direct = hardware.device == "cpu" and rounds == 1
            crossing = sent * (ranks - neighbours) / (ranks - 1) if direct else sent / neighbours
            seconds = max(seconds * (neighbours > 1), crossing * per_host / link.bandwidth)
            # Only one step of the ring in `neighbours` passes from host to host.
            latency += (ranks / neighbours - 1) * (link.latency - hardware.within_host.latency)
        start = max(now, self._free[route])
        end = self._free[route] = start + hardware.launch_seconds + rounds * latency + seconds
        if link.core_share:
            self._busy[route].append((start, end, link.core_share))
        self.bytes_sent += sent
        self.bytes_between_hosts += crossing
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
