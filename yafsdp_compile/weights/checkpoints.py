"""Saves and resumes training: the model, its optimizer, each rank's random state, and whatever else the loop has.

The keys `model` and `optimizer` hold what torch's `get_state_dict` gives, so checkpoints pass to and from FSDP2.
"""

from __future__ import annotations

import hashlib
import io
import os
import random
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.sharding.shard import shard
from yafsdp_compile.weights import atomic, module_tree, ranks, shards
from yafsdp_compile.weights.resharding import load_shards

Optimizers = Optimizer | Sequence[Optimizer] | None
# Under this key: the number of ranks, what they all have, and what each has for itself.
_RANKS = "ranks"


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers, *, background: bool = False, **more: Any
) -> Future[None] | None:
    """Writes a checkpoint in torch's distributed format. Call it on all ranks, with a folder that they share.

    A kill at any point, or a full disk, leaves the checkpoint that was in `folder` or the new one, whole.

    Args:
        optimizer: one, several, or `None`.
        background: returns a `Future` once the state has been copied to host memory. The next save or load waits for
            it, and raises its error.
        more: other modules, objects with a `state_dict` such as a scheduler or a data loader, and plain values such as
            the number of the step. All but the modules may differ between ranks.
    """
    folder = Path(folder).expanduser()
    with ranks.together(f"Could not save to {folder}."):
        modules, rest = _split(model, more)
        state: dict[str, Any] = {name: _weights(module) for name, module in modules.items()}
        if optimizers := _listed(optimizer):
            state["optimizer"] = _optimizer_state(optimizers, _names(modules))
        values = {name: _pickled(one.state_dict() if _is_stateful(one) else one) for name, one in rest.items()}
    with ranks.if_rank_is_lost(f"Could not save to {folder}."):
        each = ranks.from_each({name: hashlib.sha256(value).digest() for name, value in values.items()})
    shared = {name for name in values if all(other.get(name) == each[0].get(name) for other in each)}
    own = {name: value for name, value in values.items() if name not in shared}
    state[_RANKS] = {
        "count": len(each),
        "shared": _pickled({name: values[name] for name in sorted(shared)}),
        str(ranks.rank()): _pickled((_random_state(), own)),
    }
    # For other readers.
    state |= {name: rest[name] for name in shared if isinstance(rest[name], (int, float, str))}
    return atomic.save(state, folder, background)


@torch.no_grad()
def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers, **more: Any
) -> dict[str, Any]:
    """Loads what `save_checkpoint`, or FSDP2 with `get_state_dict`, has written on any number of ranks.

    Call it on all ranks. The modules and the objects with a `load_state_dict` among `more` are loaded in place. Returns
    all plain values that were saved, by name. A plain value in `more` is the default for its name.
    """
    folder, heading = Path(folder).expanduser(), f"Could not load {folder}."
    atomic.finish_saving()
    with ranks.together(heading):
        modules, rest = _split(model, more)
        if not (folder / atomic.METADATA).is_file():
            raise ShardingError("It holds no checkpoint, or one whose first save did not finish. Check the path.")
        stored = _Stored(folder)
        wanted = {name: _weights(module) for name, module in modules.items()}
        for name, weights in wanted.items():
            stored.check(name, weights)
        names = _names(modules)
        if optimizers := _listed(optimizer):
            saved = stored.read(("optimizer", "param_groups")).get("optimizer", {}).get("param_groups", {})
            groups = _matching_groups(optimizers, [saved[number] for number in sorted(saved)], names)
        random_state, values = _own_values(stored, rest)
    try:
        parameters = {name: parameter for parameter, name in names.items()}
        moments = stored.templates(("optimizer", "state"), parameters) if optimizers else {}
        load_shards(wanted | moments, folder)
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise ShardingError(f"{heading} The model may be incomplete. On rank {rank}: {cause!r}") from error
    with ranks.together(heading):
        for name, module in modules.items():
            with module_tree.unwrapped(module) as inner:
                inner.load_state_dict(wanted[name])
        states = stored.nested(moments).get("optimizer", {}).get("state", {})
        for one, own_groups in zip(optimizers, groups if optimizers else ()):
            order = [names[parameter] for group in one.param_groups for parameter in group["params"]]
            own = {name: states[name] for name in order if name in states}
            one.load_state_dict({"state": own, "param_groups": own_groups})
        for name, one in rest.items():
            if _is_stateful(one):
                one.load_state_dict(values[name])
        if random_state is not None:
            _set_random_state(random_state)
    return {name: value for name, value in (rest | values).items() if not _is_stateful(rest.get(name))}


