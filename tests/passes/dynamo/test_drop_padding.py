"""Padding is left out only where the real tokens' results and all gradients stay the same."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from yafsdp_compile import _torch
from yafsdp_compile.passes import default_passes, padding_ops
from yafsdp_compile.passes.dynamo.drop_padding import drop_padding
from yafsdp_compile.passes.padding_ops import RealTokens

ROWS, WIDTH = 3, 6


def attend(x, keep, window=None, is_causal=True):
    rows, length, _ = x.shape
    queries, keys = torch.arange(length)[:, None], torch.arange(length)
    mask = keep.bool()[:, None, None, :]
    mask = mask & (keys <= queries) if is_causal else mask.expand(rows, 1, length, length)
    mask = mask if window is None else mask & (keys > queries - window)
    heads = x.view(rows, length, 2, -1).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.cos(), heads, mask).transpose(1, 2).reshape(rows, length, -1)


def positions(x):
    return torch.arange(x.shape[1])[None, :, None].float()


def written(x, keep):
    y = attend(x, keep) * 2
    y[..., :2] *= 3
    return y + 1


def flat(x, keep):
    return attend(x, keep).view(-1, WIDTH).softmax(-1).view_as(x)


APART, PACKED, PADDED = "any batch", "this batch", "padded"
MODELS = {
    "causal": (attend, APART),
    "a window": (lambda x, keep: attend(attend(x, keep, 3), keep), APART),
    "both ways": (lambda x, keep: attend(x, keep, is_causal=False), APART),
    "positions": (lambda x, keep: attend(x * positions(x).sin(), keep) + positions(x), APART),
    "a checkpoint": (lambda x, keep: checkpoint(attend, x * keep[..., None], keep, use_reentrant=False), APART),
    "a write in place": (written, APART),
    "flattened rows": (flat, APART),
    "the length as a number": (lambda x, keep: attend(x, keep) / x.shape[1], PACKED),
    "a branch on the length": (lambda x, keep: attend(x, keep) * (2 if x.shape[1] > 50 else 1), PACKED),
    "positions from the end": (lambda x, keep: attend(x, keep) + positions(x).flip(1), PACKED),
    "the batch's mean": (lambda x, keep: attend(x, keep) - keep.float().mean(), PACKED),
    "the next row's mask": (lambda x, keep: attend(x, keep) * keep.roll(1, 0)[..., None], PACKED),
    "a table for each row": (lambda x, keep: attend(x, keep) + torch.arange(ROWS)[:, None, None], PADDED),
    "a recurrence": (lambda x, keep: attend(x, keep).cumsum(1), PADDED),
    "a shift": (lambda x, keep: attend(F.pad(attend(x, keep), (0, 0, 1, -1)), keep), PADDED),
    "a mean over rows": (lambda x, keep: (y := attend(x, keep)) - y.mean(0), PADDED),
    "a mean of a row": (lambda x, keep: (y := attend(x, keep)) - y.mean(1, keepdim=True), PADDED),
    "another mask": (lambda x, keep: attend(attend(x, keep), keep.flip(1) | 1), PADDED),
    "attention in three dimensions": (
        lambda x, keep: F.scaled_dot_product_attention(y := attend(x, keep), y, y, is_causal=True),
        PADDED,
    ),
    "rows for heads": (lambda x, keep: attend(x, keep).transpose(0, 1).reshape(x.shape), PADDED),
    "late in a checkpoint": (
        lambda x, keep: checkpoint(lambda x: attend(x * positions(x), keep).flip(1), x, use_reentrant=False),
        PADDED,
    ),
}


def compile_model(model):
    """Returns a check against eager, and the graphs."""
    graphs, passes = [], default_passes("dynamo")
    passes.insert(passes.index(drop_padding) + 1, graphs.append)

    def forward(table, ids, attention_mask):
        if torch.compiler.is_compiling():
            padding_ops.announce({"attention_mask": attention_mask})
        return model(F.embedding(ids, table), attention_mask)

    torch._dynamo.reset()
    compiled = torch.compile(
        forward, backend="yafsdp", fullgraph=True, options={"inductor": False, "dynamo_passes": passes}
    )

    def check(spans, length):
        places = torch.arange(length)
        mask = torch.stack([(places >= first) & (places < first + count) for first, count in spans]).long()
        table, ids = torch.randn(11, WIDTH, requires_grad=True), torch.randint(11, mask.shape)
        tokens = RealTokens(mask.flatten().nonzero()[:, 0].clone(), F.pad(mask.sum(1).cumsum(0), (1, 0)).int())
        tokens.mark(mask)
        for tensor, dim in ((mask, 1), (ids, 1), (tokens.places, 0)):
            _torch.attention.maybe_mark_dynamic(tensor, dim)
        results = [one(table, ids, mask)[mask.bool()] for one in (compiled, forward)]
        gradients = [torch.autograd.grad(one.sin().sum(), table) for one in results]
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), rtol=1e-4, atol=1e-4)

    return check, graphs


@pytest.mark.parametrize("name", MODELS)
def test_real_tokens_get_what_they_get_with_padding(name):
    torch.manual_seed(0)
    model, expected = MODELS[name]
    check, graphs = compile_model(model)
    check([(0, 7), (2, 3), (0, 1)], 7)
    check([(0, 2), (9, 4), (1, 2)], 13)
    notes = " ".join(graphs[0].notes)
    found = PADDED if "The padding is computed" in notes else PACKED if graphs[0].rows_apart is None else APART
    assert (found, len(graphs)) == (expected, 1), notes


def test_any_padding_runs_in_one_graph():
    check, graphs = compile_model(lambda x, keep: attend(attend(x * positions(x).cos(), keep, 4), keep))

    @settings(derandomize=True, deadline=None, max_examples=25)
    @given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 40)), min_size=ROWS, max_size=ROWS), st.integers(5, 9))
    def holds(spans, more):
        check(spans, max(map(sum, spans)) + more)

    holds()
    assert len(graphs) == 1
