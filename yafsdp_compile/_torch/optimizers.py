"""The parts of torch's Muon."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import _muon


def orthogonalized(update: Tensor, group: Mapping[str, Any]) -> Tensor:
    return _muon._zeropower_via_newtonschulz(update, group["ns_coefficients"], group["ns_steps"], group["eps"])


def muon_rate(rate: float, group: Mapping[str, Any], shape: torch.Size) -> float:
    return _muon._adjust_lr(rate, group["adjust_lr_fn"], shape)
