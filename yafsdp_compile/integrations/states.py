"""Saves and loads the state of an optimizer or a model, each rank its own shards.

The trainers would write rank 0's `state_dict()` to one file, and give every rank those shards back. Here a folder in
the format of `save_checkpoint` takes the file's place: `optimizer/` for `optimizer.pt`. Loading takes such a folder
from any number of ranks, or the file of a run under DDP.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.weights import atomic, earlier_formats, pickling, ranks
from yafsdp_compile.weights.checkpoints import RunState, named_parameters
from yafsdp_compile.weights.loading import restore
from yafsdp_compile.weights.state_writer import METADATA

# What an earlier run may have stored in another form, which a reader would prefer.
_FORMS = "model*.safetensors", "model.safetensors.index.json", "optimizer.pt", "optimizer.bin", "optimizer_*.bin"
CHECKPOINT = atomic.Contents.matching(".yafsdp", *_FORMS, "custom_checkpoint_*[0-9]")
_DONE = SimpleNamespace(state_dict=dict, load_state_dict=lambda state: None)


def exists(file: Path) -> bool:
    return file.is_file() or file.with_suffix("").is_dir()


def save_model(model: nn.Module, file: Path) -> None:
    _of_model(model).save(file.with_suffix(""))


def load_model(model: nn.Module, file: Path) -> None:
    if file.is_file():
        restore(model, file)
    elif (file.with_suffix("") / METADATA).is_file():
        _of_model(model).load(file.with_suffix(""), root=("model",))
    else:
        raise ShardingError(f"{file.parent} has neither {file.name} nor a whole {file.stem}/. Check the folder.")


def save_optimizer(optimizer: Optimizer, file: Path) -> None:
    _of_optimizer(optimizer).save(file.with_suffix(""))


@torch.no_grad()
def load_optimizer(optimizer: Optimizer, file: Path) -> None:
    run, numbered = _of_optimizer(optimizer), file if file.is_file() else file.with_suffix("") / "state_dict.pt"
    if not ranks.from_first(numbered.is_file()):
        run.load(file.with_suffix(""))
        return
    with ranks.together(f"Could not load the optimizer from {file.parent}."):
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        saved = earlier_formats.numbered_optimizer_state(numbered, [*run.parameters.values()], sizes)
    optimizer.load_state_dict(saved)


def save_registered(objects: Sequence[Any], models: Sequence[nn.Module], folder: Path) -> list[Any]:
    """Saves those of Accelerate's registered objects that hold shards. Returns what is left for it to save."""
    left = list(objects)
    for number, one in enumerate(objects):
        if any(isinstance(tensor, DTensor) for tensor in pickling.tensors_in(one.state_dict())):
            _of_registered(one, models).save(folder / f"custom_checkpoint_{number}")
            left[number] = _DONE
    return left


def load_registered(objects: Sequence[Any], models: Sequence[nn.Module], folder: Path) -> list[Any]:
    left = list(objects)
    for number, one in enumerate(objects):
        if ranks.from_first((own := folder / f"custom_checkpoint_{number}").is_dir()):
            _of_registered(one, models).load(own)
            left[number] = _DONE
    return left


def refuse_saving_on_each_node(is_on: bool) -> None:
    if is_on:
        raise ShardingError(
            "save_on_each_node cannot work with shards, since no node has them all. Turn it off, and save to a file "
            "system that all nodes share."
        )


def _of_registered(one: Any, models: Sequence[nn.Module]) -> RunState:
    parameters = named_parameters({str(number): model for number, model in enumerate(models)})
    return RunState(parameters, {}, [], {"state": one})


def _of_model(model: nn.Module) -> RunState:
    return RunState(named_parameters({"model": model}), {"model": model}, [], {})


def _of_optimizer(optimizer: Optimizer) -> RunState:
    """Its parameters are named by their numbers."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return RunState({str(number): one for number, one in enumerate(parameters)}, {}, [optimizer], {})
