"""The arguments that a trainer passes to `shard` and `torch.compile`: from a YAML file, and from its constructor."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from yafsdp_compile import _torch
from yafsdp_compile.backend import yafsdp
from yafsdp_compile.backend.options import _OURS, parse_options
from yafsdp_compile.names import nearest
from yafsdp_compile.sharding.shard import shard

VARIABLE = "YAFSDP_CONFIG"
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_COMPILE_KEYS = ("mode", "dynamic", "fullgraph")


class Settings:
    """The constructor's arguments override the file's, and those the `defaults` for `torch.compile`."""

    def __init__(
        self,
        shard_kwargs: Mapping[str, Any] | None,
        compile_kwargs: Mapping[str, Any] | None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        sharding, compiling, options = _read(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else ({}, {}, {})
        self.sharding = {**sharding, **_checked("shard_kwargs", shard_kwargs, shard)}
        given = _checked("compile_kwargs", compile_kwargs, torch.compile)
        self.compiling = {**(defaults or {}), **compiling, **given, "backend": yafsdp}
        if options:
            self.compiling["options"] = {**options, **(given.get("options") or {})}
        self.options = parse_options(self.compiling.get("options"), self.compiling.get("mode"))
        if self.compiling.get("options") and (mode := self.compiling.get("mode")):
            raise ValueError(f"torch.compile takes options or a mode, and not both. Leave out the mode {mode!r}.")

    def shard_kwargs(self, device: torch.device) -> dict[str, Any]:
        """A mesh may be given by its sizes, since the process group need not exist when the trainer is made."""
        if isinstance(sizes := self.sharding.get("mesh"), (list, tuple)):
            ranks = dist.get_world_size() if dist.is_initialized() else 1
            if not all(type(size) is int for size in sizes) or torch.Size(sizes).numel() != ranks:
                raise ValueError(f"mesh is {sizes}, which must be whole numbers whose product is the {ranks} ranks.")
            self.sharding["mesh"] = init_device_mesh(device.type, tuple(sizes)) if dist.is_initialized() else None
        return dict(self.sharding)

    def compile_in_place(self, module: nn.Module) -> None:
        """The module stays the object that its trainer knows."""
        if _torch.stack.backend_of(module) is None:
            _torch.stack.compile_in_place(module, **self.compiling)


def _checked(argument: str, given: Mapping[str, Any] | None, function: Callable[..., Any]) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict, not {type(given).__name__}.")
    known = _keywords(function)
    for key in given or ():
        if key not in known:
            raise TypeError(f"{argument} has the unknown key {key!r}. Did you mean {nearest(key, known)!r}?")
    return dict(given or {})


def _keywords(function: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in ("model", "backend")]


def _read(path: str) -> tuple[dict[str, Any], ...]:
    """The file's arguments of `shard`, those of `torch.compile`, and the backend's options."""
    try:
        stored = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the settings in {path}, which {VARIABLE} names: {error}") from None
    if not isinstance(stored := {} if stored is None else stored, dict):
        raise ValueError(f"{path} must hold lines such as `peak_memory: 70GiB`, and not a {type(stored).__name__}.")
    kinds = _keywords(shard), _COMPILE_KEYS, [name for name in _OURS if name != "passes"]
    known = [name for kind in kinds for name in kind]
    for key in stored.keys() - {*known}:
        raise ValueError(f"{path} has the unknown key {key!r}. Did you mean {nearest(str(key), known)!r}?")
    values = {key: _value(path, key, value) for key, value in stored.items() if value is not None}
    return tuple({key: value for key, value in values.items() if key in kind} for kind in kinds)


def _value(path: str, key: str, value: Any) -> Any:
    if key.endswith("_dtype"):
        name = str(value).removeprefix("torch.")
        if not isinstance(dtype := getattr(torch, _SHORT_DTYPES.get(name, name), None), torch.dtype):
            raise ValueError(f"{path} has {key}: {value}. Write bfloat16, float16 or float32.")
        return dtype
    if key == "placement":
        if value != "rows":
            raise ValueError(f"{path} has placement: {value}. Write rows, or leave it out.")
        return lambda parameter: Shard(0)
    return value