class _Stored:
    """Reads a checkpoint by the paths of its entries, since what it holds need not be known beforehand."""

    def __init__(self, folder: Path) -> None:
        self._folder, metadata = folder, dcp.FileSystemReader(folder).read_metadata()
        self._entries, self._paths = metadata.state_dict_metadata, metadata.planner_data or {}

    def under(self, prefix: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
        return {key: path for key, path in self._paths.items() if tuple(path[: len(prefix)]) == prefix}

    def plain_names(self) -> list[str]:
        return [key for key, path in self._paths.items() if len(path) == 1 and not self._is_tensor(key)]

    def check(self, name: str, weights: dict[str, Any]) -> None:
        found = {str(path[1]): key for key, path in self.under((name,)).items() if len(path) > 1}
        if odd := sorted(found.keys() ^ weights.keys()):
            raise ShardingError(f"Only the checkpoint or only the {name} has {listing(odd)}. Build the same model.")
        for key, value in weights.items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ShardingError(f"{key} is on the meta device. Call initialize() or load() first.")
            if isinstance(value, Tensor) and (size := getattr(self._entries[found[key]], "size", None)) != value.shape:
                raise ShardingError(f"{key} has the shape {size} there, and {value.shape} here. Build the same model.")

    def templates(self, prefix: tuple[Any, ...], parameters: dict[str, Tensor]) -> dict[str, Any]:
        """Places for the entries. A path goes on with the name of the parameter that they belong to, if any."""
        found: dict[str, Any] = {}
        for key, path in self.under(prefix).items():
            entry, like = self._entries[key], parameters.get(path[len(prefix)]) if parameters else None
            if not isinstance(entry, TensorStorageMetadata):
                found[key] = None
            elif like is None or path[-1] == "step":
                found[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            else:
                found[key] = shards.state_for(
                    torch.empty(entry.size, dtype=entry.properties.dtype, device="meta"), like
                )
        return found

    def read(self, *prefixes: tuple[Any, ...]) -> dict[Any, Any]:
        """This rank alone reads them, so they must be small."""
        flat = {key: place for prefix in prefixes for key, place in self.templates(prefix, {}).items()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(flat, checkpoint_id=self._folder, no_dist=True)
        except CheckpointException as error:
            raise ShardingError(f"A file is missing or damaged: {min(error.failures.items())[1][0]!r}") from error
        return self.nested(flat)

    def nested(self, flat: dict[str, Any]) -> dict[Any, Any]:
        root: dict[Any, Any] = {}
        for key, value in flat.items():
            *parents, last = self._paths[key]
            place = root
            for part in parents:
                place = place.setdefault(part, {})
            place[last] = value
        return root

    def _is_tensor(self, key: str) -> bool:
        return isinstance(self._entries[key], TensorStorageMetadata)


def _own_values(stored: _Stored, wanted: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """This rank's random state if one was saved, and the values by name."""
    rank, count = ranks.rank(), dist.get_world_size() if dist.is_initialized() else 1
    keys = [(_RANKS, key) for key in ("count", "shared", "0", str(rank))]
    values = stored.read(*keys, *((name,) for name in stored.plain_names()))
    random_state = None
    if saved := values.pop(_RANKS, None):
        random_state, own = _unpickled(saved[str(rank)]) if str(rank) in saved else (None, _unpickled(saved["0"])[1])
        if saved["count"] != count:
            if lost := sorted(own.keys() & wanted.keys()):
                raise ShardingError(
                    f"Each of its {saved['count']} ranks saved its own {listing(lost)}, which cannot be dealt to "
                    f"{count}. Leave that out of this call, or resume on {saved['count']} ranks."
                )
            own = {}
        values |= {name: _unpickled(value) for name, value in (_unpickled(saved["shared"]) | own).items()}
    if missing := [name for name, one in wanted.items() if _is_stateful(one) and name not in values]:
        raise ShardingError(f"It has no {listing(missing)}. Leave that out of this call.")
    return random_state, values


def _split(model: nn.Module, more: dict[str, Any]) -> tuple[dict[str, nn.Module], dict[str, Any]]:
    if not isinstance(model, nn.Module):
        raise ShardingError(f"The model must be a module, not a {type(model).__name__}. The folder comes first.")
    if _RANKS in more:
        raise ShardingError(f"The name {_RANKS!r} is taken. Choose another.")
    if any(isinstance(one, Optimizer) for one in more.values()):
        raise ShardingError("Pass all optimizers as a list, after the model.")
    modules = {"model": model} | {name: one for name, one in more.items() if isinstance(one, nn.Module)}
    for module in modules.values():
        # The one-liner would shard it only at its first call.
        if getattr(_torch.stack.backend_of(module), "__module__", "").startswith("yafsdp_compile."):
            shard(module)
    return modules, {name: one for name, one in more.items() if name not in modules}


def _weights(model: nn.Module) -> dict[str, Any]:
    with module_tree.unwrapped(model) as inner:
        return dict(inner.state_dict())


def _names(modules: dict[str, nn.Module]) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for key, module in modules.items():
        with module_tree.unwrapped(module) as inner:
            for name, parameter in inner.named_parameters():
                names.setdefault(parameter, name if key == "model" else f"{key}.{name}")
    return names


def _listed(optimizer: Optimizers) -> list[Optimizer]:
    return [] if optimizer is None else [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)


def _named(group: dict[str, Any], names: dict[Tensor, str]) -> list[str]:
    if not all(parameter in names for parameter in group["params"]):
        raise ShardingError("The optimizer has a parameter that the model lacks. Pass its module too, by any name.")
    return [names[parameter] for parameter in group["params"]]


def _optimizer_state(optimizers: list[Optimizer], names: dict[Tensor, str]) -> dict[str, Any]:
    """torch's own helper would take a step of an optimizer that has no state yet."""
    state, groups = {}, []
    for optimizer in optimizers:
        saved = optimizer.state_dict()
        for live, group in zip(optimizer.param_groups, saved["param_groups"]):
            groups.append({**group, "params": _named(live, names)})
            for number, parameter in zip(group["params"], live["params"]):
                if own := saved["state"].get(number):
                    state[names[parameter]] = {key: _settled(value) for key, value in own.items()}
    return {"state": state, "param_groups": groups}


def _settled(value: Any) -> Any:
    """Of a sum that has a term on each rank, torch would save one term."""
    is_sum = isinstance(value, DTensor) and any(placement.is_partial() for placement in value.placements)
    return _torch.distributed.wrap_as(_torch.distributed.local_as(value), value, None) if is_sum else value


def _matching_groups(
    optimizers: list[Optimizer], saved: list[dict[str, Any]], names: dict[Tensor, str]
) -> list[list[dict[str, Any]]]:
    own = [_named(group, names) for optimizer in optimizers for group in optimizer.param_groups]
    # torch lists a tied parameter under each of its names.
    if [{*group} for group in own] != [{*group["params"]} & {*names.values()} for group in saved]:
        raise ShardingError(
            "Its optimizer had other groups of parameters, or it has none. Build the same optimizer, or pass None to "
            "load the weights alone."
        )
    groups = iter({**group, "params": order} for group, order in zip(saved, own))
    return [[next(groups) for _ in optimizer.param_groups] for optimizer in optimizers]


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _pickled(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _unpickled(data: bytes) -> Any:
    """torch's format is itself made of pickles, so a checkpoint must be trusted in any case."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _generators() -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {"python": (random.getstate, random.setstate)}
    found["cpu"] = torch.get_rng_state, torch.set_rng_state
    if (numpy := sys.modules.get("numpy")) is not None:
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    if torch.accelerator.is_available():
        module = torch.get_device_module()
        found[module.__name__] = module.get_rng_state, module.set_rng_state
    return found


def _random_state() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _generators().items()}


def _set_random_state(state: dict[str, Any]) -> None:
    for name, (_, put) in _generators().items():
        if name in state:
            put(state[name])
