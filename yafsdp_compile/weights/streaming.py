"""Hands a sharded model's weights to an inference engine, whole and one at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile.sharding.full_parameters import Wanted, gathered
from yafsdp_compile.weights import adapters, module_tree, pretrained, ranks, shards
from yafsdp_compile.weights.pretrained import Conversion


def full_weights(
    model: nn.Module, *, dtype: torch.dtype | None = None, merge_lora: bool = False, bucket_bytes: int = 2**28
) -> Iterator[tuple[str, Tensor]]:
    """Yields each weight whole, under its name in a Hugging Face checkpoint, as vLLM's `load_weights` takes them.

    Call it on all ranks, and run it to its end on all. Each gets every tensor, on its device, and may keep it.

    Args:
        dtype: of the floating-point parameters. By default each keeps its own, as buffers always do. Quantized weights
            are dequantized.
        merge_lora: adds the active LoRA adapters to the weights that they adapt. Otherwise those are the base's.
        bucket_bytes: what is gathered together, or the largest weight if that is more. The next bucket travels while
            one is being used.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point dtype such as torch.bfloat16, not {dtype!r}.")
    if type(bucket_bytes) is not int or bucket_bytes < 1:
        raise ValueError(f"bucket_bytes must be a positive number of bytes, not {bucket_bytes!r}.")
    with module_tree.unwrapped(model) as model:
        ranks.require_same("full_weights", module_tree.distinct_tensors(model))
        base, targets = adapters.base_state(model, module_tree.saved_tensors(model))
        state = {name: adapters.choose(model, tensors, merge_lora) for name, tensors in targets.items()}
        module_tree.require_values(state)
        merges = adapters.merges(model) if merge_lora else {}
        hollows = {id(tensor): shards.as_stored(tensor) for tensor in state.values()}
        conversions = pretrained.to_checkpoint(base, {name: hollows[id(one)] for name, one in state.items()})
    return _on_callers_streams(_stream(conversions, state, merges, dtype, bucket_bytes), shards.device_of(base))


def _on_callers_streams(items: Iterator[tuple[str, Tensor]], device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The caller may draw each tensor on another stream than the last, which has waited for its gather."""
    if device.type == "cpu":
        return items
    module = torch.get_device_module(device)

    def follow(previous: Any) -> Iterator[tuple[str, Tensor]]:
        while True:
            if (current := module.current_stream(device)) != previous:
                current.wait_stream(previous)
            if (item := next(items, None)) is None:
                return
            if item[1].device == device:
                item[1].record_stream(current)
            previous = current
            yield item

    return follow(module.current_stream(device))


@torch.no_grad()
def _stream(
    conversions: list[Conversion],
    state: dict[str, Tensor],
    merges: dict[int, adapters.Merge],
    dtype: torch.dtype | None,
    bucket_bytes: int,
) -> Iterator[tuple[str, Tensor]]:
    def final(tensor: Tensor, value: Tensor) -> torch.dtype:
        converts = value.is_floating_point() and isinstance(tensor, nn.Parameter)
        return dtype if dtype is not None and converts else value.dtype

    def wanted(tensor: Tensor) -> list[Wanted]:
        # A sum is rounded once, after the adapters are added.
        if (merge := merges.get(id(tensor))) is not None:
            return [Wanted(one, one.dtype) for one in (tensor, *merge.factors)]
        return [Wanted(tensor, final(tensor, tensor))]

    def arrival(tensor: Tensor) -> Tensor:
        weight = next(arriving)
        if (packed := shards.packing_of(tensor)) is not None:
            weight = packed.from_stored(packed.dequantize(weight))
        if (merge := merges.get(id(tensor))) is not None:
            weight = merge.apply(weight, [next(arriving) for _ in merge.factors])
        return weight.to(final(tensor, weight))

    order = [one for conversion in conversions for name in conversion.inputs for one in wanted(state[name])]
    arriving = gathered(order, bucket_bytes)
    for conversion in conversions:
        yield from conversion.apply({name: arrival(state[name]) for name in conversion.inputs}).items()
