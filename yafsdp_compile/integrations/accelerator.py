"""Accelerate's `Accelerator`."""

from __future__ import annotations

import contextlib
import copy
import shutil
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import torch
from accelerate.utils import OPTIMIZER_NAME, SAFE_WEIGHTS_NAME, DynamoBackend, TorchDynamoPlugin
from torch import Tensor, nn
from torch.optim import Optimizer

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.integrations import states
from yafsdp_compile.integrations.adafactor import shard_estimates
from yafsdp_compile.integrations.context_groups import GroupedAccelerator
from yafsdp_compile.integrations.preparing import Preparer, other_engine, refuse_setup
from yafsdp_compile.integrations.verifying import verify_first_call
from yafsdp_compile.integrations.versions import require_methods
from yafsdp_compile.sharding import registry
from yafsdp_compile.weights import adapters, atomic, module_tree, pretrained, ranks, shards

_OPTIMIZER_FILE = f"{OPTIMIZER_NAME}.bin"
_OTHER_ENGINES = "parallelism_config", "fsdp_plugin", "deepspeed_plugin", "deepspeed_plugins", "megatron_lm_plugin"


class Accelerator(GroupedAccelerator):
    """`accelerate.Accelerator`, whose `prepare` shards each model over all ranks and compiles it.

    Args:
        shard_kwargs: keyword arguments for `yafsdp_compile.shard`.
        compile_kwargs: keyword arguments for `torch.compile`, other than the backend.
        monitor: whether `log` adds the figures of `yafsdp_compile.monitor`.
        verify: whether the first training batch is checked, as by `yafsdp_compile.verify`.
    """

    _models: list[nn.Module]
    _optimizers: list[Optimizer]
    _custom_objects: list[Any]

    def __init__(
        self,
        *args: Any,
        shard_kwargs: Mapping[str, Any] | None = None,
        compile_kwargs: Mapping[str, Any] | None = None,
        monitor: bool | None = None,
        verify: bool | None = None,
        dynamo_backend: DynamoBackend | str | None = None,
        dynamo_plugin: TorchDynamoPlugin | None = None,
        **kwargs: Any,
    ) -> None:
        for name in _OTHER_ENGINES:
            if kwargs.get(name) is not None:
                raise other_engine(name)
        plugin = copy.copy(dynamo_plugin) or TorchDynamoPlugin(backend="no")
        backend = dynamo_backend or (dynamo_plugin and dynamo_plugin.backend)
        self._preparer = Preparer(backend, plugin, shard_kwargs, compile_kwargs, monitor, verify)
        # Accelerate has a fixed list of backends, and must not compile the model a second time.
        plugin.backend = DynamoBackend.NO
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._dealt: set[int] = set()
        super().__init__(*args, dynamo_plugin=plugin, **kwargs)
        refuse_setup(self)
        self.context_ranks = lambda: self._preparer.context_ranks([*self._trained] or None)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        # The models say how many ranks share a batch, and the loaders may come first.
        if models := [one for one in args if isinstance(one, nn.Module)]:
            self._follow(models)
        return super().prepare(*args, **kwargs)

    def _follow(self, models: list[nn.Module]) -> None:
        self._trained.update(models)
        if self._dealt - {ranks := self.context_ranks()}:
            raise ShardingError(
                f"The model has context_ranks={ranks}, but a loader was prepared for {max(self._dealt - {ranks})}. "
                f"Prepare the model before its loaders, or together with them."
            )
        self.share_random_state()

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        self._dealt.add(self.context_ranks())
        return super().prepare_data_loader(*args, **kwargs)

    def prepare_optimizer(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        shard_estimates(optimizer)
        return super().prepare_optimizer(optimizer, *args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """A model that is prepared only for evaluation stays whole on every rank."""
        if evaluation_mode and not _is_sharded(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        is_new = _torch.stack.unwrap(model) not in self._models
        self._follow([model])
        self._preparer.prepare(model, self)
        self._preparer.compile(model, self.device)
        if self._preparer.verify and is_new:
            verify_first_call(model)
        return model

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log({**values, **(self._preparer.metrics.read() if self.is_main_process else {})}, *args, **kwargs)

    @torch.no_grad()
    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """The whole state dict, in host memory, on ranks that save; no values on the others. Call it on all ranks."""
        if not _is_sharded(model):
            return super().get_state_dict(model, unwrap)
        saves = self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process
        with module_tree.unwrapped(model) as model:
            state = model.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        ranks.require_same("get_state_dict", tensors)
        wholes = {}
        # By identity, so that tied weights come out tied.
        for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
            whole = shards.gather(tensor)
            if saves:
                wholes[key] = torch.empty_like(whole, device="cpu").copy_(whole)
        if not saves:
            # PEFT's `save_pretrained` looks its names up on every rank.
            own = set(adapters.adapter_names(model))
            return pretrained.hollow_copies({name: t for name, t in tensors.items() if own & {*name.split(".")}})
        for name, tensor in tensors.items():
            state[name] = wholes[id(tensor)]
        return state

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Call it on all ranks, with a folder that they share. A kill leaves the earlier state or the new one."""
        project = self.project_configuration
        states.refuse_saving_on_each_node(project.save_on_each_node)
        numbered = Path(project.project_dir, "checkpoints") if project.automatic_checkpoint_naming else None
        folder = numbered / f"checkpoint_{project.iteration}" if numbered else Path(output_dir)  # type: ignore[arg-type]
        if numbered and ranks.from_each(folder.exists())[0]:
            raise ValueError(f"{folder} exists. Set project_configuration.iteration to a number that is free.")
        # Accelerate would delete old states before it has written the new one.
        with (
            atomic.staged(folder, states.CHECKPOINT, (numbered or folder).parent) as place,
            mock.patch.object(project, "automatic_checkpoint_naming", False),
            self._apart() as (models, optimizers),
        ):
            self._custom_objects = states.save_registered(self._custom_objects, models, place)
            with ranks.together(atomic.unchanged(folder)):
                super().save_state(str(place), *args, **kwargs)
            for number, model in enumerate(models):
                states.save_model(model, _file(place, SAFE_WEIGHTS_NAME, number))
            for number, optimizer in enumerate(optimizers):
                states.save_optimizer(optimizer, _file(place, _OPTIMIZER_FILE, number))
        if numbered and project.total_limit and self.is_main_process:
            saved = sorted(numbered.glob("checkpoint_*"), key=lambda path: (len(path.name), path.name))
            for old in [path for path in saved if path != folder][: max(len(saved) - project.total_limit, 0)]:
                shutil.rmtree(old)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Call it on all ranks. There may be more or fewer of them than saved the state."""

        def load(_: object, folder: str) -> None:
            atomic.finish(Path(folder), states.CHECKPOINT)
            for number, model in enumerate(models):
                states.load_model(model, _file(folder, SAFE_WEIGHTS_NAME, number))
            for number, optimizer in enumerate(optimizers):
                states.load_optimizer(optimizer, _file(folder, _OPTIMIZER_FILE, number))
            self._custom_objects = states.load_registered(self._custom_objects, models, Path(folder))

        # The hook learns which folder automatic naming chose.
        with self._apart() as (models, optimizers), self.register_load_state_pre_hook(load):
            super().load_state(*args, **kwargs)
        self.share_random_state()

    @contextlib.contextmanager
    def _apart(self) -> Iterator[tuple[list[nn.Module], list[Optimizer]]]:
        """Keeps models and optimizers from Accelerate, which takes rank 0's state for everyone's."""
        models, optimizers, registered = self._models, self._optimizers, self._custom_objects
        self._models, self._optimizers = [], []
        try:
            yield models, optimizers
        finally:
            self._models, self._optimizers, self._custom_objects = models, optimizers, registered


require_methods(accelerate.Accelerator, ["prepare_model", "get_state_dict", "register_load_state_pre_hook"])


def _is_sharded(model: nn.Module) -> bool:
    return any(registry.mark_of(module) is not None for module in model.modules())


def _file(folder: str | Path, name: str, number: int) -> Path:
    """Where Accelerate would put the model or optimizer with this number."""
    return Path(folder, name.replace(".", f"_{number}.") if number else name)
