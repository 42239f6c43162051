"""Adds PEFT's LoRA adapters to whole copies of the weights that they adapt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.weights import adapters, module_tree


@dataclass(frozen=True)
class Merge:
    """`slots` hold the factors of the layer's `active` adapters."""

    layer: Any
    active: list[str]
    slots: list[module_tree.Slot]

    @property
    def factors(self) -> list[Tensor]:
        return [slot.tensor for slot in self.slots]

    def apply(self, weight: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """PEFT computes each term, since it knows the scale and which way the weight lies."""
        try:
            for slot, factor in zip(self.slots, factors):
                slot.table[slot.key] = nn.Parameter(factor, requires_grad=False)
            weight = weight.to(torch.promote_types(weight.dtype, factors[0].dtype))
            for adapter in self.active:
                weight += self.layer.get_delta_weight(adapter)
            return weight
        finally:
            for slot in self.slots:
                slot.table[slot.key] = slot.tensor


def merges(model: nn.Module) -> dict[int, Merge]:
    """By the id of the weight."""
    found = {}
    for layer in adapters.tuner_layers(model):
        own = [slot for slot in module_tree.slots(layer) if not slot.name.startswith("base_layer.")]
        active = [name for name in layer.active_adapters if any(name in slot.name.split(".") for slot in own)]
        if not active or layer.disable_adapters or layer.merged:
            continue
        slots = [slot for slot in own if {*active} & {*slot.name.split(".")}]
        weight = _torch.tensors.own_parameters(layer.get_base_layer()).get(getattr(layer, "parameter_name", "weight"))
        is_plain = all(slot.name.startswith(("lora_A.", "lora_B.", "lora_embedding_")) for slot in slots)
        if not is_plain or any(slot.key == "bias" for slot in slots) or {*active} & {*layer.lora_variant}:
            raise _refusal(f"A {type(layer).__name__} has an adapter that is not plain LoRA without a bias")
        if sum(slot.tensor is weight for slot in module_tree.slots(model)) > 1:
            raise _refusal("An adapter is on a tied weight, and only one of its uses")
        found[id(weight)] = Merge(layer, active, slots)
    return found


def choose(model: nn.Module, tensors: Sequence[Tensor], adapted: bool) -> Tensor:
    """Of a weight and the copies that adapters train in its place, as under `modules_to_save`."""
    if len(tensors) == 1 or not adapted:
        return tensors[0]
    part = f"modules_to_save.{adapters.active_adapter(model)}."
    trained = {id(value) for name, value in model.named_parameters(remove_duplicate=False) if part in name}
    return next((tensor for tensor in tensors if id(tensor) in trained), tensors[0])


def _refusal(reason: str) -> ShardingError:
    return ShardingError(
        f"{reason}, so it cannot be merged weight by weight. Use PEFT's merge_adapter inside "
        f"`with yafsdp_compile.unsharded(model):`, or export the adapter."
    )
