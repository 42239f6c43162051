"""Which of the user's checkpoints `peak_memory` may leave out."""

import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpoints

import yafsdp_compile as yafsdp

checkpoint = functools.partial(checkpoints.checkpoint, use_reentrant=False)
selective = functools.partial(checkpoints.create_selective_checkpoint_contexts, [torch.ops.aten.tanh.default])

AROUND = {
    "plain": lambda m, x: checkpoint(lambda y: m.down(m.up(y).tanh()), x),
    "reentrant": lambda m, x: checkpoint(lambda y: m.down(m.up(y).tanh()), x, use_reentrant=True),
    "random": lambda m, x: checkpoint(lambda y: m.down(m.up(y * torch.poisson(y.detach().abs())).tanh()), x),
    "selective": lambda m, x: checkpoint(lambda y: m.down(m.up(y).tanh().sin()), x, context_fn=selective),
    "two": lambda m, x: checkpoint(lambda y: m.down(y).tanh(), checkpoint(lambda y: m.up(y).sin(), x)),
    "a weight that only recomputing reads": lambda m, x: checkpoint(lambda y: m.down(m.up(y.detach()).tanh()), x),
}


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.up, self.down = kind, nn.Linear(8, 23, bias=False), nn.Linear(23, 8, bias=False)

    def forward(self, x):
        return x + AROUND[self.kind](self, x)


def products_in_backward(kind, **options):
    with torch.device("meta"):
        model, x = nn.Sequential(*(Block(kind) for _ in range(3))), torch.zeros(7, 8, requires_grad=True)
    regions = yafsdp.explain(model, x, world_size=2, options=options).regions
    return sum("mm" in str(node.target) for region in regions for node in region.graphs.backward.graph.nodes)


@pytest.mark.parametrize("kind", AROUND)
def test_with_room_only_a_plain_checkpoint_recomputes_less(kind):
    usual, with_room = products_in_backward(kind), products_in_backward(kind, peak_memory="1GiB")
    assert with_room < usual if kind in ("plain", "reentrant") else with_room == usual


def test_torchs_own_budget_leaves_checkpoints_alone():
    usual = products_in_backward("plain")
    with torch._functorch.config.patch(activation_memory_budget=0.99):
        assert products_in_backward("plain") >= usual
