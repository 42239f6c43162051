"""Trainers and strategies that shard and compile the model where the stock ones wrap it in DDP."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yafsdp_compile.integrations.accelerator import Accelerator
    from yafsdp_compile.integrations.adapting import adapt
    from yafsdp_compile.integrations.alignment import DPOTrainer, GRPOTrainer
    from yafsdp_compile.integrations.lightning_strategies import FabricStrategy, LightningStrategy
    from yafsdp_compile.integrations.sft_trainer import SFTTrainer
    from yafsdp_compile.integrations.titan import torchtitan_config
    from yafsdp_compile.integrations.trainer import Trainer

__all__ = [
    "Accelerator",
    "DPOTrainer",
    "FabricStrategy",
    "GRPOTrainer",
    "LightningStrategy",
    "SFTTrainer",
    "Trainer",
    "adapt",
    "torchtitan_config",
]

_MODULES = {
    "Accelerator": "accelerator",
    "DPOTrainer": "alignment",
    "FabricStrategy": "lightning_strategies",
    "GRPOTrainer": "alignment",
    "LightningStrategy": "lightning_strategies",
    "SFTTrainer": "sft_trainer",
    "Trainer": "trainer",
    "adapt": "adapting",
    "torchtitan_config": "titan",
}
# The extra that installs each package.
_EXTRAS = dict.fromkeys(("accelerate", "datasets", "safetensors", "transformers", "trl", "yaml"), "trainers")
_EXTRAS |= {"lightning": "lightning", "torchtitan": "torchtitan"}


def __getattr__(name: str) -> Any:
    # Each class loads on first use, and needs only its own libraries.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _EXTRAS:
            raise
        raise ModuleNotFoundError(
            f"{__name__}.{name} needs the {package} package: pip install 'yafsdp-compile[{_EXTRAS[package]}]'",
            name=package,
        ) from error
