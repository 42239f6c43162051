"""Takes back into shards whatever the user has made of the whole parameters that `unsharded` gave out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.encodings.choosing import is_plain
from yafsdp_compile.parameters.changes import Writes, as_integers
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.old_parameters import repoint_optimizers
from yafsdp_compile.sharding.parameter_access import install_reads
from yafsdp_compile.sharding.shard import shard_anew

Shards = dict[nn.Module, dict[str, DTensor]]


def successors(
    model: nn.Module, modules: Shards, paths: dict[str, Any], wholes: dict[int, nn.Parameter]
) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a shard, and a plain parameter that now stands for it: the whole one, or else what took its place."""
    now = dict(model.named_parameters(remove_duplicate=False))
    present = {id(value) for module in (*modules, *model.modules()) for value in module.parameters(recurse=False)}
    pairs = [(shard, whole) for shard in paths.values() if id(whole := wholes[id(shard)]) in present]
    for module, shards in modules.items():
        pairs += [(shard, _torch.tensors.own_parameters(module).get(name)) for name, shard in shards.items()]  # type: ignore[misc]
    pairs += [(shard, now.get(name)) for name, shard in paths.items()]  # type: ignore[misc]
    first: dict[int, tuple[Tensor, Tensor]] = {}
    for shard, new in pairs:
        if new is not None and not registry.is_known(new):
            first.setdefault(id(new), (shard, new))
    return list(first.values())


def take_back(
    model: nn.Module, modules: Shards, marks: dict[nn.Module, registry.Mark], pairs: list[tuple[Tensor, Tensor]]
) -> None:
    kept: dict[int, Tensor] = {}
    others: dict[int, Tensor] = {}
    taken: set[int] = set()
    for shard, new in pairs:
        if id(shard) not in taken and (value := _in_form_of(shard, new)) is not None:
            _keep_changes(shard, value, new.requires_grad)
            kept[id(new)] = shard
        else:
            others[id(new)] = shard
        taken.add(id(shard))
    for module in (*modules, *model.modules()):
        own = _torch.tensors.own_parameters(module)
        if back := {name: kept[id(value)] for name, value in own.items() if id(value) in kept}:
            own.update(back)
            if added := back.keys() - modules.get(module, {}).keys():
                record = _record(back[min(added)])
                device = record.mesh_groups.device if record.offload else None
                reads = {name: _record(back[name]).encoding for name in sorted(added)}
                install_reads(module, record.precision.param_dtype, reads, device=device)
    fresh: dict[str, Tensor] = {name: value for name, value in model.named_parameters() if id(value) in others}
    unmarked = (module for module in model.modules() if registry.mark_of(module) is None)
    has_moved = any(isinstance(one, DTensor) for module in unmarked for one in module.parameters(recurse=False))
    if marks and (fresh or has_moved):
        olds = {name: others[id(value)] for name, value in fresh.items()}
        shard_anew(model, next(iter(marks.values())).sharding, fresh)
        news, alive = dict(model.named_parameters()), {id(shard) for shard in kept.values()}
        repoint_optimizers({id(old): news[name] for name, old in olds.items() if id(old) not in alive}, None)


def keep_values(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """What a rank can take back without the others."""
    for shard, new in reversed(pairs):
        if (value := _in_form_of(shard, new)) is not None:
            _keep_changes(shard, value, new.requires_grad)


def _record(shard: Tensor) -> Record:
    record = registry.record_of(shard)
    assert record is not None
    return record


def _in_form_of(shard: Tensor, whole: Tensor) -> Tensor | None:
    """The plain tensor that `shard` would be cut from, if `whole` is a parameter of the same kind."""
    if (encoding := _record(shard).encoding) is not None:
        return encoding.plain(whole) if encoding.fits(whole) else None
    return whole if is_plain(whole) and (whole.shape, whole.dtype) == (shard.shape, shard.dtype) else None


def _keep_changes(shard: Any, whole: Tensor, trains: bool) -> None:
    record = _record(shard)
    if isinstance(whole, DTensor):
        rows = record.layout.own_part(_torch.distributed.local_tensor(whole), record.groups.rank).to(record.shard)
    else:
        rows = _torch.distributed.cut_like(whole.detach(), shard).to(record.shard)
    if not torch.equal(*as_integers(rows, record.shard)):
        record.shard.copy_(rows)
    shard.requires_grad_(trains)
    Writes.count += 1
