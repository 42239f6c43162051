"""Saves and loads the state of an optimizer or a model, each rank its own shards.

The trainers would write rank 0's `state_dict()` to one file, and give every rank those shards back. Here a folder
with a distributed checkpoint takes the file's place: `optimizer/` for `optimizer.pt`. Loading takes such a folder
from any number of ranks, or the file of a run under DDP.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.weights import atomic, module_tree, ranks, shards
from yafsdp_compile.weights.folders import flush
from yafsdp_compile.weights.loading import restore
from yafsdp_compile.weights.resharding import load_shards

_OUTLINE = "state_dict.pt"


def exists(file: Path) -> bool:
    return file.is_file() or file.with_suffix("").is_dir()


def save_model(model: nn.Module, file: Path) -> None:
    with module_tree.unwrapped(model) as model:
        atomic.save(model.state_dict(), file.with_suffix(""))


def load_model(model: nn.Module, file: Path) -> None:
    if file.is_file():
        restore(model, file)
        return
    if not (file.with_suffix("") / ".metadata").is_file():
        raise ShardingError(f"{file.parent} has neither {file.name} nor a whole {file.stem}/. Check the folder.")
    with module_tree.unwrapped(model) as model:
        state = model.state_dict()
        dcp.load(state, checkpoint_id=file.with_suffix(""))
        model.load_state_dict(state)


def save_optimizer(optimizer: Optimizer, file: Path) -> None:
    """Beside the shards goes an outline: the state dict, with a meta tensor for each shard.

    Torch's state-dict helpers would need state for every parameter, and one that never had a gradient has none.
    """
    folder, saved, parameters = file.with_suffix(""), optimizer.state_dict(), _parameters(optimizer)
    outline = {**saved, "state": {number: dict(state) for number, state in saved["state"].items()}}
    sharded = {}
    for number, state in outline["state"].items():
        for key, value in state.items():
            if isinstance(value, DTensor):
                like = parameters[number] if value.shape == parameters[number].shape else None
                placements = like.placements if isinstance(like, DTensor) else _replicated(value)
                sharded[f"{number}.{key}"] = value.redistribute(placements=placements)
                state[key] = torch.empty(value.shape, dtype=value.dtype, device="meta")
    if sharded:
        atomic.save(sharded, folder)
    with ranks.together(f"Could not save the optimizer to {folder}."):
        if ranks.is_first():
            folder.mkdir(exist_ok=True)
            torch.save(outline, folder / _OUTLINE)
            flush(folder / _OUTLINE)


@torch.no_grad()
def load_optimizer(optimizer: Optimizer, file: Path) -> None:
    folder, parameters = file.with_suffix(""), _parameters(optimizer)
    sharded = {}
    with ranks.together(f"Could not load the optimizer from {file.parent}."):
        source = file if file.is_file() else folder / _OUTLINE
        if not source.is_file():
            raise ShardingError(f"{source} is missing, so the save did not finish. Resume from an earlier checkpoint.")
        saved = torch.load(source, map_location="cpu", weights_only=True, mmap=True)
        if _sizes(saved["param_groups"]) != _sizes(optimizer.param_groups):
            raise ShardingError(
                f"Its groups have {_sizes(saved['param_groups'])} parameters, and this optimizer's have "
                f"{_sizes(optimizer.param_groups)}. Train the same parameters as the run that saved it."
            )
        for number, state in saved["state"].items():
            for key, value in state.items():
                if isinstance(value, Tensor):
                    state[key] = shards.state_for(value, parameters[number]) if key != "step" else value.clone()
                    if value.is_meta:
                        sharded[f"{number}.{key}"] = state[key]
    if sharded:
        load_shards(sharded, folder)
    optimizer.load_state_dict(saved)


def _replicated(like: DTensor) -> list[Replicate]:
    return [Replicate()] * like.device_mesh.ndim


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
