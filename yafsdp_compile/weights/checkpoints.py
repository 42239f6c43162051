"""Saves and resumes training: the model, its optimizer, each rank's random state, and whatever else the loop has.

The keys `model` and `optimizer` hold what torch's `get_state_dict` gives, so checkpoints pass to and from FSDP2.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.sharding.shard import shard, unsharded_parameters
from yafsdp_compile.weights import earlier_formats, module_tree, random_states, ranks, shards
from yafsdp_compile.weights.state_reader import Checkpoint
from yafsdp_compile.weights.state_writer import RANKS, Entries, finish_saving

Optimizers = Optimizer | Sequence[Optimizer] | None
_RANDOM = f"{RANKS}.random"


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers, *, background: bool = False, **more: Any
) -> Future[None] | None:
    """Writes a checkpoint in torch's distributed format. Call it on all ranks, with a folder that they share.

    A kill at any point, or a full disk, leaves the checkpoint that was in `folder` or the new one, whole. State may
    hold shards at any depth. Whatever else is in it may differ between ranks, and each gets its own back.

    Args:
        optimizer: one, several, or `None`.
        background: returns a `Future` once the state has been copied to host memory. The next save or load waits for
            it, and raises its error.
        more: other modules, objects with a `state_dict` such as a scheduler or a data loader, and plain values such as
            the number of the step.
    """
    folder = Path(folder).expanduser()
    with ranks.together(f"Could not save to {folder}."):
        run = _run_state(model, optimizer, {**more, _RANDOM: random_states.get(shards.default_device())})
    return run.save(folder, background)


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers, **more: Any
) -> dict[str, Any]:
    """Loads what `save_checkpoint`, or FSDP2 with `get_state_dict`, has written on any number of ranks.

    Call it on all ranks. The modules and the objects with a `load_state_dict` among `more` are loaded in place. Returns
    all plain values that were saved, by name. A plain value in `more` is the default for its name.
    """
    folder = Path(folder).expanduser()
    with ranks.together(f"Could not load {folder}."):
        run = _run_state(model, optimizer, more)
    return run.load(folder)


class RunState(NamedTuple):
    """What a checkpoint is of. The `parameters` give names to an optimizer's state, and meshes to shards."""

    parameters: dict[str, Tensor]
    modules: dict[str, nn.Module]
    optimizers: list[Optimizer]
    others: dict[str, Any]

    def save(self, folder: Path, background: bool = False) -> Future[None] | None:
        with ranks.together(f"Could not save to {folder}."):
            entries = Entries(self.parameters)
            for name, module in self.modules.items():
                entries.add(name, weights := _weights(module), weights)
            if self.optimizers:
                states = [optimizer.state_dict() for optimizer in self.optimizers]
                entries.add("optimizer", states, _by_names(states, self._groups()))
            for name, one in self.others.items():
                entries.add_value(name, one.state_dict() if _is_stateful(one) else one)
        return entries.save(folder, background)

    @torch.no_grad()
    def load(self, folder: Path, root: tuple[str, ...] = ()) -> dict[str, Any]:
        """Returns the plain values. See `Checkpoint` for `root`."""
        finish_saving()
        with ranks.together(heading := f"Could not load {folder}."):
            stored = Checkpoint(folder, self.parameters, root)
            live = {name: _weights(module) for name, module in self.modules.items()}
            for name, module in self.modules.items():
                _check_weights(stored, name, module, live[name])
            states = self._optimizer_states(stored) if self.optimizers else []
            random_state, values = self._values(stored)
        with ranks.together(heading := f"{heading} The model may be incomplete."):
            weights = {name: _read_weights(stored, name, live[name]) for name in self.modules}
        with ranks.together(heading):
            for name, module in self.modules.items():
                with module_tree.unwrapped(module) as inner:
                    inner.load_state_dict(weights[name])
            for optimizer, state in zip(self.optimizers, states):
                optimizer.load_state_dict(state)
            for name, one in self.others.items():
                if _is_stateful(one):
                    one.load_state_dict(values[name])
            random_states.put(shards.default_device(), random_state or {})
        return {name: one for name, one in (self.others | values).items() if not _is_stateful(self.others.get(name))}

    def _groups(self) -> list[list[list[str]]]:
        """The names in each group of each optimizer."""
        names = {parameter: name for name, parameter in self.parameters.items()}
        groups = [[group["params"] for group in optimizer.param_groups] for optimizer in self.optimizers]
        if not all(parameter in names for own in groups for group in own for parameter in group):
            raise ShardingError("The optimizer has a parameter that the model lacks. Pass its module too, by any name.")
        return [[[names[parameter] for parameter in group] for group in own] for own in groups]

    def _optimizer_states(self, stored: Checkpoint) -> list[Any]:
        groups, saved = self._groups(), [group["params"] for group in stored.under(("optimizer", "param_groups"))]
        other_groups = ShardingError(
            "Its optimizer had other groups of parameters, or it has none. Train the same parameters in the same "
            "groups. To load the weights alone, pass load_checkpoint None for the optimizer."
        )
        # torch lists a tied parameter under each of its names.
        if [{*group} for own in groups for group in own] != [{*group} & self.parameters.keys() for group in saved]:
            raise other_groups
        if not stored.has_outlines:
            return earlier_formats.optimizer_states(stored, groups)
        _refuse_dealing(
            stored,
            ["optimizer"] if stored.differing("optimizer") else [],
            "Pass load_checkpoint None for it, or resume",
        )
        states, orders = stored.state("optimizer"), iter(saved)
        if len(states) != len(groups):
            raise other_groups
        for state, own in zip(states, groups):
            # A group may now list its parameters in another order.
            for group, order, settings in zip(own, [next(orders) for _ in own], _settings(state, own)):
                places = {name: place for place, name in enumerate(order)}
                for key in {"params", "param_names"} & settings.keys() if group != order else ():
                    settings[key] = [settings[key][places[name]] for name in group]
        return states

    def _values(self, stored: Checkpoint) -> tuple[Any, dict[str, Any]]:
        """This rank's random state if one was saved, and the values by name."""
        if stored.has_outlines:
            names = [name for name in stored.names() if name != _RANDOM]
            differing, values = {*filter(stored.differing, names)}, {name: stored.state(name) for name in names}
            has_random_state = _RANDOM in stored.names() and ranks.rank() < stored.count
            random_state = stored.state(_RANDOM, rank=ranks.rank()) if has_random_state else None
        else:
            random_state, values, differing = earlier_formats.values(stored)
        _refuse_dealing(stored, differing & self.others.keys(), "Leave that out of this call, or resume")
        if missing := [name for name, one in self.others.items() if _is_stateful(one) and name not in values]:
            raise ShardingError(f"It has no {listing(missing)}. Leave that out of this call.")
        lost = differing if stored.count != ranks.count() else ()
        return random_state, {name: value for name, value in values.items() if name not in lost}


