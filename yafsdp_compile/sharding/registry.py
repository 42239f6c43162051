"""Knows which modules are sharded, and finds the record of a parameter.

Parameters get replaced (`load_state_dict(assign=True)`) and models get copied, so the truth is kept on the
modules, and the records are rebuilt from it whenever an unknown parameter turns up.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.runtime.records import Precision, Record
from yafsdp_compile.runtime.runtime import Runtime

_MARK = "_yafsdp_mark"


@dataclass(frozen=True)
class Sharding:
    """The settings of a call to `shard`. A single process has no runtime."""

    runtime: Runtime | None
    precision: Precision

    def __deepcopy__(self, memo: object) -> Sharding:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A sharded model cannot be pickled. Save its state_dict, or use yafsdp_compile.export.")


@dataclass(frozen=True)
class Mark:
    """Sits on every module of a sharded model. `whole` names the own parameters that are not sharded."""

    sharding: Sharding
    path: str
    model: int
    model_numel: int
    whole: frozenset[str] = frozenset()

    def name(self, attribute: str) -> str:
        return f"{self.path}.{attribute}" if self.path else attribute


_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_records: dict[int, Record] = {}
# Records that `unsharded` has taken out of their modules for a while.
set_aside: set[Record] = set()


def mark_of(module: nn.Module) -> Mark | None:
    return vars(module).get(_MARK)


def set_mark(module: nn.Module, mark: Mark) -> None:
    vars(module)[_MARK] = mark
    if _modules.get(id(module)) is not module:
        _modules[id(module)] = module
        weakref.finalize(module, _release, _torch.tensors.own_parameters(module)).atexit = False


def mark_copy(module: nn.Module) -> None:
    """Registers the result of `copy.deepcopy`, which ranks must be able to tell from its original."""
    if (mark := mark_of(module)) is not None:
        set_mark(module, replace(mark, model=-1 - abs(mark.model)))


def marked_modules() -> list[nn.Module]:
    return list(_modules.values())


def own_shards(module: nn.Module) -> Iterator[tuple[str, DTensor]]:
    if (mark := mark_of(module)) is not None and mark.sharding.runtime is not None:
        for attribute, parameter in _torch.tensors.own_parameters(module).items():
            if isinstance(parameter, DTensor) and attribute not in mark.whole:
                yield attribute, parameter


def is_left_whole(parameter: Tensor) -> bool:
    """Whether a plain parameter is so on purpose: ignored, inside `unsharded`, or in a single process."""
    return any(
        mark.sharding.runtime is None or attribute in mark.whole
        for module in marked_modules()
        if (mark := mark_of(module)) is not None
        for attribute, own in _torch.tensors.own_parameters(module).items()
        if own is parameter
    )


def is_known(parameter: Tensor) -> bool:
    """Whether `parameter` is a shard that has a record already, as any that was ever gathered does."""
    return id(parameter) in _records


def record_of(parameter: Tensor) -> Record | None:
    if id(parameter) not in _records and isinstance(parameter, DTensor):
        _rebuild()
    return _records.get(id(parameter))


def records_of(parameters: Sequence[Tensor]) -> tuple[Record | None, ...]:
    found = tuple(map(_records.get, map(id, parameters)))
    return tuple(map(record_of, parameters)) if None in found else found


def _rebuild() -> None:
    found = {id(record.parameter): record for record in set_aside}
    for module in marked_modules():
        mark = mark_of(module)
        for attribute, parameter in own_shards(module):
            assert mark is not None and mark.sharding.runtime is not None
            if id(parameter) not in found:
                runtime = mark.sharding.runtime
                shape = full_weight_shape(parameter, runtime.groups.mesh.ndim)
                facts = mark.sharding.precision, runtime, mark.model_numel, parameter.dtype
                new = Record(parameter, mark.name(attribute), mark.model, shape, *facts)
                found[id(parameter)] = _records.get(id(parameter), new)
    for key in _records.keys() - found.keys():
        _records.pop(key).parameter = None
    _records.update(found)


def _release(parameters: dict[str, Any]) -> None:
    gone = [parameter for parameter in parameters.values() if id(parameter) in _records]
    if gone:
        owners = (_torch.tensors.own_parameters(module) for module in marked_modules())
        tied = {id(parameter) for owner in owners for parameter in owner.values()}
        for key in {id(parameter) for parameter in gone} - tied:
            record = _records.pop(key)
            record.parameter = record.kept = None


def full_weight_shape(parameter: DTensor, data_parallel_dims: int) -> tuple[int, ...]:
    """The parameter's shape, or under tensor parallelism that of this rank's part."""
    local = _torch.distributed.local_tensor(parameter).shape
    if not local:
        return ()
    rows = parameter.shape[0]
    for dim in range(data_parallel_dims, parameter.device_mesh.ndim):
        if parameter.placements[dim].is_shard(0):
            rows //= parameter.device_mesh.size(dim)
    return (rows, *local[1:])
