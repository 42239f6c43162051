"""A trainer's monitor, if the user has asked for one."""

from __future__ import annotations

from typing import Any

from torch import nn


class LoggedMetrics:
    def __init__(self, is_wanted: bool) -> None:
        if not isinstance(is_wanted, bool):
            raise TypeError(f"monitor must be True or False, not {is_wanted!r}.")
        self.is_wanted = is_wanted
        self._monitor: Any = None

    def watch(self, model: nn.Module, every: int | None = None) -> None:
        """Only the first model that trains is watched."""
        if self.is_wanted and self._monitor is None and any(one.requires_grad for one in model.parameters()):
            from yafsdp_compile.report import monitor

            self._monitor = monitor(model, every)

    def read(self) -> dict[str, float]:
        return {f"yafsdp/{name}": value for name, value in self._monitor.read().items()} if self._monitor else {}

    def restart(self) -> None:
        if self._monitor is not None:
            self._monitor.restart()
