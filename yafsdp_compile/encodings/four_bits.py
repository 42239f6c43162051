"""The 4-bit weights of bitsandbytes: a parameter of packed values, with its scales in an attribute."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.encodings.packed import Packed, parts_for
from yafsdp_compile.passes.ops import part_of

# bitsandbytes quantizes the scales in blocks of this size.
_NESTED_BLOCK = 256


def library() -> Any:
    """It has been imported if any parameter is of its types."""
    return sys.modules.get("bitsandbytes")


def is_four_bit(parameter: Tensor) -> bool:
    return library() is not None and isinstance(parameter, library().nn.Params4bit)


@dataclass(frozen=True)
class FourBits(Packed):
    """A module reads the dequantized matrix. With `nested`, the scales are quantized too.

    It is `transposed` if transformers made its layer from a `Conv1D`, whose checkpoints hold the matrix the other way.
    """

    block: int
    kind: str
    nested: bool
    storage: torch.dtype
    transposed: bool = False
    __hash__ = Packed.__hash__

    @classmethod
    def of(cls, parameter: Any, transposed: bool) -> FourBits:
        if (state := parameter.quant_state) is None:
            # It would be quantized on its way to a device.
            shape, dtype, storage = parameter.shape, parameter.dtype, parameter.quant_storage
            block, kind, nested = parameter.blocksize, parameter.quant_type, parameter.compress_statistics
        elif getattr(state, "packing_format_for_cpu", False):
            raise ValueError("a call in evaluation mode has repacked it for this CPU; shard before any call")
        else:
            shape, dtype, storage = state.shape, state.dtype, parameter.dtype
            block, kind, nested = state.blocksize, state.quant_type, state.nested
        numel, wide = math.prod(shape), torch.float32
        blocks = -(-numel // block)
        # The values, their scales and their table. Then the scales' mean, their own scales and their table.
        sizes = [([-(-numel // 2)], torch.uint8), ([blocks], torch.uint8 if nested else wide), ([16], wide)]
        sizes += [([], wide), ([-(-blocks // _NESTED_BLOCK)], wide), ([256], wide)] * nested
        parts = parts_for([torch.empty(size, dtype=each, device="meta") for size, each in sizes])
        return cls(parts, tuple(shape), dtype, block, kind, nested, storage, transposed)

    def fits(self, parameter: Tensor) -> bool:
        return is_four_bit(parameter) and self.of(parameter, self.transposed) == self

    def leaves(self, parameter: Any) -> list[Tensor]:
        if parameter.quant_state is None:
            parameter = self.quantize(parameter.data)
        data, state = parameter.data, parameter.quant_state
        nested = [state.offset, state.state2.absmax, state.state2.code] if state.nested else []
        return [data.reshape(-1).view(torch.uint8), state.absmax, state.code, *nested]

    def from_stored(self, weight: Tensor) -> Tensor:
        return weight.t().contiguous() if self.transposed else weight

    def quantize(self, weight: Tensor) -> Tensor:
        settings = {"blocksize": self.block, "compress_statistics": self.nested, "quant_type": self.kind}
        data, state = library().functional.quantize_4bit(weight.to(self.dtype), quant_storage=self.storage, **settings)
        return self._parameter(data, state)

    def assemble(self, tensors: Sequence[Tensor]) -> Tensor:
        return library().functional.dequantize_4bit(tensors[0].view(-1, 1), self._state(*tensors[1:]))

    def original(self, plain: Tensor) -> nn.Parameter:
        data, *scales = (part_of(plain, *part) for part in self.parts)
        return self._parameter(data.view(self.storage).view(-1, 1), self._state(*scales))

    def methods(self, base: Any) -> dict[str, Any]:
        def forward(module: Any, x: Tensor) -> Tensor:
            if isinstance(_torch.tensors.own_parameters(module)["weight"], quantized):
                return base.forward(module, x)
            # The library's own would write to its weights. This is what it computes for a batch.
            dtype, bias = module.compute_dtype or x.dtype, module.bias
            return F.linear(x.to(dtype), module.weight.to(dtype), None if bias is None else bias.to(dtype)).to(x.dtype)

        quantized = library().nn.Params4bit
        return {"forward": forward}

    def _state(self, scales: Tensor, code: Tensor, *nested: Tensor) -> Any:
        make, rest = library().functional.QuantState, {}
        if nested:
            inner = make(absmax=nested[1], code=nested[2], blocksize=_NESTED_BLOCK, dtype=torch.float32)
            rest = {"offset": nested[0], "state2": inner}
        return make(scales, torch.Size(self.shape), code, self.block, self.kind, self.dtype, **rest)

    def _parameter(self, data: Tensor, state: Any) -> nn.Parameter:
        return library().nn.Params4bit(data, False, state, self.block, self.nested, self.kind, self.storage, None, True)
