"""What transformers and diffusers know about their models: how they start, and how their checkpoints differ from them.

Either is imported only once a model turns out to be one of its own.
"""

from __future__ import annotations

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing


@dataclass(frozen=True)
class Conversion:
    """Computes tensors under one set of names from others, such as a layer's fused experts from each one."""

    inputs: list[str]
    apply: Callable[[dict[str, Any]], dict[str, Any]]


def renaming(old: str, new: str) -> Conversion:
    """It passes a tensor in a file on unread, so that each rank can read just its shard."""
    return Conversion([old], lambda tensors: {new: tensors[old]})


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_diffusion_model(module: nn.Module) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(module, library.ModelMixin)


def weight_initialisers(model: nn.Module) -> dict[nn.Module, Callable[[nn.Module], None]]:
    """For each module, the `_init_weights` of the nearest transformers model around it."""
    owners: list[Any] = [module for module in model.modules() if is_pretrained(module)]
    return {module: owner._init_weights for owner in owners for module in owner.modules()}


def borrowed_names(model: nn.Module) -> set[str]:
    """The names that transformers ties to another, as `lm_head.weight` to the embedding."""
    return {
        f"{path}.{name}" if path else name
        for path, module in model.named_modules()
        if is_pretrained(module)
        for name in getattr(module, "all_tied_weights_keys", ())
    }


def from_checkpoint(model: Any, stored: Iterable[str], names: Collection[str]) -> list[Conversion]:
    """How `from_pretrained` gets `names` from `stored`."""
    if not is_pretrained(model):
        return [renaming(name, name) for name in stored]
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix
    renamed = []
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    # In this order expert 2 comes before expert 10.
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, known)
        if target not in known:
            target, pattern = rename_source_key(name, [], [], prefix, known)
        if pattern is None:
            renamed.append(renaming(name, target))
        else:
            groups[target][name] = pattern
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    return renamed + [
        Conversion(list(group), partial(_convert, model, by_pattern[next(iter(group.values()))], to, group))
        for to, group in groups.items()
    ]


def _by_kind(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    return renamings, [transform for transform in transforms if isinstance(transform, WeightConverter)]


def _convert(
    model: Any, converter: Any, target: str, patterns: dict[str, str], tensors: dict[str, Any]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for name, pattern in patterns.items():
        converter.add_tensor(target, name, pattern, tensors.pop(name)[...])
    try:
        converted = converter.convert(target, model=model, config=model.config)
    except (RuntimeError, ValueError) as error:
        raise ShardingError(f"transformers cannot make {target} from {listing(patterns)}: {error}") from error
    return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def may_be_extra(model: Any, name: str) -> bool:
    """Whether the model declares a checkpoint's tensor unneeded, or old versions saved it needlessly."""
    if not is_pretrained(model) and not is_diffusion_model(model):
        return False
    legacy = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$"]
    patterns = [*legacy, *(model._keys_to_ignore_on_load_unexpected or ())]
    return any(re.search(pattern, name) for pattern in patterns)


def may_be_missing(model: Any, name: str) -> bool:
    if not is_pretrained(model):
        return False
    patterns = model._keys_to_ignore_on_load_missing or ()
    return name in (model._keys_to_ignore_on_save or ()) or any(re.search(p, name) for p in patterns)


def to_checkpoint(model: Any, state: Mapping[str, Tensor]) -> list[Conversion]:
    """How `save_pretrained` stores `state`."""
    if not is_pretrained(model):
        return [renaming(name, name) for name in state]
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import rename_source_key, revert_weight_conversion

    # A tie that transformers does not know of is stored under each name, or loading would leave a hole.
    ties = model.all_tied_weights_keys
    dropped = {name for name, source in ties.items() if state.get(name) is state.get(source)}
    dropped.update(model._keys_to_ignore_on_save or ())
    hollow = hollow_copies({name: tensor for name, tensor in state.items() if name not in dropped})
    name_of = {id(tensor): name for name, tensor in hollow.items()}
    expected = revert_weight_conversion(model, dict(hollow))

    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
    converters = [converter.reverse_transform() for converter in reversed(_by_kind(transforms)[1])]
    groups: dict[str, list[str]] = defaultdict(list)
    for name in hollow:
        target, pattern = rename_source_key(name, [], converters)
        if pattern is not None:
            groups[target].append(name)
    conversions = [Conversion(group, partial(revert_weight_conversion, model)) for group in groups.values()]
    converted = {name for c in conversions for name in c.apply({name: hollow[name] for name in c.inputs})}
    renamed = {to: name_of[id(t)] for to, t in expected.items() if to not in converted and id(t) in name_of}
    if odd := expected.keys() ^ (converted | renamed.keys()):
        raise ShardingError(
            f"transformers cannot convert {listing(sorted(odd))} without the whole model. "
            "Call save_pretrained inside `with yafsdp_compile.unsharded(model):`."
        )
    return [renaming(name, to) for to, name in renamed.items()] + conversions


def hollow_copies(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A meta tensor of each entry's shape and dtype, on which a conversion can be tried at no cost."""
    return {name: torch.empty(like.shape, dtype=like.dtype, device="meta") for name, like in state.items()}


def save_config(model: Any, folder: Path) -> None:
    if is_diffusion_model(model):
        model.save_config(folder)
    if not is_pretrained(model):
        return
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    if model._auto_class is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
