"""Makes `module.weight` yield the full weight while the model runs, and the shard at other times."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from yafsdp_compile import _torch
from yafsdp_compile._torch.tensors import PARAMETERS
from yafsdp_compile.encodings.base import Encoding, decoded
from yafsdp_compile.encodings.four_bit_stacks import FourBitStack
from yafsdp_compile.encodings.packed import Packed
from yafsdp_compile.errors import ShardingError, no_storage_message
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.passes.expert_ops import all_experts
from yafsdp_compile.passes.markers import cast_weight, full_weight, gather_now
from yafsdp_compile.runtime.lazy_weights import LazyWeight, read_weight
from yafsdp_compile.runtime.runtime import runtime_of
from yafsdp_compile.sharding import expert_adapters, experts, registry
from yafsdp_compile.sharding.experts import Experts, OwnExperts
from yafsdp_compile.sharding.module_methods import overrides, with_layer
from yafsdp_compile.sharding.weight_attributes import share_attributes


@dataclass(frozen=True)
class TensorParallel:
    """How a weight is split once it is gathered. `shape` is that of this rank's part."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]


_DESCRIPTIONS = frozenset(
    [
        "device",
        "dim",
        "dtype",
        "element_size",
        "is_cpu",
        "is_cuda",
        "is_floating_point",
        "is_meta",
        "itemsize",
        "ndim",
        "numel",
        "requires_grad",
        "shape",
        "size",
    ]
)
_NO_GRADIENT = (
    "While the model runs, this weight is a copy of another dtype, shape or device than its gradient. Take the "
    "gradient from module.parameters(), or between calls."
)
Read = TensorParallel | Experts | Encoding | None


@gather_now.register
def _(shard: DTensor) -> Tensor:
    if _torch.tensors.is_fake(shard) or (record := registry.record_of(shard)) is None:
        return gather_now.dispatch(Tensor)(shard)
    if shard.is_meta:
        raise ShardingError(no_storage_message(record.name))
    return read_weight(record)


@torch.compiler.disable
def like_parameter(weight: Tensor, parameter: Tensor) -> Tensor:
    """Gives a full weight its parameter's attributes. A gradient that does not fit can only be told from `None`."""
    if type(weight) not in (Tensor, DTensor, LazyWeight):
        return weight
    share_attributes(weight, parameter)
    if parameter.is_leaf and (gradient := parameter.grad) is not None:
        fits = (gradient.shape, gradient.dtype, gradient.device) == (weight.shape, weight.dtype, weight.device)
        weight.grad = gradient if fits else _Description(weight.shape, weight.dtype, weight.device, _NO_GRADIENT)
    return weight


class _Description(Tensor):
    """A shape, a dtype and a device. Any use of its values raises the `message`."""

    __torch_function__ = _torch.tensors.no_torch_function
    message: str

    def __new__(cls, shape: Any, dtype: torch.dtype, device: torch.device, message: str) -> _Description:
        new = _torch.tensors.without_storage(cls, shape, dtype, device)
        new.message = message
        return new

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise ShardingError(next(one for one in _torch.tensors.tree_leaves(args) if type(one) is cls).message)


def _describe(record: Record, module: nn.Module, read: Read) -> Tensor:
    """What is known of a full weight without a gather."""
    is_divided = isinstance(read, (TensorParallel, Experts)) and not isinstance(module, OwnExperts)
    shape, dtype = record.live.shape if is_divided else record.shape, record.layout.dtype
    if isinstance(record.encoding, Packed):
        shape, dtype = record.encoding.shape, record.encoding.dtype
        shape = (record.shape[0], *shape[1:]) if isinstance(module, OwnExperts) else shape
    message = "A weight was read for its shape, dtype or device, and then kept. Read it again."
    return _Description(shape, dtype, record.groups.device, message).requires_grad_(record.live.requires_grad)


def install_reads(
    module: nn.Module,
    dtype: torch.dtype | None,
    reads: Mapping[str, Read],
    dry: bool = False,
    device: torch.device | None = None,
    splits: bool = False,
) -> None:
    """Gives `module` a subclass with a property for each parameter in `reads`.

    With `dry`, Dynamo traces plain parameters as if they were shards, which needs no process group. Offloaded
    shards need the `device` that is computed on. If the model `splits` its tokens, a layer of experts is readied.
    """
    base = vars(type(module)).get("_yafsdp_base", type(module))
    reads = {**vars(type(module)).get("_yafsdp_reads", {}), **reads}
    # Dynamo guards on a DTensor's local shape alone, which weights of 7 and 8 rows share on some ranks.
    shapes = tuple(getattr(_torch.tensors.own_parameters(module).get(name), "shape", None) for name in reads)
    module.__class__ = _subclass(
        base, dtype, tuple(reads.items()), dry, device, shapes, splits and experts.takes_any_rows(module, reads)
    )
    experts.add_share(module)
    expert_adapters.install()


def trace_for_any_rows(layer: nn.Module) -> None:
    """Readies a layer of experts after it was sharded."""
    if (mark := registry.mark_of(layer)) is not None and "_yafsdp_reads" in vars(type(layer)):
        given = mark.sharding
        device = given.device_if_offloaded
        install_reads(layer, given.precision.param_dtype, {}, device=device, splits=True)


def split_of(module: nn.Module, name: str) -> TensorParallel | None:
    return read if isinstance(read := registry.read_of(module, name), TensorParallel) else None


