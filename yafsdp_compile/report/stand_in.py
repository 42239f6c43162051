"""A copy of a model that can be traced as if it were sharded, so that the original is never touched."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yafsdp_compile import _torch
from yafsdp_compile.runtime.records import Precision
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.reads import install_reads

_EAGER_READS = "_yafsdp_eager_reads"


class StandIn(TorchFunctionMode):
    """`convert` makes the copy of each tensor. `on_eager_read` hears of each read that no graph covers."""

    def __init__(
        self,
        model: nn.Module,
        convert: Callable[[Tensor], Tensor],
        precision: Precision,
        ranks: int,
        offload: bool,
        on_eager_read: Callable[[Tensor], None],
    ) -> None:
        self.model, self.convert = model, convert
        self.memo: dict[int, Any] = {}
        self.weights: dict[int, Layout] = {}
        self.on_eager_read = on_eager_read
        ignored, replicated = ignored_parameters(model), ignored_parameters(model, "replicated")
        for name, parameter in named_parameters(model).items():
            value = convert(parameter)
            if id(parameter) in replicated:
                value = value.to(precision.resolve(value.dtype)[0])
            new = self.memo[id(parameter)] = nn.Parameter(value, parameter.requires_grad)
            if id(parameter) not in ignored:
                layout = precision.layout(tuple(new.shape), new.dtype, ranks, name)
                self.weights[id(new)] = replace(layout, offload=is_offloaded(parameter, offload))
        modules = [module for module in model.modules() if _torch.stack.unwrap(module) is module]
        for module in modules:
            self.memo[id(module)] = object.__new__(vars(type(module)).get("_yafsdp_base", type(module)))
        for module in model.modules():
            self.memo[id(module)] = self.memo[id(_torch.stack.unwrap(module))]
        for module in modules:
            self._fill(module, precision.param_dtype)

    def compiled(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        """The copy, compiled where and how the original is, or else as a whole.

        The way matters: Dynamo traces torch's own modules under `torch.compile`, but not under `module.compile`.
        """
        settings: dict[str, Any] = {"backend": backend, "dynamic": False}
        blocks = [module for module in self.model.modules() if _torch.stack.backend_of(module) is not None]
        # Isolated graphs spare the user's recompile limit, but equal blocks could not share them.
        if len(blocks) <= 1 and "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            settings["isolate_recompiles"] = True
        for module in self.model.modules():
            if _torch.stack.unwrap(module) is module:
                if module in blocks:
                    self.memo[id(module)].compile(**settings)
                for name, child in module.named_children():
                    if _torch.stack.unwrap(child) is not child:
                        setattr(self.memo[id(module)], name, torch.compile(self.memo[id(child)], **settings))
        root = self.memo[id(self.model)]
        return root if blocks and _torch.stack.unwrap(self.model) is self.model else torch.compile(root, **settings)

    def copy(self, value: Any) -> Any:
        """A deep copy with converted tensors. What cannot be copied, such as a lock, is shared."""
        try:
            with self:
                return copy.deepcopy(value, self.memo)
        except TypeError:
            self.memo.pop(id(value), None)
            return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self.convert(args[0]).requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))

    def _fill(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        new = self.memo[id(module)]
        for key, value in vars(module).items():
            if key != "_compiled_call_impl" and not key.startswith("_yafsdp"):
                vars(new)[key] = self.copy(value)
        names = tuple(name for name, value in _torch.tensors.own_parameters(new).items() if id(value) in self.weights)
        if names:
            install_reads(new, dtype, dict.fromkeys(names), dry=True)
            base: Any = type(new)
            new.__class__ = _watching(base, names)
            vars(new)[_EAGER_READS] = self.on_eager_read


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name.replace("_orig_mod.", ""): parameter for name, parameter in model.named_parameters()}


def is_offloaded(parameter: Tensor, asked: bool) -> bool:
    return asked or ((record := registry.record_of(parameter)) is not None and record.offload)


def ignored_parameters(model: nn.Module, kind: str = "whole") -> set[int]:
    """The ids of the parameters that `shard` was told to leave whole."""
    return {
        id(_torch.tensors.own_parameters(module).get(name))
        for module in model.modules()
        for name in getattr(registry.mark_of(module), kind, ())
    }


@functools.cache
def _watching(base: Any, names: tuple[str, ...]) -> Any:
    def watch(name: str) -> property:
        inner = getattr(base, name)
        read = inner.fget

        def get(module: nn.Module) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                _note_read(module, name)
            return read(module)

        _torch.dynamo.skip_code(get.__code__)
        return property(get, inner.fset, inner.fdel)

    return type(base)(base.__name__, (base,), {"__module__": base.__module__, **{n: watch(n) for n in names}})


@torch.compiler.disable
def _note_read(module: nn.Module, name: str) -> None:
    if (
        not _torch.dynamo.dynamo_is_running()
        and (parameter := _torch.tensors.own_parameters(module).get(name)) is not None
    ):
        vars(module)[_EAGER_READS](parameter)
