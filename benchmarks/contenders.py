"""Sets each system up as its own manual advises, behind one interface."""

from __future__ import annotations

import contextlib
import functools
import os
import re

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import BackwardPrefetch, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks import compiled_fsdp, fsdp_experts, simple_fsdp
from benchmarks.settings import ABLATIONS, CHECKPOINTING, SCHEDULE_ABLATIONS, Entry
from benchmarks.workloads import Workload


def ranks_per_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))


class Contender:
    def __init__(
        self, entry: Entry, workload: Workload, model: nn.Module, device: torch.device, inductor: bool
    ) -> None:
        self.entry, self.workload, self.device = entry, workload, device
        self.compiles = entry.system not in ("fsdp1", "fsdp2")
        # A trained weight has a gradient and two AdamW moments beside it.
        state = sum(p.nbytes * (4 if p.requires_grad else 1) for p in model.parameters())
        self.shard_bytes = state // (ranks_per_host() if entry.layout == "hybrid" else dist.get_world_size())
        wrap = _yafsdp if entry.system.startswith("yafsdp") else _peer
        self.model = wrap(entry, model, workload.blocks(model), device, inductor)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=3e-4)

    def forward_backward(self, batches: list[Tensor]) -> Tensor:
        losses = []
        for batch in batches:
            deferred = self.entry.system == "ddp" and batch is not batches[-1]
            with self.model.no_sync() if deferred else contextlib.nullcontext():
                loss = self.workload.loss(self.model, batch) / len(batches)
                loss.backward()
            losses.append(loss.detach())
        return sum(losses)

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def gradient_norm(self) -> float:
        """AdamW ignores the scale of gradients, so losses alone would miss a sum in place of a mean."""
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        for parameter in self.model.parameters():
            if (grad := parameter.grad) is not None:
                squares += (grad.full_tensor() if isinstance(grad, DTensor) else grad).double().square().sum()
        if self.entry.system == "fsdp1":
            dist.all_reduce(squares)
        return squares.sqrt().item()


def _own_mesh(entry: Entry, device: torch.device) -> DeviceMesh:
    """A mesh over new process groups, since yafsdp models on one mesh share an arena that only grows."""
    # Meshes compare by ranks and names, not by their groups.
    label = re.sub(r"\W", "_", entry.name)
    if entry.layout == "hybrid":
        shape = (dist.get_world_size() // ranks_per_host(), ranks_per_host())
        return init_device_mesh(device.type, shape, mesh_dim_names=(f"replicate_{label}", f"shard_{label}"))
    return DeviceMesh.from_group(dist.new_group(), device.type, mesh_dim_names=(f"shard_{label}",))


def _peer(entry: Entry, model: nn.Module, blocks: list[nn.Module], device: torch.device, inductor: bool) -> nn.Module:
    backend = "inductor" if inductor else "aot_eager"
    if entry.system == "compute":
        return torch.compile(model, backend=backend)
    if entry.system == "ddp":
        # Dynamo splits the graph at DDP's buckets, so that all-reduces overlap backward.
        return DistributedDataParallel(torch.compile(model, backend=backend), gradient_as_bucket_view=True)
    if entry.system == "simplefsdp":
        return torch.compile(simple_fsdp.shard(model, _own_mesh(entry, device)), backend=backend)
    if entry.system in CHECKPOINTING:
        return compiled_fsdp.shard(model, _own_mesh(entry, device), entry.system.removeprefix("fsdp2-"), backend)
    if entry.system == "fsdp1":
        # A unit reduces the gradients of all its weights or of none, so adapters are units of their own.
        frozen = not all(p.requires_grad for p in model.parameters())
        trained = [m for m in model.modules() if any(p.requires_grad for p in m.parameters(recurse=False))]
        units = {*blocks, *(trained if frozen else ())}
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=CustomPolicy(lambda module: module in units),
            device_id=device,
            forward_prefetch=True,
            backward_prefetch=BackwardPrefetch.BACKWARD_PRE,
        )
    # FSDP2 prefetches in both directions by default.
    mesh = _own_mesh(entry, device)
    if entry.layout == "experts":
        fsdp_experts.divide(model, device.type, mesh.mesh_dim_names[0])
    for block in blocks:
        if entry.system == "fsdp2-blocks":
            block.compile(backend=backend)
        fully_shard(block, mesh=mesh, reshard_after_forward=ranks_per_host() if entry.layout == "secondary" else True)
    return fully_shard(model, mesh=mesh)


def _yafsdp(entry: Entry, model: nn.Module, blocks: list[nn.Module], device: torch.device, inductor: bool) -> nn.Module:
    options: dict[str, object] = {} if inductor else {"inductor": False}
    if entry.budget:
        key = "peak_memory" if entry.system == "yafsdp-peak" else "memory_budget"
        options[key] = int(entry.budget) if entry.budget.isdecimal() else entry.budget
    if entry.system == "yafsdp-whole":
        options["share_blocks"] = False
    if entry.system == "yafsdp-collective":
        options["transport"] = "collective"
    if entry.system in ABLATIONS:
        options["passes"] = _passes_for(entry.system)
    # The default contender is the bare one-liner.
    if entry.name != "yafsdp":
        from yafsdp_compile import shard

        secondary_ranks = ranks_per_host() if entry.layout == "secondary" else None
        expert_ranks = fsdp_experts.EXPERT_RANKS if entry.layout == "experts" else None
        shard(model, mesh=_own_mesh(entry, device), secondary_ranks=secondary_ranks, expert_ranks=expert_ranks)
    if entry.system != "yafsdp-blocks":
        return torch.compile(model, backend="yafsdp", options=options or None)
    for block in blocks:
        block.compile(backend="yafsdp", options=options or None)
    return model


def _passes_for(ablation: str) -> list:
    from yafsdp_compile.passes import default_passes, schedule, write_gradients_in_place

    passes = list(default_passes())
    # `index` and `remove` raise if the pass is gone, so an ablation cannot quietly change nothing.
    if ablation in SCHEDULE_ABLATIONS:
        passes[passes.index(schedule)] = functools.partial(schedule, **SCHEDULE_ABLATIONS[ablation])
    else:
        passes.remove(write_gradients_in_place)
    return passes
