"""Runs a script under torchrun, as a user would."""

import contextlib
import io
import os
import runpy
import subprocess
import sys

import pytest
import torch.distributed as dist

from yafsdp_compile.testing import run_ranks

DISTILGPT2 = "distilbert/distilgpt2"


def torchrun(script, *arguments, timeout=500):
    """Returns what 2 ranks on the CPU printed."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", str(script), *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        # Killing torchrun would orphan its ranks. Asked to end, it ends them first.
        process.terminate()
        process.wait()
    assert process.returncode == 0, output
    return output


def forked_torchrun(script, *arguments, timeout=500):
    """The same, on ranks that have torch and transformers imported already, which saves each about ten seconds."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return "".join(run_ranks(_run_script, 2, [str(script), *map(str, arguments)], store.port, timeout=timeout))


def _run_script(command, port):
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), CUDA_VISIBLE_DEVICES="")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0", TORCHELASTIC_RUN_ID="test")
    sys.argv, output = command, io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        runpy.run_path(command[0], run_name="__main__")
    return output.getvalue()


def require_distilgpt2():
    transformers = pytest.importorskip("transformers")
    try:
        transformers.utils.cached_file(DISTILGPT2, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{DISTILGPT2} cannot be downloaded: {error}")
