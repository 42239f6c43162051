"""transformers' `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate.utils import TorchDynamoPlugin
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.integrations import states
from yafsdp_compile.integrations.adafactor import shard_estimates
from yafsdp_compile.integrations.context_groups import GroupedAccelerator
from yafsdp_compile.integrations.context_trainers import own_labels, refuse_unknown
from yafsdp_compile.integrations.lengths import Lengths, mark_lengths
from yafsdp_compile.integrations.preparing import Preparer, other_engine, refuse_setup
from yafsdp_compile.integrations.real_tokens import RealBatches, known_loss, listen
from yafsdp_compile.integrations.verifying import verifying_next_loss
from yafsdp_compile.integrations.versions import require_methods
from yafsdp_compile.sharding.contexts import unsharded
from yafsdp_compile.weights import atomic, export, ranks
from yafsdp_compile.weights.loading import restore


class Trainer(transformers.Trainer):
    """`transformers.Trainer` with the model sharded over all ranks, and compiled.

    For another subclass of `transformers.Trainer`, see `adapt`.

    Args:
        shard_kwargs: keyword arguments for `yafsdp_compile.shard`.
        compile_kwargs: keyword arguments for `torch.compile`, other than the backend.
        monitor: whether the training logs get the figures of `yafsdp_compile.monitor`.
        verify: whether the first training batch is checked, as by `yafsdp_compile.verify`.
    """

    model: Any
    _accelerator_class: type[GroupedAccelerator] = GroupedAccelerator
    _has_begun = False
    _real: RealBatches | None = None

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        shard_kwargs: Mapping[str, Any] | None = None,
        compile_kwargs: Mapping[str, Any] | None = None,
        monitor: bool | None = None,
        verify: bool | None = None,
        **kwargs: Any,
    ) -> None:
        # A class from `adapt` has taken them already.
        self._yafsdp_kwargs = vars(self).get("_yafsdp_kwargs", (shard_kwargs, compile_kwargs, monitor, verify))
        # The base class chooses the loss by the model's class and signature, which torch.compile's wrapper hides.
        self._given_model = vars(self).get("_given_model", model)
        super().__init__(_torch.stack.unwrap(model), *args, **kwargs)

    # Preparing

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_arguments(self.args)
        backend = self.args.torch_compile_backend
        plugin = TorchDynamoPlugin(backend="no", mode=self.args.torch_compile_mode)
        self._preparer = Preparer(backend, plugin, *self._yafsdp_kwargs)
        # Accelerate has a fixed list of backends, and must not compile the model a second time.
        self.args.torch_compile_backend = "no"
        try:
            super().create_accelerator_and_postprocess()
        finally:
            self.args.torch_compile_backend = backend
        refuse_setup(self.accelerator)
        self.accelerator.__class__ = self._accelerator_class
        self.accelerator.context_ranks = lambda: self._preparer.context_ranks([self.model] * (self.model is not None))
        refuse_unknown(type(self), self.accelerator.context_ranks())
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model may not fit there. Sharding moves each rank's part."""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        # Not in the constructor: subclasses, and `train` itself, still change the model after it.
        self._preparer.shard(self.model, self.accelerator)
        shard_estimates(optimizer := super().create_optimizer(*args, **kwargs))
        return optimizer

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        wrappers, self.model = (self._given_model, self.model), _torch.stack.unwrap(self.model)
        self._preparer.prepare(self.model, self.accelerator)
        refuse_unknown(type(self), self.accelerator.context_ranks())
        self.accelerator.share_random_state()
        # Either of these needs all the logits.
        if self.compute_loss_func is None and self.label_smoother is None:
            self._preparer.declare_tiled_loss(self.model)
        for wrapper in wrappers:
            if _torch.stack.unwrap(wrapper) is self.model:
                _torch.stack.compile_as_wrapped(wrapper)
        self._preparer.compile(self.model, self.accelerator.device, known_loss(self) is not None)
        if training:
            self._has_begun, self._real = False, None
        return self.model

    # Context groups. These are the places where the base class does not ask its accelerator.

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator.counting_groups():
            return super()._get_dataloader(*args, **kwargs)

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self.accelerator.by_groups(super().get_resumed_dataloader(*args, **kwargs))

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.accelerator.context_ranks()

    def store_flos(self) -> None:
        self.current_flos /= self.accelerator.context_ranks()
        super().store_flos()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self.accelerator.share_random_state()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        # One rank reads a stream for all, and draws what its collator needs.
        self.accelerator.share_random_state()
        return output

    # Training

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        if self._lengths is not None:
            mark_lengths(inputs, self._lengths, self.args.per_device_train_batch_size)
        if self._real is not None:
            self._real.mark(inputs)
        return inputs

    @functools.cached_property
    def _lengths(self) -> Lengths | None:
        limit = getattr(self.args, "max_length", None)
        return Lengths.of(self.train_dataset, limit) if self._preparer.dynamic is None else None

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, labels = super().get_batch_samples(*args, **kwargs)
        if not self._has_begun:
            self._has_begun, loss = True, known_loss(self)
            modules = self._preparer.unpadded(self.model, str(loss).startswith("trl.")) if loss else []
            if loss and modules and (real := RealBatches(self, loss, self._lengths)).are_worth_it(batches):
                self._real = real
                for module in modules:
                    listen(module)
        if self._real is not None:
            self._real.prepare(self, batches, labels is not None)
        return batches, labels

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        with contextlib.ExitStack() as stack:
            if self._preparer.verify:
                self._preparer.verify = False
                stack.enter_context(verifying_next_loss(self))
            if (ranks := self.accelerator.context_ranks()) > 1 and self._divides_labels(inputs, num_items_in_batch):
                inputs = {**inputs, "labels": own_labels(inputs["labels"], self.args.process_index, ranks)}
                stack.enter_context(self.accelerator.counting_ranks())
                # By that attribute, TRL divides its count of tokens.
                stack.enter_context(mock.patch.object(self, "_tp_size", ranks))
            if self._real is not None:
                inputs = stack.enter_context(self._real.running(inputs))
            return super().training_step(model, inputs, num_items_in_batch)

    def _divides_labels(self, inputs: Any, num_items_in_batch: Any) -> bool:
        """The head of TRL's `SFTTrainer` is outside the graph, and its loss is a sum over the labels of all ranks."""
        return (
            type(self).compute_loss.__module__ == "trl.trainer.sft_trainer"
            and self.compute_loss_func is self.label_smoother is _torch.stack.backend_of(self.model) is None
            and self.args.average_tokens_across_devices
            and num_items_in_batch is not None
            and "shift_labels" not in inputs
        )

    # Logging

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.is_world_process_zero():
            logs.update(self._preparer.metrics.read())
        super().log(logs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        pauses = self.control.should_evaluate or self.control.should_save
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if pauses:
            self._preparer.metrics.restart()

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes a folder that `from_pretrained` opens. Call it on all ranks."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        self._preparer.shard(self.model, self.accelerator)
        # A subclass with its own `_save`, such as sentence-transformers', writes a format of its own.
        if _learns_prompts(self.model) or type(self)._save is not transformers.Trainer._save:
            with unsharded(self.model), ranks.together(f"Could not save to {folder}."):
                super().save_model(str(folder), _internal_call)
            return
        export(self.model, folder)
        with ranks.together(f"Could not save to {folder}."):
            if self.args.should_save:
                for processor in (self.processing_class, getattr(self.data_collator, "tokenizer", None)):
                    if processor is not None:
                        processor.save_pretrained(folder)
                        break
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """The base class writes out of sight, so what needs the checkpoint's own path follows here."""
        if self._real is not None:
            # A run that resumes here has no proof yet, and must draw the same dropout for each row.
            self._real.is_proved = False
        state, run = self.state, self._get_output_dir(trial=trial)
        folder = os.path.join(run, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        with atomic.staged(Path(folder), states.CHECKPOINT) as place:
            hidden: Any = {"_get_output_dir": lambda trial: str(place), "_push_from_checkpoint": lambda folder: None}
            with mock.patch.multiple(self, **hidden):
                super()._save_checkpoint(model, trial)
            if (state.best_model_checkpoint or "").startswith(str(place)):
                state.best_model_checkpoint = folder
            ranks.barrier(atomic.unchanged(Path(folder)), "a step of saving")
            if self.args.should_save:
                for path in (written := place / Path(folder).name).iterdir():
                    path.rename(place / path.name)
                written.rmdir()
                state.save_to_json(str(place / TRAINER_STATE_NAME))
        if self.args.push_to_hub:
            self._push_from_checkpoint(folder)
        if self.args.should_save:
            rotate_checkpoints(run, self.args.save_total_limit, state.best_model_checkpoint, use_mtime=True)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        states.save_optimizer(self.optimizer, Path(output_dir, OPTIMIZER_NAME))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    # Resuming

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._preparer.shard(self.model, self.accelerator)
        atomic.finish(Path(resume_from_checkpoint), states.CHECKPOINT)
        if _learns_prompts(self.model):
            with unsharded(self.model):
                super()._load_from_checkpoint(resume_from_checkpoint)
        else:
            restore(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # A checkpoint made with `save_only_model` has neither.
        if checkpoint is not None and states.exists(file := Path(checkpoint, OPTIMIZER_NAME)):
            states.load_optimizer(self.optimizer, file)
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))


_OWN = ("__init__", "_divides_labels")
require_methods(
    transformers.Trainer,
    [name for name, value in vars(Trainer).items() if inspect.isfunction(value) and name not in _OWN],
)


def _refuse_arguments(args: Any) -> None:
    for name in ("fsdp", "deepspeed", "parallelism_config"):
        if getattr(args, name, None):
            raise other_engine(name)
    if args.n_gpu > 1:
        raise ShardingError(
            f"One process sees {args.n_gpu} GPUs. Launch one for each: torchrun --nproc-per-node={args.n_gpu} ..."
        )
    for name, dtype in (("bf16_full_eval", torch.bfloat16), ("fp16_full_eval", torch.float16)):
        if getattr(args, name):
            raise ShardingError(
                f"{name} would cast the shards in place, which fails once the model has run. Turn it off; "
                f'shard_kwargs={{"param_dtype": {dtype}}} trains and evaluates in that dtype.'
            )
    states.refuse_saving_on_each_node(args.save_on_each_node)


def _learns_prompts(model: nn.Module) -> bool:
    """PEFT computes the stored form of such an adapter by running it."""
    return any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())
