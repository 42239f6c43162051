"""A torch.compile backend for fully sharded data-parallel training."""

import importlib
from typing import TYPE_CHECKING, Any

from yafsdp_compile.errors import RankMismatchError, ShardingError
from yafsdp_compile.sharding.contexts import no_sync, uneven, unsharded
from yafsdp_compile.sharding.shard import shard
from yafsdp_compile.weights import export, full_weights, initialize, load, load_checkpoint, save_checkpoint

if TYPE_CHECKING:
    from yafsdp_compile.report import explain, monitor
    from yafsdp_compile.verification import verify

__version__ = "0.2.0"
__all__ = [
    "RankMismatchError",
    "ShardingError",
    "explain",
    "export",
    "full_weights",
    "initialize",
    "load",
    "load_checkpoint",
    "monitor",
    "no_sync",
    "save_checkpoint",
    "shard",
    "uneven",
    "unsharded",
    "verify",
]
_HOMES = {"explain": "report", "monitor": "report", "verify": "verification"}


def __getattr__(name: str) -> Any:
    # Training needs neither the reports nor the simulator, so they load on first use.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
