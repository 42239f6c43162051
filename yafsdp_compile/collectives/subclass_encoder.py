"""Makes what travels of weights that are not sent as they are, once in an epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.changes import stamp
from yafsdp_compile.parameters.records import Record

# Gives each such weight of the model with this number, and its module, in an order that is the same on all ranks.
FindEncoded = Callable[[int], dict[Record, nn.Module]]


class Encoder:
    """It works at a weight's first gather. Ranks gather in one order, so its collectives match theirs."""

    def __init__(self, groups: Groups, find: FindEncoded) -> None:
        self._groups, self._find = groups, find
        # For each weight: its stamp, its module, and its scale if it is float8.
        self._prepared: dict[Record, tuple[object, nn.Module, Tensor | None]] = {}
        self.sent: dict[Record, list[Tensor]] = {}

    def expire(self) -> bool:
        """Shards may have changed. Returns whether anything had been encoded."""
        had, self._prepared, self.sent = bool(self.sent), {}, {}
        return had

    def is_behind(self, records: Iterable[Record]) -> bool:
        return any(self._prepared.get(record, (None,))[0] != stamp([record.reference()]) for record in records)

    def fill(self, places: Mapping[Record, list[Tensor]]) -> None:
        """Copies this rank's bytes to their places in the arena."""
        targets, sources = [], []
        for record in (record for record in places if record.reference() is not None):
            # Backward must compute with what forward did.
            if record not in self._prepared or (_torch.autograd.backward_id() is None and self.is_behind([record])):
                self._prepare(record)
            if record not in self.sent:
                encoding: Any = record.encoding
                (_, module, scale), shard = self._prepared[record], record.shard.detach().to(self._groups.device)
                self.sent[record] = encoding.encode(shard, scale, self._groups.shard_mesh, module)
            targets += places[record]
            sources += self.sent[record]
        if targets:
            _torch.tensors.foreach_copy_(targets, sources)

    def _prepare(self, first: Record) -> None:
        """For all the weights of its model, since one collective finds the scales of all."""
        if first not in (modules := self._find(first.model)):
            raise ShardingError(f"{first.name} has left its module, which its subclass needs in order to send it.")
        dtypes = {record: record.encoding.float8_dtype for record in modules}  # type: ignore[union-attr]
        scales = self._scales({record: dtype for record, dtype in dtypes.items() if dtype is not None})
        for record, module in modules.items():
            self._prepared[record] = stamp([record.reference()]), module, scales.get(record)
            self.sent.pop(record, None)

    def _scales(self, dtypes: Mapping[Record, torch.dtype]) -> dict[Record, Tensor]:
        if not dtypes:
            return {}
        from torchao.float8.float8_utils import amax_to_scale

        shards = [shard if (shard := record.shard.detach()).numel() else shard.new_zeros(1) for record in dtypes]
        largest = torch.stack(_torch.tensors.foreach_norm(shards, torch.inf)).to(self._groups.device, torch.float32)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._groups.shard)
        scales = {dtype: amax_to_scale(largest, dtype).unbind() for dtype in set(dtypes.values())}
        return {record: scales[dtype][position] for position, (record, dtype) in enumerate(dtypes.items())}
