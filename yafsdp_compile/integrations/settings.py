"""The arguments that a trainer passes to `shard` and `torch.compile`: from a YAML file, and from its constructor."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from yafsdp_compile import _torch
from yafsdp_compile.backend import yafsdp
from yafsdp_compile.backend.options import OPTION_NAMES, parse_options
from yafsdp_compile.integrations.settings_file import read_settings
from yafsdp_compile.names import nearest
from yafsdp_compile.runtime.context import contexts
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.shard import shard
from yafsdp_compile.weights.ranks import count

VARIABLE = "YAFSDP_CONFIG"


class Settings:
    """The constructor's arguments override the file's, and those the `defaults` for `torch.compile`."""

    def __init__(
        self,
        shard_kwargs: Mapping[str, Any] | None,
        compile_kwargs: Mapping[str, Any] | None,
        monitor: bool | None = None,
        verify: bool | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        stored = read_settings(path) if (path := os.environ.get(VARIABLE)) else {}
        kinds = _keywords(shard), _keywords(torch.compile), OPTION_NAMES
        sharding, compiling, options = ({key: stored[key] for key in kind if key in stored} for kind in kinds)
        self.metrics, self.verify = LoggedMetrics(_flag("monitor", monitor, stored)), _flag("verify", verify, stored)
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
            if not all(type(size) is int for size in sizes) or torch.Size(sizes).numel() != count():
                raise ValueError(f"mesh is {sizes}, which must be whole numbers whose product is the {count()} ranks.")
            with _torch.distributed.one_gloo_worker():
                self.sharding["mesh"] = init_device_mesh(device.type, tuple(sizes)) if dist.is_initialized() else None
        return dict(self.sharding)

    def context_ranks(self, models: Iterable[nn.Module] | None = None) -> int:
        """Those of the settings, or else those that the user has sharded the models with: by default, any model."""
        if (given := self.sharding.get("context_ranks")) is not None and count() > 1:
            return MeshPlan.of(count(), context_ranks=given).context_ranks
        if not contexts:
            return 1
        modules = registry.marked_modules() if models is None else (one for each in models for one in each.modules())
        return max((mark.sharding.context_ranks for mark in map(registry.mark_of, modules) if mark), default=1)

    def compile_in_place(self, module: nn.Module, spends_memory: bool = False) -> None:
        """The module stays the object that its trainer knows. Only a known loss leaves memory to spend unasked."""
        options = {"peak_memory": "spare"} if spends_memory and not self.compiling.get("mode") else {}
        options |= self.compiling.get("options") or {}
        if _torch.stack.backend_of(module) is None:
            _torch.stack.compile_in_place(module, **self.compiling | {"options": options or None})


class LoggedMetrics:
    """A trainer's monitor, if the user has asked for one."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self._monitor: Any = None

    def watch(self, model: nn.Module, every: int | None = None) -> None:
        """Only the first model that trains is watched."""
        if self.is_wanted and self._monitor is None and any(one.requires_grad for one in model.parameters()):
            from yafsdp_compile.report import monitor

            self._monitor = monitor(model, every)

    def read(self) -> dict[str, float]:
        return {f"yafsdp/{name}": value for name, value in self._monitor.read().items()} if self._monitor else {}

    def restart(self) -> None:
        if self._monitor is not None:
            self._monitor.restart()


def _flag(name: str, given: bool | None, stored: Mapping[str, Any]) -> bool:
    if given is not None and not isinstance(given, bool):
        raise TypeError(f"{name} must be True or False, not {given!r}.")
    return stored.get(name, False) if given is None else given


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
