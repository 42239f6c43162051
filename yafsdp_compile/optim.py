"""Optimizers that need each matrix whole."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile._torch.distributed import local_tensor
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.sharding import host_meshes

__all__ = ["Muon"]

# What a rank holds of whole matrices at a time, unless one is larger.
_ROUND_NUMEL = 2**26
Box = tuple[slice, ...]


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, with its arguments and its state, for sharded parameters.

    Each matrix goes to one rank, which orthogonalizes it whole and sends the others their parts. So the work is done
    once in the job, and rounded as on one device. Call `step` on every rank.

    A parameter of three dimensions is a stack of experts, and each is a matrix of its own. If the ranks hold whole
    experts, nothing travels.
    """

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        # torch's constructor takes only matrices.
        super().__init__([torch.empty(0, 0)], *args, **kwargs)
        self.param_groups.clear()
        given = list(params)
        for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        torch.optim.Optimizer.add_param_group(self, param_group)
        if shapes := [list(one.shape) for one in self.param_groups[-1]["params"] if one.ndim not in (2, 3)]:
            self.param_groups.pop()
            raise ValueError(f"Muon takes matrices and stacks of them, and not a {shapes[0]}. Give that to AdamW.")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        by_mesh: dict[DeviceMesh | None, list[_Matrix]] = {}
        for group in self.param_groups:
            for parameter in (one for one in group["params"] if one.grad is not None):
                if parameter.is_complex() or parameter.grad.is_sparse:
                    raise RuntimeError("Muon supports neither complex parameters nor sparse gradients.")
                mesh = host_meshes.device_mesh_of(parameter) if _is_cut(parameter) else None
                by_mesh.setdefault(mesh, []).append(_Matrix(parameter, group))
        for matrix in by_mesh.pop(None, ()):
            matrix.apply(matrix.orthogonalized(self._update(matrix)))
        for mesh, matrices in by_mesh.items():
            assert mesh is not None
            if mesh.ndim > 1 and mesh.size() < dist.get_world_size():
                raise ShardingError("Muon needs a mesh of one dimension, or of all ranks. Use torch.optim.Muon.")
            for shares in _rounds(matrices, mesh.size()):
                self._exchange(mesh, shares)
        return loss

    def _update(self, matrix: _Matrix) -> Tensor:
        """Advances the momentum, and returns this rank's part of what is to be orthogonalized."""
        parameter, group = matrix
        state, gradient = self.state[parameter], parameter.grad
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
            gradient = _torch.distributed.local_as(gradient, parameter.placements)
        momentum = local_tensor(state["momentum_buffer"]).lerp_(local_tensor(gradient), 1 - group["momentum"])
        update = local_tensor(gradient).lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        return update.to(torch.bfloat16, copy=update is momentum)

    def _exchange(self, mesh: DeviceMesh, shares: Sequence[Sequence[_Matrix]]) -> None:
        """`shares` has the matrices of each rank of the group."""
        group = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
        rank, places = dist.get_rank(group), _coordinates(mesh)
        device = torch.empty(0, device=mesh.device_type).device

        def sends(matrix: _Matrix, source: int, owner: int) -> bool:
            """Of the ranks that hold the same part, the one that is nearest to the owner does."""
            sides = zip(matrix.parameter.placements, places[source], places[owner])
            return all(own == other for placement, own, other in sides if placement.is_replicate())

        updates = [[(one, self._update(one)) for one in share] for share in shares]
        outgoing = [[part for one, part in share if sends(one, rank, owner)] for owner, share in enumerate(updates)]
        wholes = [torch.empty(one.parameter.shape, dtype=torch.bfloat16, device=device) for one in shares[rank]]
        boxes = [self._boxes_of(one.parameter, places) for one in shares[rank]]
        own = list(zip(shares[rank], wholes, boxes))
        incoming = [[whole[box[i]] for one, whole, box in own if sends(one, i, rank)] for i in range(len(shares))]
        _all_to_all(incoming, outgoing, group, device)
        results = [(one.orthogonalized(whole), box) for one, whole, box in own]
        outgoing = [[result[box[i]] for result, box in results] for i in range(len(shares))]
        _all_to_all([[part for _, part in share] for share in updates], outgoing, group, device)
        for matrix, part in itertools.chain(*updates):
            matrix.apply(part)

    def _boxes_of(self, parameter: Any, places: Sequence[Sequence[int]]) -> list[Box]:
        key = parameter.shape, parameter.placements, parameter.device_mesh
        known = vars(self).setdefault("_boxes", {})
        if key not in known:
            known[key] = [_torch.distributed.local_box(parameter, place) for place in places]
        return known[key]


