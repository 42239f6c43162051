"""Stacks of experts in the 4 bits of bitsandbytes. Each expert is a row of bytes: its values, and then its scales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from yafsdp_compile import _torch
from yafsdp_compile.encodings.base import Part
from yafsdp_compile.encodings.four_bits import is_four_bit, library
from yafsdp_compile.encodings.packed import Packed

_HOME = "bitsandbytes.nn.parametrize"


def unparametrize(root: nn.Module) -> None:
    """Makes a `Params4bit` of each stack that `replace_parameter_4bit` has quantized. A layer can then be divided."""
    for layer in [one for one in root.modules() if parametrize.is_parametrized(one) and hasattr(one, "num_experts")]:
        lists: Any = layer.parametrizations
        if all(len(each) == 1 and type(each[0]).__module__ == _HOME for each in lists.values()):
            for name, each in [*lists.items()]:
                stack = _parameter(each.original.data, each[0].quant_state)
                parametrize.remove_parametrizations(layer, name, leave_parametrized=False)
                setattr(layer, name, stack)
            _torch.stack.drop_forward_hooks(layer, _HOME)


def shape_of(parameter: Any) -> tuple[int, ...]:
    """Before it was quantized, if it is."""
    state = parameter.quant_state if is_four_bit(parameter) else None
    return tuple(parameter.shape if state is None else state.shape)


def _parameter(data: Tensor, state: Any) -> nn.Parameter:
    return library().nn.Params4bit(
        data, False, state, state.blocksize, state.nested, state.quant_type, data.dtype, None, True
    )


@dataclass(frozen=True)
class FourBitStack(Packed):
    """Scales that were quantized themselves are kept as the numbers that they stand for."""

    block: int
    kind: str
    __hash__ = Packed.__hash__

    @classmethod
    def of(cls, parameter: Any) -> FourBitStack:
        shape, state = shape_of(parameter), parameter.quant_state or parameter
        if (numel := math.prod(shape[1:])) % state.blocksize:
            raise ValueError(f"an expert's {numel} numbers do not fill its blocks of {state.blocksize}")
        part = Part((shape[0], numel // 2 + 4 * numel // state.blocksize), torch.uint8, 0)
        return cls((part,), shape, state.dtype, state.blocksize, state.quant_type)

    def of_experts(self, count: int) -> FourBitStack:
        return replace(
            self, parts=(Part((count, self.plain_shape[1]), torch.uint8, 0),), shape=(count, *self.shape[1:])
        )

    @property
    def plain_shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    def fits(self, parameter: Tensor) -> bool:
        return is_four_bit(parameter) and self.of(parameter) == self

    def plain(self, parameter: Tensor) -> Tensor:
        if parameter.is_meta:
            return torch.empty(self.plain_shape, dtype=torch.uint8, device="meta")
        return torch.cat([one.view(torch.uint8).view(self.shape[0], -1) for one in self.leaves(parameter)], 1)

    def leaves(self, parameter: Any) -> list[Tensor]:
        if parameter.quant_state is None:
            parameter = self.quantize(parameter.data)
        scales = (state := parameter.quant_state).absmax
        if state.nested:
            scales = library().functional.dequantize_blockwise(scales, state.state2) + state.offset
        return [parameter.data.reshape(-1), scales.to(parameter.device, torch.float32)]

    def quantize(self, weight: Tensor) -> Tensor:
        return _parameter(
            *library().functional.quantize_4bit(weight.to(self.dtype), blocksize=self.block, quant_type=self.kind)
        )

    def from_bytes(self, raw: Tensor) -> Tensor:
        return self.assemble([raw])

    def assemble(self, tensors: Sequence[Tensor]) -> Tensor:
        return library().functional.dequantize_4bit(*self._apart(tensors[0]))

    def original(self, plain: Tensor) -> nn.Parameter:
        data, state = self._apart(plain)
        state.code = library().functional.get_4bit_type(self.kind, plain.device)
        return _parameter(data, state)

    def _apart(self, raw: Tensor) -> tuple[Tensor, Any]:
        """Of any number of experts."""
        edge, shape = math.prod(self.shape[1:]) // 2, torch.Size((len(raw), *self.shape[1:]))
        values, scales = (one.clone(memory_format=torch.contiguous_format) for one in (raw[:, :edge], raw[:, edge:]))
        state = library().functional.QuantState(
            scales.view(torch.float32).view(-1), shape, None, self.block, self.kind, self.dtype
        )
        return values.view(-1, 1), state
