"""Whatever follows attention is either divided rightly, or refused by name."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp_compile
from tests.harness import assert_matches, compiled, run_cases
from yafsdp_compile import RankMismatchError, ShardingError
from yafsdp_compile.passes import split_tokens
from yafsdp_compile.testing import graph_text, trace

WIDTH = 12


class Attends(nn.Module):
    """`after(self, y, ids)` gives the result."""

    def __init__(self, after=lambda self, y, ids: y.square().mean(), heads=2, mask=lambda ids: {"is_causal": True}):
        super().__init__()
        self.after, self.heads, self.mask = after, heads, mask
        self.table, self.places = nn.Embedding(WIDTH, WIDTH), nn.Parameter(torch.randn(16, WIDTH))
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, embedded=None):
        rows, length = ids.shape
        x = (self.table(ids) if embedded is None else embedded) + self.places[:length]
        q, k, v = self.qkv(x).view(rows, length, 3, self.heads, WIDTH // self.heads).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, **self.mask(ids))
        return self.after(self, self.head(x + y.transpose(1, 2).reshape(rows, length, WIDTH)), ids)


def tokens(seed, length=7):
    return torch.randint(WIDTH, (2, length), generator=torch.Generator().manual_seed(seed))


def split(model, **options):
    return compiled(yafsdp_compile.shard(model, context_ranks=dist.get_world_size()), options=options)


def matches(after=Attends.__init__.__defaults__[0], lengths=(7,), options=(), read=lambda y: y, **settings):
    def step(model, rank, number):
        loss = read(model(tokens(number, lengths[number]))).sin().sum()
        loss.backward()
        return loss

    assert_matches(
        lambda: Attends(after, **settings).double(),
        step,
        lambda model: split(model, **dict(options)),
        steps=len(lengths),
    )


def shifted(self, y, ids):
    return F.cross_entropy(y[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), ignore_index=3)


HANDLED = {
    "all tokens": lambda self, y, ids: y,
    "shifted labels": shifted,
    "classes second": lambda self, y, ids: F.cross_entropy(
        y.mT, ids, self.places[0].detach().abs(), label_smoothing=0.1
    ),
    "each token's loss": lambda self, y, ids: F.cross_entropy(y.mT, ids, reduction="none").cumsum(1),
    "regression": lambda self, y, ids: F.mse_loss(y[:, 2:], self.places[None, 2 : y.shape[1]].expand(2, -1, -1)),
    "pooling": lambda self, y, ids: (y * (ids > 3)[..., None]).sum(1) / y.size(1) + y.mean((0, 1)),
    "first and last": lambda self, y, ids: y[:, 0] * y[:, -1] + y[:, -1:].squeeze(1),
    "last real token": lambda self, y, ids: y[..., :1][torch.arange(2), ids[:, 0] % 5],
    "tokens first": lambda self, y, ids: F.layer_norm(y.transpose(0, 1).flatten(0, 1), [WIDTH]).topk(2).values,
    "products": lambda self, y, ids: torch.einsum("btd,ed->bet", F.normalize(y, dim=-1), self.places).softmax(1),
    "complex": lambda self, y, ids: torch.view_as_real(torch.view_as_complex(y.view(2, -1, 6, 2)) * 1j),
    "in place": lambda self, y, ids: F.relu((y * 2).add_(ids[..., None]), inplace=True).type_as(y),
    "a slope at a dropped token": lambda self, y, ids: (y - y[:, :1])[:, 1:].square().sum(-1).sqrt().mean(),
    "and at the last, with a weight": lambda self, y, ids: (
        ((y - y[:, -1:])[:, :-1] * self.places[0]).square().sum(-1).sqrt()
    ),
    "checkpoint": lambda self, y, ids: checkpoint(lambda z: z.view(2, z.size(1), 3, 4).mean(1), y, use_reentrant=False),
}
REFUSED = {
    "conv1d": lambda self, y, ids: F.conv1d(y.mT, self.head.weight[..., None].expand(-1, -1, 2)),
    "matmul": lambda self, y, ids: y @ y.mT,
    "batch_norm": lambda self, y, ids: F.batch_norm(y.mT, None, None, training=True),
    "layer_norm": lambda self, y, ids: F.layer_norm(y, y.shape[1:]),
    "reshape": lambda self, y, ids: y.reshape(2, WIDTH, -1) @ self.places[: y.shape[1]],
    "flip": lambda self, y, ids: y.flip(1, 2),
    "fft_rfft": lambda self, y, ids: torch.fft.rfft(y, dim=1).abs(),
}


MASKS = {
    "no mask": lambda ids: {},
    "causal": lambda ids: {"is_causal": True},
    "unproved": lambda ids: {"attn_mask": ids[:, None, :, None] >= ids[:, None, None, :]},
    "a bias for each head": lambda ids: {"attn_mask": torch.arange(2 * 49).double().view(2, 7, 7).sin()},
    "padding": lambda ids: {"attn_mask": (ids > 4)[:, None, None]},
}


def _named(name, **settings):
    matches(**({"mask": MASKS[name]} if name in MASKS else {"after": HANDLED[name]}), **settings)


def named(name, **settings):
    return functools.partial(_named, name, **settings)


def test_operators_that_mix_tokens_in_known_ways():
    run_cases(2, *map(named, HANDLED))


def test_lengths_that_change_and_fewer_tokens_than_ranks():
    run_cases(
        3, *(named(name, lengths=(6, 7, 2)) for name in ("shifted labels", "pooling", "first and last", "all tokens"))
    )


def distances_within(self, y, ids):
    """The first rank has no token of the slice."""
    return ((y - y[:, 2:3]) * (y - y[:, -1:]))[:, 3:][:, :-1].square().sum(-1).sqrt().mean()


def test_a_rank_with_no_token_of_a_slice():
    run_cases(3, functools.partial(matches, distances_within))


def test_a_changing_length_may_leave_each_rank_one_token():
    run_cases(2, functools.partial(matches, lengths=(5, 2)))


def test_any_mask_with_more_ranks_than_heads():
    run_cases(4, *map(named, MASKS))


@pytest.mark.parametrize("name", REFUSED)
def test_another_operator_is_refused_with_its_line(name):
    line = REFUSED[name].__code__.co_firstlineno
    with pytest.raises(ShardingError, match=rf"at {name} \(.*test_split_tokens.py:{line}\)"):
        yafsdp_compile.explain(Attends(REFUSED[name]), tokens(0), context_ranks=2, options={"inductor": False})


def writes_to_a_slice(self, y, ids):
    y[:, 1:].mul_(2)
    return y


def writes_to_a_view_of_few_numbers(self, y, ids):
    (sums := y.sum(-1))[:, ::2].mul_(2)
    return sums


@pytest.mark.parametrize("after", [writes_to_a_slice, writes_to_a_view_of_few_numbers])
def test_a_write_to_some_tokens_is_refused(after):
    with pytest.raises(ShardingError, match="changed in place"):
        yafsdp_compile.explain(Attends(after), tokens(0), context_ranks=2)


def outside_the_graph():
    matches(lambda self, y, ids: y, read=lambda y: y.cumsum(1))


def with_logits(self, y, ids):
    logits = self.head(y)
    return shifted(self, logits, ids), logits


def logits_beside_a_loss(**options):
    for read in (lambda pair: pair[0], lambda pair: pair[0] + pair[1].cumsum(1)):
        matches(with_logits, options=options, read=read)


def the_gradient_of_an_input():
    def step(model, rank, number):
        x = torch.randn(2, 7, WIDTH, generator=torch.Generator().manual_seed(0), requires_grad=True)
        (model(tokens(0), x) + model.table(tokens(0)).sum()).backward()
        return x.grad

    assert_matches(Attends, step, split, steps=1)


def a_draw_for_each_row():
    torch.manual_seed(0)
    model = split(Attends(lambda self, y, ids: y * 0 + torch.rand(2, 1, 1) + torch.empty(2, 1, 1).uniform_()))
    torch.manual_seed(dist.get_rank())
    result = model(tokens(0))
    assert torch.equal(result, result[:, :1, :1].expand_as(result))


def test_code_around_the_graph_sees_one_process():
    chunked = functools.partial(logits_beside_a_loss, peak_memory="1GiB")
    run_cases(2, outside_the_graph, logits_beside_a_loss, chunked, the_gradient_of_an_input, a_draw_for_each_row)


def tokens_first(self, y, ids):
    return y.transpose(0, 1).contiguous().transpose(0, 1)


class HeadsFirst(Attends):
    def forward(self, ids):
        x = self.table(ids).unflatten(2, (2, -1)).transpose(1, 2).contiguous()
        y = F.scaled_dot_product_attention(x, x, x) * 2
        y.view(4, -1, WIDTH // 2).add_(1)
        return y


def strides_are_kept():
    matches(tokens_first, read=lambda y: y.transpose(0, 1).view(-1))
    matches(lambda *given: (given[1].mean(), tokens_first(*given)), read=lambda pair: pair[1].transpose(0, 1).view(-1))
    assert_matches(HeadsFirst, lambda model, rank, number: model(tokens(0)).view(-1).sum(), split, steps=1)


def a_group_has_no_rows(after, **options):
    def step(model, rank, number):
        (loss := model(tokens(number)[: 2 * (rank // 2)]).sum()).backward()
        return loss

    def prepare(model):
        return compiled(yafsdp_compile.shard(model, context_ranks=2), options=options)

    assert_matches(lambda: Attends(after), step, prepare, steps=1)


def summed(self, y, ids):
    return F.cross_entropy(self.head(y)[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")


def inside_unsharded_one_rank_may_call_alone():
    torch.manual_seed(0)
    model = split(Attends())
    expected = model(tokens(0))
    with yafsdp_compile.unsharded(model), torch.no_grad():
        if dist.get_rank() == 1:
            torch.testing.assert_close(model(tokens(0)), expected)


def test_strides_and_a_call_on_whole_weights():
    run_cases(2, strides_are_kept, inside_unsharded_one_rank_may_call_alone)


@pytest.mark.long
def test_a_group_may_have_no_rows():
    empty = [functools.partial(a_group_has_no_rows, after) for after in (summed, tokens_first)]
    run_cases(4, *empty, functools.partial(a_group_has_no_rows, summed, peak_memory="1GiB"))


def other_batches():
    torch.manual_seed(0)
    model, is_odd = compiled(yafsdp_compile.shard(Attends(with_logits), context_ranks=2)), dist.get_rank() == 3
    for odd, message in ((tokens(0).flip(1), "different values"), (tokens(0, 9), "different shapes")):
        with pytest.raises(RankMismatchError, match=rf"\(2 and 3\).*{message}.*DistributedSampler"):
            model(odd if is_odd else tokens(0))
    sampler = torch.utils.data.DistributedSampler(range(8), num_replicas=4 // 2, rank=dist.get_rank() // 2)
    loss, logits = model(tokens(next(iter(sampler))))
    with pytest.raises(RankMismatchError, match="a read of all tokens"):
        logits.argmax(-1) if is_odd else loss.backward()


def test_other_batches_and_a_read_on_one_rank_are_told_to_all():
    run_cases(4, other_batches)


def test_attention_that_no_kernel_takes_is_refused():
    with pytest.raises(ShardingError, match=r"at softmax .*sdpa"):
        yafsdp_compile.explain(Written(), tokens(0), context_ranks=2)


class Written(Attends):
    def forward(self, ids):
        x = self.table(ids)[:, None]
        return (x @ x.mT).softmax(-1).square() @ x


def test_no_rank_holds_all_tokens_of_an_activation():
    graph = trace(Attends(shifted), tokens(0, 16), before=split_tokens, context_ranks=2, options={"inductor": False})
    split_tokens(graph)
    values = (node.meta.get("example_value") for node in graph.module.graph.nodes)
    assert {one.shape[1] for one in values if getattr(one, "shape", ())[::2] == (2, WIDTH)} == {8}
    assert "attend_across" in graph_text(graph, full=True)
