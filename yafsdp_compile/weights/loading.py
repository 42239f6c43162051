"""Fills a sharded model from safetensors files."""

from __future__ import annotations

import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile.encodings.packed import Packed
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.weights import adapters, casts, copies, folders, module_tree, pretrained, ranks, shards
from yafsdp_compile.weights.folders import Stored
from yafsdp_compile.weights.initializing import initial_shards
from yafsdp_compile.weights.pretrained import Conversion

_UNCHANGED = "Nothing was loaded."


@torch.no_grad()
def load(model: nn.Module, folder: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Loads a Hugging Face folder of safetensors, or one such file, into a sharded model.

    Call it on all ranks; each reads only its own shards. The model may be on the meta device. Values take
    the model's dtypes, and buffers that checkpoints leave out, such as rotary frequencies, are computed. A weight
    that the model has quantized is read whole, one at a time, and quantized by its own library.
    A PEFT model takes either its base model's folder or an adapter's.

    With `strict=False`, as for a new head, tensors that only the checkpoint has are skipped and those that
    only the model has are initialised, or kept if they have values. A warning names both kinds.

    Wrong names or shapes, a damaged file, a value too large for its dtype, or ranks that find different
    checkpoints raise `ShardingError` on all ranks and change nothing.
    """
    with module_tree.unwrapped(model) as model:
        # Unsaved buffers are computed even if they have storage, since `to_empty` leaves garbage there.
        leftovers = _load(model, {None: Path(folder)}, strict=strict, compute_unsaved=True)
    if leftovers and ranks.is_first():
        warnings.warn(f"Loaded {folder}. {leftovers}", stacklevel=3)


@torch.no_grad()
def restore(model: nn.Module, folder: Path) -> None:
    """Reads back what `export` wrote of this model, every adapter included. All else keeps its value."""
    with module_tree.unwrapped(model) as model:
        places: dict[str | None, Path] = {n: adapters.folder_of(n, folder) for n in adapters.adapter_names(model)}
        _load(model, places or {None: folder}, strict=True, compute_unsaved=False)


def _load(model: nn.Module, places: dict[str | None, Path], *, strict: bool, compute_unsaved: bool) -> str:
    """`places` has a folder for each adapter, or one under None. Returns a sentence on unmatched names, if any."""
    tensors = module_tree.distinct_tensors(model)
    with ranks.if_rank_is_lost(_UNCHANGED):
        ranks.require_same("load", tensors)
        found = {adapter: _find(folder) for adapter, folder in places.items()}
        with ranks.together(_UNCHANGED):
            device = shards.device_of(model)
            plans = [_plan(model, path, stored, strict, device, adapter) for adapter, (path, stored) in found.items()]
        filled = {key for plan in plans for key in plan.ids}
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        rest = {
            name: tensor
            for name, tensor in tensors.items()
            if id(tensor) not in filled and (tensor.is_meta or (compute_unsaved and id(tensor) not in saved))
        }
        ranks.require_same("load", rest)
        remedy = "They are not in the checkpoint either. Set them in their module's reset_parameters()."
        ready = initial_shards(model, list(rest.values()), _UNCHANGED, remedy)
    # Whatever may be refused is read before anything changes. Keeping a shard until then costs a meta tensor
    # nothing, but would double one that has values, so that one is read again.
    empty = {id(tensor) for tensor in tensors.values() if tensor.is_meta}
    with ranks.together(_UNCHANGED):
        for plan in plans:
            ready += (pair for pair in _read(plan, empty | plan.narrowed, device) if pair[0].is_meta)
    with ranks.together("Loading failed part of the way, so the model is incomplete. Load it again."):
        for tensor, shard in itertools.chain(ready, *(_read(plan, filled - empty, device) for plan in plans)):
            shards.install(tensor, shard)
    return " ".join(plan.leftovers for plan in plans if plan.leftovers)


def _find(folder: Path) -> tuple[Path, dict[str, Stored]]:
    """The checkpoint's file or index and its tensors, once all ranks are known to have the same."""
    with ranks.together(_UNCHANGED):
        path = folders.locate(folder.expanduser())
        stored = folders.contents(path)
    copies.require_same(_UNCHANGED, path, stored)
    return path, stored


@dataclass
class _Plan:
    stored: dict[str, Stored]
    # The tensors of the model that go by each name.
    targets: dict[str, list[Tensor]]
    copies: list[tuple[Stored, Tensor]] = field(default_factory=list)
    # Each with the names that it makes.
    conversions: list[tuple[Conversion, list[str]]] = field(default_factory=list)
    # The ids of the tensors that the checkpoint fills.
    ids: set[int] = field(default_factory=set)
    # Those of them whose dtype has a smaller range than the checkpoint's, or that are quantized.
    narrowed: set[int] = field(default_factory=set)
    leftovers: str = ""


def _plan(
    model: nn.Module, path: Path, stored: dict[str, Stored], strict: bool, device: torch.device, adapter: str | None
) -> _Plan:
    """Decides where each tensor comes from, and raises for anything that does not fit."""
    base, targets = _targets(model, path, adapter)
    renamed, conversions = pretrained.from_checkpoint(base, stored, targets)
    plan = _Plan(stored, targets)

    offered: list[tuple[str, Stored | Tensor]] = [(name, stored[source]) for source, name in renamed]
    for conversion in conversions:
        inputs = pretrained.hollow_copies({name: stored[name] for name in conversion.inputs})
        made = conversion.apply(inputs)
        offered += made.items()
        plan.conversions.append((conversion, list(made)))
    sources: dict[int, list[Stored]] = defaultdict(list)
    extra, misfits = [], []
    for name, source in offered:
        if name not in targets and not pretrained.may_be_extra(base, name):
            extra.append(name)
        for tensor in targets.get(name, ()):
            plan.ids.add(id(tensor))
            if shards.packing_of(tensor) or casts.narrows(source.dtype, tensor.dtype):
                plan.narrowed.add(id(tensor))
            if (misfit := _misfit(source, tensor)) is not None:
                misfits.append(f"{name} ({misfit})")
            elif isinstance(source, Stored):
                if not sources[id(tensor)]:
                    plan.copies.append((source, tensor))
                sources[id(tensor)].append(source)
    if misfits:
        raise ShardingError(
            f"{path} does not fit the model: {listing(misfits)}. Build the model from the "
            "checkpoint's own config, and use a checkpoint that is not quantised."
        )

    missing = [name for name, tensors in targets.items() if any(id(t) not in plan.ids for t in tensors)]
    missing = [name for name in missing if not pretrained.may_be_missing(base, name)]
    plan.leftovers = " ".join(
        f"Only the {side} has {listing(names)}." for side, names in (("model", missing), ("checkpoint", extra)) if names
    )
    if not plan.ids:
        raise ShardingError(f"{path} has none of the model's names. {plan.leftovers}")
    if plan.leftovers and strict:
        raise ShardingError(
            f"The names in {path} are not the model's. {plan.leftovers} "
            "If that is intended, as with a new head, pass strict=False."
        )
    for _, tensor in plan.copies:
        _check_tie(sources[id(tensor)], tensor, device)
    return plan


def _targets(model: nn.Module, path: Path, adapter_name: str | None) -> tuple[nn.Module, dict[str, list[Tensor]]]:
    """The model whose checkpoint `path` is, and its tensors by name."""
    state = module_tree.saved_tensors(model)
    if path.name != folders.ADAPTER_WEIGHTS:
        return adapters.base_state(model, state)
    if not adapters.adapter_names(model):
        raise ShardingError(f"{path} is a PEFT adapter. Call get_peft_model on the model before sharding it.")
    adapter = adapters.adapter_state(model, state, adapter_name or adapters.active_adapter(model))
    own = {id(tensor) for tensor in adapter.values()}
    if any(parameter.is_meta and id(parameter) not in own for parameter in model.parameters()):
        raise ShardingError(f"{path} is only an adapter. Load the base model's folder first.")
    # An adapter's names are stored as they are, so none of the base model's rules apply.
    return nn.Module(), {name: [tensor] for name, tensor in adapter.items()}


def _misfit(source: Stored | Tensor, tensor: Tensor) -> str | None:
    shape, wanted = tuple(source.shape), tuple(tensor.shape)
    if (packed := shards.packing_of(tensor)) is not None:
        shape, wanted = tuple(packed.from_stored(torch.empty(shape, device="meta")).shape), packed.shape
    if shape != wanted:
        return f"{list(shape)} in the checkpoint, {list(wanted)} in the model"
    # Quantised values mean nothing without their scales. Old checkpoints hold masks in any dtype.
    wide = source.dtype.is_floating_point and source.dtype.itemsize > 1
    if (packed or source.dtype != tensor.dtype) and isinstance(tensor, nn.Parameter) and not wide:
        return f"{source.dtype} in the checkpoint, {tensor.dtype} in the model"
    return None


def _check_tie(sources: list[Stored], tensor: Tensor, device: torch.device) -> None:
    for other in sources[1:]:
        first, second = (_read_shard(source, tensor, device) for source in (sources[0], other))
        if not bool(((first == second) | (first.isnan() & second.isnan())).all()):
            raise ShardingError(
                f"{sources[0].name} and {other.name} are one tensor in the model but differ in the "
                "checkpoint. Build the model without the tie (in transformers, tie_word_embeddings=False)."
            )


def _read_shard(source: Stored, tensor: Tensor, device: torch.device) -> Tensor:
    with source.open() as reader:
        return _cut(source.name, reader, source.dtype, tensor, device)


def _cut(name: str, whole: Any, dtype: torch.dtype, tensor: Tensor, device: torch.device) -> Tensor:
    """This rank's shard of `whole`, a tensor or a file's reader of `dtype`, in the dtype of `tensor`."""
    if (packed := shards.packing_of(tensor)) is not None:
        return shards.cut(_quantized(name, whole[...].to(device), packed), tensor, shards.allocate(tensor, device))
    if not casts.narrows(dtype, tensor.dtype):
        return shards.cut(whole, tensor, shards.allocate(tensor, device))
    values = shards.cut(whole, tensor, shards.allocate(tensor, torch.device("cpu"), dtype))
    casts.check_range(name, values, tensor.dtype)
    return shards.allocate(tensor, device).copy_(values)


def _quantized(name: str, weight: Tensor, packed: Packed) -> Tensor:
    """Scales may depend on the whole weight, so each rank reads it whole."""
    if casts.narrows(weight.dtype, packed.dtype):
        casts.check_range(name, weight, packed.dtype)
    try:
        return packed.plain(packed.quantize(packed.from_stored(weight)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ShardingError(
            f"The library that quantized {name} cannot fill it from a plain tensor: {error}. Load the model, then "
            f"quantize it, then shard it."
        ) from error


def _read_whole(source: Stored) -> Tensor:
    with source.open() as reader:
        return reader[...]


def _read(plan: _Plan, ids: set[int], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that has one of these ids, with its shard."""
    for source, tensor in plan.copies:
        if id(tensor) in ids:
            yield tensor, _read_shard(source, tensor, device)
    for conversion, names in plan.conversions:
        if wanted := [(name, t) for name in names for t in plan.targets.get(name, ()) if id(t) in ids]:
            made = conversion.apply({name: _read_whole(plan.stored[name]) for name in conversion.inputs})
            for name, tensor in wanted:
                yield tensor, _cut(name, made[name], made[name].dtype, tensor, device)
            del made
