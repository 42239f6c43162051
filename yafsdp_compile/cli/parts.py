"""Readies a language model for `explain`: gives it a loss, checkpoints its blocks and marks what is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from yafsdp_compile.backend import yafsdp


@dataclass(frozen=True)
class Parts:
    model: nn.Module
    blocks: Sequence[nn.Module]
    head: nn.Module


def prepare(parts: Parts, targets: Tensor, checkpointed: int, whole_graph: bool) -> nn.Module:
    """Only compute inside a graph is simulated, so the loss moves into the head, and checkpointing into a block."""
    for block in parts.blocks[:checkpointed]:
        _override(block, _checkpointed)
    parts.head.register_buffer("targets", targets)
    _override(parts.head, _with_loss)
    for module in () if whole_graph else _compiled(parts.model, {*parts.blocks, parts.head}):
        if module is not parts.head and module not in parts.blocks:
            _override(module, _traceable)
        module.compile(backend=yafsdp)
    return parts.model


def with_adapters(parts: Parts, rank: int) -> Parts:
    """LoRA, as PEFT adds it for "all-linear"."""
    parts.model.requires_grad_(False)
    for layer in [one for block in parts.blocks for one in block.modules() if isinstance(one, nn.Linear)]:
        layer.lora_A = nn.Linear(layer.in_features, rank, bias=False, device="meta")
        layer.lora_B = nn.Linear(rank, layer.out_features, bias=False, device="meta")
        _override(layer, _adapted)
    return parts


def _adapted(inner: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, x: Tensor) -> Tensor:
        return inner(self, x) + self.lora_B(self.lora_A(x)) * 2

    return forward


def _compiled(module: nn.Module, chosen: set[nn.Module]) -> Iterator[nn.Module]:
    """The chosen modules, and beside them the outermost ones that hold parameters."""
    for child in module.children():
        is_container = isinstance(child, (nn.ModuleList, nn.ModuleDict))
        if child not in chosen and (is_container or chosen.intersection(child.modules())):
            yield from _compiled(child, chosen)
        elif next(child.parameters(), None) is not None:
            yield child


def _override(module: Any, wrap: Callable[..., Any]) -> None:
    """Wraps `forward` in a subclass, which unlike a wrapping module leaves the parameters' names alone."""
    module.__class__ = _subclass(module.__class__, wrap)


@functools.cache
def _subclass(base: Any, wrap: Callable[..., Any]) -> Any:
    return type(base.__name__, (base,), {"forward": wrap(base.forward)})


def _checkpointed(inner: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(lambda: inner(self, *args, **kwargs), use_reentrant=False)

    return forward


def _with_loss(inner: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, hidden: Tensor) -> Tensor:
        return F.cross_entropy(inner(self, hidden).flatten(0, -2).float(), self.targets.flatten())

    return forward


def _traceable(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo starts no graph in one of torch's own modules."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return inner(self, *args, **kwargs)

    return forward
