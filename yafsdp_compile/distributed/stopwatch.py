"""Times steps, and the waits within them, on the device's own clock. The host never waits for a reading."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# With more waits than this, those that are over are added up, so a long evaluation holds few events.
_MOST_WAITS = 1024


@dataclass
class Lap:
    """Its moments are events on a GPU, and seconds on a CPU."""

    start: Any
    end: Any = None
    waits: deque[tuple[Any, Any]] = field(default_factory=deque)
    waited: float = 0.0

    @property
    def has_ended(self) -> bool:
        return _has_come(self.end)

    def seconds(self) -> tuple[float, float]:
        """In all, and of waiting."""
        return _between(self.start, self.end), self.waited + sum(_between(*wait) for wait in self.waits)


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._lap = Lap(self._now())

    def waiting(self, wait: Callable[[], T]) -> T:
        """A GPU reaches the first event when it runs out of work, so a host's wait counts only from then on."""
        lap, start, result = self._lap, self._now(), wait()
        lap.waits.append((start, self._now()))
        while len(lap.waits) > _MOST_WAITS and _has_come(lap.waits[0][1]):
            lap.waited += _between(*lap.waits.popleft())
        return result

    def lap(self) -> Lap:
        ended, self._lap = self._lap, Lap(self._now())
        ended.end = self._lap.start
        return ended

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = self._module.Event(enable_timing=True)
        event.record(self._module.current_stream(self._device))
        return event


def _has_come(moment: Any) -> bool:
    return isinstance(moment, float) or moment.query()


def _between(start: Any, end: Any) -> float:
    return end - start if isinstance(end, float) else start.elapsed_time(end) / 1e3
