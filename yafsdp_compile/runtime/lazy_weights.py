"""A float32 matrix that uncompiled code reads under autocast. It is gathered when used, and narrow if that will do.

A view of it stays lazy. A cast to autocast's dtype gathers that cast, so no number changes. Any other use gathers the
weight as it is. Autograd saves the lazy tensor, so the copy can go after forward, and backward gathers it again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.parameters.changes import refuse_changed, versions
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.passes.dynamo.cast_grouped_products import narrow_dtype
from yafsdp_compile.runtime import eager
from yafsdp_compile.runtime.lazy_logits import Unstored
from yafsdp_compile.runtime.runtime import runtime_of

aten = torch.ops.aten
# A weight with a shorter second side is small, and often goes to an extension's kernel, which needs real memory.
_LEAST_SIDE = 16
# So many weights keep their copies, for a kernel that goes back and forth between them.
_MOST_COPIES = 4
# These neither write to autocast's copy of a weight nor hand it out, so that copy may be lazy too.
_PRODUCTS = {F.linear, torch.addmm, torch.bmm, torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.einsum}
_VIEWS = ("alias", "detach", "permute", "select", "slice", "squeeze", "t", "transpose", "unsqueeze", "view")


def read_weight(record: Record) -> Tensor:
    device, layout = record.groups.device, record.layout
    cast = layout.read_as(_torch.autograd.autocast_dtype(device.type))
    is_plain = record.encoding is None and layout.expert_ranks == 1 and not _torch.autograd.is_transformed()
    if cast is layout or not is_plain or sorted((0, 0, *layout.shape))[-2] < _LEAST_SIDE:
        return eager.read_weight(record)
    source = _Source(record, cast.dtype)
    weight = functools.partial(LazyWeight, source, lambda one: one, torch.empty(layout.shape, device="meta"))
    return eager.promised_weight(record, weight, lambda: None if source.was_wide else source.narrow)


class _Source:
    def __init__(self, record: Record, narrow: torch.dtype) -> None:
        self.record, self.narrow, self.trains = record, narrow, torch.is_grad_enabled()
        self.was_wide, self.in_product, self._versions = False, False, versions([record])

    def gathered(self, dtype: torch.dtype) -> Tensor:
        runtime = runtime_of(self.record)
        if dtype not in (own := runtime.copies.get(self, {})):
            refuse_changed([self.record], self._versions, [0])
            others = [*runtime.copies.items()][1 - _MOST_COPIES :]
            own[dtype] = eager.copy_of(self.record, dtype, self.trains)
            runtime.copies.update([*others, (self, own)])
            if dtype != self.narrow:
                self.was_wide = True
                runtime.changes.watch(self.record.name, own[dtype])
        return own[dtype]


class LazyWeight(Unstored):
    """It is the `view` of the gathered weight, and `like` is that view on the meta device."""

    def __new__(cls, source: _Source, view: Callable[[Tensor], Tensor], like: Tensor) -> LazyWeight:
        return _torch.tensors.without_storage(cls, like.shape, like.dtype, source.record.groups.device, like.stride())

    def __init__(self, source: _Source, view: Callable[[Tensor], Tensor], like: Tensor) -> None:
        self._lazy = source, view, like

    @torch.compiler.disable
    def compute(self) -> Tensor:
        source, view, like = self._lazy
        return view(source.gathered(like.dtype))

    @classmethod
    @_torch.dynamo.never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_grouped = func in _torch.operators.GROUPED_PRODUCTS and len(args) > 1
        dtype = narrow_dtype(*args[:2]) if is_grouped and not any(map(_is_given, (kwargs or {}).items())) else None
        sources = [one._lazy[0] for one in args if isinstance(one, cls)] if dtype or func in _PRODUCTS else []
        try:
            for source in sources:
                source.in_product = True
            with _torch.tensors.plain_tensor_methods():
                if dtype != torch.bfloat16:
                    return func(*args, **kwargs or {})
                return func(args[0].to(dtype), args[1].to(dtype), *args[2:], **kwargs or {}).float()
        finally:
            for source in sources:
                source.in_product = False

    @classmethod
    @_torch.dynamo.never_traced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        if isinstance(first, cls):
            source, view, like = first._lazy
            if func.overloadpacket.__name__ in _VIEWS and func is not aten.view.dtype:
                return cls(source, lambda one: func(view(one), *rest, **kwargs), func(like, *rest, **kwargs))
            if func is aten._to_copy.default and kwargs.get("dtype") == source.narrow:
                narrow = torch.empty_strided(like.shape, like.stride(), dtype=source.narrow, device="meta")
                if source.in_product and len(kwargs) == 1 and _torch.graphs.is_surely_dense(narrow):
                    return cls(source, view, narrow)
                return func(view(source.gathered(source.narrow)), **kwargs)
        return cls.on_values(func, args, kwargs)


def _is_given(argument: tuple[str, Any]) -> bool:
    """Whether it is a bias or a dtype for a grouped product."""
    return argument[0] != "offs" and argument[1] is not None
