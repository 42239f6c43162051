"""A model whose first call is verified may be called by another such."""

import copy
from unittest import mock

import torch
from torch import nn

from tests.harness import assert_same_gradients, run_cases
from yafsdp_compile import _torch, shard, verification
from yafsdp_compile.integrations.verifying import verify_first_call


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 6)), nn.Linear(6, 3)

    def forward(self, x, calls_inner):
        x = self.first(x)
        return self.last(self.outside_the_graph(x) if calls_inner else x).square().mean()

    @torch.compiler.disable
    def outside_the_graph(self, x):
        return self.inner(x)


def verified(*calls):
    torch.manual_seed(0)
    model, x = Outer(), torch.randn(5, 6)
    reference = copy.deepcopy(model)
    for part in (model.inner, model):
        _torch.stack.compile_in_place(shard(part), backend="yafsdp", options={"inductor": False})
        verify_first_call(part)
    with mock.patch.object(verification, "verify_step", wraps=verification.verify_step) as check:
        for calls_inner in calls:
            for one in (model, reference):
                one(x, calls_inner).backward()
    assert_same_gradients(model, reference)
    return [type(call.args[0]) for call in check.call_args_list]


def it_is_checked_with_its_caller():
    assert verified(True, True) == [Outer]


def or_by_itself_if_the_first_batch_went_past_it():
    assert verified(False, False, False, True, True) == [Outer, nn.Sequential]


def test_a_part_is_verified_once():
    run_cases(2, it_is_checked_with_its_caller, or_by_itself_if_the_first_batch_went_past_it)
