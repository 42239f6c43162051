"""Reasons not to shard a model. All are found before anything is changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.records import Precision

_WRAPPERS = {
    "DistributedDataParallel": "DDP",
    "DataParallel": "DataParallel",
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP2 (fully_shard)",
}


def refuse_wrappers(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        for kind in type(module).__mro__:
            if kind.__name__ in _WRAPPERS and kind.__module__.startswith("torch."):
                raise ShardingError(
                    f"The model is already wrapped in {_WRAPPERS[kind.__name__]}, which would reduce its gradients "
                    f"a second time. Remove that wrapper. If a trainer added it, import Trainer, SFTTrainer or "
                    f"Accelerator from yafsdp_compile.integrations in place of the stock class."
                )


def refuse_precision(precision: Precision) -> None:
    for name, dtype in vars(precision).items():
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"{name} must be a floating-point dtype such as torch.bfloat16, not {dtype!r}.")
    _, reduce, wire = precision.resolve(torch.float32)
    if torch.promote_types(wire, reduce) != reduce:
        raise ValueError(f"wire_dtype {wire} does not fit in the dtype of the sum, {reduce}. Widen reduce_dtype.")


def refuse_parameters(parameters: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise ShardingError(f"{name} has no shape yet. Run the model once before you shard it.")
        if parameter.grad is not None and bool(parameter.grad.any()):
            raise ShardingError(
                f"{name} holds a gradient from before the sharding, which was never averaged over the ranks. "
                f"Call model.zero_grad() first, or call yafsdp_compile.shard(model) before any backward."
            )
