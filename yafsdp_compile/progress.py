"""Tells the user, on standard error, what is being done and for how long."""

from __future__ import annotations

import os
import sys
import threading
import time

import torch.distributed as dist

_REDRAW_SECONDS, _LINE_SECONDS, _BAR_WIDTH = 0.5, 30.0, 20
# Dynamo traces many frames that hold no graph, each in a moment.
_QUIET_SECONDS = 1.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Progress:
    """A bar on a terminal. In a log, a line for each stage and for each half minute."""

    def __init__(self, stage: str) -> None:
        self._stream, self._began = sys.stderr, time.monotonic()
        self._is_terminal = self._stream is not None and self._stream.isatty()
        self._stage, self._share = stage, 0.0
        self._shown: float | None = None
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._ticker = threading.Thread(target=self._tick, name="yafsdp-progress", daemon=True)
        self._ticker.start()

    @staticmethod
    def is_wanted() -> bool:
        return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0

    def show(self, stage: str, share: float) -> None:
        self._stage, self._share = stage, share
        self._draw()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._ticker.join()
        if self._shown is not None:
            self.show("done", 1.0)
            print(end="\n" * self._is_terminal, file=self._stream, flush=True)

    def _tick(self) -> None:
        pause = _QUIET_SECONDS
        while not self._ended.wait(pause):
            pause = _REDRAW_SECONDS
            if self._is_terminal or self._shown is None or time.monotonic() - self._shown > _LINE_SECONDS:
                self._draw()

    def _draw(self) -> None:
        with self._lock:
            self._shown = time.monotonic()
            text = f"{self._stage} ({self._shown - self._began:.0f} s)"
            bar = ("#" * round(self._share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
            line = f"\ryafsdp: [{bar}] {text}\x1b[K" if self._is_terminal else f"yafsdp: {text}\n"
            print(line, end="", file=self._stream, flush=True)
