"""How much memory a rank could have."""

from __future__ import annotations

import re
from pathlib import Path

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
    status = Path("/proc/meminfo")
    found = re.search(r"MemAvailable:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 // ranks_per_host if found else hardware.memory_bytes
