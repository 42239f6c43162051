"""Hardware profiles, the file that stores one, and the price of a collective on them."""

from __future__ import annotations

import hashlib
import json
import math
import os
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from yafsdp_compile.schedule.planning.types import Price, Prices

_VERSION = 1
_LARGEST_FILE = 2**16


@dataclass(frozen=True)
class Link:
    """`latency` is in seconds per ring step, and `bandwidth` in bytes per second.

    Within a host that is what one rank can send; between hosts, what one host can. `core_share` is the part
    of a rank's compute that a busy link takes away: on CPUs, the same cores copy the traffic.
    """

    latency: float
    bandwidth: float
    core_share: float = 0.0


@dataclass(frozen=True)
class Hardware:
    """Rates are those that one rank sustains, per second. They are lower than a data sheet's peaks.

    A kernel takes `kernel_seconds`, plus its FLOPs at their rate, plus its bytes at `memory_bandwidth`.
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


@dataclass(frozen=True)
class Topology:
    """Weights are sharded over `shard_ranks` ranks, in `replicas` copies.

    With `secondary_ranks`, backward gathers within groups of that many ranks.
    """

    shard_ranks: int
    replicas: int = 1
    secondary_ranks: int | None = None


# The GPU peaks are NVIDIA's, for DGX A100 and DGX H100 hosts. The shares of them that are reached, and
# all latencies, are assumptions: see docs/planning.md.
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
    ),
    "a100-80gb": Hardware(
        name="a100-80gb",
        ranks_per_host=8,
        within_host=Link(2e-6, 0.8 * 300e9),
        between_hosts=Link(5e-6, 0.8 * 8 * 200e9 / 8),
        launch_seconds=30e-6,
        device="cuda",
        float32_flops=0.9 * 19.5e12,
        half_flops=0.8 * 312e12,
        attention_share=0.7,
        memory_bandwidth=0.8 * 2039e9,
        kernel_seconds=3e-6,
        memory_bytes=80 * 2**30,
    ),
    "h100-80gb": Hardware(
        name="h100-80gb",
        ranks_per_host=8,
        within_host=Link(2e-6, 0.8 * 450e9),
        between_hosts=Link(5e-6, 0.8 * 8 * 400e9 / 8),
        launch_seconds=30e-6,
        device="cuda",
        float32_flops=0.8 * 67e12,
        half_flops=0.7 * 989e12,
        attention_share=0.5,
        memory_bandwidth=0.8 * 3350e9,
        kernel_seconds=3e-6,
        memory_bytes=80 * 2**30,
    ),
}


def default_hardware(device_type: str) -> Hardware:
    return PROFILES["cpu" if device_type == "cpu" else "a100-80gb"]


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
    if (version := stored.pop("version")) != _VERSION:
        raise ValueError(f"it has version {version!r}, and this release reads version {_VERSION}")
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
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (kind == "int" and value != math.floor(value)):
        noun = "a whole number" if kind == "int" else "a number"
        raise ValueError(f"{key!r} must be {noun} from {low:g} to {high:g}, not {value!r}")
    return int(value) if kind == "int" else float(value)


def prices(hardware: Hardware, topology: Topology) -> Prices:
    """What a gather or a reduce costs, as a ring over the slowest link that it crosses."""

    def ring(ranks: int) -> Price:
        ranks = max(ranks, 2)
        link = hardware.within_host if ranks <= hardware.ranks_per_host else hardware.between_hosts
        return Price(hardware.launch_seconds + (ranks - 1) * link.latency, (1 - 1 / ranks) / link.bandwidth)

    flat = ring(topology.shard_ranks)
    return Prices(flat, ring(topology.secondary_ranks or topology.shard_ranks), flat)
