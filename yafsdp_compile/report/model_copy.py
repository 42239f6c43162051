"""A copy of a model that can be traced as if it were sharded, so that the original is never touched."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yafsdp_compile import _torch
from yafsdp_compile.encodings.choosing import is_plain
from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.report.planned_shards import Weight, ignored_parameters
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.sharding.experts import add_share, encoding_of
from yafsdp_compile.sharding.parameter_access import Read, install_reads
from yafsdp_compile.sharding.weight_attributes import attributes_of

_EAGER_READS = "_yafsdp_eager_reads"


class StandIn(TorchFunctionMode):
    """`convert` makes the copy of each tensor. `on_eager_read` hears of each read that no graph covers."""

    def __init__(
        self,
        model: nn.Module,
        convert: Callable[[Tensor], Tensor],
        precision: Precision,
        weights: Mapping[int, Weight],
        on_eager_read: Callable[[Tensor], None],
        splits: bool = False,
    ) -> None:
        self.model, self.convert, self._splits = model, convert, splits
        self.memo: dict[int, Any] = {}
        self.weights: dict[int, Layout] = {}
        self.on_eager_read = on_eager_read
        self._reads: dict[int, Read] = {}
        replicated = ignored_parameters(model, "replicated")
        for parameter in model.parameters():
            weight = weights.get(id(parameter))
            is_encoded = weight is not None and encoding_of(weight.read) is not None
            value = convert(weight.plain if weight and is_encoded else parameter)
            if id(parameter) in replicated:
                value = value.to(precision.resolve(value.dtype)[0])
            new = self.memo[id(parameter)] = nn.Parameter(value, parameter.requires_grad)
            if weight is not None:
                self.weights[id(new)], self._reads[id(new)] = weight.layout, weight.read
        modules = [module for module in model.modules() if _torch.stack.unwrap(module) is module]
        for module in modules:
            self.memo[id(module)] = object.__new__(vars(type(module)).get("_yafsdp_base", type(module)))
        for module in model.modules():
            self.memo[id(module)] = self.memo[id(_torch.stack.unwrap(module))]
        for module in modules:
            self._fill(module)
        for parameter in filter(is_plain, model.parameters()):
            vars(self.memo[id(parameter)]).update(
                {key: self.copy(one) for key, one in attributes_of(parameter).items()}
            )
        for module in modules:
            self._install_reads(self.memo[id(module)], precision.param_dtype)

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

    def _fill(self, module: nn.Module) -> None:
        new = self.memo[id(module)]
        for key, value in vars(module).items():
            if key not in (_torch.stack.COMPILED_CALL, "quant_state") and not key.startswith("_yafsdp"):
                vars(new)[key] = self.copy(value)

    def _install_reads(self, new: nn.Module, dtype: torch.dtype | None) -> None:
        own = _torch.tensors.own_parameters(new)
        if names := tuple(name for name, value in own.items() if id(value) in self.weights):
            install_reads(
                new, dtype, {name: self._reads[id(own[name])] for name in names}, dry=True, splits=self._splits
            )
            base: Any = type(new)
            new.__class__ = _watching(base, names)
            add_share(new)
            vars(new)[_EAGER_READS] = self.on_eager_read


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
