"""Expert parallelism for FSDP2, with the dispatch of transformers."""

from __future__ import annotations

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

EXPERT_RANKS = 2


def divide(model: nn.Module, device: str, label: str) -> None:
    """Also shards each rank's experts over the ranks that hold the same ones."""
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    ranks, names = dist.get_world_size(), [f"{name}_{label}" for name in ("shard", "experts", "tensors")]
    mesh = init_device_mesh(device, (ranks // EXPERT_RANKS, EXPERT_RANKS, 1), mesh_dim_names=names)
    layers = {name: module for name, module in model.named_modules() if name.endswith(".experts")}
    plan = {f"{name}.{own}": "grouped_gemm" for name, layer in layers.items() for own, _ in layer.named_parameters()}
    plan |= dict.fromkeys(layers, "ep_dispatch_experts")
    apply_expert_parallelism(model, mesh[names[1]], mesh[names[2]], plan, "all_to_all")
    for layer in layers.values():
        fully_shard(layer, mesh=mesh[names[0]])
        layer.set_gradient_divide_factor(ranks)
        # gloo cannot scale as it adds.
        layer.set_force_sum_reduction_for_comms(device == "cpu")
