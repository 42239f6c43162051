"""Reads what has no outlines: the checkpoints of FSDP2 and of earlier releases, and an optimizer's file from DDP."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.sharding.old_parameters import map_state
from yafsdp_compile.weights import pickling, ranks, shards
from yafsdp_compile.weights.state_reader import Checkpoint
from yafsdp_compile.weights.state_writer import RANKS


def values(stored: Checkpoint) -> tuple[Any, dict[str, Any], set[str]]:
    """This rank's random state if there is one, the values by name, and the names of those that differed by rank."""
    names = (key for key, path in stored.paths.items() if len(path) == 1 and stored.shape(key) is None)
    found = {name: stored.value(name) for name in names}
    if f"{RANKS}.shared" not in stored.paths:
        return None, found, set()
    has_own = ranks.rank() < stored.count
    random_state, own = pickling.unpickled(stored.value(f"{RANKS}.{ranks.rank() * has_own}"))
    pickles = pickling.unpickled(stored.value(f"{RANKS}.shared")) | own
    found |= {name: pickling.unpickled(value) for name, value in pickles.items()}
    return random_state if has_own else None, found, {*own}


def with_keys_of(live: Any, saved: Any) -> Any:
    """Paths hold each key as a string."""
    if isinstance(live, list) and isinstance(saved, list):
        return [*map(with_keys_of, live, saved), *saved[len(live) :]]
    if not isinstance(live, Mapping) or not isinstance(saved, dict):
        return saved
    keys = {str(key): key for key in live}
    return {keys.get(key, key): with_keys_of(live.get(keys.get(key)), value) for key, value in saved.items()}


def optimizer_states(stored: Checkpoint, groups: list[list[list[str]]]) -> list[dict[str, Any]]:
    """`groups` has the names in each group of each optimizer, and their state is stored by those names."""
    saved, found = stored.under(("optimizer",)), []
    settings, states = iter(saved["param_groups"]), saved.get("state", {})
    for own in groups:
        state = {name: states[name] for group in own for name in group if name in states}
        found.append({"state": state, "param_groups": [{**next(settings), "params": group} for group in own]})
    return found


def numbered_optimizer_state(file: Path, parameters: Sequence[Tensor], sizes: list[int]) -> dict[str, Any]:
    """The file has a state dict. A meta tensor in it stands for an entry of the checkpoint beside it."""
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    if (found := [len(group["params"]) for group in saved["param_groups"]]) != sizes:
        raise ShardingError(
            f"Its groups have {found} parameters, and this optimizer's have {sizes}. Train the same parameters as "
            f"the run that saved it."
        )
    tensors = pickling.tensors_in(saved)
    if any(isinstance(one, DTensor) and _torch.distributed.local_tensor(one).shape != one.shape for one in tensors):
        raise ShardingError("Some of its state was saved as rank 0's shards alone. Start with a new optimizer.")
    named = {str(number): one for number, one in enumerate(parameters)}
    stored = Checkpoint(file.parent, named) if any(one.is_meta for one in tensors) else None
    for number, parameter in enumerate(parameters):
        state = saved["state"].get(number, {})
        keys = {id(value): f"{number}.{key}" for key, value in state.items()}

        def placed(value: Tensor, number: int = number, like: Tensor = parameter, keys: Any = keys) -> Tensor:
            if stored is not None and value.is_meta:
                return stored.tensor(pickling.Reference(keys[id(value)], str(number)), 0)
            if stored is not None and id(value) not in keys and not isinstance(value, DTensor):
                # It was plain beside shards.
                return value.clone()
            return shards.state_for(_torch.distributed.local_tensor(value), like)

        state.update(map_state(placed, state))
        # The file may be deleted while the run goes on.
        state.update({"step": state["step"].clone()} if isinstance(state.get("step"), Tensor) else {})
    return saved
