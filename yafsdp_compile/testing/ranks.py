"""Runs a function on several local ranks."""

from __future__ import annotations

import faulthandler
import io
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from yafsdp_compile import _torch

T = TypeVar("T")

# After one rank fails, how long the others may take to report what they saw.
_GRACE_SECONDS = 3.0

# What the server from which ranks are forked imports, in this order, when the first `run_ranks` starts it.
preloaded = list(_torch.SLOW_IMPORTS)


class RankFailure(AssertionError):
    """A rank raised, died or ran out of time. The message has each failed rank's traceback."""


def run_ranks(
    function: Callable[..., T], world_size: int, *args: Any, timeout: float = 120, backend: str = "gloo"
) -> list[T]:
    """Calls `function(*args)` in `world_size` new processes that share a process group.

    Returns the results in rank order. `function`, its arguments and its result must be picklable, so
    define it at the top level of a module. No rank outlives the call.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}.")
    # Forking from a server that has imported torch saves each rank several seconds.
    context = multiprocessing.get_context("forkserver")
    loaded = [name for name in sys.modules if name.startswith("transformers.") and ".modeling_" in name]
    context.set_forkserver_preload([__name__, *loaded, *preloaded])
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(world_size)]
        setup = (world_size, backend, timeout, folder, dict(os.environ))
        processes = [
            context.Process(target=_run_rank, args=(function, args, rank, sender, *setup))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process, (_, sender) in zip(processes, pipes):
                process.start()
                sender.close()
            results, failures = _collect([receiver for receiver, _ in pipes], timeout)
            silent = [rank for rank in range(world_size) if rank not in results and rank not in failures]
            for rank in silent:
                failures[rank] = "had not finished" + _stack_of(processes[rank].pid, folder, rank)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
    if failures:
        heading = f"timed out after {timeout:g} s" if len(silent) == len(failures) else "failed"
        details = "".join(f"\n\n--- rank {rank} {text}" for rank, text in failures.items())
        raise RankFailure(f"{getattr(function, '__name__', function)} {heading}.{details}")
    return [results[rank] for rank in range(world_size)]


def _collect(receivers: list[Connection], timeout: float) -> tuple[dict[int, Any], dict[int, str]]:
    results: dict[int, Any] = {}
    failures: dict[int, str] = {}
    waiting: dict[Any, int] = {receiver: rank for rank, receiver in enumerate(receivers)}
    deadline = time.monotonic() + timeout
    while waiting and (ready := wait(list(waiting), max(0.0, deadline - time.monotonic()))):
        for receiver in ready:
            assert isinstance(receiver, Connection)
            rank = waiting.pop(receiver)
            try:
                succeeded, value = torch.load(io.BytesIO(receiver.recv_bytes()), weights_only=False)
            except EOFError:
                succeeded, value = False, "died without a Python exception"
            (results if succeeded else failures)[rank] = value
            if not succeeded:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return results, failures


def _stack_of(pid: int | None, folder: str, rank: int) -> str:
    try:
        assert pid is not None
        os.kill(pid, signal.SIGUSR1)
        time.sleep(0.2)
        with open(os.path.join(folder, f"stack{rank}")) as file:
            return ":\n" + file.read()
    except OSError:
        return ""


def _choose_device(rank: int, world_size: int) -> None:
    count = torch.accelerator.device_count()
    if count < world_size:
        # NCCL refuses two ranks on one card, unless it takes them for hosts that talk over sockets.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.accelerator.set_device_index(rank % count)


def _run_rank(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    rank: int,
    sender: Connection,
    world_size: int,
    backend: str,
    timeout: float,
    folder: str,
    environment: dict[str, str],
) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    if sys.platform == "linux":
        # As under torchrun. Otherwise each lock, tqdm's for one, gets a name that outlives the killed rank.
        multiprocessing.set_start_method("fork", force=True)
    message = io.BytesIO()
    with open(os.path.join(folder, f"stack{rank}"), "w") as stack:
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        try:
            if backend != "gloo":
                _choose_device(rank, world_size)
            store = dist.FileStore(os.path.join(folder, "store"), world_size)
            limit = timedelta(seconds=timeout + _GRACE_SECONDS)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=limit)
            torch.save((True, function(*args)), message)
        except BaseException:
            message = io.BytesIO()
            torch.save((False, "raised:\n" + traceback.format_exc()), message)
        sys.stdout.flush()
        sender.send_bytes(message.getvalue())
        # Leaving now would close sockets that a slower rank still reads. The parent ends this process.
        time.sleep(timeout + _GRACE_SECONDS)
