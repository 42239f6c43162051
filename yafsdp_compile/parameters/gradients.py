"""Brings reduced gradients to `.grad`, or to autograd if anything watches them."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.parameters.accumulation import add_shard_to_deferred, deferred_gradient
from yafsdp_compile.parameters.records import Record


class BackwardPass:
    """One run of autograd. Only the engine holds it, so it dies when the run ends or raises.

    A GPU's thread may let go of one that has raised only after the caller has gone on. Until then it `is_abandoned`.
    """

    def __init__(self, anchors: Sequence[Any], defers: bool = False) -> None:
        """`anchors` are the nodes of all that are alive. One that `defers` acts as under `no_sync`."""
        self.defers = defers
        self.fills_grads = self.accumulates = _torch.autograd.backward_fills_grads()
        self.has_ended = self.is_abandoned = False
        # The models that it has called, and those of them that it has reduced.
        self.models, self.reduced_models = set[int](), set[int]()
        self.pending: dict[Record, Tensor] = {}
        # Whole gradients from uncompiled code that wait for the rest of their block, each with its weight's cast.
        self.held: dict[Record, tuple[torch.dtype | None, Tensor]] = {}
        self.anchors = list(filter(_torch.autograd.will_run, anchors))
        # The weights whose gradients this rank got by serving others, and those with hooks on their accumulators.
        self.served: set[Record] = set()
        self._hooked = {node.records[i] for node in self.anchors for i in _torch.autograd.hooked_successors(node)}

    def hasten(self, anchors: Sequence[Any]) -> None:
        """Has hooks get each gradient that one graph alone makes, when the next graph has hidden its reduce."""
        if not self.fills_grads or not self._hooks_step(anchors):
            return
        uses = collections.Counter(record for node in anchors for record in node.records)
        for earlier, node in itertools.pairwise(one for one in anchors if one.number is not None):
            if self._hooks_step([node]) and all(uses[record] == 1 for record in node.records):
                node.is_early = True
                _torch.autograd.run_as_number(node, earlier.number)

    @staticmethod
    def _hooks_step(anchors: Sequence[Any]) -> bool:
        return any(_torch.tensors.is_stepped_in_backward(node.records[0].reference()) for node in anchors)

    def writes_grad(self, record: Record) -> bool:
        """Whether we may write `.grad` ourselves, which spares holding a second set of shards."""
        return self.accumulates and record not in self._hooked and not _torch.tensors.are_watched([record.live])[0]

    def is_unwanted(self, record: Record) -> bool:
        """Whether every rank is known to ask for this gradient in another pass."""
        return False

    @functools.cached_property
    def wanted(self) -> set[Record]:
        return {record for node in self.anchors for record in node.records}

    def has_orphans(self) -> bool:
        """Whether another rank's `autograd.grad` or `backward(inputs=...)` may take what nothing here asks for."""
        return not self.fills_grads and bool(self.wanted) and not self.served <= self.wanted

    def hand_over_rest(self) -> None:
        """Gives autograd what no anchor took, because only other ranks used those weights."""
        if self.pending and self.fills_grads:
            parameters = [record.live for record in self.pending]
            gradients = map(_torch.distributed.wrap_like, self.pending.values(), parameters)
            torch.autograd.backward(parameters, list(gradients))
        self.pending.clear()

    def take(self, record: Record, parameter: Tensor) -> Tensor | None:
        if (shard := self.pending.pop(record, None)) is None:
            return None
        gradient: Any = _torch.distributed.wrap_like(shard, parameter)
        if not self.fills_grads and _torch.autograd.is_returned(parameter):
            gradient._mean_for = weakref.ref(parameter)
        return gradient

    def deliver(self, records: Sequence[Record], shards: Sequence[Tensor]) -> None:
        """`shards` are of the mean gradients, and ours to keep."""
        # As in torch, a parameter that was frozen after the forward gets nothing.
        found = [(r, s, p) for r, s in zip(records, shards) if (p := r.reference()) is not None and p.requires_grad]
        sums = []
        for (record, shard, parameter), watched in zip(found, _torch.tensors.are_watched([p for *_, p in found])):
            direct = self.fills_grads and not watched and record not in self._hooked
            earlier = parameter.grad if direct else None
            if direct and earlier is None and record not in self.pending:
                parameter.grad = _torch.distributed.wrap_like(shard, parameter)
            elif direct and _same_layout(earlier, parameter):
                sums.append((earlier, shard))
            elif self.accumulates and deferred_gradient(record) is not None:
                add_shard_to_deferred(record, shard)
            elif record in self.pending:
                self.pending[record].add_(shard)
            else:
                self.pending[record] = shard
        if sums:
            totals, terms = zip(*sums)
            _torch.tensors.foreach_add_(_torch.distributed.local_tensors(totals), terms)


def _same_layout(gradient: Tensor | None, parameter: Any) -> bool:
    return isinstance(gradient, DTensor) and gradient.placements == parameter.placements
