"""Decides what becomes of each parameter before anything is changed: how it is cut, divided or encoded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from yafsdp_compile import _torch
from yafsdp_compile.encodings.base import Encoding
from yafsdp_compile.encodings.choosing import find_encodings
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.schedule.layout import Layout, choose_cut, is_tall_table
from yafsdp_compile.sharding.experts import find_layers

Placer = Callable[[nn.Parameter], Shard | None]


@dataclass(frozen=True)
class Form:
    """`shape` is that of the full weight: a rank's part under tensor or expert parallelism, or a count of bytes."""

    shape: tuple[int, ...]
    cut: int = 0
    encoding: Encoding | None = None
    expert_ranks: int = 1

    def layout(self, precision: Precision, plain: Tensor, ranks: int, name: str) -> Layout:
        layout = precision.layout(self.shape, plain.dtype, ranks // self.expert_ranks, name)
        encoded = self.encoding.sent_bytes if self.encoding else ()
        return replace(layout, cut=self.cut, encoded=encoded, expert_ranks=self.expert_ranks)


def choose_forms(
    root: nn.Module,
    parameters: Mapping[str, Tensor],
    ranks: int,
    precision: Precision,
    placement: Placer | None,
    expert_ranks: int | None,
    offload: bool = False,
    mesh: DeviceMesh | None = None,
) -> dict[int, Form]:
    """By the parameters' ids. `ranks` share each weight, and `mesh` is theirs if they exist."""
    if placement is not None and not callable(placement):
        raise TypeError(f"placement must be a function from a parameter to a Shard or None, not {placement!r}.")
    encodings = find_encodings(root, parameters, lambda p: precision.layout(tuple(p.shape), p.dtype, ranks, ""), mesh)
    shares = {} if expert_ranks is None else find_layers(root, expert_ranks, ranks, {*map(id, parameters.values())})
    forms, tables = {}, set() if offload else _tables(root)
    for name, parameter in parameters.items():
        key, shape, holders, split = id(parameter), tuple(parameter.shape), 1, None
        if key in encodings:
            (rows, *rest), holders = encodings[key].plain_shape, (key in shares and expert_ranks) or 1
            if holders > 1 and rows % ranks:
                raise ShardingError(
                    f"{name} is quantized, so its {rows} experts must be a multiple of the {ranks} ranks that share "
                    f"it. Use a mesh with replicas, or leave expert_ranks out."
                )
            forms[key] = Form((rows // holders, *rest), encoding=encodings[key], expert_ranks=holders)
            continue
        if key in shares:
            shape, holders, split = shares[key], expert_ranks or 1, (0, expert_ranks or 1)
        elif isinstance(parameter, DTensor):
            shape = tuple(_torch.distributed.local_tensor(parameter).shape)
            inner = parameter.placements[0]
            split = (inner.dim, parameter.device_mesh.size()) if isinstance(inner, Shard) else None
        is_table = key in tables and not isinstance(parameter, DTensor) and is_tall_table(shape, ranks)
        forms[key] = Form(
            shape, _cut(name, parameter, ranks // holders, split, placement, is_table), expert_ranks=holders
        )
    return forms


def _tables(root: nn.Module) -> set[int]:
    """One that is a head too is gathered for that alone, and narrow."""
    tables = (module for module in root.modules() if isinstance(module, nn.Embedding) and module.max_norm is None)
    return {id(one) for module in tables for one in module.parameters(recurse=False)}


def _cut(
    name: str, parameter: Tensor, ranks: int, split: tuple[int, int] | None, placement: Placer | None, is_table: bool
) -> int:
    """`split` is the dimension that tensor or expert parallelism has cut already, and into how many parts.

    A table is cut by columns, so that every rank has a part of each row that another looks up.
    """
    shape, (taken, parts) = list(parameter.shape), split or (None, 1)
    if not shape:
        return 0
    # `DTensor` can cut a dimension twice only into equal parts. Ranks must choose alike, whatever part they hold.
    dims = [dim for dim in range(len(shape)) if dim != taken or shape[dim] % (parts * ranks) == 0]
    if taken is not None:
        shape[taken] = -(-shape[taken] // parts)
    wish = None if placement is None else placement(parameter)  # type: ignore[arg-type]
    if wish is not None and not (type(wish) is Shard and -len(shape) <= wish.dim < len(shape)):
        raise ValueError(f"placement gave {wish!r} for {name}, of shape {shape}. Return None, or Shard of a dimension.")
    cut = choose_cut(tuple(shape), ranks, [1] if is_table else dims) if wish is None else wish.dim % len(shape)
    if cut not in dims:
        raise ShardingError(
            f"Tensor or expert parallelism and sharding both cut the {parameter.shape[cut]} "
            f"{'entries of a dimension' if cut else 'rows'} of {name}, into {parts * ranks} parts in all. Pad it to a "
            f"multiple of {parts * ranks}, or change the mesh or the placement."
        )
    return cut
