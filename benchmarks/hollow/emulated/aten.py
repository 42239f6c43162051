"""Runs the CPU's kernel in place of each of ATen's CUDA kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from benchmarks.hollow.emulated import take_turn
from benchmarks.hollow.emulated.cuda_only import KERNELS
from yafsdp_compile._torch.dynamo import never_traced

_OVERRIDES = torch.library.Library("aten", "IMPL")
# These launch nothing, or only copy bytes.
_NATIVE = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned"}
_NATIVE |= {"_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice", "_cudnn_init_dropout_state"}


def operators() -> Iterator[Any]:
    """Those that have a CUDA kernel which computes."""
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        is_ours = name.startswith("aten::") and packet not in _NATIVE
        if is_ours and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not operator.is_view:
                yield operator


def install() -> None:
    kernels = {operator: operator for operator in operators()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator, compute in (kernels | KERNELS).items():
            _OVERRIDES.impl(operator, on_the_cpu(operator, compute), "CUDA")


def on_the_cpu(operator: Any, compute: Callable[..., Any], wait: Callable[[], None] = take_turn) -> Callable[..., Any]:
    schema = operator._schema
    if torch.Tag.nondeterministic_seeded in operator.tags and compute is operator:
        compute = _seeded(compute)
    # The dispatcher hands Python a wrapped number as a number, which few operators take back.
    wraps = not torch._C._should_allow_numbers_as_tensors(schema.name.removeprefix("aten::"))
    wanted = [wraps and isinstance(one.type, torch.TensorType) for one in schema.arguments]
    returns_operand = bool(schema.returns and schema.returns[0].alias_info)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        wait()
        args = tuple(
            torch.tensor(x, device="cpu") if wrap and isinstance(x, int | float) else x for x, wrap in zip(args, wanted)
        )
        given, spec = tree_flatten((args, kwargs))
        aliases = [_on_host(x) for x in given]
        args, kwargs = spec.unflatten(aliases)
        with torch._C._DisableAutocast():
            results = compute(*args, **kwargs)
        operands = {id(alias): x for alias, x in zip(aliases, given) if isinstance(x, Tensor)}
        for alias, x in zip(aliases, given):
            # An empty `out` has been resized.
            if isinstance(x, Tensor) and x.is_cuda and not x.numel() and alias.shape != x.shape:
                _on_host(x.resize_(alias.shape)).copy_(alias)
        return tree_map(lambda x: operands[id(x)] if returns_operand and id(x) in operands else _on_device(x), results)

    # Dynamo would take it for the model's code, where that runs uncompiled.
    return never_traced(kernel)


def _seeded(operator: Any) -> Callable[..., Any]:
    """Random values follow the device's generator, so saving and restoring its state works."""

    def compute(*args: Any, **kwargs: Any) -> Any:
        given: Sequence[Any] = [*args, *kwargs.values(), torch.cuda.default_generators[torch.cuda.current_device()]]
        generator = next(x for x in given if isinstance(x, torch.Generator))
        generator.set_offset(generator.get_offset() + 4)
        args, kwargs = tree_map(lambda x: None if x is generator else x, (args, kwargs))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**62)
            return operator(*args, **kwargs)

    return compute


def _on_host(value: Any) -> Any:
    """A CPU tensor over the same memory."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not isinstance(value, Tensor) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    alias.set_(memory, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def _on_device(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    moved = torch.empty_like(value, device="cuda")
    _on_host(moved).copy_(value)
    return moved
