"""Watches which ATen operators a function calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The public `grouped_mm` calls the first.
GROUPED_PRODUCTS = torch._grouped_mm, torch.nn.functional.grouped_mm, torch.ops.aten._grouped_mm.default
# What Dynamo traces `F.pad` to.
PAD = torch._C._nn.pad


@dataclass(frozen=True, eq=False)
class Operation:
    """`arguments` are all of them, by name."""

    operator: Any
    arguments: dict[str, Any]
    operands: list[Tensor]
    results: list[Tensor]

    @property
    def name(self) -> str:
        """That of ATen's operator which returns a new tensor, or nothing for another library's."""
        name = self.operator.overloadpacket.__name__ if self.operator.namespace == "aten" else ""
        return name if name.endswith("__") else name.removesuffix("_")


def by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of its arguments, in order and with their defaults."""
    defaults = {one.name: one.default_value for one in operator._schema.arguments}
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def tensors_in(value: Any) -> list[Tensor]:
    return [one for one in tree_leaves(value) if isinstance(one, Tensor)]


class _Watching(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch._C._is_fwd_grad_enabled():
            # This is the forward of an `autograd.Function`, whose backward may do anything.
            raise NotImplementedError
        result, given = func(*args, **kwargs or {}), by_name(func, args, kwargs or {})
        if results := tensors_in(result):
            self.operations.append(Operation(func, given, tensors_in(given), results))
        elif func.namespace not in ("aten", "prim") or func._schema.is_mutable:
            raise NotImplementedError
        return result


def watch(
    function: Callable[..., Any], like: Sequence[Tensor], mode: Any
) -> tuple[list[Tensor], list[Operation], Any] | None:
    """Calls it on new fake tensors. Returns those, its operations and its result, or nothing if that fails."""
    if any(type(one) is not FakeTensor or one.layout != torch.strided or free_unbacked_symbols(one) for one in like):
        return None
    unbacked = mode.shape_env.ignore_fresh_unbacked_symbols()
    # In inference mode, composite operators would not be taken apart.
    with mode, unbacked, enable_python_dispatcher(), torch.inference_mode(False), torch.no_grad():
        fresh = [torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device=one.device) for one in like]
        try:
            with _Watching() as watching:
                result = function(*fresh)
        except Exception:
            return None
    return fresh, watching.operations, result
