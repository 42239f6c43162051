"""Checkpointed blocks share their code exactly if they would be compiled alike."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.harness import Stack, batch, compiled, run_cases
from tests.passes.dynamo.test_cut_at_blocks import calls_of_each_graph


def saving(saved):
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if operator in saved else CheckpointPolicy.PREFER_RECOMPUTE

    return functools.partial(create_selective_checkpoint_contexts, policy)


class Selective(Stack):
    def __init__(self, *policies):
        super().__init__(len(policies))
        self.policies = policies

    def forward(self, x):
        x = x * self.head.weight.sum()
        for layer, policy in zip(self.layers, self.policies):
            x = checkpoint(layer, x, use_reentrant=False, context_fn=policy)
        return self.head(x)


def policies_count_by_what_they_are_made_of():
    products, shared = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default}, saving(set())
    build = functools.partial(Selective, saving(products), shared, saving({*products}), shared, shared)
    assert calls_of_each_graph(build)[0] == [1, 1, 2, 3]


class Masked(Stack):
    """Only the first block shows Dynamo that the mask is as long as the batch."""

    def forward(self, x, mask):
        x = x * self.head.weight.sum()
        for layer in self.layers:
            x = checkpoint(lambda x, layer=layer: layer(x) * mask, x, use_reentrant=False)
        return self.head(x)


def masked_step(model, rank, step):
    x = batch(rank, step).repeat(2, 1)[: 3 + step]
    (loss := model(x, (x[:, :1] > 0).clone()).square().mean()).backward()
    return loss


def sizes_that_turn_out_equal_count_once():
    counts, _ = calls_of_each_graph(lambda: Masked(3), masked_step, compiled)
    assert counts == [1, 1, 1, 1, 3, 3]


@pytest.mark.long
def test_checkpointed_blocks():
    run_cases(2, policies_count_by_what_they_are_made_of, sizes_that_turn_out_equal_count_once)
