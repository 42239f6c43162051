"""Hardware profiles, and the file that stores one."""

from __future__ import annotations

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

_VERSION = 2
_LARGEST_FILE = 2**16
# Of a device's memory, the rest is left to the driver, NCCL's buffers and the allocator's gaps.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Link:
    """`latency` is in seconds per ring step, and `bandwidth` in bytes per second.

    Within a host that is what one rank can send; between hosts, what one host can. `core_share` is the part
    of a rank's compute that a busy link takes away: cores copy the traffic, or NCCL holds multiprocessors.
    """

    latency: float
    bandwidth: float
    core_share: float = 0.0


@dataclass(frozen=True)
class Hardware:
    """Rates are those that one rank sustains, per second. They are lower than a data sheet's peaks.

    A kernel takes `kernel_seconds`, plus its FLOPs at their rate and its bytes at `memory_bandwidth`. A CPU does
    these in turn, and a GPU at once. `host_bandwidth` is for each direction between the device and pinned host memory.
    """

    name: str
    ranks_per_host: int
    within_host: Link
    between_hosts: Link
    launch_seconds: float
    device: str
    float32_flops: float
    half_flops: float
    # The rate of fused attention, as a share of the rate of matrix products.
    attention_share: float
    memory_bandwidth: float
    kernel_seconds: float
    memory_bytes: int
    host_bandwidth: float


def _gpu(
    name: str, float32: float, half: float, attention: float, memory: float, nvlink: float, gbit: int, pcie: int
) -> Hardware:
    """A host of 8, with a network adapter of `gbit` for each. `memory` and `nvlink` are peaks."""
    links = Link(2e-6, 0.8 * nvlink, _NCCL_SHARE), Link(5e-6, 0.8 * gbit * 1e9, _NCCL_SHARE)
    nbytes = int(name.partition("-")[2].removesuffix("gb")) * 2**30
    return Hardware(name, 8, *links, 30e-6, "cuda", float32, half, attention, 0.8 * memory, 3e-6, nbytes, _PCIE[pcie])


# The peaks are NVIDIA's. docs/planning.md says which shares of them were fitted, and which are assumed.
_NCCL_SHARE = 0.15
# By generation. Assumed: 80% of the peak of 16 lanes, which no other GPU shares.
_PCIE = {4: 0.8 * 31.5e9, 5: 0.8 * 63e9}
_PEAKS = {"a100": 312e12, "h100": 989e12, "h200": 989e12, "b200": 2250e12}
PROFILES = {
    "cpu": Hardware(
        name="cpu",
        ranks_per_host=8,
        within_host=Link(200e-6, 1e9, 0.8),
        between_hosts=Link(200e-6, 1e9, 0.8),
        launch_seconds=100e-6,
        device="cpu",
        float32_flops=50e9,
        half_flops=50e9,
        attention_share=0.5,
        memory_bandwidth=8e9,
        kernel_seconds=10e-6,
        memory_bytes=16 * 2**30,
        host_bandwidth=8e9,
    ),
    "a100-80gb": _gpu("a100-80gb", 0.9 * 19.5e12, 0.75 * _PEAKS["a100"], 0.7, 2039e9, 300e9, 200, 4),
    "h100-80gb": _gpu("h100-80gb", 0.8 * 67e12, 0.73 * _PEAKS["h100"], 0.5, 3350e9, 450e9, 400, 5),
    "h200-141gb": _gpu("h200-141gb", 0.8 * 67e12, 0.73 * _PEAKS["h200"], 0.5, 4800e9, 450e9, 400, 5),
    "b200-180gb": _gpu("b200-180gb", 0.8 * 80e12, 0.65 * _PEAKS["b200"], 0.5, 8000e9, 900e9, 400, 5),
}
# By the major number of the compute capability, for a GPU whose name is not a profile's.
_GENERATIONS = {9: "h100-80gb", 10: "b200-180gb"}


def _card(profile: str, peak: float, memory: float | None = None) -> tuple[float, Hardware]:
    """It is like a profile's but for its peaks. With its own `memory`, it sits in a slot and has no NVSwitch."""
    like = PROFILES[profile]
    card = replace(like, half_flops=like.half_flops * (peak / _PEAKS[profile.partition("-")[0]]))
    slot = replace(like.within_host, bandwidth=like.host_bandwidth)
    return peak, card if memory is None else replace(card, memory_bandwidth=0.8 * memory, within_host=slot)


# By the words in a device's name, from the slowest on. Those for the other parts come before a profile's own.
_CARDS = {
    ("a100", "pcie"): _card("a100-80gb", 312e12, 1935e9),
    ("a100",): _card("a100-80gb", 312e12),
    ("h100", "pcie"): _card("h100-80gb", 756e12, 2000e9),
    ("h100", "nvl"): _card("h100-80gb", 835e12, 3900e9),
    ("h200", "nvl"): _card("h200-141gb", 835e12, 4800e9),
    ("h100",): _card("h100-80gb", 989e12),
    ("h200",): _card("h200-141gb", 989e12),
    ("gh200",): _card("h200-141gb", 989e12),
    ("b200",): _card("b200-180gb", 2250e12),
    ("gb200",): _card("b200-180gb", 2500e12),
}
# All that `default_hardware` can give.
CARDS = [PROFILES["cpu"], *(card for _, card in _CARDS.values())]


