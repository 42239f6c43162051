"""Fills a sharded model from safetensors files."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yafsdp_compile.encodings.packed import Packed
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.weights import adapters, casts, digests, module_tree, pretrained, ranks, shards, weight_files
from yafsdp_compile.weights.initializing import initial_shards
from yafsdp_compile.weights.pretrained import Conversion
from yafsdp_compile.weights.weight_files import Stored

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
        sources = {tensor: source for own, _ in plans for tensor, source in own.items()}
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        rest = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor not in sources and (tensor.is_meta or (compute_unsaved and id(tensor) not in saved))
        }
        ranks.require_same("load", rest)
        remedy = "They are not in the checkpoint either. Set them in their module's reset_parameters()."
        ready = initial_shards(model, list(rest.values()), _UNCHANGED, remedy)
    # Whatever may be refused is read before anything changes. Keeping a shard until then costs a meta tensor
    # nothing, but would double one that has values, so that one is read again.
    early = [source for tensor, source in sources.items() if tensor.is_meta or source.may_be_refused]
    late = [source for tensor, source in sources.items() if not tensor.is_meta]
    with ranks.together(_UNCHANGED):
        ready += (pair for pair in _read(early, device) if pair[0].is_meta)
    with ranks.together("Loading failed part of the way, so the model is incomplete. Load it again."):
        for tensor, shard in itertools.chain(ready, _read(late, device)):
            shards.install(tensor, shard)
    return " ".join(leftovers for _, leftovers in plans if leftovers)


def _find(folder: Path) -> tuple[Path, dict[str, Stored]]:
    """The checkpoint's file or index and its tensors, once all ranks are known to have the same."""
    with ranks.together(_UNCHANGED):
        path = weight_files.locate(folder.expanduser())
        stored = weight_files.contents(path)
    digests.require_same(_UNCHANGED, path, stored)
    return path, stored


class _Source(NamedTuple):
    """A `tensor` of the model gets what the `conversion` makes under this `name` from what is `stored`."""

    tensor: Tensor
    name: str
    conversion: Conversion
    stored: dict[str, Stored]
    # Its dtype has a smaller range than the checkpoint's, or it is quantized.
    may_be_refused: bool


def _plan(
    model: nn.Module, path: Path, stored: dict[str, Stored], strict: bool, device: torch.device, adapter: str | None
) -> tuple[dict[Tensor, _Source], str]:
    """Decides where each tensor comes from, and raises for anything that does not fit. Also gives the leftovers."""
    base, targets = _targets(model, path, adapter)
    offered, extra, misfits = list[_Source](), [], []
    for conversion in pretrained.from_checkpoint(base, stored, targets):
        inputs = pretrained.hollow_copies({name: stored[name] for name in conversion.inputs})
        for name, value in conversion.apply(inputs).items():
            if name not in targets and not pretrained.may_be_extra(base, name):
                extra.append(name)
            for tensor in targets.get(name, ()):
                if (misfit := _misfit(value, tensor)) is not None:
                    misfits.append(f"{name} ({misfit})")
                else:
                    may_be_refused = shards.packing_of(tensor) is not None or casts.narrows(value.dtype, tensor.dtype)
                    offered.append(_Source(tensor, name, conversion, stored, may_be_refused))
    if misfits:
        raise ShardingError(
            f"{path} does not fit the model: {listing(misfits)}. Build the model from the "
            "checkpoint's own config, and use a checkpoint that is not quantised."
        )

    sources = {source.tensor: source for source in offered}
    missing = [name for name, tensors in targets.items() if any(one not in sources for one in tensors)]
    missing = [name for name in missing if not pretrained.may_be_missing(base, name)]
    leftovers = " ".join(
        f"Only the {side} has {listing(names)}." for side, names in (("model", missing), ("checkpoint", extra)) if names
    )
    if not sources:
        raise ShardingError(f"{path} has none of the model's names. {leftovers}")
    if leftovers and strict:
        raise ShardingError(
            f"The names in {path} are not the model's. {leftovers} "
            "If that is intended, as with a new head, pass strict=False."
        )
    for source in offered:
        if source is not sources[source.tensor]:
            _check_tie(source, sources[source.tensor], device)
    return sources, leftovers


def _targets(model: nn.Module, path: Path, adapter_name: str | None) -> tuple[nn.Module, dict[str, list[Tensor]]]:
    """The model whose checkpoint `path` is, and its tensors by name."""
    state = module_tree.saved_tensors(model)
    if path.name != weight_files.ADAPTER_WEIGHTS:
        return adapters.base_state(model, state)
    if not adapters.adapter_names(model):
        raise ShardingError(f"{path} is a PEFT adapter. Call get_peft_model on the model before sharding it.")
    adapter = adapters.adapter_state(model, state, adapter_name or adapters.active_adapter(model))
    own = {id(tensor) for tensor in adapter.values()}
    if any(parameter.is_meta and id(parameter) not in own for parameter in model.parameters()):
        raise ShardingError(f"{path} is only an adapter. Load the base model's folder first.")
    # An adapter's names are stored as they are, so none of the base model's rules apply.
    return nn.Module(), {name: [tensor] for name, tensor in adapter.items()}


def _misfit(source: Tensor, tensor: Tensor) -> str | None:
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


def _check_tie(one: _Source, other: _Source, device: torch.device) -> None:
    (_, first), (_, second) = _read([one, other], device)
    if not bool(((first == second) | (first.isnan() & second.isnan())).all()):
        raise ShardingError(
            f"{one.conversion.inputs[0]} and {other.conversion.inputs[0]} are one tensor in the model but differ in "
            "the checkpoint. Build the model without the tie (in transformers, tie_word_embeddings=False)."
        )


def _read(sources: Iterable[_Source], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each one's tensor, with its shard."""
    for (conversion, stored), group in itertools.groupby(sources, lambda one: (one.conversion, one.stored)):
        made = conversion.apply({name: stored[name] for name in conversion.inputs})
        for source in group:
            yield source.tensor, _cut(source.name, made[source.name], source.tensor, device)
        del made


def _cut(name: str, whole: Stored | Tensor, tensor: Tensor, device: torch.device) -> Tensor:
    """This rank's shard of `whole`, in the dtype of `tensor`."""
    if (packed := shards.packing_of(tensor)) is not None:
        return shards.cut(_quantized(name, whole[...].to(device), packed), tensor, shards.allocate(tensor, device))
    if not casts.narrows(whole.dtype, tensor.dtype):
        return shards.cut(whole, tensor, shards.allocate(tensor, device))
    values = shards.cut(whole, tensor, shards.allocate(tensor, torch.device("cpu"), whole.dtype))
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
