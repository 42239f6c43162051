"""Logits that are computed when they are first read. Most training loops never read them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import Activity
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.changes import Writes
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.passes.loss_ops import LossRecipe
from yafsdp_compile.runtime import eager
from yafsdp_compile.runtime.runtime import runtime_of

aten = torch.ops.aten
_REMEDY = (
    "Under peak_memory, logits are computed when they are read, and after an update that takes all ranks. Read them "
    'before the update, or on every rank, or pass the option "chunk_loss": False.'
)


def lazy_logits(hidden: Tensor, records: tuple[Record, ...], recipe: LossRecipe, dtype: torch.dtype) -> Tensor:
    """`records` are the head's weight and any bias. Gradients flow through the result as through real logits."""
    # Loops often log an accuracy after the optimizer has stepped, so the old shards are kept.
    pieces, writes, source = [_piece(record, hidden) for record in records], Writes.count, hidden.detach()
    version = _torch.tensors.version(source)

    def product() -> Tensor:
        if version != _torch.tensors.version(source):
            raise ShardingError("The hidden state was changed in place before the logits were read. Read them first.")
        with torch.no_grad(), torch.autocast(source.device.type, enabled=False):
            # A compiled update leaves no count, and may leave no version.
            if Writes.count == writes and all(torch.equal(_piece(r, source), p) for r, p in zip(records, pieces)):
                weights = [eager.read_weight(record).to(source.dtype) for record in records]
            else:
                runtime_of(records[0]).meet(
                    Activity.OTHER, {"about to run": "a read of logits after an update"}, remedy=_REMEDY
                )
                weights = [_whole(record, piece) for record, piece in zip(records, pieces)]
            return F.linear(source, *weights)

    shape = *hidden.shape[:-1], records[0].shape[0]
    logits = eager.promised_linear(hidden, records, lambda: Lazy(product, shape, hidden.dtype, hidden.device))
    return recipe.finish(logits).to(dtype)


def _piece(record: Record, like: Tensor) -> Tensor:
    return record.shard.detach().to(like.device, like.dtype, non_blocking=True, copy=True)


def _whole(record: Record, piece: Tensor) -> Tensor:
    layout = record.layout
    whole = piece.new_empty(layout.padded_numel)
    padded = F.pad(piece.movedim(layout.cut, 0).flatten(), (0, layout.piece_numel - piece.numel()))
    dist.all_gather(list(whole.chunk(layout.ranks)), padded, record.groups.shard)
    return layout.in_pieces(whole)


class Unstored(Tensor):
    """A tensor whose values are computed when something needs them."""

    def compute(self) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def on_values(func: Any, args: Any, kwargs: Any) -> Any:
        real_args, real_kwargs = _torch.tensors.tree_map_only(Unstored, lambda one: one.compute(), (args, kwargs))
        result = func(*real_args, **real_kwargs)
        return args[0] if args and isinstance(args[0], Unstored) and result is real_args[0] else result

    # These reach for a tensor's memory without an operator.
    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def tolist(self) -> Any:
        return self.compute().tolist()

    def data_ptr(self) -> int:
        return self.compute().data_ptr()

    def untyped_storage(self) -> Any:
        return self.compute().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.compute().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())


class Lazy(Unstored):
    """Stays lazy through casts and elementwise functions of itself alone. Anything else computes it."""

    __torch_function__ = _torch.tensors.no_torch_function

    def __new__(cls, make: Callable[[], Tensor], *geometry: Any) -> Lazy:
        """It takes a shape, a dtype, a device and perhaps strides."""
        return _torch.tensors.without_storage(cls, *geometry)

    def __init__(self, make: Callable[[], Tensor], *_: Any) -> None:
        # Aliases share the list.
        self._make, self._made = make, list[Tensor]()

    @torch.compiler.disable
    def compute(self) -> Tensor:
        if not self._made:
            self._made.append(self._make().detach())
        return self._made[0]

    @classmethod
    @_torch.dynamo.never_traced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, Lazy) and func is aten.detach.default:
            alias = Lazy(first._make, first.shape, first.dtype, first.device, first.stride())
            alias._made = first._made
            return alias
        if isinstance(first, Lazy) and not first._made and _is_elementwise(func, args, kwargs):
            make, rest, dtype = first._make, args[1:], kwargs.get("dtype") or first.dtype
            return Lazy(lambda: func(make(), *rest, **kwargs), first.shape, dtype, first.device, first.stride())
        return cls.on_values(func, args, kwargs)


def _is_elementwise(func: Any, args: Any, kwargs: Any) -> bool:
    if func is aten._to_copy.default:
        formats = None, torch.preserve_format, *[torch.contiguous_format] * args[0].is_contiguous()
        keeps_order = kwargs.get("memory_format") in formats
        return keeps_order and kwargs.get("device", args[0].device) == args[0].device
    return func is aten.tanh.default or (func is aten.mul.Tensor and isinstance(args[1], float))
