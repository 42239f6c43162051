"""Imports torch once, under the stand-in, and forks for each request of the launcher."""

from __future__ import annotations

import faulthandler
import importlib
import os
import pickle
import sys
import traceback
from pathlib import Path

from benchmarks.hollow import world


def main() -> None:
    # Whatever an import prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # No library of models is among these: importing one can start CUDA, which torch then refuses to a forked process.
    for name in ("torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor"):
        importlib.import_module(name)
    while sys.stdin.buffer.peek(1):
        folder, *settings = pickle.load(sys.stdin.buffer)
        if (child := os.fork()) == 0:
            try:
                _call(folder, *settings)
            finally:
                os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)


def _call(folder: Path, ranks: int | None, environment: dict[str, str], path: list[str], timeout: float) -> None:
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    faulthandler.enable()
    faulthandler.dump_traceback_later(timeout, exit=True)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    try:
        world.set_up()
        function, args = pickle.loads((folder / "call").read_bytes())
        if ranks is not None:
            world.join(ranks)
        result = pickle.dumps((True, function(*args)))
    except BaseException:
        result = pickle.dumps((False, traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    (folder / "result").write_bytes(result)


if __name__ == "__main__":
    main()
