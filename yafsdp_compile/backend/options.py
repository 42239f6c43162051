"""Reads `options=` and `mode=`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from yafsdp_compile import _torch
from yafsdp_compile.agreement.bindings import RunOptions
from yafsdp_compile.errors import SettingError
from yafsdp_compile.names import nearest, parse_bytes
from yafsdp_compile.passes.graphs import Pass
from yafsdp_compile.passes.pipeline import OPTIONS, STAGES, default_passes
from yafsdp_compile.passes.running import pass_name
from yafsdp_compile.schedule.hardware import Hardware, find_hardware
from yafsdp_compile.sharding.shard import shard

_TRANSPORTS = ("auto", "collective", "p2p")

# Inductor settings that must stay off, and why.
_REORDERS = "it would move the planned collectives"
_FORBIDDEN = {
    "triton.cudagraphs": "a CUDA graph cannot replay the gathers, which run Python",
    "freezing": "it would turn gathered weights into constants",
    "cpp_wrapper": "the gathers run Python",
    "fx_wrapper": "the gathers run Python",
    "custom_partitioner_fn": "the backend sets its own",
    "reorder_for_locality": _REORDERS,
    "reorder_for_peak_memory": _REORDERS,
    "reorder_for_compute_comm_overlap": _REORDERS,
}


@dataclass(frozen=True)
class Options:
    transport: str = "auto"
    memory_budget: int | None = None
    peak_memory: int | Literal["auto", "spare"] | None = None
    chunk_loss: bool = True
    drop_padding: bool = True
    hardware: Hardware | None = None
    dynamo_passes: Sequence[Pass] = STAGES["dynamo"]
    joint_passes: Sequence[Pass] = STAGES["joint"]
    passes: Sequence[Pass] = field(default_factory=default_passes)
    inductor: bool = True
    check_ranks: bool = True
    share_blocks: bool = True
    progress: bool = True
    inductor_config: Mapping[str, Any] = field(default_factory=dict)

    def settings(self, default: Hardware) -> RunOptions:
        passes = ",".join(map(pass_name, (*self.dynamo_passes, *self.joint_passes, *self.passes)))
        summary = (
            f"transport={self.transport}, memory_budget={self.memory_budget}, "
            f"hardware={self.hardware and self.hardware.name}, passes={passes}"
        )
        fits = self.fits_peak
        summary += f", peak_memory={self.peak_memory}, chunk_loss={self.chunk_loss}" if fits else ""
        return RunOptions(self.hardware or default, self.transport, self.check_ranks, self.memory_budget, summary, fits)

    @property
    def fits_peak(self) -> bool:
        """Whether the arena is planned too, and a step that does not fit is refused."""
        return self.peak_memory not in (None, "spare")

    @property
    def inductor_patches(self) -> dict[str, Any]:
        off = {key: None if key == "custom_partitioner_fn" else False for key in _FORBIDDEN}
        # Inductor decides by timing whether to pad a product, and ranks that decide apart may plan apart.
        return {"shape_padding": False, **self.inductor_config, **off}


OPTION_NAMES = tuple(each.name for each in fields(Options) if each.name != "inductor_config")


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    ours = {key: value for key, value in (options or {}).items() if key in OPTION_NAMES}
    theirs = {str(key).replace("-", "_"): value for key, value in (options or {}).items() if key not in OPTION_NAMES}
    for key in sorted(theirs.keys() & inspect.signature(shard).parameters.keys()):
        raise SettingError(
            f"{key} is an argument of shard, not an option of the backend. Call yafsdp_compile.shard(model, {key}=...) "
            f"before torch.compile."
        )
    if (transport := ours.get("transport", "auto")) not in _TRANSPORTS:
        raise ValueError(f"Unknown transport {transport!r}. Did you mean {nearest(transport, _TRANSPORTS)!r}?")
    for key in ("inductor", "check_ranks", "share_blocks", "progress", "chunk_loss", "drop_padding"):
        if not isinstance(ours.get(key, True), bool):
            raise ValueError(f"The option {key!r} must be True or False, not {ours[key]!r}.")
    if ours.get("memory_budget") is not None:
        ours["memory_budget"] = parse_bytes(ours["memory_budget"])
    if ours.get("peak_memory") is False:
        ours["peak_memory"] = None
    if ours.get("peak_memory") not in (None, "auto", "spare"):
        ours["peak_memory"] = parse_bytes(ours["peak_memory"], "peak_memory")
    if ours.get("hardware") is not None and not isinstance(ours["hardware"], Hardware):
        ours["hardware"] = find_hardware(ours["hardware"])
    for stage, key in OPTIONS.items():
        if key in ours and not (isinstance(ours[key], (list, tuple)) and all(map(callable, ours[key]))):
            raise ValueError(f"The option {key!r} must be a list of functions. Start from default_passes({stage!r}).")
    if theirs:
        _check_inductor_options(theirs)
    return Options(**ours, inductor_config={**_mode_options(mode), **theirs})


def _mode_options(mode: str | None) -> dict[str, Any]:
    if mode is None:
        return {}
    modes = _torch.inductor.list_mode_options()
    if mode not in modes:
        raise ValueError(f"Unknown mode {mode!r}. Did you mean {nearest(mode, modes)!r}?")
    for key, reason in _FORBIDDEN.items():
        if modes[mode].get(key):
            remedy = "Use 'max-autotune-no-cudagraphs'" if "autotune" in mode else "Leave the mode out"
            raise ValueError(f"mode={mode!r} turns on {key}, which cannot work here: {reason}. {remedy}.")
    return dict(modes[mode])


def _check_inductor_options(options: Mapping[str, Any]) -> None:
    config: Any = _torch.inductor.config
    known = config.get_config_copy()
    for key, value in options.items():
        if key not in known:
            raise ValueError(f"Unknown option {key!r}. Did you mean {nearest(key, (*OPTION_NAMES, *known))!r}?")
        if key in _FORBIDDEN and value:
            raise ValueError(f"The option {key!r} cannot work with this backend: {_FORBIDDEN[key]}. Leave it out.")
        kind = config.get_type(key)
        if kind in (bool, int, str) and not isinstance(value, kind):
            raise ValueError(f"The option {key!r} takes a {kind.__name__}, such as {known[key]!r}, not {value!r}.")
