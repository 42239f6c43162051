"""Shards an average of the weights that was made before the model was sharded, once it has shown that it is one.

Until its first update, nothing tells it from a teacher or a reference model, which a rank may want to use alone.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from yafsdp_compile import _torch
from yafsdp_compile.sharding import optimizer_hooks, registry
from yafsdp_compile.sharding.old_parameters import live_objects
from yafsdp_compile.sharding.shard import shard_like
from yafsdp_compile.sharding.whole_copies import Update, updates

# The search for a copy's owner is slow, and is made once for each kind of update.
_seen: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def shard_averages() -> None:
    """All ranks have made the same updates, because each gathers a shard."""
    if not updates:
        return
    new = {storage: update for storage, update in updates.items() if _seen.get(storage, -1) < update.is_average}
    updates.clear()
    if not new:
        return
    _seen.update({storage: update.is_average for storage, update in new.items()})
    modules = live_objects(nn.Module)
    # Its first update is a copy, and a function for the later ones may leave no trace.
    for averaged in (one for one in modules if isinstance(one, AveragedModel)):
        own = (one.untyped_storage() for one in averaged.parameters() if _update_of(one, new))
        new |= {storage: new[storage]._replace(is_average=True) for storage in own}
    for average in live_objects(library.EMAModel) if (library := sys.modules.get("diffusers.training_utils")) else ():
        average.shadow_params = [_cut(one, _update_of(one, new)) for one in average.shadow_params]
    roots = [one for one in registry.marked_modules() if (mark := registry.mark_of(one)) and not mark.path]
    kinds = {vars(type(root)).get("_yafsdp_base", type(root)) for root in roots}
    copies = [one for one in modules if type(one) in kinds and _is_average(one, new)]
    for copy in copies:
        original = next((root for root in roots if _shapes(root) == _shapes(copy)), None)
        if original is not None and registry.mark_of(copy) is None:
            shard_like(copy, original)


def _update_of(tensor: Tensor, new: Mapping[Any, Update]) -> Update | None:
    return new.get(tensor.untyped_storage()) if type(tensor) in (Tensor, nn.Parameter) else None


def _cut(tensor: Tensor, update: Update | None) -> Tensor:
    if update is None:
        return tensor
    local = _torch.distributed.cut_like(tensor, update.like).clone(memory_format=torch.contiguous_format)
    return _torch.distributed.wrap_as(local, update.like, update.like.placements)


def _is_average(module: nn.Module, new: Mapping[Any, Update]) -> bool:
    """One that is updated through tensors that were taken from it earlier must keep its memory."""
    found = [_update_of(one, new) for one in module.parameters()]
    return any(one and one.is_average for one in found) and not any(
        map(_torch.tensors.has_aliases, module.parameters())
    )


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {_torch.stack.plain_name(name): one.shape for name, one in module.named_parameters()}


optimizer_hooks.before_step.append(shard_averages)
