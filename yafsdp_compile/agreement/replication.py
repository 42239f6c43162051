"""Keeps what is not sharded equal on all ranks, as DDP does: replicated parameters and buffers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from yafsdp_compile import _torch
from yafsdp_compile.agreement.buffers import Buffers, Vote
from yafsdp_compile.distributed.meetings import Activity, agree, digest, from_each
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.parameters.changes import ChangeDetector

# A model's number, and a parameter's name.
Key = tuple[int, str]


class _Hook:
    def __init__(self, replication: Replication, key: Key) -> None:
        self._replication, self._key = replication, key

    @_torch.dynamo.never_traced
    def __call__(self, parameter: Tensor) -> None:
        self._replication.touch(self._key, parameter)


@_torch.dynamo.never_traced
def _in_split_backward(hook: _Hook, reference: weakref.ref[Tensor], gradient: Tensor | None) -> Tensor | None:
    """A zero-bubble schedule adds to `.grad` itself, when it is too late to average. So it gets only zeros to add."""
    stage, parameter = _torch.pipelines.current_backward(), reference()
    if stage is None or stage.wants != "weight" or parameter is None or gradient is None:
        return None
    parameter.grad = gradient.clone() if parameter.grad is None else parameter.grad + gradient
    hook(parameter)
    return torch.zeros_like(gradient)


def is_own_hook(hook: object) -> bool:
    return isinstance(hook, _Hook)


def is_replicated(parameter: Tensor) -> bool:
    return any(map(is_own_hook, _torch.tensors.accumulation_hooks(parameter)))


class Replication:
    """`meet` meets the other ranks, and `in_backward` has the running backward end with `after_backward`."""

    def __init__(
        self, groups: Groups, changes: ChangeDetector, meet: Callable[..., Any], in_backward: Callable[[], object]
    ) -> None:
        self._groups, self._changes, self._meet_outside, self._in_backward = groups, changes, meet, in_backward
        self._parameters: weakref.WeakValueDictionary[Key, Tensor] = weakref.WeakValueDictionary()
        self._touched: dict[int, tuple[Key, Tensor]] = {}
        self._has_parameters = False
        # By model, and the models that have not trained since their buffers were last broadcast.
        self._buffers: dict[int, Buffers] = {}
        self._broadcast: set[int] = set()
        self._hows: dict[int, bool | None] = {}

    def add(self, key: Key, parameter: Tensor) -> None:
        if is_replicated(parameter) or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        self._parameters[key], trains = parameter, parameter.requires_grad
        # A copy of a model may exist on some ranks only, and so counts only once it trains.
        self._has_parameters |= key[0] >= 0
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook := _Hook(self, key))
        parameter.register_hook(
            unserializable_hook(functools.partial(_in_split_backward, hook, weakref.ref(parameter)))
        )
        parameter.requires_grad_(trains)

    def touch(self, key: Key, parameter: Tensor) -> None:
        self._touched[id(parameter)] = key, parameter
        self._in_backward()

    def after_backward(self) -> None:
        """Averages every gradient that any rank has added to. What earlier backwards left in it is equal already."""
        self._broadcast.clear()
        if not self._has_parameters and not self._touched:
            return
        touched = sorted((one for one in self._touched.values() if one[1].grad is not None), key=lambda one: one[0])
        self._touched = {}
        keys, parameters = [key for key, _ in touched], [parameter for _, parameter in touched]
        intent = {"about to run": "the average of replicated gradients"}
        each = self._from_each_unless_equal(keys, lambda votes: self._meet_outside(Activity.OTHER, intent, votes))
        if each is not None:
            parameters = [dict(touched).get(key, self._parameters[key]) for key in sorted(set().union(*each))]
        for parameter in parameters:
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()

        def average(flat: Tensor, group: dist.ProcessGroup) -> None:
            dist.all_reduce(flat.div_(group.size()), group=group)

        self._in_flat_buffers([parameter.grad for parameter in parameters], average)

    def keep_buffers_equal(self, model: int, root: nn.Module, how: bool | None) -> None:
        """`how` is the argument `broadcast_buffers` of `shard`. If it is `None`, an earlier call's holds."""
        if how is None:
            how = self._hows.get(model)
        self._hows[model] = how
        self._buffers.pop(model, None)
        if how is not False:
            self._buffers[model] = Buffers(root, self._groups.device, share_all=bool(how))
            weakref.finalize(root, self._buffers.pop, model, None)

    def wants_broadcast(self, model: int, may_wait: bool) -> bool:
        is_due = model not in self._broadcast and model in self._buffers
        return is_due and self._buffers[model].wants_sharing(self._changes, may_wait)

    def broadcast_buffers(self, model: int, is_wanted: bool) -> None:
        """Before each forward. It `is_wanted` if any rank may want it."""
        is_due = model not in self._broadcast
        self._broadcast.add(model)
        if not is_wanted or (buffers := self._buffers.get(model)) is None:
            return
        own = buffers.votes()
        votes = [(key, Vote.CONSTANT if vote is Vote.SHARED and not is_due else vote) for key, (_, vote) in own.items()]
        intent, remedy = {"about to run": "a broadcast of buffers"}, "Pass every rank the same broadcast_buffers."
        each = self._from_each_unless_equal(
            votes, lambda votes: agree(self._groups.side, digest(intent), intent.copy, remedy, votes)
        )
        # A cache that each rank sizes for its own batches stays its own.
        tables = [dict(one) for one in each or [votes]]
        common = [key for key in tables[0] if max(table.get(key, Vote.OWN) for table in tables) == Vote.SHARED]

        def broadcast(flat: Tensor, group: dist.ProcessGroup) -> None:
            dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)

        with torch.inference_mode():
            # Through `.data`, since an earlier forward may have saved them for a backward that is still to come.
            self._in_flat_buffers([own[key][0].data for key in common], broadcast)
        if is_due:
            buffers.note_equal()

    def _from_each_unless_equal(self, items: list[Any], meet: Callable[[list[int]], Any]) -> list[list[Any]] | None:
        highest, negated_lowest = meet([own := digest(items), -own])
        return None if highest == -negated_lowest else from_each(self._groups.side, items)

    def _in_flat_buffers(self, tensors: Sequence[Any], collective: Callable[[Tensor, dist.ProcessGroup], None]) -> None:
        tensors = [_torch.distributed.local_tensor(one) for one in tensors]
        for dtype in dict.fromkeys(one.dtype for one in tensors if one.numel()):
            alike = [one for one in tensors if one.dtype == dtype]
            flat = torch.cat([one.reshape(-1) for one in alike]).to(self._groups.device)
            for group in self._groups.mesh.get_all_groups():
                collective(flat, group)
            for one, value in zip(alike, flat.split([one.numel() for one in alike])):
                one.copy_(value.view(one.shape))
