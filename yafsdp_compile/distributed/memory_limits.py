"""How much memory a rank could have."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

from yafsdp_compile.schedule.hardware import Hardware


def device_capacity(device: torch.device, hardware: Hardware, ranks_per_host: int) -> int:
    """What is free, and what this process's allocator has taken already."""
    if device.type == "cpu":
        return host_capacity(hardware, ranks_per_host)
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device)


def host_capacity(hardware: Hardware, ranks_per_host: int) -> int:
    """Only Linux says. Elsewhere the host is taken to have as much as the devices."""
    available = available_memory()
    return hardware.memory_bytes if available is None else available // ranks_per_host


def available_memory(root: Path = Path("/")) -> int | None:
    """The least that the host, or any control group around this process, has left. Slurm and containers use those."""
    amounts = [left for folder in _control_groups(root) if (left := _left_in(folder)) is not None]
    if found := re.search(r"MemAvailable:\s*(\d+) kB", _text(root / "proc/meminfo")):
        amounts.append(int(found[1]) * 1024)
    return min(amounts, default=None)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's groups for memory, and of their parents as far up as they are mounted."""
    paths = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) ", _text(root / "proc/self/mountinfo"), re.MULTILINE)
    for top, mount, kind in mounts:
        if kind in paths:
            # A container may see only its own group, at the mount, while the path is the host's.
            own = paths[kind].relative_to(_unescaped(top)) if paths[kind].is_relative_to(_unescaped(top)) else Path()
            yield from (root / _unescaped(mount).lstrip("/") / part for part in (own, *own.parents))


def _left_in(folder: Path) -> int | None:
    """Cached files count as used, but the kernel gives them up when it must."""
    stat = dict(re.findall(r"^(\w+) (\d+)$", _text(folder / "memory.stat"), re.MULTILINE))
    # Pinned memory cannot be reclaimed, so above `memory.high` a job would be throttled for good.
    texts = [_text(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    limits = [int(text) for text in (*texts, stat.get("hierarchical_memory_limit", "")) if text.isdecimal()]
    if not limits:
        return None
    used = int(_text(folder / "memory.current") or _text(folder / "memory.usage_in_bytes") or 0)
    cached = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))
    return max(min(limits) - max(used - cached, 0), 0)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""


@functools.cache
def libc() -> ctypes.CDLL:
    """Only POSIX systems have it under this name."""
    return ctypes.CDLL(None)
