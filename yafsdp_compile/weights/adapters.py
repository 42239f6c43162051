"""What PEFT knows about its models: which tensors are adapters, their stored names, how they start and merge.

PEFT is imported only once a model turns out to have adapters.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.weights import module_tree
from yafsdp_compile.weights.pretrained import hollow_copies

CONFIG = "adapter_config.json"


def adapter_names(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", ()))


def active_adapter(model: Any) -> str:
    return (model.active_adapters if _is_peft_model(model) else model.active_adapters())[0]


def folder_of(adapter: str, folder: Path) -> Path:
    return folder if adapter == "default" else folder / adapter


def _is_peft_model(model: nn.Module) -> bool:
    """False for a transformers model that was given adapters with `add_adapter`."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def tuner_layers(model: nn.Module) -> list[Any]:
    library = sys.modules.get("peft.tuners.tuners_utils")
    return [module for module in model.modules() if library and isinstance(module, library.BaseTunerLayer)]


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT added, which the base model's initialisation must leave alone."""
    return {
        module
        for layer in tuner_layers(model)
        for name, child in layer.named_children()
        if name != "base_layer"
        for module in child.modules()
    }


def initialisers(model: nn.Module) -> dict[nn.Module, Callable[[nn.Module], None]]:
    """Covers plain LoRA. Other kinds start from the base weights, or in ways known only to a constructor."""
    configs: dict[str, Any] = {}
    for module in model.modules():
        configs.update(vars(module).get("peft_config", {}))
    kinds = {name: c.init_lora_weights for name, c in configs.items() if c.peft_type == "LORA"}
    plain = {name: kind for name, kind in kinds.items() if kind in (True, False, "gaussian")}
    layers = [layer for layer in tuner_layers(model) if hasattr(layer, "reset_lora_parameters")]
    return dict.fromkeys(layers, partial(_reset_lora, plain))


def _reset_lora(kinds: dict[str, Any], layer: Any) -> None:
    for name, kind in kinds.items():
        if name in layer.lora_A:
            layer.lora_A[name].reset_parameters()
            layer.lora_B[name].reset_parameters()
        layer.reset_lora_parameters(name, kind)


def base_state(model: Any, state: Mapping[str, Tensor]) -> tuple[nn.Module, dict[str, list[Tensor]]]:
    """The model under the adapters, and the tensors that each of its original names now stands for."""
    if not adapter_names(model):
        return model, {name: [tensor] for name, tensor in state.items()}
    base = model.get_base_model() if _is_peft_model(model) else model
    added = {
        id(tensor) for module in adapter_modules(base) for tensor in (*module.parameters(False), *module.buffers(False))
    }
    targets: dict[str, list[Tensor]] = {}
    for name, tensor in base.state_dict(keep_vars=True).items():
        if id(tensor) not in added:
            original = re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name)
            targets.setdefault(original, []).append(tensor)
    return base, targets


def adapter_state(model: Any, state: Mapping[str, Tensor], adapter: str) -> dict[str, Tensor]:
    """The tensors of one adapter, under the names that PEFT stores them by."""
    from peft import get_peft_model_state_dict

    config = model.peft_config[adapter]
    refusal = ShardingError(
        f"PEFT computes the stored form of the adapter {adapter!r} from whole weights. Use "
        "torch.distributed.checkpoint, or save_pretrained inside `with yafsdp_compile.unsharded(model):`."
    )
    if config.is_prompt_learning:
        raise refusal
    hollow = hollow_copies(state)
    real = {id(hollow[name]): tensor for name, tensor in state.items()}
    chosen = get_peft_model_state_dict(model, state_dict=dict(hollow), adapter_name=adapter)
    if any(id(tensor) not in real for tensor in chosen.values()):
        raise refusal
    prefix = "" if _is_peft_model(model) else "base_model.model."
    return {prefix + name: real[id(tensor)] for name, tensor in chosen.items()}


def save_config(model: Any, adapter: str, folder: Path) -> None:
    config = copy.deepcopy(model.peft_config[adapter])
    config.inference_mode = True
    base = type(model.get_base_model() if _is_peft_model(model) else model)
    # Without a task, this is how AutoPeftModel finds the base model's class.
    origin = {"base_model_class": base.__name__, "parent_library": base.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)


@dataclass(frozen=True)
class Merge:
    """Adds a layer's `active` LoRA adapters, whose factors the `slots` hold, to a whole copy of its weight."""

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
    for layer in tuner_layers(model):
        own = [slot for slot in module_tree.slots(layer) if not slot.name.startswith("base_layer.")]
        active = [name for name in layer.active_adapters if any(name in slot.name.split(".") for slot in own)]
        if not active or layer.disable_adapters or layer.merged:
            continue
        slots = [slot for slot in own if {*active} & {*slot.name.split(".")}]
        weight = _torch.tensors.own_parameters(layer.get_base_layer()).get(getattr(layer, "parameter_name", "weight"))
        is_plain = all(slot.name.startswith(("lora_A.", "lora_B.", "lora_embedding_")) for slot in slots)
        if not is_plain or any(slot.key == "bias" for slot in slots) or {*active} & {*layer.lora_variant}:
            raise _cannot_merge(f"A {type(layer).__name__} has an adapter that is not plain LoRA without a bias")
        if sum(slot.tensor is weight for slot in module_tree.slots(model)) > 1:
            raise _cannot_merge("An adapter is on a tied weight, and only one of its uses")
        found[id(weight)] = Merge(layer, active, slots)
    return found


def choose(model: nn.Module, tensors: Sequence[Tensor], adapted: bool) -> Tensor:
    """Of a weight and the copies that adapters train in its place, as under `modules_to_save`."""
    if len(tensors) == 1 or not adapted:
        return tensors[0]
    part = f"modules_to_save.{active_adapter(model)}."
    trained = {id(value) for name, value in model.named_parameters(remove_duplicate=False) if part in name}
    return next((tensor for tensor in tensors if id(tensor) in trained), tensors[0])


def _cannot_merge(reason: str) -> ShardingError:
    return ShardingError(
        f"{reason}, so it cannot be merged weight by weight. Use PEFT's merge_adapter inside "
        f"`with yafsdp_compile.unsharded(model):`, or export the adapter."
    )
