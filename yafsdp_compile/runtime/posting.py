"""The thread that posts messages on CPU, since gloo blocks the caller while it moves earlier ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

# One thread keeps the messages in order.
_thread = ThreadPoolExecutor(1, "yafsdp-post")
_condition: ContextVar[Future[Any] | None] = ContextVar("condition", default=None)


def post(function: Callable[[], T]) -> Future[T]:
    condition = _condition.get()

    def run() -> T:
        if condition is not None:
            condition.result()
        return function()

    return _thread.submit(run)


@contextlib.contextmanager
def only_after(condition: Future[Any] | None) -> Iterator[None]:
    """What is posted inside runs only if `condition`, which was posted earlier, succeeds. Else it fails alike."""
    token = _condition.set(condition)
    try:
        yield
    finally:
        _condition.reset(token)
