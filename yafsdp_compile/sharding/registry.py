"""Knows which modules are sharded, and finds the record of a parameter.

Parameters get replaced (`load_state_dict(assign=True)`, `functional_call`) and models get copied, so the truth is
kept on the modules, and records are made from it whenever an unknown parameter turns up.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from yafsdp_compile import _torch
from yafsdp_compile.agreement.replication import is_replicated
from yafsdp_compile.encodings.base import Encoding
from yafsdp_compile.errors import ShardingError, mean_gradient
from yafsdp_compile.parameters.records import Precision, Record
from yafsdp_compile.runtime.experts import expert_groups
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.sharding import host_meshes
from yafsdp_compile.sharding.experts import Experts, encoding_of
from yafsdp_compile.sharding.placements import Placer

_MARK = "_yafsdp_mark"


@dataclass(frozen=True)
class Sharding:
    """The settings of a call to `shard`. A single process has no runtime."""

    runtime: Runtime | None
    precision: Precision
    offload: bool = False
    placement: Placer | None = field(default=None, compare=False)

    @property
    def context_ranks(self) -> int:
        return self.runtime.groups.topology.context_ranks if self.runtime else 1

    @property
    def device_if_offloaded(self) -> torch.device | None:
        return self.runtime.groups.device if self.offload and self.runtime else None

    def __deepcopy__(self, memo: object) -> Sharding:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A sharded model cannot be pickled. Save its state_dict, or use yafsdp_compile.export.")


@dataclass(frozen=True)
class Mark:
    """Sits on every module of a sharded model. `whole` names the own parameters that are not sharded.

    Those of them that are `replicated` have their gradients averaged. A backbone with a `tiled_loss` is followed,
    outside the compiled code, by a head that computes its logits tile by tile. Inside `unsharded`, a module that
    had shards `is_gathered`. `block` is the path of the repeated block that the module lies in.
    """

    sharding: Sharding
    path: str
    model: int
    model_numel: int
    block: str | None = None
    whole: frozenset[str] = frozenset()
    replicated: frozenset[str] = frozenset()
    tiled_loss: bool = False
    is_gathered: bool = False

    def name(self, attribute: str) -> str:
        return f"{self.path}.{attribute}" if self.path else attribute


_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_records: dict[int, Record] = {}
# For a module from which a forward has deleted shards: its parameters before that, and the names that are missing.
set_aside: weakref.WeakKeyDictionary[nn.Module, tuple[dict[str, Any], set[str]]] = weakref.WeakKeyDictionary()
# For a shard on the meta device, how often its parameter had been written to.
constructors_writes = WeakTensorKeyDictionary()


def mark_of(module: nn.Module) -> Mark | None:
    return vars(module).get(_MARK)


def set_mark(module: nn.Module, mark: Mark) -> None:
    vars(module)[_MARK] = mark
    _modules[id(module)] = module


def marked_modules() -> list[nn.Module]:
    return list(_modules.values())


def marks_on(runtime: Runtime | None) -> dict[nn.Module, Mark]:
    return {one: mark for one in marked_modules() if (mark := mark_of(one)) and mark.sharding.runtime is runtime}


def read_of(module: nn.Module, attribute: str) -> Any:
    """What happens to a parameter between its gather and its use, if anything does. See `install_reads`."""
    return getattr(type(module), "_yafsdp_reads", {}).get(attribute)


def own_shards(module: nn.Module) -> Iterator[tuple[str, DTensor]]:
    if (mark := mark_of(module)) is not None and mark.sharding.runtime is not None:
        for attribute, parameter in _torch.tensors.own_parameters(module).items():
            if isinstance(parameter, DTensor) and attribute not in mark.whole:
                yield attribute, parameter


def is_left_whole(parameter: Tensor) -> bool:
    """Whether a plain parameter is so on purpose: ignored, replicated, inside `unsharded`, or in a single process."""
    return any(
        mark.sharding.runtime is None
        or (is_replicated(parameter) if attribute in mark.replicated else attribute in mark.whole)
        for module in marked_modules()
        if (mark := mark_of(module)) is not None
        for attribute, own in _torch.tensors.own_parameters(module).items()
        if own is parameter
    )


def is_known(parameter: Tensor) -> bool:
    """Whether `parameter` is a shard that has a record already, as any that was ever gathered does."""
    return id(parameter) in _records


def record_of(parameter: Tensor) -> Record | None:
    record = _records.get(id(parameter))
    if isinstance(parameter, DTensor) and (record is None or record.dtype != parameter.dtype):
        _add_records()
    return _records.get(id(parameter))


def records_of(parameters: Sequence[Tensor]) -> tuple[Record | None, ...]:
    """It is quick, and may give records from before a change of dtype."""
    found = tuple(map(_records.get, map(id, parameters)))
    return tuple(map(record_of, parameters)) if None in found else found


def find(runtime: Runtime, names: Sequence[tuple[int, str]]) -> tuple[Record, ...] | None:
    """The records of what the modules now hold under these model numbers and names, if each names just one."""
    held: dict[tuple[int, str], dict[int, Tensor]] = {name: {} for name in names}
    for module, mark in marks_on(runtime).items():
        for attribute, shard in own_shards(module):
            held.get((mark.model, mark.name(attribute)), {})[id(shard)] = shard
    shards = [shard for name in names for shard in held[name].values() if len(held[name]) == 1]
    records = tuple(record for shard in shards if isinstance(shard, nn.Parameter) and (record := record_of(shard)))
    return records if len(records) == len(names) else None


def find_encoded(runtime: Runtime, model: int) -> dict[Record, nn.Module]:
    found = {}
    for module in (module for module, mark in marks_on(runtime).items() if mark.model == model):
        records = (record_of(shard) for name, shard in own_shards(module) if read_of(module, name) is not None)
        found.update({one: module for one in records if one and one.encoding and one.encoding.sent_bytes})
    return dict(sorted(found.items(), key=lambda item: item[0].name))


def _add_records() -> None:
    for module in marked_modules():
        for attribute, parameter in own_shards(module):
            if (old := _records.get(id(parameter))) is not None and old.dtype != parameter.dtype:
                _drop_record(_records, id(parameter))
            if id(parameter) not in _records:
                _add_record(parameter, vars(module)[_MARK], attribute, read_of(module, attribute))


def _add_record(parameter: DTensor, mark: Mark, attribute: str, read: object) -> None:
    runtime, key = mark.sharding.runtime, id(parameter)
    assert runtime is not None
    name, dims = mark.name(attribute), runtime.groups.mesh.ndim
    if getattr(parameter, "_mean_for", None) is not None:
        raise mean_gradient(f"The place of {name}")
    encoding = encoding_of(read)
    cut = _find_cut(name, parameter, dims, encoding)
    if mark.sharding.offload != (host_meshes.original_of(parameter) is not None):
        raise ShardingError(
            f"The tensor in the place of {name} was sharded with offload={not mark.sharding.offload}, unlike its "
            f"module. Copy its values into the parameter, as load_state_dict does without assign=True."
        )
    reference = weakref.ref(parameter, partial(_drop_record, _records, key))
    groups = expert_groups[read.group].groups if isinstance(read, Experts) else runtime.groups
    facts = mark.sharding.precision, runtime.groups, mark.model_numel, parameter.dtype, groups, mark.sharding.offload
    shape = _full_weight_shape(parameter, dims, cut)
    _records[key] = Record(reference, name, mark.model, shape, *facts, cut, encoding, mark.block)


def _drop_record(records: dict[int, Record], key: int, _: object = None) -> None:
    """It uses no global, because parameters may outlive this module at exit."""
    if (record := records.pop(key, None)) is not None:
        record.reference, record.kept = lambda: None, {}


def _find_cut(name: str, tensor: DTensor, dims: int, encoding: Encoding | None) -> int:
    *outer, inner = tensor.placements[:dims]
    cut = getattr(inner, "dim", None) if tensor.ndim else 0 if inner.is_replicate() else None
    if cut is None or not all(one.is_replicate() for one in outer) or (cut and encoding):
        raise ShardingError(
            f"The tensor in the place of {name} has the placements {tensor.placements}, and is no shard of it. "
            f"Use tensor.redistribute(placements=parameter.placements)."
        )
    if encoding is not None and tensor.shape != encoding.plain_shape:
        raise ShardingError(f"{name} is quantized. Replace it inside `with yafsdp_compile.unsharded(model):`.")
    return cut


def _full_weight_shape(parameter: DTensor, data_parallel_dims: int, cut: int) -> tuple[int, ...]:
    """The parameter's shape, or under tensor or expert parallelism that of this rank's part."""
    sizes = list(_torch.distributed.local_tensor(parameter).shape)
    if sizes:
        inner = zip(parameter.placements[data_parallel_dims:], parameter.device_mesh.shape[data_parallel_dims:])
        sizes[cut] = parameter.shape[cut] // math.prod(ranks for one, ranks in inner if one.is_shard(cut))
    return tuple(sizes)