def named_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    names: dict[Tensor, str] = {}
    for key, module in modules.items():
        with module_tree.unwrapped(module) as inner:
            for name, parameter in inner.named_parameters():
                names.setdefault(parameter, name if key == "model" else f"{key}.{name}")
    if len(parameters := {name: parameter for parameter, name in names.items()}) < len(names):
        raise ShardingError(f"One of {listing(modules)} has the name of a part of the model. Choose another.")
    return parameters


def _run_state(model: nn.Module, optimizer: Optimizers, more: dict[str, Any]) -> RunState:
    if not isinstance(model, nn.Module):
        raise ShardingError(f"The model must be a module, not a {type(model).__name__}. The folder comes first.")
    if RANKS in more:
        raise ShardingError(f"The name {RANKS!r} is taken. Choose another.")
    if any(isinstance(one, Optimizer) for one in more.values()):
        raise ShardingError("Pass all optimizers as a list, after the model.")
    modules = {"model": model} | {name: one for name, one in more.items() if isinstance(one, nn.Module)}
    for module in modules.values():
        # The one-liner would shard it only at its first call. Sharding it again would replace each rank's buffers.
        is_ours = getattr(_torch.stack.backend_of(module), "__module__", "").startswith("yafsdp_compile.")
        if is_ours and unsharded_parameters(module):
            shard(module)
    optimizers = [] if optimizer is None else [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
    others = {name: one for name, one in more.items() if name not in modules}
    return RunState(named_parameters(modules), modules, optimizers, others)


def _weights(model: nn.Module) -> dict[str, Any]:
    with module_tree.unwrapped(model) as inner:
        return inner.state_dict()


def _check_weights(stored: Checkpoint, name: str, module: nn.Module, live: dict[str, Any]) -> None:
    """Parameters must fit before anything changes. Of all else, the module's own `load_state_dict` is the judge."""
    found = {path[1]: key for key, path in stored.paths.items() if path[0] == name and len(path) > 1}
    with module_tree.unwrapped(module) as inner:
        parameters = live.keys() & dict(inner.named_parameters(remove_duplicate=False))
        owners = dict(inner.named_modules(remove_duplicate=False))
    strangers = (key for key in found.keys() - live.keys() if key.rpartition(".")[0] not in owners)
    if odd := sorted([*parameters - found.keys(), *strangers]):
        raise ShardingError(f"Only the checkpoint or only the {name} has {listing(odd)}. Build the same model.")
    module_tree.require_values(live)
    for key, value in live.items():
        if key in parameters and (size := stored.shape(found[key])) not in (None, value.shape):
            raise ShardingError(f"{key} has the shape {size} there, and {value.shape} here. Build the same model.")
    differing = stored.differing(name)
    _refuse_dealing(stored, [key for key in parameters if found[key] in differing], "Resume")


def _read_weights(stored: Checkpoint, name: str, live: dict[str, Any]) -> dict[str, Any]:
    """Extra state is the module's to take in, so it is never written over."""
    targets = {key: one for key, one in live.items() if isinstance(one, Tensor) and not key.endswith("_extra_state")}
    saved = stored.state(name, targets)
    return saved if stored.has_outlines else earlier_formats.with_keys_of(live, saved)


def _refuse_dealing(stored: Checkpoint, names: Iterable[str], remedy: str) -> None:
    if stored.count != ranks.count() and (names := sorted(names)):
        raise ShardingError(
            f"Each of its {stored.count} ranks saved its own {listing(names)}, which cannot be dealt to "
            f"{ranks.count()}. {remedy} on {stored.count} ranks."
        )


def _settings(state: Any, groups: list[list[str]]) -> list[dict[str, Any]]:
    """An optimizer's groups in its state dict. One that wraps others may have a form of its own."""
    saved = state.get("param_groups", []) if isinstance(state, Mapping) and "state" in state else []
    return saved if [len(group["params"]) for group in saved] == [*map(len, groups)] else [{} for _ in groups]


def _by_names(states: list[Any], groups: list[list[list[str]]]) -> dict[str, Any]:
    """The form that `get_state_dict` gives. That would take a step of an optimizer that has no state yet."""
    shown: dict[str, Any] = {"state": {}, "param_groups": []}
    for place, (state, own) in enumerate(zip(states, groups)):
        for names, group in zip(own, _settings(state, own)):
            shown["param_groups"].append({**group, "params": names})
            for name, number in zip(names, group.get("params", ())):
                if number in state["state"]:
                    # That form has no room for a second optimizer of one parameter.
                    key = f"state{place}" if name in shown["state"] else "state"
                    shown.setdefault(key, {})[name] = state["state"][number]
    return shown


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
