"""Writes a sharded model as a folder that opens without this package."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.sharding import registry
from yafsdp_compile.weights import adapters, atomic, digests, module_tree, pretrained, ranks, shards, weight_files
from yafsdp_compile.weights.pretrained import Conversion

# What rank 0 holds in host memory at a time, unless a single tensor is larger.
FILE_BYTES = 10**9


@torch.no_grad()
def export(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the model's weights to `folder` as safetensors, with its config if it has one.

    Call it on all ranks. Rank 0 writes, holding one file of up to 1 GB at a time. Of a PEFT model, only the
    adapters are written. Earlier weights in the folder are replaced once the new ones are complete, and
    other files stay. If writing fails, all ranks raise `ShardingError`.
    """
    folder = Path(folder).expanduser()
    is_compiled = _torch.stack.backend_of(model) is not None
    with module_tree.unwrapped(model) as model:
        # Sharding makes the ranks' parameters one model's, as compiling will at the first call.
        is_ours = is_compiled or any(map(registry.mark_of, model.modules()))
        with ranks.if_rank_is_lost(heading := atomic.unchanged(folder)):
            unsharded = () if is_ours else dict(model.named_parameters())
            digests.require_one_model("export", module_tree.distinct_tensors(model), unsharded)
        with ranks.together(heading):
            parts = _parts(model, folder)
        for part in parts:
            _write(part)


class _Part(NamedTuple):
    """What goes in one folder: a model, or one adapter."""

    folder: Path
    weights_name: str
    state: dict[str, Tensor]
    conversions: list[Conversion]
    save_config: Callable[[Path], None]


def _parts(model: nn.Module, folder: Path) -> list[_Part]:
    state = module_tree.saved_tensors(model)
    module_tree.require_values(state)
    if names := adapters.adapter_names(model):
        return [_adapter_part(model, state, name, folder) for name in names]
    if getattr(model, "hf_quantizer", None) is not None or any(map(shards.packing_of, state.values())):
        raise ShardingError("The model is quantised. Use torch.distributed.checkpoint.")
    if ranks.is_first() and (folder / adapters.CONFIG).exists():
        raise ShardingError(
            "It holds a PEFT adapter, which from_pretrained would apply to this model. Choose another folder."
        )
    weights = weight_files.DIFFUSION_WEIGHTS if pretrained.is_diffusion_model(model) else weight_files.WEIGHTS
    is_plain = not pretrained.is_pretrained(model) and weights == weight_files.WEIGHTS
    if ranks.is_first() and is_plain and (others := weight_files.other_weights(folder)):
        raise ShardingError(
            f"It holds {listing(others)}, which its library would open in place of the new weights. Choose another "
            f"folder, or call that library's save_pretrained inside `with yafsdp_compile.unsharded(model):`."
        )
    conversions = pretrained.to_checkpoint(model, state)
    return [_Part(folder, weights, state, conversions, partial(pretrained.save_config, model))]


def _adapter_part(model: nn.Module, state: dict[str, Tensor], adapter: str, folder: Path) -> _Part:
    own, save_config = adapters.adapter_state(model, state, adapter), partial(adapters.save_config, model, adapter)
    conversions = [pretrained.renaming(name, name) for name in own]
    return _Part(adapters.folder_of(adapter, folder), weight_files.ADAPTER_WEIGHTS, own, conversions, save_config)


def _write(part: _Part) -> None:
    # PEFT reads one file only.
    file_bytes = math.inf if part.weights_name == weight_files.ADAPTER_WEIGHTS else FILE_BYTES
    with atomic.staged(part.folder, weight_files.exported(part.weights_name)) as place:
        ranks.require_same("export", part.state)
        ranks.on_first(heading := atomic.unchanged(part.folder), part.save_config, place)
        writer = weight_files.Writer(place, part.folder, part.weights_name, file_bytes)
        for conversion in part.conversions:
            inputs = {name: shards.gather(part.state[name]) for name in conversion.inputs}
            with ranks.together(heading):
                if ranks.is_first():
                    writer.add(conversion.apply(inputs))
            del inputs
        ranks.on_first(heading, writer.close)
