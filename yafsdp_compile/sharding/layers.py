"""Has torch's linear layer and embedding compute in the arena where no graph covers them, as beside compiled blocks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime import eager
from yafsdp_compile.runtime.runtime import runtime_of
from yafsdp_compile.sharding import registry


class Linear(nn.Linear):
    @_torch.dynamo.like_torchs_own
    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling() and (output := _linear(self, input)) is not None:
            return output
        return super().forward(input)


class Embedding(nn.Embedding):
    @_torch.dynamo.like_torchs_own
    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling() and (output := _embedding(self, input)) is not None:
            return output
        return super().forward(input)


def with_layer(base: Any) -> tuple[Any, ...]:
    """Bases that put our class just above torch's, so that a subclass's `super().forward` reaches it too."""
    for theirs, ours in ((nn.Linear, Linear), (nn.Embedding, Embedding)):
        if issubclass(base, theirs) and not issubclass(base, ours):
            return (ours,) if base is theirs else (base, ours)
    return (base,)


@torch.compiler.disable
def _linear(module: nn.Linear, x: Tensor) -> Tensor | None:
    own = _torch.tensors.own_parameters(module)
    records = _records(module, x, ("weight",) if own.get("bias", False) is None else ("weight", "bias"))
    return eager.linear(x, records) if records else None


@torch.compiler.disable
def _embedding(module: nn.Embedding, indices: Tensor) -> Tensor | None:
    is_plain = module.max_norm is None and not module.scale_grad_by_freq
    records = _records(module, indices, ("weight",)) if is_plain else ()
    return eager.embedding(indices, records[0], module.padding_idx) if records else None


def _records(module: Any, x: Tensor, names: tuple[str, ...]) -> tuple[Record, ...]:
    """Nothing, unless each of `names` is an ordinary shard that is read as it is, and `x` an ordinary tensor."""
    own, reads = _torch.tensors.own_parameters(module), getattr(module, "_yafsdp_reads", {})
    records = [registry.record_of(own[name]) for name in names if name in own and reads.get(name, True) is None]
    usable = tuple(one for one in records if one and one.dtype.is_floating_point and not one.live.is_meta)
    if len(usable) < len(names) or len(usable[0].shape) != 2 or runtime_of(usable[0]) is not runtime_of(usable[-1]):
        return ()
    is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return usable if is_plain and not _torch.autograd.is_transformed() else ()
