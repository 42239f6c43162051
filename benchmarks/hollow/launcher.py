"""Runs a function in a process that has the hollow GPU."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.hollow.building import CACHE, stand_in, why_unavailable

T = TypeVar("T")
ROOT = Path(__file__).parents[2]


class HollowFailure(AssertionError):
    """The function raised, died or ran out of time. The message has its traceback or its output."""


def environment() -> dict[str, str]:
    """The variables with which any Python process gets the hollow GPU."""
    if reason := why_unavailable():
        raise RuntimeError(f"Cannot start: {reason}.")
    library = stand_in()
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    defaults = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    # What is compiled and tuned here must never reach a real GPU.
    caches = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", CACHE), "hollow")
    settings = {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTHONPATH": os.pathsep.join(paths),
        "TORCHINDUCTOR_CACHE_DIR": str(caches),
        "TRITON_CACHE_DIR": str(caches / "triton"),
    }
    return defaults | dict(os.environ) | settings


def run(
    function: Callable[..., T],
    *args: Any,
    ranks: int | None = 8,
    env: Mapping[str, str] | None = None,
    timeout: float = 200,
) -> T:
    """Calls `function(*args)` in a new process, as rank 0 of `ranks` in hosts of 8, and returns its result.

    All three must be picklable. With `ranks=None` there is no process group, until the function makes one or calls
    `join`. `env` adds to the environment, after torch has been imported.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, server = Path(name), _server()
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        request = folder, ranks, environment() | dict(env or {}), sys.path, timeout
        try:
            pickle.dump(request, server.stdin)
            server.stdin.flush()
            status = server.stdout.readline().decode().strip()
        except BaseException:
            _stop(server)
            raise
        if not status:
            _stop(server)
            raise HollowFailure("The hollow GPU's server has died. Its error is on stderr.")
        output = (folder / "output").read_text(errors="replace")
        if not (folder / "result").exists():
            raise HollowFailure(f"{function} died or timed out, with status {status}:\n{output[-8000:]}")
        print(output, end="", file=sys.stderr)
        succeeded, value = pickle.loads((folder / "result").read_bytes())
    if not succeeded:
        raise HollowFailure(f"{function} raised:\n{value}")
    return value


@functools.cache
def _server() -> Any:
    command, pipe = [sys.executable, "-m", "benchmarks.hollow.server"], subprocess.PIPE
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment(), start_new_session=True)
    atexit.register(_stop, server)
    return server


def _stop(server: subprocess.Popen) -> None:
    _server.cache_clear()
    if server.returncode is None:
        with contextlib.suppress(ProcessLookupError, BrokenPipeError), server:
            os.killpg(server.pid, signal.SIGKILL)
