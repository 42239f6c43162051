"""Finds the encoding of each parameter that is not a plain tensor, or says why it has none."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.encodings import four_bits
from yafsdp_compile.encodings.base import Encoding
from yafsdp_compile.encodings.four_bit_stacks import FourBitStack, shape_of
from yafsdp_compile.encodings.packed import Flattened
from yafsdp_compile.encodings.wrapped import Wrapped, is_wrapper
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.schedule.layout import Layout


def is_plain(parameter: Tensor) -> bool:
    local = _torch.distributed.local_tensor(parameter)
    return (
        type(local) in (nn.Parameter, Tensor) or type(local).__name__ == "FakeTensor"
    ) and local.layout == torch.strided


def find_encodings(
    root: nn.Module, parameters: Mapping[str, Tensor], layout: Callable[[Tensor], Layout], mesh: DeviceMesh | None
) -> dict[int, Encoding]:
    """By the parameters' ids. `layout` gives the one that a plain weight of that shape would have."""
    owners = {id(one): module for module in root.modules() for one in module.parameters(recurse=False)}
    found, refused = {}, dict[str, list[str]]()
    for name, parameter in parameters.items():
        try:
            if not is_plain(parameter):
                found[id(parameter)] = _encoding(parameter, layout(parameter), mesh, owners[id(parameter)])
        except Exception as error:
            refused.setdefault(f"{type(parameter).__name__}: {error}", []).append(name)
    if refused:
        kinds = " ".join(f"{', '.join(names)} ({reason})." for reason, names in refused.items())
        raise ShardingError(
            f"These parameters cannot be sharded, and nothing was changed: {kinds} Pass their names to "
            f"shard(model, replicate=[...]). Every rank then holds them whole, and their gradients are averaged."
        )
    return found


def _encoding(parameter: Tensor, layout: Layout, mesh: DeviceMesh | None, module: nn.Module) -> Encoding:
    if isinstance(parameter, DTensor):
        raise ValueError(f"tensor parallelism splits a {type(_torch.distributed.local_tensor(parameter)).__name__}")
    if parameter.layout != torch.strided:
        raise ValueError(f"its layout is {parameter.layout}")
    if four_bits.is_four_bit(parameter):
        if len(shape := shape_of(parameter)) == 3 and shape[0] == getattr(module, "num_experts", None):
            return FourBitStack.of(parameter)
        if not isinstance(module, nn.Linear):
            raise ValueError("its module is no linear layer")
        return four_bits.FourBits.of(
            parameter, getattr(getattr(module, "source_cls", None), "__name__", "") == "Conv1D"
        )
    if is_wrapper(parameter):
        return Wrapped.of(parameter, layout, mesh, module)
    if not _torch.tensors.wraps_others(parameter):
        raise ValueError("it has no __tensor_flatten__")
    if parameter.requires_grad:
        raise ValueError("it is trained, and does not wrap one plain weight with fsdp_pre_all_gather; or freeze it")
    return Flattened.of(parameter)
