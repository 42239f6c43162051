"""Optimizers, and the parts of torch's Muon."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, _muon


def live_optimizers() -> list[Optimizer]:
    """From the heap, since one may be older than this package's import, and no parameter knows its optimizer."""
    # `type`, since `isinstance` would poke at every lazy proxy in the process.
    found = (one for one in gc.get_objects() if issubclass(type(one), Optimizer))
    # Wrappers, such as Accelerate's, show their inner optimizer's groups but own none.
    return [one for one in found if "param_groups" in vars(one)]


def orthogonalized(update: Tensor, group: Mapping[str, Any]) -> Tensor:
    return _muon._zeropower_via_newtonschulz(update, group["ns_coefficients"], group["ns_steps"], group["eps"])


def muon_rate(rate: float, group: Mapping[str, Any], shape: torch.Size) -> float:
    return _muon._adjust_lr(rate, group["adjust_lr_fn"], shape)
