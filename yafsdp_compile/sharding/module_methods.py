"""The methods of `nn.Module` that must go another way in a module that holds shards.

torch's linear layer and embedding compute in the arena where no graph covers them, as beside compiled blocks.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.changes import Writes
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime import eager
from yafsdp_compile.runtime.runtime import runtime_of
from yafsdp_compile.sharding import experts, full_tensor_fallback, generation, host_meshes, registry
from yafsdp_compile.sharding.registry import set_aside
from yafsdp_compile.sharding.sharded_tensor import adopt


def overrides(base: Any) -> dict[str, Any]:
    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if (mark := registry.mark_of(self)) is not None:
            # Ranks must be able to tell the result of `copy.deepcopy` from its original.
            registry.set_mark(self, replace(mark, model=-1 - abs(mark.model)))
        experts.add_share(self)
        claim_parameters(self)

    def register_parameter(self: nn.Module, name: str, param: nn.Parameter | None) -> None:
        base.register_parameter(self, name, param)
        claim_parameters(self)

    def __delattr__(self: nn.Module, name: str) -> None:
        """A parametrization that is registered during a forward takes the whole weight, and deletes the shard."""
        own = _torch.tensors.own_parameters(self)
        if name in dict(registry.own_shards(self)) and _torch.stack.model_is_running():
            set_aside.setdefault(self, (dict(own), set()))[1].add(name)
        base.__delattr__(self, name)

    def register_buffer(self: nn.Module, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """When the parametrization is removed, the whole weight comes back as a buffer. The shard takes its place."""
        earlier, missing = set_aside.get(self, ({}, set()))
        if name not in missing:
            return base.register_buffer(self, name, tensor, *([] if persistent else [False]))
        own = _torch.tensors.own_parameters(self)
        missing.remove(name)
        for key, value in earlier.items():
            if key not in missing:
                own[key] = own.pop(key, value)
        if not missing:
            del set_aside[self]

    def _load_from_state_dict(self: nn.Module, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        full_tensor_fallback.refuse_other_ranks_shards(
            (shard, state.get(prefix + name)) for name, shard in registry.own_shards(self)
        )
        base._load_from_state_dict(self, state, prefix, *args, **kwargs)

    def _apply(self: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        """torch would swap each shard for a new one, which fails once a graph has referred to it."""
        own, shards = _torch.tensors.own_parameters(self), dict(registry.own_shards(self))
        for shard in shards.values():
            _convert(shard, fn)
        own.update(dict.fromkeys(shards))
        try:
            return base._apply(self, fn, *args, **kwargs)
        finally:
            own.update(shards)
            _torch.tensors.refresh_rnn(self)
            claim_parameters(self)

    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None and _would_save_shards(self):
            raise ShardingError(
                "save_pretrained would see only this rank's shards. Call yafsdp_compile.export(model, folder) on "
                "every rank, or call save_pretrained inside `with yafsdp_compile.unsharded(model):`."
            )
        return base.save_pretrained(self, *args, **kwargs)

    def generate(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return generation.generate(self, base.generate, args, kwargs)

    methods = [__setstate__, __delattr__, register_parameter, register_buffer, _load_from_state_dict, _apply]
    found: dict[str, Any] = {one.__name__: one for one in methods + [save_pretrained] * saves_itself(base)}
    if generates(base):
        found["generate"] = functools.wraps(base.generate)(generate)
    if issubclass(base, nn.RNNBase):
        # On CUDA it would move each gathered weight into one buffer, which counts as a write to it.
        found["flatten_parameters"] = lambda self: None
    return found


def saves_itself(kind: type) -> bool:
    return hasattr(kind, "save_pretrained")


def generates(kind: type) -> bool:
    method = inspect.getattr_static(kind, "generate", None)
    return inspect.isfunction(method) and not inspect.isgeneratorfunction(method)


def claim_parameters(module: nn.Module) -> None:
    """Treats whatever has taken a parameter's place as that parameter was treated."""
    if (mark := registry.mark_of(module)) is None or (runtime := mark.sharding.runtime) is None:
        return
    for _, shard in registry.own_shards(module):
        if (home := host_meshes.kept_on_host(adopt(shard))) is not shard:
            _torch.distributed.set_data(shard, home)
    for name in mark.replicated:
        if (parameter := _torch.tensors.own_parameters(module).get(name)) is not None:
            runtime.replication.add((mark.model, mark.name(name)), parameter)


def _would_save_shards(model: nn.Module) -> bool:
    """PEFT saves only its adapters, which may have been left whole."""
    adapters = set(getattr(model, "peft_config", ()))
    paths = (f"{path}.{name}" for path, module in model.named_modules() for name, _ in registry.own_shards(module))
    return any(not adapters or adapters.intersection(path.split(".")) for path in paths)


@torch.no_grad()
def _convert(shard: Tensor, fn: Callable[[Tensor], Tensor]) -> None:
    gradient = shard.grad
    # `model.cuda()` moves the buffers, and leaves offloaded shards where they are.
    if (new := host_meshes.kept_on_host(adopt(fn(shard)))) is shard:
        return
    Writes.count += 1
    shard.grad = None
    if _torch.tensors.can_set_data(shard, new):
        _torch.distributed.set_data(shard, new)
    else:
        _torch.tensors.become(shard, new.detach().requires_grad_(shard.requires_grad))
    shard.grad = None if gradient is None else host_meshes.kept_on_host(fn(gradient))


class Linear(nn.Linear):
    @_torch.dynamo.like_torchs_own
    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling() and (output := _linear(self, input)) is not None:
            return output
        return super().forward(input)


class Embedding(nn.Embedding):
    @_torch.dynamo.like_torchs_own
    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling() and (output := _embedding(self, input)) is not None:
            return output
        return super().forward(input)


def with_layer(base: Any) -> tuple[Any, ...]:
    """Bases that put our class just above torch's, so that a subclass's `super().forward` reaches it too."""
    for theirs, ours in ((nn.Linear, Linear), (nn.Embedding, Embedding)):
        if issubclass(base, theirs) and not issubclass(base, ours):
            return (ours,) if base is theirs else (base, ours)
    return (base,)


@torch.compiler.disable
def _linear(module: nn.Linear, x: Tensor) -> Tensor | None:
    own = _torch.tensors.own_parameters(module)
    records = _records(module, x, ("weight",) if own.get("bias", False) is None else ("weight", "bias"))
    return eager.linear(x, records) if records else None


@torch.compiler.disable
def _embedding(module: nn.Embedding, indices: Tensor) -> Tensor | None:
    is_plain = module.max_norm is None and not module.scale_grad_by_freq
    records = _records(module, indices, ("weight",)) if is_plain else ()
    return eager.embedding(indices, records[0], module.padding_idx) if records else None


def _records(module: Any, x: Tensor, names: tuple[str, ...]) -> tuple[Record, ...]:
    """Nothing, unless each of `names` is an ordinary shard that is read as it is, and `x` an ordinary tensor."""
    own, reads = _torch.tensors.own_parameters(module), getattr(module, "_yafsdp_reads", {})
    records = [registry.record_of(own[name]) for name in names if name in own and reads.get(name, True) is None]
    usable = tuple(one for one in records if one and one.dtype.is_floating_point and not one.live.is_meta)
    if len(usable) < len(names) or len(usable[0].shape) != 2 or runtime_of(usable[0]) is not runtime_of(usable[-1]):
        return ()
    is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return usable if is_plain and not _torch.autograd.is_transformed() else ()
