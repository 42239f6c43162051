"""Shards and compiles a model for Accelerate, in place of its DDP wrapper."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin
from torch import nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.backend import yafsdp
from yafsdp_compile.backend.options import parse_options
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import nearest
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.shard import shard, unsharded_parameters
from yafsdp_compile.sharding.world import has_other_ranks

# "inductor" is what `torch_compile=True` stands for, and it is what this backend generates code with.
_BACKENDS = ("no", "inductor", "yafsdp")
_OTHER_ENGINES = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")


def require_methods(base: type, names: Collection[str]) -> None:
    """An override that nobody calls would fail silently: each rank might resume from rank 0's shards."""
    if missing := [name for name in names if not hasattr(base, name)]:
        package = base.__module__.partition(".")[0]
        raise ImportError(
            f"This version of {package} has no {base.__name__}.{missing[0]}, which yafsdp_compile.integrations "
            f"extends. Install a version that docs/trainers.md lists."
        )


def other_engine(name: str) -> ShardingError:
    return ShardingError(
        f"{name} is turned on, and cannot work together with yafsdp, which shards the model and reduces its "
        f"gradients itself. Remove it from the arguments and from the `accelerate launch` configuration."
    )


def refuse_setup(accelerator: Accelerator) -> None:
    if accelerator.distributed_type.name in _OTHER_ENGINES:
        raise other_engine(accelerator.distributed_type.name)
    if getattr(accelerator, "parallelism_config", None) is not None:
        raise other_engine("parallelism_config")
    if accelerator.num_processes == 1 and has_other_ranks():
        raise ShardingError(
            "Several ranks were launched, but Accelerate found no device for them and runs each as a single "
            "process, so all would train on the same batches. To train on CPUs, pass use_cpu=True to the "
            "training arguments, or cpu=True to Accelerator."
        )


class Preparer:
    """Holds the settings for `shard` and `torch.compile`, and applies them to each model once."""

    def __init__(
        self,
        backend: object,
        plugin: TorchDynamoPlugin,
        shard_kwargs: Mapping[str, Any] | None,
        compile_kwargs: Mapping[str, Any] | None,
    ) -> None:
        """`backend` and `plugin` are the library's own compile settings, which `compile_kwargs` overrides."""
        backend = str(backend or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no")).lower()
        if backend not in _BACKENDS:
            raise ValueError(f"A sharded model cannot be compiled with {backend!r}. Name 'yafsdp', or no backend.")
        self._shard_kwargs = _checked("shard_kwargs", shard_kwargs, shard)
        self._compile_kwargs = {
            # `torch.compile` refuses any mode beside options.
            "mode": None if plugin.mode == "default" else plugin.mode,
            **{key: getattr(plugin, key) for key in ("fullgraph", "dynamic", "options", "disable")},
            **_checked("compile_kwargs", compile_kwargs, torch.compile),
            "backend": yafsdp,
        }
        parse_options(self._compile_kwargs["options"], self._compile_kwargs["mode"])
        self._regional = plugin.use_regional_compilation
        self._sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def shard(self, model: nn.Module, accelerator: Accelerator) -> None:
        """Shards first and moves after, so that no device holds the whole model."""
        model = _torch.stack.unwrap(model)
        if model in self._sharded and not unsharded_parameters(model):
            return
        # Adapters that were added around a sharded model take its settings.
        marks = ((module, registry.mark_of(module)) for module in model.modules())
        root = next((module for module, mark in marks if mark is not None), model)
        handler = accelerator.ddp_handler
        kwargs = {"broadcast_buffers": handler is None or handler.broadcast_buffers, **self._shard_kwargs}
        shard(root, **kwargs)
        if unsharded_parameters(model):
            shard(model, **kwargs)
        _refuse_partial_mesh(model, accelerator.num_processes)
        _move_plain_tensors(model, accelerator.device)
        self._sharded.add(model)

    def prepare(self, model: nn.Module, accelerator: Accelerator) -> None:
        self.shard(model, accelerator)
        # For evaluation, Accelerate adds autocast in place, and no DDP.
        Accelerator.prepare_model(accelerator, _torch.stack.unwrap(model), device_placement=False, evaluation_mode=True)

    def compile(self, model: nn.Module) -> nn.Module:
        if any(_torch.stack.backend_of(module) is not None for module in model.modules()):
            return model
        if self._regional and (blocks := _repeated_blocks(model)):
            for block in blocks:
                block.compile(**self._compile_kwargs)
            return model
        return cast(nn.Module, torch.compile(model, **self._compile_kwargs))


def _checked(argument: str, given: Mapping[str, Any] | None, function: Callable[..., Any]) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict, not {type(given).__name__}.")
    known = [name for name in inspect.signature(function).parameters if name not in ("model", "backend")]
    for key in given or ():
        if key not in known:
            raise TypeError(f"{argument} has the unknown key {key!r}. Did you mean {nearest(key, known)!r}?")
    return dict(given or {})


def _refuse_partial_mesh(model: nn.Module, processes: int) -> None:
    for module in model.modules():
        mark = registry.mark_of(module)
        if mark and mark.sharding.runtime and (ranks := mark.sharding.runtime.groups.mesh.size()) != processes:
            raise ShardingError(
                f"Gradients would be averaged over {ranks} ranks, but each of the {processes} ranks gets its own "
                f"batches. Shard over a mesh of all ranks, with no tensor parallelism."
            )


def _move_plain_tensors(model: nn.Module, device: torch.device) -> None:
    """`model.to` would swap every shard for a new tensor, which fails once anything refers to the old one."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not isinstance(tensor, DTensor) and not tensor.is_meta and tensor.device.type != device.type:
            tensor.data = tensor.data.to(device)


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList) and len(module) > 1 and len({type(b).__name__ for b in module}) == 1:
        return list(module)
    return [block for child in module.children() for block in _repeated_blocks(child)]
