"""FSDP2 at its best where activations dominate: the blocks, the head and the loss are all compiled."""

from __future__ import annotations

import functools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts


class _HeadAndLoss(nn.Module):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(hidden).flatten(0, 1).float(), targets.flatten())


class _Model(nn.Module):
    """Takes the arguments of the model that it was made from."""

    def __init__(self, body: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.body, self.tail = body, _HeadAndLoss(head)

    def forward(self, tokens=None, targets=None, input_ids=None, labels=None, position_ids=None):
        if tokens is not None:
            return self.tail(self.body(tokens), targets)
        hidden = self.body(input_ids=input_ids, position_ids=position_ids).last_hidden_state
        return SimpleNamespace(loss=self.tail(hidden, F.pad(labels, (0, 1), value=-100)[:, 1:]))


def _save_products(ctx, operator, *args, **kwargs) -> CheckpointPolicy:
    is_costly = operator is torch.ops.aten.mm.default or "scaled_dot_product" in operator.__name__
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


def shard(model: nn.Module, mesh: DeviceMesh, checkpointing: str, backend: str) -> nn.Module:
    """`checkpointing` is "none", "selective", which saves only matrix products and attention, or "full"."""
    if hasattr(model, "lm_head"):
        whole, embedding = _Model(model.model, model.lm_head), model.model.embed_tokens
    else:
        whole, embedding, model.head = _Model(model, model.head), model.embedding, nn.Identity()
    # transformers sets a context variable in each layer, which would keep a checkpointed one uncompiled.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    selective = {"context_fn": functools.partial(create_selective_checkpoint_contexts, _save_products)}
    for number, block in enumerate(whole.body.layers):
        if checkpointing != "none":
            block = checkpoint_wrapper(block, **(selective if checkpointing == "selective" else {}))
        whole.body.layers[number] = fully_shard(torch.compile(block, backend=backend, dynamic=False), mesh=mesh)
    whole.tail.compile(backend=backend)
    fully_shard(embedding, mesh=mesh)
    fully_shard(whole.tail, mesh=mesh, reshard_after_forward=False)
    return fully_shard(whole, mesh=mesh)