class _Matrix(NamedTuple):
    parameter: Any
    group: Mapping[str, Any]

    @property
    def work(self) -> int:
        short, long = sorted(self.parameter.shape[-2:])
        return self.parameter.numel() * short * (2 * long + short) // (long or 1) * self.group["ns_steps"]

    def orthogonalized(self, update: Tensor) -> Tensor:
        """It writes over a stack."""
        if update.ndim == 2:
            return _torch.optimizers.orthogonalized(update, self.group)
        for expert in update:
            expert.copy_(_torch.optimizers.orthogonalized(expert, self.group))
        return update

    def apply(self, update: Tensor) -> None:
        rate, shard = float(self.group["lr"]), local_tensor(self.parameter)
        shard.mul_(1 - rate * self.group["weight_decay"])
        shard.add_(update, alpha=-_torch.optimizers.muon_rate(rate, self.group, self.parameter.shape[-2:]))


def _is_cut(parameter: Tensor) -> bool:
    """Whether ranks hold parts of one matrix, or could share the work on it."""
    if not isinstance(parameter, DTensor):
        return False
    return parameter.ndim == 2 or any(getattr(one, "dim", 0) for one in parameter.placements)


def _rounds(matrices: Sequence[_Matrix], ranks: int) -> Iterator[list[list[_Matrix]]]:
    """Deals the matrices out, from the costliest on, each to the rank that has the least to do."""
    loads, shares = [(0, 0, rank) for rank in range(ranks)], [list[_Matrix]() for _ in range(ranks)]
    for matrix in sorted(matrices, key=lambda one: -one.work):
        if loads[0][1] and loads[0][1] + matrix.parameter.numel() > _ROUND_NUMEL:
            yield shares
            loads, shares = [(0, 0, rank) for rank in range(ranks)], [[] for _ in range(ranks)]
        work, numel, rank = loads[0]
        heapq.heapreplace(loads, (work + matrix.work, numel + matrix.parameter.numel(), rank))
        shares[rank].append(matrix)
    yield shares


def _coordinates(mesh: DeviceMesh) -> list[tuple[int, ...]]:
    """In the order of the ranks."""
    places = zip(mesh.mesh.flatten().tolist(), itertools.product(*map(range, mesh.shape)))
    return [place for _, place in sorted(places)]


def _all_to_all(incoming: list[list[Tensor]], outgoing: list[list[Tensor]], group: Any, device: torch.device) -> None:
    """Both have a list of tensors for each rank."""
    receiving, sending = ([sum(one.numel() for one in each) for each in side] for side in (incoming, outgoing))
    received, sent = (torch.empty(sum(side), dtype=torch.bfloat16, device=device) for side in (receiving, sending))
    for tensor, place in _places(outgoing, sent):
        place.copy_(tensor)
    dist.all_to_all_single(received, sent, receiving, sending, group)
    for tensor, place in _places(incoming, received):
        tensor.copy_(place)


def _places(lists: list[list[Tensor]], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    tensors = [*itertools.chain(*lists)]
    return ((one, part.view(one.shape)) for one, part in zip(tensors, flat.split([one.numel() for one in tensors])))
