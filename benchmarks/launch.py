"""Starts a race's ranks with stock torchrun, and is also the program that those ranks run."""

from __future__ import annotations

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.network import Host
from benchmarks.settings import Race


def torchrun(hosts: Sequence[Host], index: int, ranks_per_host: int, port: int = 29500) -> list[str]:
    """The command, up to the program, for `hosts[index]`, or for this machine if there are no hosts."""
    return [
        *(sys.executable, "-m", "torch.distributed.run"),
        f"--nnodes={len(hosts) or 1}",
        f"--node-rank={index}",
        f"--nproc-per-node={ranks_per_host}",
        f"--master-addr={hosts[0].address if hosts else '127.0.0.1'}",
        f"--master-port={port}",
    ]


def launch(race: Race, hosts: Sequence[Host], ranks_per_host: int, timeout: float, caches: str | None = None) -> dict:
    """Runs `race` in new processes. With `caches`, every compiler cache is in that folder."""
    # By default SIGTERM would skip the clean-up, here and of the hosts.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "race.pickle").write_bytes(pickle.dumps(race))
        env = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}
        if caches is not None:
            # Precompiled headers follow TMPDIR, wherever the rest of Inductor's cache is.
            env |= dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), caches)
        program = ["-m", "benchmarks.launch", folder]
        options = {"env": env, "cwd": Path(__file__).parents[1], "stdout": sys.stderr}
        agents = [
            host.popen([*torchrun(hosts, index, ranks_per_host), *program], **options)
            for index, host in enumerate(hosts)
        ] or [subprocess.Popen([*torchrun([], 0, ranks_per_host, _free_port()), *program], **options)]
        wait(agents, timeout)
        return json.loads(Path(folder, "results.json").read_text())


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait(agents: list[subprocess.Popen], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    try:
        while set(codes := [agent.poll() for agent in agents]) != {0}:
            if any(codes):
                raise SystemExit("a rank failed; its error is above")
            if time.monotonic() > deadline:
                raise SystemExit(f"the race took more than {timeout} s; raise --timeout")
            time.sleep(0.2)
    finally:
        for agent in agents:
            agent.terminate()  # torchrun then stops its workers.
        for agent in agents:
            agent.wait()


if __name__ == "__main__":
    from benchmarks.measure import run_under_torchrun

    results = run_under_torchrun(pickle.loads(Path(sys.argv[1], "race.pickle").read_bytes()))
    if os.environ["RANK"] == "0":
        Path(sys.argv[1], "results.json").write_text(json.dumps(results))
