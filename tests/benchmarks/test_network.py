import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from benchmarks import network

RECEIVE = """
import socket
server = socket.create_server(("", 5000))
print(flush=True)
print(len(server.accept()[0].makefile("rb").read()))
"""
SEND = "import socket, sys; socket.create_connection((sys.argv[1], 5000)).sendall(bytes(2_000_000))"

# Where the kernel allows namespaces, any other reason for a skip is one that `--strict-skips` fails.
needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-rn" if os.geteuid() else "-n", "true"]).returncode != 0,
    reason="this machine or user may not make network namespaces",
)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def hosts(stack):
    try:
        return stack.enter_context(network.two_hosts(1e9))
    except network.NetworkUnavailable as error:
        pytest.skip(str(error))


@needs_namespaces
@pytest.mark.parametrize(("sender", "crossing"), [(0, 0), (1, 2_000_000)])
def test_only_traffic_between_hosts_counts(hosts, sender, crossing):
    receiver = hosts[0].popen([sys.executable, "-c", RECEIVE], stdout=subprocess.PIPE)
    receiver.stdout.readline()
    assert hosts[sender].popen([sys.executable, "-c", SEND, hosts[0].address]).wait(20) == 0
    assert int(receiver.communicate(timeout=20)[0]) == 2_000_000
    assert hosts[0].traffic()[0] == pytest.approx(crossing, abs=100_000)


@needs_namespaces
def test_both_directions_are_limited(hosts):
    for host in hosts:
        shown = host.popen(["tc", "qdisc", "show", "dev", network.VETH], stdout=subprocess.PIPE)
        assert b"rate 1Gbit" in shown.communicate(timeout=20)[0]


@needs_namespaces
def test_leaving_kills_even_detached_processes(hosts, stack):
    hosts[1].popen(["sh", "-c", "setsid sleep 60 &"]).wait(20)
    pids = [*hosts[1].processes(), hosts[0].pid, hosts[1].pid]
    assert len(pids) == 3
    stack.close()
    # Unlike /proc/PID itself, this entry is gone for a zombie too.
    assert not [pid for pid in pids if os.path.exists(f"/proc/{pid}/ns/net")]


def test_missing_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(network.NetworkUnavailable, match="unshare is missing"), network.two_hosts():
        pass
