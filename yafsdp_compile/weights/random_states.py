"""The states of the random generators: Python's, NumPy's, and torch's for the CPU and for one device."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch


def get(device: torch.device) -> dict[str, Any]:
    """Checkpoints store them under these names."""
    return {name: getter() for name, (getter, _) in _generators(device).items()}


def put(device: torch.device, states: Mapping[str, Any]) -> None:
    for name, (_, setter) in _generators(device).items():
        if name in states:
            setter(states[name])


def seed_torch(device: torch.device, seed: int) -> None:
    """Unlike `torch.manual_seed`, it leaves the other devices alone."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


def _generators(device: torch.device) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {"python": (random.getstate, random.setstate)}
    found["cpu"] = torch.get_rng_state, torch.set_rng_state
    if (numpy := sys.modules.get("numpy")) is not None:
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    if device.type != "cpu":
        module = torch.get_device_module(device)
        getter, setter = (functools.partial(one, device=device) for one in (module.get_rng_state, module.set_rng_state))
        found[module.__name__] = getter, setter
    return found
