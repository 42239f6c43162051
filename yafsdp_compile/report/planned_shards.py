"""What `shard` would make of a model's parameters, found without sharding them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.encodings.packed import Packed
from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.experts import Experts
from yafsdp_compile.sharding.parameter_access import Read
from yafsdp_compile.sharding.placements import Placer, choose_forms


class Weight(NamedTuple):
    """`plain` is an empty tensor like the one that is sharded."""

    layout: Layout
    read: Read
    plain: Tensor


def find_weights(
    model: nn.Module,
    ranks: int,
    precision: Precision,
    offload: bool,
    placement: Placer | None,
    expert_ranks: int | None,
) -> dict[int, Weight]:
    """What `shard` would make of each parameter on so many ranks, by its id. A sharded model keeps its settings."""
    ignored, parameters, originals = ignored_parameters(model), named_parameters(model), {}
    for name, parameter in parameters.items():
        if (record := registry.record_of(parameter)) is None:
            originals[name] = parameter
            continue
        mark = registry.mark_of(_torch.stack.unwrap(model))
        placement = placement or (mark.sharding.placement if mark else None)
        expert_ranks = expert_ranks or (record.layout.expert_ranks if record.layout.expert_ranks > 1 else None)
        empty = nn.Parameter(
            torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad
        )
        originals[name] = empty if record.encoding is None else record.encoding.original(empty)
    # The model as it was before any sharding.
    memo = {id(parameters[name]): one for name, one in originals.items()}
    wanted = {name: one for name, one in originals.items() if id(parameters[name]) not in ignored}
    offloads = any(is_offloaded(parameter, offload) for parameter in parameters.values())
    forms, found = choose_forms(_skeleton(model, memo), wanted, ranks, precision, placement, expert_ranks, offloads), {}
    for name, original in wanted.items():
        form, parameter = forms[id(original)], parameters[name]
        dtype = torch.uint8 if isinstance(form.encoding, Packed) else original.dtype
        plain = torch.empty(form.encoding.plain_shape if form.encoding else form.shape, dtype=dtype, device="meta")
        layout = replace(form.layout(precision, plain, ranks, name), offload=is_offloaded(parameter, offload))
        read = Experts(form.expert_ranks, 0, form.shape, form.encoding) if form.expert_ranks > 1 else form.encoding
        found[id(parameter)] = Weight(layout, read, plain)
    return found


def _skeleton(module: nn.Module, replacements: Mapping[int, Tensor]) -> nn.Module:
    """A shallow copy with other parameters."""
    module = _torch.stack.unwrap(module)
    new = object.__new__(vars(type(module)).get("_yafsdp_base", type(module)))
    own = {name: replacements.get(id(one)) for name, one in _torch.tensors.own_parameters(module).items()}
    children = {name: _skeleton(child, replacements) for name, child in module.named_children()}
    vars(new).update({**vars(module), _torch.tensors.PARAMETERS: own, _torch.tensors.CHILDREN: children})
    return new


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {_torch.stack.plain_name(name): parameter for name, parameter in model.named_parameters()}


def is_offloaded(parameter: Tensor, asked: bool) -> bool:
    return asked or ((record := registry.record_of(parameter)) is not None and record.offload)


def ignored_parameters(model: nn.Module, kind: str = "whole") -> set[int]:
    """The ids of the parameters that `shard` was told to leave whole."""
    return {
        id(_torch.tensors.own_parameters(module).get(name))
        for module in model.modules()
        for name in getattr(registry.mark_of(module), kind, ())
    }
