"""The host's memory under the limits of control groups, read from a copy of the files that Linux shows."""

import pytest

from yafsdp_compile.distributed import memory_limits
from yafsdp_compile.schedule.hardware import PROFILES

GIB = 2**30
HOST = {"proc/meminfo": f"MemTotal: {2**30} kB\nMemAvailable: {900 * 2**20} kB\n"}
UNLIMITED = 9223372036854771712
V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
V1 += "40 36 0:36 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
V1 += "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"


def process(groups, mounts):
    return {"proc/self/cgroup": groups, "proc/self/mountinfo": "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts}


def v2(path, limit="max", used=0, cached=0, high="max"):
    stat = f"anon 1\nfile {used * GIB}\ninactive_file {cached * GIB // 2}\nactive_file {cached * GIB // 2}"
    files = {"max": limit, "high": high, "current": used * GIB, "stat": stat}
    return {f"sys/fs/cgroup/{path}/memory.{name}": value for name, value in files.items()}


def v1(path, limit=UNLIMITED, used=0, cached=0, above=UNLIMITED):
    stat = f"inactive_file 0\nhierarchical_memory_limit {min(limit, above)}\ntotal_inactive_file {cached * GIB}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used * GIB, "stat": stat}
    return {f"sys/fs/cgroup/memory/{path}/memory.{name}": value for name, value in files.items()}


SLURM_V2 = process("0::/slurm/job_7/step_0/task_0\n", V2.format("/")) | v2("slurm/job_7/step_0/task_0", used=1)
SLURM_V1 = process("5:cpu:/other\n4:memory:/slurm/job_7/step_0\n0::/\n", V1.format("/"))
CASES = {
    "no groups": ({}, 900),
    "no limit": (SLURM_V2 | v2("slurm/job_7"), 900),
    "a limit above the host's": (SLURM_V2 | v2("slurm/job_7", 2000 * GIB), 900),
    "the job's limit, with cached files": (SLURM_V2 | v2("slurm/job_7", 64 * GIB, used=60, cached=50), 54),
    "a wider parent that is fuller": (SLURM_V2 | v2("slurm/job_7", 64 * GIB) | v2("slurm", 100 * GIB, used=90), 10),
    "throttling": (SLURM_V2 | v2("slurm/job_7", 64 * GIB, high=32 * GIB), 32),
    "over the limit": (SLURM_V2 | v2("slurm/job_7", high=GIB, used=2), 0),
    "a container's own namespace": (process("0::/\n", V2.format("/")) | v2("", 16 * GIB, used=1), 15),
    "an escaped name": (process("0::/a\\x2db/c\n", V2.format("/a\\134x2db")) | v2("c", 8 * GIB), 8),
    "v1, nested": (SLURM_V1 | v1("slurm/job_7/step_0", used=1) | v1("slurm/job_7", 64 * GIB, used=30, cached=10), 44),
    "v1, no limit": (SLURM_V1 | v1("slurm/job_7/step_0"), 900),
    "v1, a container": (process("4:memory:/docker/1f\n", V1.format("/docker/1f")) | v1("", 16 * GIB, used=2), 14),
    "v1, a hidden parent": (process("4:memory:/pod/1f\n", V1.format("/pod/1f")) | v1("", used=2, above=8 * GIB), 6),
}


@pytest.mark.parametrize("name", CASES)
def test_the_tightest_limit_counts(tmp_path, name):
    files, gib = CASES[name]
    for path, content in (HOST | files).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    assert memory_limits.available_memory(tmp_path) == gib * GIB


def test_ranks_share_the_host_and_other_systems_take_the_profile(tmp_path, monkeypatch):
    hardware = next(iter(PROFILES.values()))
    assert memory_limits.available_memory(tmp_path) is None
    for available, expected in ((None, hardware.memory_bytes), (0, 0), (64 * GIB, 8 * GIB)):
        monkeypatch.setattr(memory_limits, "available_memory", lambda available=available: available)
        assert memory_limits.host_capacity(hardware, 8) == expected
