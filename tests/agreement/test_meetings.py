"""How often ranks meet in a steady step with each feature, and what happens to a rank that cannot keep its promise."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import (
    WIDTH,
    Block,
    Stack,
    assert_matches,
    batch,
    compiled,
    device,
    new_mesh,
    plain_step,
    run_cases,
    start_collectives_on_time,
    whole,
)
from tests.scenarios import test_embeddings
from tests.sharding.test_experts import Sparse, moe, uneven_step
from yafsdp_compile.collectives.tokens import Journal
from yafsdp_compile.distributed import meetings
from yafsdp_compile.llama import Llama, LlamaShape

SHAPE = LlamaShape(width=8, layers=3, heads=2, mlp=12, vocabulary=50)


def count_meetings(build, step=plain_step, compile=compiled, **settings):
    """In the last of five steps, each of which must match one process."""
    counts = []

    def counted(model, rank, number):
        with mock.patch.object(meetings, "maximum", wraps=meetings.maximum) as meeting:
            loss = step(model, rank, number)
        counts.append(meeting.call_count)
        return loss

    def prepare(model):
        chosen = {name: value(model) if callable(value) else value for name, value in settings.items()}
        return compile(yafsdp.shard(model, mesh=new_mesh(), **chosen))

    assert_matches(build, counted, prepare, steps=5)
    return counts[-1]


def token_step(model, rank, number, length=7, ranks=2):
    generator = torch.Generator().manual_seed(rank // ranks + 10 * number)
    ids = torch.randint(50, (1, length), generator=generator).to(device())
    (loss := model(ids, ids)).backward()
    return loss


def experts():
    assert count_meetings(moe(3), uneven_step, expert_ranks=2) == 4
    assert count_meetings(moe(2), uneven_step, lambda model: model, expert_ranks=2) == 4


def context():
    assert count_meetings(lambda: Llama(SHAPE), token_step, context_ranks=2) == 4


def embedding_rows():
    def step(model, rank, number):
        return test_embeddings.step(model, rank, number, 3 + rank + number)

    for compile in (compiled, lambda model: model):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            assert count_meetings(lambda: test_embeddings.Decoder(3), step, compile) == 4
        assert exchange.call_count == 10


class Sometimes(Block):
    """Only rank 1 uses one parameter, and in late steps no rank uses another."""

    def __init__(self):
        super().__init__()
        self.extras = nn.ParameterList(torch.ones(WIDTH) for _ in range(2))
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, x):
        return super().forward(x) * self.scale


def replicated_parameters_and_buffers():
    def step(model, rank, number, last=9):
        extras, loss = model.layers[0].extras, model(batch(rank, number)).square().mean()
        (loss := loss + (extras[0].sum() if rank else 0) + (extras[1].sum() if number != last else 0)).backward()
        return loss

    build, settings = lambda: Stack(1, Sometimes), {"replicate": lambda model: [model.layers[0].extras]}
    assert count_meetings(build, step, **settings) <= 4
    count_meetings(build, functools.partial(step, last=2), **settings)


def offloading():
    assert count_meetings(lambda: Stack(3), offload=True) == 4


@pytest.mark.long
def test_a_steady_step_has_four_meetings():
    run_cases(2, experts, context, embedding_rows, replicated_parameters_and_buffers, offloading)


class Skipping(Stack):
    skips = ()

    def forward(self, x):
        x = self.first(x)
        for number, layer in enumerate(self.layers):
            x = x if number in self.skips else layer(x)
        return self.head(x)


def by_layers(model):
    for layer in model.layers:
        layer.compile(backend="yafsdp", options={"inductor": False})
    return model


def all_ranks_may_leave_together():
    def step(model, rank, number):
        model.skips = (1,) * (number == 4)
        return uneven_step(model, rank, number)

    def prepare(model):
        return by_layers(yafsdp.shard(model, mesh=new_mesh(), expert_ranks=2))

    assert_matches(lambda: Skipping(3, Sparse), step, prepare, steps=6)


def goes_on_after(model, step, mishap):
    """After the error, the gradients are those from before it."""
    for _ in range(4):
        model.zero_grad()
        step(model, dist.get_rank(), 0)
    expected = [whole(one.grad) for one in model.parameters()]
    with pytest.raises(yafsdp.RankMismatchError, match="left out exchanges of tokens"):
        with contextlib.suppress(ZeroDivisionError), mishap if dist.get_rank() == 1 else contextlib.nullcontext():
            step(model, dist.get_rank(), 0)
        step(model, dist.get_rank(), 0)
    model.zero_grad()
    step(model, dist.get_rank(), 0)
    torch.testing.assert_close([whole(one.grad) for one in model.parameters()], expected)


def raising_at(count):
    """In the midst of a graph, as when memory runs out."""
    calls, usual = iter(range(count - 1, -1000, -1)), Journal.run
    return mock.patch.object(Journal, "run", lambda *args: (1 / next(calls), usual(*args)))


def one_rank_leaves_the_experts():
    model = by_layers(yafsdp.shard(Skipping(3, Sparse), mesh=new_mesh(), expert_ranks=2))
    goes_on_after(model, plain_step, mock.patch.object(model, "skips", (1,)))
    # In backward, between the two exchanges of the middle layer.
    goes_on_after(model, plain_step, raising_at(9 + 4))


def one_rank_leaves_its_context_group():
    model = compiled(yafsdp.shard(Llama(SHAPE), mesh=new_mesh(), context_ranks=2))
    goes_on_after(model, token_step, raising_at(6))


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "device"), [(4, "cpu"), (2, "cuda")])
def test_leaving_the_contract(ranks, device):
    cases = all_ranks_may_leave_together, one_rank_leaves_the_experts, one_rank_leaves_its_context_group
    run_cases(ranks, *cases, setup=start_collectives_on_time, device=device)
