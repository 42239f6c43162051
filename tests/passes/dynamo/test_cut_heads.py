"""What mixes tokens is computed on all of them, for a part of the heads or channels."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import yafsdp_compile
from tests.harness import assert_matches, run_cases
from tests.passes.dynamo.test_split_tokens import WIDTH, Attends, split, tokens
from tests.tiers import tiered
from yafsdp_compile import ShardingError
from yafsdp_compile.passes import split_tokens
from yafsdp_compile.passes.nodes import nodes_of
from yafsdp_compile.testing import trace


def heads(y):
    return y.unflatten(2, (3, 4)).transpose(1, 2)


def kernel(self, size, groups=WIDTH):
    return self.head.weight[:, : WIDTH // groups, None] * torch.arange(1, size + 1)


def quadratic(self, y, ids):
    x = heads(y)
    return self.head((((x @ x.sin().mT).tril() * self.places[0, :3, None, None]) @ x).transpose(1, 2).flatten(2))


def in_chunks(self, y, ids):
    x = F.pad(heads(y), (0, 0, 0, 9 - y.shape[1])).unflatten(2, (3, 3))
    result, state = torch.zeros_like(x), torch.zeros(2, 3, 4, 4, dtype=y.dtype)
    for chunk in range(3):
        own = x[:, :, chunk]
        result[:, :, chunk] = own @ state + torch.linalg.solve_triangular(
            own @ own.mT, own, upper=False, unitriangular=True
        )
        state = state / 2 + own.mT @ own.cos()
    return self.head(result.flatten(2, 3)[:, :, : y.shape[1]].transpose(1, 2).flatten(2)).tanh() + state.mean()


def joined(self, y, ids):
    both = torch.cat([self.places[None, :3].expand(2, -1, -1), y], 1)
    text, patches = (
        F.scaled_dot_product_attention(*[heads(both)] * 3).transpose(1, 2).flatten(2).split([3, y.size(1)], 1)
    )
    again = self.head(torch.cat([self.head(text), patches], 1))
    again = torch.cat(again.split([3, y.size(1)], 1), 1)
    return F.scaled_dot_product_attention(*[heads(again)] * 3, is_causal=True)[:, :, 3:]


CONVOLUTIONS = {
    "cut off": lambda self, y, ids: F.conv1d(y.mT, kernel(self, 4), self.head.bias, 1, 3, 1, WIDTH)[..., : y.size(1)],
    "padded": lambda self, y, ids: F.conv1d(F.pad(y.mT, (2, 0)), kernel(self, 3, 1)),
    "wider than a part": lambda self, y, ids: F.conv1d(F.pad(y.mT, (6, 0)), kernel(self, 3, 3), dilation=3, groups=3),
    "checkpointed": lambda self, y, ids: checkpoint(
        lambda x: F.conv1d(x.mT, kernel(self, 2), padding=1, groups=WIDTH)[:, :, :-1], y, use_reentrant=False
    ),
}
BY_HEADS = {
    "cumsum": lambda self, y, ids: self.head(y.cumsum(1) * y),
    "softmax": lambda self, y, ids: y.softmax(1),
    "roll": lambda self, y, ids: self.head(y.roll(1, 1) + y),
    "differences": lambda self, y, ids: y[:, 1:] - y[:, :-1],
    "steps": lambda self, y, ids: y[:, ::2].sum(),
    "twice": lambda self, y, ids: self.head(torch.cat([y, y.sin()], 1).flip(1)),
    "across the heads afterwards": lambda self, y, ids: heads(y).cumsum(2).softmax(1).cumsum(2).roll(1, 1),
    "a factor for each place": lambda self, y, ids: (heads(y).cumsum(2) * torch.arange(3)[:, None, None]).cumprod(2),
    "out of a checkpoint": lambda self, y, ids: self.head(checkpoint(torch.cumsum, y, 1, use_reentrant=False)),
    "into one": lambda self, y, ids: checkpoint(self.head, y.cumsum(1), use_reentrant=False),
    "quadratic": quadratic,
    "in chunks": in_chunks,
    "joined": joined,
}
AFTER = CONVOLUTIONS | BY_HEADS


def named(name, lengths=(7,)):
    """The weights stay, since training would blow the last digits up."""

    def step(model, rank, number):
        (loss := model(tokens(number, lengths[number])).sin().sum()).backward()
        return loss

    still = functools.partial(torch.optim.SGD, lr=0)
    assert_matches(lambda: Attends(AFTER[name]).double(), step, split, still, len(lengths), rtol=1e-9, atol=1e-9)


@pytest.mark.long
def test_on_two_ranks():
    run_cases(2, *(functools.partial(named, name) for name in AFTER))


@pytest.mark.parametrize("name", tiered(AFTER, long=["cut off"], slow=["wider than a part", "in chunks", "joined"]))
def test_lengths_that_change_and_more_ranks_than_heads(name):
    run_cases(4, functools.partial(named, name, (6, 7, 5)))


@pytest.mark.parametrize("name", AFTER)
def test_only_a_result_is_gathered(name):
    graph = trace(Attends(AFTER[name]), tokens(0), before=split_tokens, context_ranks=2, options={"inductor": False})
    split_tokens(graph)
    gathered = [node for node in nodes_of(graph.module) if "all_tokens" in str(node.target)]
    assert all(user.op == "output" for node in gathered for user in node.users)
    assert any("recut" in str(node.target) for node in nodes_of(graph.module)) == (name in BY_HEADS)


def written_before(self, y, ids):
    (x := y * 2).cumsum_(1)
    return x


def written_through_a_view(self, y, ids):
    view = (x := y * 2)[:, ::2]
    x.mul_(2)
    return view


def filled_in(self, y, ids):
    result = torch.zeros_like(y)
    result[:] = y.cumsum(1)
    result[:, ::2] = 0
    return result


REFUSED = {
    "a kernel that looks ahead": lambda self, y, ids: F.conv1d(y.mT, kernel(self, 3, 1), padding=2)[..., 1:-1],
    "padding with ones": lambda self, y, ids: F.conv1d(F.pad(y.mT, (2, 0), value=1.0), kernel(self, 3, 1)),
    "a stride": lambda self, y, ids: F.conv1d(F.pad(y.mT, (2, 0)), kernel(self, 3, 1), stride=2),
    "a state that all heads share": lambda self, y, ids: F.pad(y, (0, 0, 0, 1)).softmax(2).cumsum(1),
    **{one.__name__: one for one in (written_before, written_through_a_view, filled_in)},
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_proved_is_refused_with_its_line(name):
    with pytest.raises(ShardingError, match=r"cannot divide the tokens at .*test_cut_heads.py:\d+"):
        yafsdp_compile.explain(Attends(REFUSED[name]), tokens(0), context_ranks=2, options={"inductor": False})