def _find_card(name: str) -> tuple[float, Hardware] | None:
    words = set(re.split(r"\W+", name.lower()))
    return next((card for key, card in _CARDS.items() if words.issuperset(key)), None)


def default_hardware(device: torch.device) -> Hardware:
    """The profile of this device, or the nearest. A GPU that this machine lacks counts as an A100."""
    if device.type == "cpu":
        return PROFILES["cpu"]
    if device.type != "cuda" or not torch.cuda.is_available():
        return PROFILES["a100-80gb"]
    found = torch.cuda.get_device_properties(device)
    return card[1] if (card := _find_card(found.name)) else PROFILES[_GENERATIONS.get(found.major, "a100-80gb")]


def peak_flops(hardware: Hardware, device: torch.device) -> float | None:
    """For dense 16-bit products: the data sheet's if the GPU is a known one, or else the calibrated rate."""
    if device.type == "cuda" and (card := _find_card(torch.cuda.get_device_name(device))):
        return card[0]
    return None if hardware.name in PROFILES and device.type != "cpu" else hardware.half_flops


def on_hosts(hardware: Hardware, ranks_per_host: int) -> Hardware:
    """A GPU profile for hosts with another number of ranks, each with its own network adapter."""
    if hardware.device == "cpu":
        return hardware
    bandwidth = hardware.between_hosts.bandwidth * ranks_per_host / hardware.ranks_per_host
    return replace(
        hardware, ranks_per_host=ranks_per_host, between_hosts=replace(hardware.between_hosts, bandwidth=bandwidth)
    )


def find_hardware(name: str | os.PathLike[str]) -> Hardware:
    """The built-in profile of this name, or the one that `yafsdp calibrate` wrote to this file."""
    if isinstance(name, str) and name in PROFILES:
        return PROFILES[name]
    if not isinstance(name, (str, os.PathLike)) or not os.path.isfile(name):
        raise ValueError(
            f"Unknown hardware {name!r}. Choose from {', '.join(PROFILES)}, or give the path of a file that "
            f"`yafsdp calibrate` wrote."
        )
    try:
        if os.path.getsize(name) > _LARGEST_FILE:
            raise ValueError("it is far too large")
        return _from_json(json.loads(Path(name).read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(
            f"Cannot read the hardware profile {os.fspath(name)}: {error}. Correct it, or write a new one "
            f"with `yafsdp calibrate`."
        ) from None


def profile_text(hardware: Hardware) -> str:
    """The contents of a file that `find_hardware` reads."""
    stored = {"version": _VERSION, **asdict(hardware), "name": hardware.name.partition("#")[0]}
    return json.dumps(stored, indent=2) + "\n"


def _from_json(stored: Any) -> Hardware:
    if not isinstance(stored, dict) or "version" not in stored:
        raise ValueError("it has no 'version', so it is not a profile")
    if (version := stored.pop("version")) not in (1, _VERSION):
        raise ValueError(f"it has version {version!r}, and this release reads versions 1 to {_VERSION}")
    if version == 1 and "host_bandwidth" in stored:
        raise ValueError(f"'host_bandwidth' needs 'version': {_VERSION}")
    if version == 1 and "memory_bandwidth" in stored:
        # The A100's and H100's are near a 64th of their memory's, and that ratio scales.
        memory = _read_value("float", stored["memory_bandwidth"], "memory_bandwidth")
        on_gpu = min(max(memory / 64, 1.0), max(_PCIE.values()))
        stored["host_bandwidth"] = memory if stored.get("device") == "cpu" else on_gpu
    hardware: Hardware = _read(Hardware, stored, "")
    # Ranks compare names, and two files of one name may hold different numbers.
    digest = hashlib.sha256(repr(replace(hardware, name="")).encode()).hexdigest()[:8]
    return replace(hardware, name=f"{hardware.name}#{digest}")


def _read(cls: type[Hardware] | type[Link], stored: Any, prefix: str) -> Any:
    kinds = {field.name: str(field.type) for field in fields(cls)}
    if not isinstance(stored, dict):
        raise ValueError(f"{prefix[:-1]!r} must be an object with {', '.join(kinds)}")
    if unknown := [key for key in stored if key not in kinds]:
        raise ValueError(f"{prefix + unknown[0]!r} is not one of the fields {', '.join(kinds)}")
    if missing := [key for key in kinds if key not in stored]:
        raise ValueError(f"{prefix + missing[0]!r} is missing")
    return cls(**{key: _read_value(kind, stored[key], prefix + key) for key, kind in kinds.items()})


def _read_value(kind: str, value: Any, key: str) -> Any:
    if kind == "Link":
        return _read(Link, value, key + ".")
    if kind == "str":
        if not isinstance(value, str) or not value or not value.isprintable():
            raise ValueError(f"{key!r} must be one line of text, not {value!r}")
        return value
    if key.endswith("core_share"):
        low, high = 0.0, 1.0
    elif key.endswith(("latency", "seconds")):
        low, high = 0.0, 60.0
    else:
        low, high = (1e-3, 1e3) if key.endswith("share") else (1.0, 1e20)
    if type(value) not in (int, float) or not low <= value <= high or (kind == "int" and value % 1):
        noun = "a whole number" if kind == "int" else "a number"
        raise ValueError(f"{key!r} must be {noun} from {low:g} to {high:g}, not {value!r}")
    return int(value) if kind == "int" else float(value)
