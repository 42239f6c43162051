"""Strategies for Lightning's `Trainer` and for Fabric."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule
from lightning.fabric.strategies import ModelParallelStrategy as FabricBase
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.integrations.lightning_groups import GroupedStrategy
from yafsdp_compile.integrations.settings import LoggedMetrics, Settings
from yafsdp_compile.integrations.verifying import verify_first_call, verify_lightning_step
from yafsdp_compile.integrations.versions import require_methods
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.contexts import no_sync
from yafsdp_compile.sharding.device_mesh import computing_on
from yafsdp_compile.sharding.full_tensor_fallback import gathered
from yafsdp_compile.sharding.shard import shard, unsharded_parameters
from yafsdp_compile.weights import atomic, initialize, ranks

_PRINT_EVERY = 50
# A run under DDP leaves a file at the path of a checkpoint.
_CHECKPOINT = atomic.Contents.matching(".yafsdp", "__*_*.distcp", replaces_file=True)

require_methods(ModelParallelStrategy, ["setup", "setup_environment", "training_step", "setup_precision_plugin"])
require_methods(FabricBase, ["setup_environment", "setup_module", "save_checkpoint", "load_checkpoint"])


class _Strategy(GroupedStrategy):
    """What the two strategies share. It goes in front of a `ModelParallelStrategy`."""

    def __init__(
        self,
        shard_kwargs: Mapping[str, Any] | None = None,
        compile_kwargs: Mapping[str, Any] | None = None,
        monitor: bool | None = None,
        verify: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_parallel_size="auto", tensor_parallel_size=1, **kwargs)  # type: ignore[call-arg]
        self._settings = Settings(shard_kwargs, compile_kwargs, monitor, verify)

    def setup_environment(self: Any) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()  # type: ignore[misc]

    def load_checkpoint(self: Any, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        atomic.finish(Path(path), _CHECKPOINT)
        return super().load_checkpoint(path, *args, **kwargs)  # type: ignore[misc]

    def _staged(self: Any, path: Any) -> contextlib.AbstractContextManager[Any]:
        """Lightning would write each rank's shards over those of the earlier checkpoint."""
        if not self._save_distributed_checkpoint:
            return contextlib.nullcontext(path)
        return atomic.staged(Path(self.broadcast(path)), _CHECKPOINT)


