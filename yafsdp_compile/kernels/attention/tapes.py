"""Runs a kernel of attention on a tape, which keeps only what the operator neither takes nor returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.kernels.tapes import Tape
from yafsdp_compile.passes import attention_ops

# It takes the query, key, value and any sinks, and gives the result. All are contiguous, with heads after tokens.
Kernel = Callable[..., Tensor]


def forward(kernel: Kernel, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    handle = attention_ops.new_handle()
    if torch.is_inference_mode_enabled() or any(one.is_inference() for one in operands):
        with _torch.attention.outside_operator(), torch.no_grad():
            return kernel(*(one.detach() for one in operands)).contiguous(), _new_norms(operands[0]), handle
    tape = _Tape()
    result, norms = tape.record(kernel, operands)
    tape.attach_to(handle)
    return result, norms, handle


def backward(
    kernel: Kernel, operands: Sequence[Tensor], result: Tensor, norms: Tensor, handle: Tensor, upstream: Tensor
) -> tuple[Tensor, ...]:
    """Without a tape, the kernel runs again."""
    if (tape := Tape.take_from(handle)) is None:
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


class _Tape(Tape):
    def record(self, kernel: Kernel, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        saved, operands = self.saved, [one.contiguous() for one in operands]
        with _torch.attention.outside_operator():
            (result,) = super().record(lambda *sources: [kernel(*sources).contiguous()], operands)
            norms = _new_norms(operands[0])
            # The kernel's own logarithms take the place of the operator's, so that the graph's memory is as planned.
            alike = (one for one in saved if (one.dtype, one.numel()) == (norms.dtype, norms.numel()) and one.is_cuda)
            owners = [*operands, result]
            own = (one for one in alike if one.is_contiguous() and one.storage_offset() == 0)
            norms = next((one.view(norms.shape) for one in own if _View.find(one, owners) is None), norms)
        saved[:] = [_View.find(one, [*owners, norms]) or one for one in saved]
        return result, norms

    def play(self, owners: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        with _torch.attention.outside_operator(), torch.no_grad():
            self.saved[:] = [one.of(owners) if isinstance(one, _View) else one for one in self.saved]
            return tuple(one.contiguous() for one in super().play([upstream]) if one is not None)
