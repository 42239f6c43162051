"""Stock multi-node torchrun on two network namespaces: a rank that dies, and a host that is misconfigured."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks import network
from tests.benchmarks.test_network import needs_namespaces

pytestmark = [pytest.mark.long, needs_namespaces]

ROOT = Path(__file__).parents[2]

# Runs the example. The last rank is killed once, in the backward of step 6, with a reduce in flight.
DYING = """
import os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from yafsdp_compile.collectives.reduce_scatter import BoundReduce

_, marker, *sys.argv = sys.argv
updates, start = [], BoundReduce.start
register_optimizer_step_post_hook(lambda *_: updates.append(None))

def start_and_die(*args):
    started = start(*args)
    if len(updates) == 5:
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return started

if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1 and not os.path.exists(marker):
    BoundReduce.start = start_and_die
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# The job's own group works, as NCCL's would, but gloo then announces an address that only its own host can reach.
UNREACHABLE = """
import datetime, os, torch, yafsdp_compile

torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=15))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
yafsdp_compile.shard(torch.nn.Linear(2, 2))
"""


@pytest.fixture
def hosts():
    try:
        with network.two_hosts(1e9) as pair:
            yield pair
    except network.NetworkUnavailable as error:
        pytest.skip(str(error))


def run_job(hosts, log, program, ranks_per_host, restarts=0, port=29400):
    """Returns each host's exit code, and the output of all."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with open(log, "a") as file:
        agents = [
            host.popen(
                [
                    *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--rdzv-id=test"),
                    *(f"--nproc-per-node={ranks_per_host}", f"--max-restarts={restarts}"),
                    *("--rdzv-backend=c10d", f"--rdzv-endpoint={hosts[0].address}:{port}"),
                    # The namespaces share a host name, so torchrun cannot tell by itself which is which.
                    *(f"--local-addr={host.address}", f"--rdzv-conf=is_host={host is hosts[0]}"),
                    *map(str, program),
                ],
                env=env,
                cwd=ROOT,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
            for host in hosts
        ]
        return [agent.wait(280) for agent in agents], log.read_text()


def final_state(folder):
    dcp_to_torch_save(folder / "step-8", folder / "final.pt")
    state = torch.load(folder / "final.pt")
    return state["model"], state["optimizer"]["state"]


@pytest.mark.parametrize("ranks_per_host", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_a_killed_rank_is_restarted_and_ends_with_the_same_weights(hosts, tmp_path, ranks_per_host):
    example = [ROOT / "examples" / "resumable.py", "--steps=8", "--save-every=4", "--no-inductor"]
    codes, unbroken = run_job(hosts, tmp_path / "unbroken.log", [*example, tmp_path / "unbroken"], ranks_per_host)
    assert codes == [0, 0], unbroken

    (tmp_path / "dying.py").write_text(DYING)
    # What a save that was cut short leaves behind.
    (tmp_path / "broken" / "step-8").mkdir(parents=True)
    (tmp_path / "broken" / "step-8" / "__0_0.distcp").write_bytes(b"cut short")
    program = [tmp_path / "dying.py", tmp_path / "died", *example, tmp_path / "broken"]
    codes, broken = run_job(hosts, tmp_path / "broken.log", program, ranks_per_host, restarts=2, port=29401)
    assert codes == [0, 0], broken

    assert "resumed after step 4" in broken
    assert re.findall(r"step (\d): loss", broken) == list("123455678")
    torch.testing.assert_close(final_state(tmp_path / "broken"), final_state(tmp_path / "unbroken"), rtol=0, atol=0)


def test_hosts_that_gloo_cannot_join_are_told_what_to_set(hosts, tmp_path):
    (tmp_path / "job.py").write_text(UNREACHABLE)
    codes, output = run_job(hosts, tmp_path / "log", [tmp_path / "job.py"], ranks_per_host=1)
    assert all(codes)
    assert re.search(r"ShardingError: .* set GLOO_SOCKET_IFNAME", output), output
