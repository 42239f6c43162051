"""Lets PEFT's LoRA on a stack of experts compile, and work with `expert_ranks`.

PEFT registers a parametrization in each forward, which no graph can hold. Here the layer's own forward is given a
stand-in for the layer, whose stacks are `adapted`.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.passes.expert_ops import adapted
from yafsdp_compile.runtime.experts import expert_groups
from yafsdp_compile.sharding.experts import Experts

# transformers' layers read these in `forward` itself, and in no other method.
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
Factors = dict[str, list[tuple[Tensor, Tensor, float]]]


def install() -> None:
    if (peft := sys.modules.get("peft.tuners.lora.layer")) is not None:
        _patch(peft.ParamWrapper)


@functools.cache
def _patch(kind: Any) -> None:
    usual = kind.forward

    @functools.wraps(usual)
    def forward(wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        wrappers, layer = [wrapper], wrapper.base_layer
        while type(layer) is kind:
            wrappers, layer = [*wrappers, layer], layer.base_layer
        if kwargs or not _is_ours(layer) or not _are_plain(wrappers, layer):
            return usual(wrapper, x, *args, **kwargs)
        factors: Factors = {}
        for one in wrappers:
            names = [] if one.disable_adapters else [name for name in one.active_adapters if name in one.lora_A]
            factors.setdefault(one.parameter_name, []).extend([_factors(one, name) for name in names])
        return type(layer).forward(_WithAdapters(layer, factors), x, *args)

    kind.forward = forward


def _is_ours(layer: nn.Module) -> bool:
    kind = type(layer)
    if not hasattr(kind, "_yafsdp_reads") or not kind.__module__.startswith("transformers."):
        return False
    return torch.compiler.is_dynamo_compiling() or hasattr(kind, "_yafsdp_own_experts")


def _are_plain(wrappers: list[Any], layer: nn.Module) -> bool:
    """Only the outermost is called as a module, so the others may have no hooks."""
    is_hooked = any(_torch.stack.has_hooks(one) for one in (*wrappers[1:], layer))
    return not is_hooked and all(
        one.parameter_name in _STACKS and one.num_experts > 1 and not one.merged for one in wrappers
    )


def _factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor, float]:
    """In PEFT's matrices, A has the experts outside the rank, and B inside it."""
    a, b, count = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    if torch.compiler.is_dynamo_compiling() and torch.is_autocast_enabled(a.device.type) and a.dtype == torch.float32:
        # Cast at once, they travel narrow.
        a, b = (one.to(torch.get_autocast_dtype(a.device.type)) for one in (a, b))
    a, b = a.reshape(count, -1, a.shape[1]), b.reshape(b.shape[0], -1, count).permute(2, 0, 1)
    left, right = (b, a) if wrapper._did_swap_in_out_features else (a.transpose(1, 2), b.transpose(1, 2))
    return left, right, float(wrapper.scaling[name])


@torch.compiler.assume_constant_result
def _own_experts(kind: Any) -> tuple[int, int]:
    """The first of this rank's, and their number. A dry run is the first rank's."""
    read = next(one for one in kind._yafsdp_reads.values() if isinstance(one, Experts))
    is_real = read.group < len(expert_groups) and expert_groups[read.group].ranks == read.ranks
    return read.shape[0] * (expert_groups[read.group].mesh.get_local_rank() if is_real else 0), read.shape[0]


class _WithAdapters:
    def __init__(self, layer: nn.Module, factors: Factors) -> None:
        self._yafsdp_layer, self._yafsdp_factors = layer, factors

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._yafsdp_layer, name)
        if name == "_yafsdp_share":
            # Every rank gathers whole adapters, which are small. Its gradient is zero for the others' experts.
            first, count = _own_experts(type(self._yafsdp_layer))
            own = {
                stack: [
                    (left[first : first + count], right[first : first + count], scale) for left, right, scale in each
                ]
                for stack, each in self._yafsdp_factors.items()
            }
            return _WithAdapters(value, own)
        for left, right, scale in self._yafsdp_factors.get(name, ()):
            value = adapted(value, left, right, scale)
        return value
