"""Keeps a kernel in the graph that its library hides from Dynamo with `torch.compiler.disable`.

A function that is not traced may do anything, so only kernels that are known to compute their results from their
arguments alone are taken. Any other breaks the graph, as does a call whose results cannot be foreseen.
"""

from __future__ import annotations

import functools
import importlib.metadata
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.kernels.opaque import OpaqueRun, launching_nothing
from yafsdp_compile.passes import opaque_ops
from yafsdp_compile.passes.opaque_ops import OpaqueCall

# By distribution: the function's full name, and after a colon its first argument if that is a string.
KNOWN = {
    "fla-core": r"fla\.ops\..*\.(chunk|fused_chunk|parallel)_\w+:",
    "liger-kernel": r"liger_kernel\.backends\.dispatch\.dispatch:(geglu|layer_norm|rms_norm|rope|softmax|swiglu)",
}
_PACKAGES = ("fla.", "liger_kernel.")


def as_one_node(function: Any, arguments: Mapping[int | str, Any]) -> Callable[..., Any] | None:
    """What Dynamo is to trace in place of the call, with the tensors among its `arguments`. Those are fake."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    if not str(module).startswith(_PACKAGES):
        return None
    first = arguments[0] if isinstance(arguments.get(0), str) else ""
    library = next((one for one, names in KNOWN.items() if re.fullmatch(names, f"{module}.{name}:{first}")), None)
    tensors = {place: one for place, one in arguments.items() if isinstance(one, Tensor)}
    constants = {place: None if place in tensors else one for place, one in arguments.items()}
    if library is None or getattr(sys.modules.get(module), name, None) is not function or not tensors:
        return None
    if any(map(_torch.tensors.wraps_others, operands := [*tensors.values()])) or not _is_literal([*constants.values()]):
        return None
    device = operands[0].device.type
    autocast = str(torch.get_autocast_dtype(device)).removeprefix("torch.") * torch.is_autocast_enabled(device)
    trained = tuple(at for at, one in enumerate(operands) if one.requires_grad and torch.is_grad_enabled())
    call = OpaqueCall(module, name, _version(library), constants, tuple(tensors), autocast, trained)
    try:
        runs = [_dry_run(call, operands, guess) for guess in (3, 5)]
    except Exception:
        return None
    shapes = {repr([one.shape for one in (*run.results, *run.saved)]) for run in runs}
    if len(shapes) > 1 or (run := runs[0]).has_constants:
        return None
    differentiable = tuple(at for at, edge in enumerate(run.tape.edges) if edge is not None)
    call = call._replace(overwritten=run.overwritten, differentiable=differentiable, results=len(run.results))
    return functools.partial(_call, str(call), run.returned)


@functools.cache
def _version(library: str) -> str:
    return next((one.version for one in importlib.metadata.distributions(name=library)), "")


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and value - value == 0)


def _dry_run(call: OpaqueCall, operands: list[Tensor], guess: int) -> OpaqueRun:
    with launching_nothing(operands[0], guess):
        return OpaqueRun(call, operands)


def _call(call: str, returned: Any, *operands: Tensor) -> Any:
    results = opaque_ops.kernel([*operands], call)[1:]
    if isinstance(returned, tuple):
        return tuple([None if number is None else results[number] for number in returned])
    return results[returned]
