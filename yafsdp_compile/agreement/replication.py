"""Keeps what is not sharded equal on all ranks, as DDP does: replicated parameters and buffers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.agreement.buffers import Buffers, Vote
from yafsdp_compile.distributed.meetings import Activity, digest, from_each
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


def is_own_hook(hook: object) -> bool:
    return isinstance(hook, _Hook)


def is_replicated(parameter: Tensor) -> bool:
    return any(map(is_own_hook, _torch.tensors.accumulation_hooks(parameter)))


class Replication:
    """`meet` meets the other ranks, and `in_backward` has the running backward end with `after_backward`."""

    def __init__(
        self, groups: Groups, changes: ChangeDetector, meet: Callable[..., Any], in_backward: Callable[[], object]
    ) -> None:
        self._groups, self._changes, self._meet, self._in_backward = groups, changes, meet, in_backward
        self._parameters: weakref.WeakValueDictionary[Key, Tensor] = weakref.WeakValueDictionary()
        self._touched: dict[int, tuple[Key, Tensor]] = {}
        # The models that have had such parameters, and the keys of the gradients that were last averaged.
        self._models: set[int] = set()
        self._usual: list[Key] | None = None
        # By model, and the models that have not trained since their buffers were last broadcast.
        self._buffers: dict[int, Buffers] = {}
        self._broadcast: set[int] = set()
        self._hows: dict[int, bool | None] = {}

    def add(self, key: Key, parameter: Tensor) -> None:
        if is_replicated(parameter) or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        self._parameters[key], trains = parameter, parameter.requires_grad
        # A copy of a model may exist on some ranks only, and so counts only once it trains.
        self._models |= {key[0]} if key[0] >= 0 else set()
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(_Hook(self, key))
        parameter.requires_grad_(trains)

    def touch(self, key: Key, parameter: Tensor) -> None:
        self._touched[id(parameter)] = key, parameter
        self._in_backward()

    def average_those_of(self, module: nn.Module) -> None:
        """For gradients that were added to `.grad` past autograd."""
        own = set(map(id, module.parameters()))
        self._touched.update({id(one): (key, one) for key, one in self._parameters.items() if id(one) in own})
        if self._touched:
            with torch.no_grad():
                self.after_backward()

    def after_backward(self, ended: Collection[int] = ()) -> None:
        """Averages every gradient that any rank has added to. What earlier backwards left in it is equal already.

        All ranks are known to have `ended` a backward of these models. If it is like the last, they need not meet.
        """
        self._broadcast.clear()
        if not self._models and not self._touched:
            return
        touched = sorted((one for one in self._touched.values() if one[1].grad is not None), key=lambda one: one[0])
        self._touched = {}
        keys, parameters = [key for key, _ in touched], [parameter for _, parameter in touched]
        trained = sorted(key for key, one in self._parameters.items() if key[0] >= 0 and one.requires_grad)
        if self._models.issubset(ended) and trained == self._usual and set(keys) <= set(trained):
            self._average([self._parameters[key] for key in trained])
            return
        intent = {"about to run": "the average of replicated gradients"}
        highest, negated_lowest = self._meet(Activity.OTHER, intent, [own := digest(keys), -own])
        if highest != -negated_lowest:
            keys = sorted(set().union(*from_each(self._groups.side, keys)))
            parameters = [dict(touched).get(key, self._parameters[key]) for key in keys]
        self._usual = keys
        self._average(parameters)

    def _average(self, parameters: Sequence[Tensor]) -> None:
        """A gradient that no rank has stays `None`. Only a rank that lacks one waits for the device to learn that."""
        if not parameters:
            return
        gradients = [torch.zeros_like(one) if one.grad is None else one.grad.to_dense() for one in parameters]
        reached = torch.ones(len(parameters), dtype=gradients[0].dtype, device=gradients[0].device)
        if lacking := [place for place, one in enumerate(parameters) if one.grad is None]:
            reached[lacking] = 0

        def average(flat: Tensor, group: dist.ProcessGroup) -> None:
            dist.all_reduce(flat.div_(group.size()), group=group)

        self._in_flat_buffers([*gradients, reached], average)
        for parameter, gradient, is_reached in zip(parameters, gradients, reached.tolist() if lacking else repeat(1)):
            if is_reached:
                parameter.grad = gradient
            else:
                self._usual = None

    def keep_buffers_equal(self, model: int, root: nn.Module, how: bool | None) -> None:
        """`how` is the argument `broadcast_buffers` of `shard`. If it is `None`, an earlier call's holds."""
        if how is None:
            how = self._hows.get(model)
        self._hows[model] = how
        self._buffers.pop(model, None)
        if how is not False:
            self._buffers[model] = Buffers(root, self._groups.device, share_all=bool(how))
            weakref.finalize(root, self._buffers.pop, model, None)

    def propose_broadcast(self, model: int, may_wait: bool) -> int:
        """Before each forward: a digest of what this rank would broadcast, or 0 if it needs nothing."""
        is_due = model not in self._broadcast and model in self._buffers
        if is_due and self._buffers[model].wants_sharing(self._changes, may_wait):
            return digest([(key, vote) for key, (_, vote) in self._buffers[model].votes().items()])
        return 0

    def note_forward(self, model: int) -> None:
        self._broadcast.add(model)

    def broadcast_buffers(self, model: int, is_agreed: bool) -> None:
        """It `is_agreed` if all ranks have proposed the same."""
        is_due = model not in self._broadcast
        if (buffers := self._buffers.get(model)) is None:
            return
        own = buffers.votes()
        votes = [(key, Vote.CONSTANT if vote is Vote.SHARED and not is_due else vote) for key, (_, vote) in own.items()]
        # A cache that each rank sizes for its own batches stays its own.
        tables = [dict(one) for one in ([votes] if is_agreed else from_each(self._groups.side, votes))]
        common = [key for key in tables[0] if max(table.get(key, Vote.OWN) for table in tables) == Vote.SHARED]

        def broadcast(flat: Tensor, group: dist.ProcessGroup) -> None:
            dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)

        with torch.inference_mode():
            # Through `.data`, since an earlier forward may have saved them for a backward that is still to come.
            self._in_flat_buffers([own[key][0].data for key in common], broadcast)
        if is_due:
            buffers.note_equal()

    def _in_flat_buffers(self, tensors: Sequence[Any], collective: Callable[[Tensor, dist.ProcessGroup], None]) -> None:
        tensors = [_torch.distributed.local_tensor(one) for one in tensors]
        for dtype in dict.fromkeys(one.dtype for one in tensors if one.numel()):
            alike = [one for one in tensors if one.dtype == dtype]
            flat = torch.cat([one.reshape(-1) for one in alike]).to(self._groups.device)
            for group in self._groups.mesh.get_all_groups():
                collective(flat, group)
            for one, value in zip(alike, flat.split([one.numel() for one in alike])):
                one.copy_(value.view(one.shape))
