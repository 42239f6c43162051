"""Splits a kernel whose backward only autograd can call into the forward and the backward of an operator.

Forward records autograd's graph of the one call, which is its tape. Of the saved tensors, the tape lets go of those
that the operator takes or returns, since the compiled graph saves, offloads or recomputes them. Backward restores them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops

# It takes the query, key and value, and gives the result. All are contiguous, with heads after tokens.
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
_ATTRIBUTE = "yafsdp_tape"


def forward(kernel: Kernel, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    handle = attention_ops.new_handle()
    if torch.is_inference_mode_enabled() or any(one.is_inference() for one in operands):
        with _torch.attention.outside_operator(), torch.no_grad():
            return kernel(*(one.detach() for one in operands)).contiguous(), _new_norms(operands[0]), handle
    tape = _Tape()
    result, norms = tape.record(kernel, operands)
    # So the tape lives as long as the graph saves its handle.
    setattr(handle.untyped_storage(), _ATTRIBUTE, tape)
    return result, norms, handle


def backward(
    kernel: Kernel, operands: Sequence[Tensor], result: Tensor, norms: Tensor, handle: Tensor, upstream: Tensor
) -> tuple[Tensor, ...]:
    """A tape plays once. For a second backward, or if a hook has copied the handle, the kernel runs again."""
    if (tape := vars(handle.untyped_storage()).pop(_ATTRIBUTE, None)) is None:
        result, norms = (tape := _Tape()).record(kernel, operands)
    return tape.play([*operands, result, norms], upstream)


def _new_norms(query: Tensor) -> Tensor:
    rows, tokens, heads, _ = query.shape
    return query.new_empty(rows, heads, tokens, dtype=torch.float32)


class _View(NamedTuple):
    """Of the operator's tensor with this number."""

    owner: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def find(cls, tensor: Tensor, owners: Sequence[Tensor]) -> _View | None:
        for number, owner in enumerate(owners):
            if tensor.dtype != owner.dtype or not 0 <= (start := tensor.data_ptr() - owner.data_ptr()) < owner.nbytes:
                continue
            offset, rest = divmod(start, owner.itemsize)
            reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            if tensor.device == owner.device and tensor.numel() and not rest and offset + reach < owner.numel():
                return cls(number, tensor.shape, tensor.stride(), offset)
        return None

    def of(self, owners: Sequence[Tensor]) -> Tensor:
        owner = owners[self.owner].detach().contiguous()
        return owner.as_strided(self.shape, self.strides, int(owner.storage_offset()) + self.offset)


class _Sources(torch.autograd.Function):
    """Tensors that want gradients. Unlike leaves, autograd's graph does not hold them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(one.detach() for one in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


class _Tape:
    def __init__(self) -> None:
        self._saved: list[Any] = []

    def record(self, kernel: Kernel, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        saved, operands = self._saved, [one.contiguous() for one in operands]

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        with _torch.attention.outside_operator():
            with torch.enable_grad(), saved_tensors_hooks(pack, saved.__getitem__):
                sources = _Sources.apply(torch.empty(0, device="cpu", requires_grad=True), operands)
                result = kernel(*sources).contiguous()
                *self._sources, self._result = map(get_gradient_edge, (*sources, result))
            result, norms = result.detach(), _new_norms(operands[0])
            # The kernel's own logarithms take the place of the operator's, so that the graph's memory is as planned.
            alike = (one for one in saved if (one.dtype, one.numel()) == (norms.dtype, norms.numel()) and one.is_cuda)
            owners = [*operands, result]
            own = (one for one in alike if one.is_contiguous() and one.storage_offset() == 0)
            norms = next((one.view(norms.shape) for one in own if _View.find(one, owners) is None), norms)
        saved[:] = [_View.find(one, [*owners, norms]) or one for one in saved]
        return result, norms

    def play(self, owners: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        with _torch.attention.outside_operator(), torch.no_grad():
            self._saved[:] = [one.of(owners) if isinstance(one, _View) else one for one in self._saved]
            gradients = torch.autograd.grad([self._result], self._sources, [upstream.detach()])
            self._saved.clear()
            return tuple(one.contiguous() for one in gradients)
