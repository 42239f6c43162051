"""`torch.compiler.reset` clears Dynamo's callbacks, but the backend must still act before a trace."""

import pytest
import torch
from torch import nn
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import BackendCompilerFailed

from yafsdp_compile.backend import yafsdp

seen = []


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = True

    def forward(self, x):
        comptime(lambda _: seen.append(torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint))
        return x + 1


def in_place(model, **options):
    model.compile(backend=yafsdp, options=options)
    return model


def wrapped(model, **options):
    return torch.compile(model, backend=yafsdp, options=options)


@pytest.mark.parametrize("prepare", [in_place, wrapped])
@pytest.mark.parametrize("resets_after_compile", [False, True])
def test_the_first_trace_after_a_reset_is_prepared_for(prepare, resets_after_compile):
    seen.clear()
    torch.compiler.reset()
    wrong, right = prepare(Checkpointed(), inducter=False), prepare(Checkpointed(), inductor=False)
    if resets_after_compile:
        torch.compiler.reset()
    with pytest.raises(BackendCompilerFailed, match="Did you mean 'inductor'"):
        wrong(torch.ones(1))
    assert not seen
    right(torch.ones(1))
    assert seen == [True]


def test_a_reset_still_clears_other_callbacks():
    other = torch._dynamo.on_compile_start(lambda _: None)
    torch.compiler.reset()
    assert other not in torch._dynamo.callback_handler.start_callbacks
