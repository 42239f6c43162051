"""The C library, for what torch does not offer. Only POSIX systems have it under this name."""

from __future__ import annotations

import ctypes
import functools


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