class LightningStrategy(_Strategy, ModelParallelStrategy):
    """Shards the `LightningModule` over all ranks, and compiles the models in it.

    Args:
        shard_kwargs: keyword arguments for `yafsdp_compile.shard`.
        compile_kwargs: keyword arguments for `torch.compile`, other than the backend.
        monitor: whether the loggers get the figures of `yafsdp_compile.monitor`. Fabric prints them.
        verify: whether the first training batch is checked, as by `yafsdp_compile.verify`.
        kwargs: those of `ModelParallelStrategy`, other than the sizes.
    """

    def context_ranks(self) -> int:
        return self._settings.context_ranks(None if self.lightning_module is None else [self.lightning_module])

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().reduce(tensor, self.among_groups(group), reduce_op)

    def setup(self, trainer: Any) -> None:
        if getattr(self.lightning_module, "_compiler_ctx", None) is not None:
            raise ShardingError("LightningStrategy compiles the model itself. Pass the Trainer the uncompiled module.")
        self.accelerator.setup(trainer)
        self.model: nn.Module = _prepare(
            self._settings, self.precision_plugin.convert_module(self.model), self.root_device
        )
        self.join_groups(self.model)
        self.barrier()
        if trainer.state.fn == TrainerFn.FITTING:
            if self._settings.verify and not self.model.automatic_optimization:
                raise ShardingError(
                    "verify would repeat a training_step that steps its optimizers itself. Turn it off, and call "
                    "yafsdp_compile.verify(module, *inputs) in on_train_start."
                )
            self.setup_optimizers(trainer)
            self._settings.metrics.watch(self.model)
            if self._settings.metrics.is_wanted and not any(isinstance(one, _Logging) for one in trainer.callbacks):
                trainer.callbacks.append(_Logging(self._settings.metrics))
        self.setup_precision_plugin()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(self._as_forward, functools.partial(super().training_step, *args, **kwargs))
        if self._settings.verify:
            self._settings.verify = False
            verify_lightning_step(self.model, step)
        return step()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(functools.partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(functools.partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(functools.partial(super().predict_step, *args, **kwargs))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Rank 0 alone writes what callbacks add. `WeightAveraging` adds the model's shards."""
        added = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        checkpoint = checkpoint | _torch.tensors.tree_map_only(DTensor, _whole_on_first_rank, added)
        with self._staged(filepath) as place:
            super().save_checkpoint(checkpoint, place, *args, **kwargs)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """The weights are loaded in place, and `WeightAveraging` still looks for them in the result."""
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        return {"state_dict": self.model.state_dict(), **checkpoint}

    def _as_forward(self, step: Callable[[], Any]) -> Any:
        """In a forward, `self.head.weight` is whole, and the calls of several models share one schedule."""
        mark = registry.mark_of(self.model)
        return mark.sharding.runtime.as_one_call(step) if mark and mark.sharding.runtime else step()


class FabricStrategy(_Strategy, FabricBase):
    """Has `fabric.setup` shard and compile each model. It takes the arguments of `LightningStrategy`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, parallelize_fn=self._parallelize, **kwargs)
        self._backward_sync_control = _SyncControl()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def context_ranks(self) -> int:
        return self._settings.context_ranks([*self._models] or None)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().all_reduce(tensor, self.among_groups(group), reduce_op)

    def save_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> None:
        with self._staged(path) as place:
            super().save_checkpoint(place, *args, **kwargs)

    def _parallelize(self, model: nn.Module, mesh: object) -> nn.Module:
        self._settings.metrics.watch(model, every=_PRINT_EVERY)
        self._models.add(_prepare(self._settings, model, self.root_device))
        self.join_groups(model)
        if self._settings.verify:
            verify_first_call(model)
        return model


class _Logging(Callback):
    def __init__(self, metrics: LoggedMetrics) -> None:
        self.metrics, self.step = metrics, 0

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        is_due = trainer.log_every_n_steps and trainer.global_step >= self.step + trainer.log_every_n_steps
        if is_due and trainer.is_global_zero and (figures := self.metrics.read()):
            self.step = trainer.global_step
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=self.step - 1)

    def on_validation_end(self, *_: Any) -> None:
        self.metrics.restart()

    on_train_epoch_start = on_validation_end


class _SyncControl:
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return no_sync(module) if enabled else contextlib.nullcontext()


def _whole_on_first_rank(shard: DTensor) -> torch.Tensor | None:
    whole = gathered(shard, torch.device("cpu"))
    return whole if ranks.is_first() else None


def _prepare(settings: Settings, model: nn.Module, device: torch.device) -> nn.Module:
    """Shards first and moves after, so that no device holds the whole model."""
    if unsharded_parameters(model):
        # `configure_model` may have sharded a part, with settings of its own.
        with computing_on(device):
            shard(model, **{"broadcast_buffers": True, **settings.shard_kwargs(device)})
    if any(parameter.is_meta for parameter in model.parameters()):
        initialize(model)
    model.to(device)
    if not any(_torch.stack.backend_of(module) is not None for module in model.modules()):
        for module in _callables(model):
            settings.compile_in_place(module)
    return model


def _callables(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that can be called. A `LightningModule`'s steps may call it, or go past it."""
    can_be_called = type(module).forward not in (nn.Module.forward, LightningModule.forward)
    # A single layer computes in the arena without being compiled.
    if can_be_called and list(module.children()) and next(module.parameters(), None) is not None:
        yield module
    if not can_be_called or isinstance(module, LightningModule):
        for child in module.children():
            yield from _callables(child)
