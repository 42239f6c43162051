"""What a race is asked to do. Free of torch, so that launchers start and refuse bad input quickly."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass

WORKLOADS = ("reference", "hf-llama", "deep-narrow", "hf-deep-narrow", "long", "hf-long", "lora", "microbatches")
WORKLOADS += ("hf-packed", "moe")
WORKLOADS += ("llama-1b", "tiny")
# With the head and the loss compiled too, and with no, selective or full checkpointing.
CHECKPOINTING = ("fsdp2-none", "fsdp2-selective", "fsdp2-full")
FSDP = ("fsdp1", "fsdp2", "fsdp2-blocks", *CHECKPOINTING)
PEERS = (*FSDP[:3], "simplefsdp", "ddp", "compute")
# Each ablation's arguments to the `schedule` pass.
SCHEDULE_ABLATIONS: dict[str, dict[str, object]] = {
    "yafsdp-no-prefetch": {"prefetch": 0},
    "yafsdp-no-reduce-overlap": {"reduces_in_flight": 0},
    "yafsdp-no-keep": {"keep": False},
    "yafsdp-no-pool": {"pool": False},
    "yafsdp-no-buckets": {"bucket_bytes": 1},
}
ABLATIONS = (*SCHEDULE_ABLATIONS, "yafsdp-no-in-place")
SYSTEMS = ("yafsdp", "yafsdp-collective", "yafsdp-blocks", "yafsdp-whole", "yafsdp-peak", *ABLATIONS, *PEERS)
SYSTEMS += CHECKPOINTING
# The budget of yafsdp-peak is its `peak_memory`. It may also be the measured peak of an earlier contender, or a
# percentage of the way from the least that fits to the peak of yafsdp.
PEAKS = (*CHECKPOINTING, "yafsdp", *(f"yafsdp-peak@{n}%" for n in range(0, 101, 25)), "yafsdp-peak@fsdp2-full")
LAYOUTS = ("flat", "hybrid", "secondary", "experts")


@dataclass(frozen=True)
class Entry:
    """A contender's name taken apart: SYSTEM[@BUDGET][/LAYOUT], such as `yafsdp@1GiB/hybrid`."""

    name: str
    system: str
    budget: str | None
    layout: str

    @property
    def measured_against(self) -> str | None:
        return "yafsdp" if (self.budget or "").endswith("%") else self.budget if self.budget in SYSTEMS else None

    @classmethod
    def parse(cls, name: str) -> Entry:
        rest, _, layout = name.partition("/")
        system, at, budget = rest.partition("@")
        if system not in SYSTEMS:
            raise ValueError(f"unknown contender {name!r}; choose from {', '.join(SYSTEMS)}")
        if system == "yafsdp-peak" and not at:
            raise ValueError("yafsdp-peak needs a target, as in yafsdp-peak@1GiB, @50% or @fsdp2-full")
        is_relative = system == "yafsdp-peak" and (budget in SYSTEMS or re.fullmatch(r"\d+%", budget))
        if (
            at
            and not is_relative
            and not (system.startswith("yafsdp") and re.fullmatch(r"\d+|\d+(\.\d+)?[KMGT]i?B", budget))
        ):
            raise ValueError(f"{name!r}: only yafsdp takes a budget, written as in yafsdp@1GiB")
        if layout and (layout not in LAYOUTS or not system.startswith(("yafsdp", "fsdp2"))):
            raise ValueError(f"{name!r}: only yafsdp and fsdp2 take a layout, one of {', '.join(LAYOUTS)}")
        return cls(name, system, budget or None, layout or "flat")


@dataclass(frozen=True)
class Link:
    name: str
    bits_per_second: float | None = None

    @classmethod
    def parse(cls, name: str) -> Link:
        if name == "loopback":
            return cls(name)
        match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])bit", name)
        if not match or not float(match[1]):
            raise ValueError(f"unknown link {name!r}; write loopback, or a rate such as 3gbit or 500mbit")
        return cls(name, float(match[1]) * {"k": 1e3, "m": 1e6, "g": 1e9}[match[2]])


@dataclass(frozen=True)
class Race:
    contenders: list[str]
    workload: str = "reference"
    layers: int | None = None
    tokens: int | None = None
    steps: int = 20
    inductor: bool = True
    device: str = "auto"
    # No links means that only the first step is taken.
    links: tuple[Link, ...] = (Link("loopback"),)
    # "shared": the machine's own network. "loopback": a namespace of ours, whose loopback rank 0 limits.
    # "veth": two namespaces of ours, with a link that is already limited.
    network: str = "shared"


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def link_list(text: str) -> tuple[Link, ...]:
    try:
        return tuple(Link.parse(name) for name in dict.fromkeys(text.split(",")))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def contender_list(text: str) -> list[str]:
    groups = {"ablations": ABLATIONS, "peers": PEERS, "peaks": PEAKS}
    names = [name for word in text.split(",") for name in groups.get(word, [word])]
    try:
        entries = [Entry.parse(name) for name in dict.fromkeys(names)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    for position, entry in enumerate(entries):
        if entry.measured_against not in (None, *(earlier.name for earlier in entries[:position])):
            raise argparse.ArgumentTypeError(f"{entry.name} must come after {entry.measured_against}")
    return [entry.name for entry in entries]


def add_arguments(parser: argparse.ArgumentParser, contenders: str) -> None:
    """Adds the options that every race takes."""
    parser.add_argument(
        "--contenders",
        type=contender_list,
        default=contenders,
        help=f"SYSTEM[@BUDGET][/LAYOUT], with commas between (default: {contenders}). Systems: "
        f"{', '.join(SYSTEMS)}, or the groups peers, ablations and peaks. Layouts: {', '.join(LAYOUTS)}",
    )
    parser.add_argument("--workload", choices=WORKLOADS, default="reference")
    parser.add_argument("--layers", type=positive, help="instead of the workload's own depth")
    parser.add_argument("--tokens", type=positive, help="per rank and microbatch (default: 128)")
    parser.add_argument("--steps", type=positive, default=20, help="timed steps on each link (default: 20)")
    parser.add_argument("--no-inductor", action="store_true", help="trace but generate no code: a quick check")
    parser.add_argument("--timeout", type=positive, default=7200, help="seconds for one launch of the ranks")
    parser.add_argument("--json", metavar="FILE", help="also write the results, with every sample, here")


def from_arguments(arguments: argparse.Namespace) -> Race:
    return Race(
        contenders=arguments.contenders,
        workload=arguments.workload,
        layers=arguments.layers,
        tokens=arguments.tokens,
        steps=arguments.steps,
        inductor=not arguments.no_inductor,
    )
