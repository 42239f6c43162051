"""With `context_ranks`, tokens share a random draw just where they would in one process, whatever the seeds."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp_compile
from tests.harness import assert_matches, run_cases, whole
from tests.passes.dynamo.test_split_tokens import WIDTH, Attends, split, tokens
from yafsdp_compile import ShardingError

LENGTH = 16

# Each takes ones of the shape [rows, tokens, width].
SHARED = {
    "dropout1d": lambda x: F.dropout1d(x.mT).mT,
    "in place": lambda x: F.dropout1d(x.mT, inplace=True).mT,
    "dropout2d": lambda x: F.dropout2d(x.mT[..., None])[..., 0].mT,
    "dropout3d of one row": lambda x: F.dropout3d(x.permute(2, 0, 1)[..., None])[..., 0].permute(1, 2, 0),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x.mT, training=True).mT,
    "a large mask of weights": lambda x: x @ F.dropout(x.new_ones(WIDTH, 30)),
    "flags": lambda x: x * torch.empty(WIDTH, dtype=torch.bool).bernoulli_(),
    "beside dropout": lambda x: x * torch.rand(WIDTH) + 0 * F.dropout(x),
}
APART = {
    "dropout": F.dropout,
    "of whole tokens": lambda x: F.dropout1d(x),
    "noise": torch.randn_like,
    "from sizes": lambda x: x * torch.rand(x.shape),
    "in a checkpoint": lambda x: checkpoint(F.dropout, x, use_reentrant=False),
}


def drawn(function, seed, inductor=False):
    torch.manual_seed(0)
    model = split(Attends(lambda self, y, ids: function(y * 0 + 1)), inductor=inductor)
    torch.manual_seed(seed)
    return [model(tokens(0, LENGTH)) for _ in range(2)]


def is_shared(name, inductor=False):
    for result in drawn(SHARED[name], dist.get_rank(), inductor):
        assert torch.equal(result, result[:, :1].expand_as(result)) and result.std() > 0


def is_apart(name, inductor=False):
    first, second = drawn(APART[name], 0, inductor)
    assert not torch.equal(*first.chunk(2, 1)) and not torch.equal(first, second)
    dist.all_gather_object(later := [None] * dist.get_world_size(), (torch.initial_seed(), torch.rand(3).tolist()))
    assert later[0] == later[1] and later[0][0] == 0


class EqualHeads(nn.Linear):
    def forward(self, x):
        x = super().forward(x)[:, None].expand(-1, 2, -1, -1)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def heads_draw_apart():
    torch.manual_seed(0)
    result = split(EqualHeads(4, 4))(torch.randn(1, LENGTH, 4))
    assert not torch.equal(result[:, 0], result[:, 1])


def whole_draws_are_those_of_one_process():
    def step(model, rank, number):
        torch.manual_seed(number)
        (loss := model(tokens(number))).backward()
        return loss

    assert_matches(lambda: Attends(lambda self, y, ids: F.dropout1d(y.mT).square().mean()), step, split)


def recomputing_draws_the_same():
    """The loss is linear in the head's bias, so that one's gradient tells which mask backward had."""
    torch.manual_seed(0)
    model = split(Attends(lambda self, y, ids: F.dropout(y)))
    result = checkpoint(model, tokens(0, LENGTH), use_reentrant=False)
    result.sum().backward()
    torch.testing.assert_close(whole(model.head.bias.grad), 2.0 * (result != 0).sum((0, 1)))


def a_graph_without_draws_leaves_the_generator():
    model, state = split(Attends()), torch.get_rng_state()
    model(tokens(0))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.long
def test_which_draws_are_shared():
    run_cases(
        2,
        *(functools.partial(is_shared, name) for name in SHARED),
        *(functools.partial(is_apart, name) for name in APART),
        heads_draw_apart,
        whole_draws_are_those_of_one_process,
        recomputing_draws_the_same,
        a_graph_without_draws_leaves_the_generator,
    )


@pytest.mark.long
@pytest.mark.inductor
def test_through_inductor():
    run_cases(2, functools.partial(is_shared, "beside dropout", True), functools.partial(is_apart, "dropout", True))


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + torch.rand_like(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda self, y, ids: F.feature_alpha_dropout(y[:, None], training=True), "feature_alpha_dropout"),
        (lambda self, y, ids: y * Noisy.apply(self.head.bias), "random numbers"),
    ],
)
def test_a_draw_that_cannot_be_shared_is_refused(after, message):
    with pytest.raises(ShardingError, match=message):
        yafsdp_compile.explain(Attends(after), tokens(0), context_ranks=2)
