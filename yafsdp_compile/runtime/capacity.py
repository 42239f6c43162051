"""How much memory a rank could have."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from yafsdp_compile.schedule.hardware import Hardware

if TYPE_CHECKING:
    from yafsdp_compile.runtime.groups import Groups


def device_capacity(device: torch.device, hardware: Hardware, ranks_per_host: int) -> int:
    """What is free, and what this process's allocator has taken already."""
    if device.type == "cpu":
        return host_capacity(hardware, ranks_per_host)
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device)


def free_bytes(groups: Groups) -> int:
    """What this rank could allocate now."""
    device, hardware = groups.device, groups.hardware
    taken = 0 if device.type == "cpu" else torch.get_device_module(device).memory_allocated(device)
    return device_capacity(device, hardware, hardware.ranks_per_host) - taken


def host_capacity(hardware: Hardware, ranks_per_host: int) -> int:
    """Only Linux says. Elsewhere the host is taken to have as much as the devices."""
    status = Path("/proc/meminfo")
    found = re.search(r"MemAvailable:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 // ranks_per_host if found else hardware.memory_bytes
