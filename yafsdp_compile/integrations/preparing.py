"""Shards and compiles a model for Accelerate, in place of its DDP wrapper."""

from __future__ import annotations

import functools
import operator
import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin, parse_flag_from_env
from torch import nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.integrations.input_hooks import replace_input_hooks
from yafsdp_compile.integrations.settings import Settings
from yafsdp_compile.passes.dynamo.find_blocks import find_block_modules
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.device_mesh import computing_on, has_other_ranks
from yafsdp_compile.sharding.shard import names_in, shard, unsharded_parameters

# "inductor" is what `torch_compile=True` stands for, and it is what this backend generates code with.
_BACKENDS = ("no", "inductor", "yafsdp")
_OTHER_ENGINES = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")


def other_engine(name: str) -> ShardingError:
    return ShardingError(
        f"{name} is turned on, and cannot work together with yafsdp, which shards the model and reduces its "
        f"gradients itself. Remove it from the arguments and from the `accelerate launch` configuration. In place "
        f'of cp_size or sp_size, pass shard_kwargs={{"context_ranks": size}}, which divides sequences among ranks.'
    )


def refuse_setup(accelerator: Accelerator) -> None:
    if accelerator.distributed_type.name in _OTHER_ENGINES:
        raise other_engine(accelerator.distributed_type.name)
    if getattr(accelerator, "parallelism_config", None) is not None:
        raise other_engine("parallelism_config")
    if accelerator.state.num_processes == 1 and has_other_ranks():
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
        monitor: bool | None,
        verify: bool | None,
    ) -> None:
        """`backend` and `plugin` are the library's own compile settings, which `compile_kwargs` overrides."""
        # Accelerate would first find fault with the rest of such a configuration.
        if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
            raise other_engine("parallelism_config")
        backend = str(backend or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no")).lower()
        if backend not in _BACKENDS:
            raise ValueError(f"A sharded model cannot be compiled with {backend!r}. Name 'yafsdp', or no backend.")
        # `torch.compile` refuses any mode beside options.
        defaults = {"mode": None if plugin.mode == "default" else plugin.mode}
        defaults |= {key: getattr(plugin, key) for key in ("fullgraph", "dynamic", "options", "disable")}
        self._settings = Settings(shard_kwargs, compile_kwargs, monitor, verify, defaults)
        self.context_ranks, self.metrics = self._settings.context_ranks, self._settings.metrics
        self.verify, self.dynamic = self._settings.verify, self._settings.compiling["dynamic"]
        self._regional = plugin.use_regional_compilation
        self._sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._helpers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._backbones: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def shard(self, model: nn.Module, accelerator: Accelerator, **changes: Any) -> None:
        """Shards first and moves after, so that no device holds the whole model."""
        model = _torch.stack.unwrap(model)
        if model in self._sharded and not unsharded_parameters(model):
            return
        # Adapters that were added around a sharded model take its settings.
        marks = ((module, registry.mark_of(module)) for module in model.modules())
        root = next((module for module, mark in marks if mark is not None), model)
        handler = accelerator.ddp_handler
        kwargs: dict[str, Any] = {"broadcast_buffers": handler is None or handler.broadcast_buffers}
        kwargs |= self._settings.shard_kwargs(accelerator.device) | changes
        with computing_on(accelerator.device):
            shard(root, **kwargs)
            if unsharded_parameters(model):
                shard(model, **kwargs)
        _refuse_partial_mesh(model, accelerator.state.num_processes)
        _move_plain_tensors(model, accelerator.device)
        self._sharded.add(model)
        self._backbones.update(module.base_model for module in model.modules() if _has_fused_head(module))  # type: ignore[misc]

    def prepare(self, model: nn.Module, accelerator: Accelerator) -> None:
        self.shard(model, accelerator)
        # For evaluation, Accelerate adds autocast in place, and no DDP.
        Accelerator.prepare_model(accelerator, _torch.stack.unwrap(model), device_placement=False, evaluation_mode=True)

    def prepare_helper(self, helper: nn.Module, policy: nn.Module, accelerator: Accelerator) -> None:
        """For a reference, reward or teacher model. A copy of the policy is cut alike, so that it can follow it."""
        helper, given = _torch.stack.unwrap(helper).requires_grad_(False), self._settings.sharding
        shapes = ({name: one.shape for name, one in each.named_parameters()} for each in (helper, policy))
        changes: dict[str, Any] = {"broadcast_buffers": False}
        if operator.eq(*shapes):
            changes |= {key: names_in(policy, key, given.get(key, ())) for key in ("ignore", "replicate")}
        else:
            changes |= {"ignore": (), "replicate": (), "expert_ranks": None}
        self.shard(helper, accelerator, **changes)
        self.prepare(helper, accelerator)
        # Models of one class share Dynamo's limit, and each needs graphs of its own.
        _torch.dynamo.allow_another_recompile(4)
        self._settings.compile_in_place(next(iter(self._backbones_of(helper)), helper))
        self._helpers.add(helper)

    def declare_tiled_loss(self, model: nn.Module) -> None:
        """Tells `peak_memory` that TRL's head, if the model has it, is the only one that runs."""
        for module in self._backbones_of(model):
            if (mark := registry.mark_of(module)) is not None:
                registry.set_mark(module, replace(mark, tiled_loss=True))

    def unpadded(self, model: nn.Module, has_trls_head: bool) -> list[nn.Module]:
        """The compiled modules that may leave padding out: those after which only the trainer's loss comes."""
        if not self._settings.options.drop_padding or self.dynamic is False or self.context_ranks([model]) > 1:
            return []
        backbones = [one for each in (model, *self._helpers) for one in self._backbones_of(each)]
        return [one for one in (backbones if has_trls_head else [model]) if _torch.stack.backend_of(one) is not None]

    def _backbones_of(self, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if module in self._backbones]

    def compile(self, model: nn.Module, device: torch.device, spends_memory: bool = False) -> None:
        """In place. Libraries choose a loss by the model's class, and would take a wrapper for another model."""
        replace_input_hooks([*model.modules()], device)
        self.metrics.watch(_torch.stack.unwrap(model))
        if any(_torch.stack.backend_of(module) is not None for module in model.modules()):
            return
        backbones = self._backbones_of(model)
        for part in (self._regional and find_block_modules(model)) or backbones or [model]:
            self._settings.compile_in_place(part, spends_memory and not self._regional)
        if backbones:
            model.register_forward_pre_hook(functools.partial(_replace_new_hooks, device))


def _replace_new_hooks(device: torch.device, model: Any, args: object) -> None:
    if (embedding := getattr(model, "get_input_embeddings", lambda: None)()) is not None:
        replace_input_hooks([embedding], device)


def _has_fused_head(module: nn.Module) -> bool:
    """TRL replaces a model's forward with one that ends in a head of its own, and only the rest gains from compiling.

    That head is a loop over chunks of tokens, with Triton kernels on a GPU. Dynamo would cut it into many graphs, and
    compile them again for each length.
    """
    function = getattr(vars(module).get("forward"), "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")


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
