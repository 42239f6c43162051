"""What we rely on in optimizers."""

import torch
from torch import nn

from yafsdp_compile._torch import optimizers


def test_the_heap_has_each_optimizer_that_owns_groups():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        param_groups = property(lambda self: self.inner.param_groups)

    wrapper = Wrapper(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    found = optimizers.live_optimizers()
    assert wrapper.inner in found and wrapper not in found


def test_the_parts_of_muon_make_its_step():
    weight = nn.Parameter(torch.zeros(5, 3))
    weight.grad = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.Muon([weight], lr=0.1, momentum=0, weight_decay=0)
    (group,) = optimizer.param_groups
    expected = -optimizers.muon_rate(0.1, group, weight.shape) * optimizers.orthogonalized(weight.grad, group).float()
    optimizer.step()
    torch.testing.assert_close(weight.detach(), expected)
