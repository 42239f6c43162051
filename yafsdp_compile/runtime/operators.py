"""The kernels of the operators that `yafsdp_compile.passes.ops` declares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.collectives.embedding_rows import Rows
from yafsdp_compile.passes import ops
from yafsdp_compile.runtime.player import Player, active

Indices = Sequence[int]


@ops.kernel
def gather_start(arena: object, bucket: int, weights: Indices, offsets: Indices, kept: bool) -> None:
    active[-1].executor.start()


@ops.kernel
def gather_wait(arena: object, bucket: int) -> None:
    active[-1].executor.wait_for_gather(bucket)


@ops.kernel
def look_up(arena: object, weight: int, indices: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return active[-1].executor.look_up(indices)


@ops.kernel
def write_gradients(arena: object, weights: Indices, offsets: Indices, gradients: list[Tensor]) -> None:
    player = active[-1]
    slots, call = player.write(weights, offsets), player.executor.call
    layouts = call.binding.program.layouts
    if not call.unsent and not call.merges and not any(layouts[index].looked_up for index in weights):
        _torch.tensors.foreach_copy_(slots, gradients)
        return
    for index, slot, gradient in zip(weights, slots, gradients):
        if layouts[index].looked_up:
            # A pass has made a whole gradient of it after all.
            _note_rows(player, index, torch.arange(len(gradient), device=gradient.device), gradient)
            continue
        into = player.accumulation.sum_for(call, index)
        slot.copy_(gradient) if into is None else into.add(gradient)


@ops.kernel
def write_matmul(arena: object, weights: Indices, offsets: Indices, a: Tensor, b: Tensor, transposed: bool) -> None:
    if transposed:
        a, b = b.t(), a.t()
    player = active[-1]
    slot, call = player.write(weights, offsets)[0].view(a.shape[0], b.shape[1]), player.executor.call
    into = player.accumulation.sum_for(call, weights[0]) if call.unsent or call.merges else None
    out = slot if into is None else into.total.view(slot.shape)
    widens = out.is_cuda and out.dtype == torch.float32 and a.itemsize == 2
    dtypes: dict[str, Any] = {"out_dtype": out.dtype} if widens else {}
    if into is None:
        torch.mm(a, b, out=out, **dtypes) if widens or out.dtype == a.dtype else out.copy_(torch.mm(a, b))
    elif widens or out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=into.beta, alpha=into.alpha, out=out, **dtypes)
    else:
        into.add(torch.mm(a, b, out=slot if slot.dtype == a.dtype else None).view(into.total.shape))


@ops.kernel
def write_rows(
    arena: object, weights: Indices, offsets: Indices, indices: Tensor, rows: Tensor, add: bool = False
) -> None:
    player = active[-1]
    (slot,), call, into = player.write(weights, offsets), player.executor.call, None
    if call.binding.program.layouts[weights[0]].looked_up:
        _note_rows(player, weights[0], indices, rows)
        return
    if call.unsent or call.merges:
        accumulation = player.accumulation
        into = accumulation.written.get(weights[0]) if add else accumulation.sum_for(call, weights[0])
    if into is not None:
        slot = into.prepare()
        rows = rows if into.alpha == 1 else rows.to(torch.promote_types(rows.dtype, slot.dtype)) * into.alpha
    elif not add:
        slot.zero_()
    if slot.itemsize >= rows.itemsize:
        slot.index_put_((indices,), rows.to(slot.dtype), accumulate=True)
        return
    # Equal indices elect one of their places and add their rows up there, so that each sum is rounded once.
    rows = rows.expand(*indices.shape, *slot.shape[1:]).reshape(indices.numel(), *slot.shape[1:])
    indices = indices.reshape(-1)
    places = torch.arange(indices.numel(), device=indices.device)
    elected = places.new_empty(slot.shape[0]).index_put_((indices,), places)[indices]
    sums = slot[indices].to(rows.dtype).index_put_((elected,), rows, accumulate=True)
    slot.index_put_((indices,), sums.to(slot.dtype)[elected])


def _note_rows(player: Player, index: int, indices: Tensor, rows: Tensor) -> None:
    record = player.executor.call.binding.keys[index]
    player.tables.gradients.setdefault(index, []).append(Rows.of(record, indices, rows))


@ops.kernel
def reduce_start(arena: object, bucket: int, weights: Indices, offsets: Indices) -> None:
    active[-1].executor.start()


@ops.kernel
def reduce_wait(arena: object, bucket: int) -> None:
    active[-1].executor.wait_for_reduce(bucket)


@ops.kernel
def reduce_defer(arena: object, bucket: int) -> None:
    pass


@ops.kernel
def copy_out(weight: Tensor) -> Tensor:
    return weight.clone(memory_format=torch.contiguous_format)