@functools.cache  # Equal modules get the same class, so that Dynamo gives them the same graph.
def _subclass(
    base: Any,
    dtype: torch.dtype | None,
    reads: tuple[tuple[str, Read], ...],
    dry: bool,
    device: torch.device | None,
    shapes: tuple[object, ...],
    takes_any_rows: bool,
) -> Any:
    namespace: dict[str, Any] = {name: _parameter_property(name, dtype, read, dry, device) for name, read in reads}
    for name, read in reads:
        if isinstance(read, (Experts, Encoding)):
            namespace |= read.methods(base) if isinstance(read, Encoding) else experts.methods(base, name, read, dry)
    if takes_any_rows:
        namespace["forward"] = experts.on_any_rows(namespace.get("forward", base.forward))
    identity = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    extras = {"_yafsdp_base": base, "_yafsdp_reads": dict(reads), **overrides(base)}
    return type(base)(base.__name__, with_layer(base), {**namespace, **identity, **extras})


def _parameter_property(
    name: str, dtype: torch.dtype | None, read: Read, dry: bool, device: torch.device | None
) -> property:
    mesh, placements = (read.mesh, read.placements) if isinstance(read, TensorParallel) else (None, None)
    shape = read.shape if isinstance(read, (TensorParallel, Experts)) else None
    whole, is_usual = experts.encoding_of(read), read is None
    packed = whole if isinstance(whole, FourBitStack) else None
    encoding = whole and (packed.of_experts(shape[0]) if packed and shape else whole).number
    stack = (read.ranks, read.group) if isinstance(read, Experts) else None

    def get(module: nn.Module) -> Any:
        # Dynamo traces this for every read, so the usual one is short.
        if is_usual and is_dynamo_compiling() and isinstance(shard := getattr(module, PARAMETERS).get(name), DTensor):
            return full_weight(shard, dtype, None, device)
        if name not in _torch.tensors.own_parameters(module):
            # Pruning and reparametrization put something else under a parameter's name.
            return module.__dict__[name] if name in module.__dict__ else module.__getattr__(name)
        parameter = _torch.tensors.own_parameters(module)[name]
        if parameter is None:
            return None
        # Inside `unsharded`, a weight that tensor parallelism splits is on that one mesh dimension.
        is_shard = isinstance(parameter, DTensor) and (mesh is None or parameter.device_mesh.ndim > 1)
        if packed is not None and not dry and not is_shard:
            return packed.dequantize(packed.plain(parameter))
        if not is_dynamo_compiling():
            weight = _read_eagerly(module, name, is_shard, dtype, shape)
        elif dry or is_shard:
            weight = full_weight(parameter, dtype, shape, device)
            weight = weight if encoding is None else decoded(weight, encoding)
        else:
            weight = _cast(parameter, dtype)
        if stack is not None and (dry or is_shard) and weight is not parameter and not isinstance(weight, _Description):
            if isinstance(module, OwnExperts):
                return weight
            return all_experts(weight, *stack) if is_dynamo_compiling() else _join_eagerly(weight, parameter, *stack)
        if mesh is None or weight is parameter or isinstance(weight, (DTensor, _Description)):
            return weight
        weight = DTensor.from_local(weight, mesh, placements, shape=parameter.shape, stride=parameter.stride())
        return weight if is_dynamo_compiling() else like_parameter(weight, parameter)

    def put(module: nn.Module, value: Any) -> None:
        vars(module)[name] = value

    def delete(module: nn.Module) -> None:
        del vars(module)[name]

    # Dynamo still inlines it. It must not compile it by itself when a frame that it skipped reads a weight.
    _torch.dynamo.skip_code(get.__code__)
    return property(get, put, delete)


@torch.compiler.disable
def _join_eagerly(share: Tensor, parameter: Tensor, ranks: int, group: int) -> Tensor:
    weight = all_experts(share, ranks, group)
    if (record := registry.record_of(parameter)) is not None:
        runtime_of(record).changes.watch(record.name, weight)
    return like_parameter(weight, parameter)


def _cast(parameter: Tensor, dtype: torch.dtype | None) -> Tensor:
    converts = dtype is not None and parameter.is_floating_point() and parameter.dtype != dtype
    return cast_weight(parameter, dtype) if converts else parameter


@torch.compiler.disable
def _read_eagerly(
    module: nn.Module, name: str, is_shard: bool, dtype: torch.dtype | None, shape: tuple[int, ...] | None
) -> Tensor:
    parameter, mark = _torch.tensors.own_parameters(module)[name], registry.mark_of(module)
    assert parameter is not None
    # Dynamo looks at real attributes while it traces, and no collective may run then.
    if _torch.dynamo.dynamo_is_running() or not _torch.stack.model_is_running():
        return parameter
    if (record := registry.record_of(parameter)) and _torch.stack.attribute_taken_next("get") in _DESCRIPTIONS:
        return _describe(record, module, registry.read_of(module, name))
    runtime = mark.sharding.runtime if mark else None
    if runtime is not None and _torch.stack.watches_backward():
        runtime.finish_gradients()
        if _torch.autograd.runs_parameter_hook():
            return parameter
    weight = full_weight(parameter, dtype, shape) if is_shard else _cast(parameter, dtype)
    if mark and runtime and not is_shard and weight is not parameter and type(weight) is Tensor:
        runtime.changes.watch(mark.name(name), weight)
    return weight if weight is parameter else like_parameter(weight, parameter)
