"""Attention that is written out goes to a kernel only where that gives the same values and gradients."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils.checkpoint import checkpoint

from tests.harness import run_cases
from tests.passes.models import as_graph
from yafsdp_compile.passes import fuse_attention
from yafsdp_compile.passes.nodes import called, nodes_of


def is_fused(function, *inputs, tolerance=1e-8, **compiling):
    """It compares values and gradients with eager code's."""
    graphs = []

    def backend(module, _):
        graphs.append(graph := as_graph(module))
        fuse_attention(graph)
        return module.forward

    torch._dynamo.reset()
    trained, results = [one for one in inputs if one.requires_grad], []
    for run in (torch.compile(function, backend=backend, fullgraph=True, **compiling), function):
        torch.manual_seed(0)
        y = run(*inputs)
        results.append((y, torch.autograd.grad(y.sin().sum(), trained, materialize_grads=True)))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    return not any(called(node) == "matmul" for node in nodes_of(graphs[0].module))


def operands(length=9, width=4, seed=0, device="cpu"):
    """A query, a key, a value, sinks, and the keys that are no padding."""
    torch.manual_seed(seed)
    like = {"dtype": torch.float64 if device == "cpu" else torch.float32, "device": device, "requires_grad": True}
    keep = torch.arange(length) >= torch.tensor([[0], [length // 3]])
    return *(torch.randn(2, 3, length, width, **like) for _ in "qkv"), torch.randn(3, **like), keep.to(device)


def written_out(q, k, v, sinks, keep, cap, has_sinks, window, padded, filling, shifts):
    scores = q @ k.transpose(2, 3) * 0.7
    if cap:
        scores = torch.tanh(scores / cap) * cap
    places, lowest = torch.arange(q.shape[2], device=q.device), torch.finfo(q.dtype).min
    mask = (places[None, :] <= places[:, None])[None, None]
    mask = mask & (places[None, :] > places[:, None] - guard_scalar(window)) if window else mask
    mask = mask & keep[:, None, None, :] if padded else mask
    if filling == "add":
        scores = scores + torch.where(mask, torch.zeros((), dtype=q.dtype, device=q.device), lowest)
    elif filling == "fill":
        scores = scores.masked_fill(~mask, lowest)
    if has_sinks:
        scores = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(len(q), -1, q.shape[2], -1)], dim=-1)
    if shifts:
        scores = scores - scores.max(dim=-1, keepdim=True).values
    weights = F.softmax(scores, dim=-1, dtype=scores.dtype)
    return F.dropout(weights[..., :-1] if has_sinks else weights, 0.0) @ v


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    length=st.sampled_from([5, 37, 141]),
    dynamic=st.booleans(),
    checkpointed=st.booleans(),
    cap=st.sampled_from([0, 1.5]),
    has_sinks=st.booleans(),
    window=st.sampled_from([0, 3]),
    padded=st.booleans(),
    filling=st.sampled_from(["add", "add", "fill", None]),
    shifts=st.booleans(),
)
def test_any_mix_of_its_parts(length, dynamic, checkpointed, **parts):
    attend = functools.partial(written_out, **parts)
    function = (lambda *args: checkpoint(attend, *args, use_reentrant=False)) if checkpointed else attend
    fused = is_fused(lambda *args: function(*args), *operands(length), dynamic=dynamic)
    # A filled row that sees no key has the mean of the values, and no gradient for its scores.
    assert fused or (parts["filling"] == "fill" and parts["padded"] and not parts["has_sinks"])


def _scores(q, k):
    return q @ k.transpose(2, 3)


def _also_returned(q, k, v, sinks, keep):
    weights = _scores(q, k).softmax(-1)
    return weights @ v + weights.square().sum(-1, keepdim=True)


def _without_gradients(q, k, v, sinks, keep):
    with torch.no_grad():
        weights = _scores(q, k).softmax(-1)
    return weights @ v


def _query_changed_between(q, k, v, sinks, keep):
    q = q.detach().clone()
    scores = _scores(q, k.detach())
    q.mul_(2)
    return scores.softmax(-1) @ v


def _scores_changed_in_place(q, k, v, sinks, keep):
    scores = _scores(q, k)
    scores[:, 0] += keep[:, None]
    return scores.softmax(-1) @ v


def _a_sink_for_each_query(q, k, v, sinks, keep):
    return torch.cat([_scores(q, k), q[..., :1]], -1).softmax(-1)[..., :-1] @ v


def _the_sink_comes_first(q, k, v, sinks, keep):
    return torch.cat([sinks.view(1, 3, 1, 1).expand(2, 3, 9, 1), _scores(q, k)], -1).softmax(-1)[..., :-1] @ v


NEAR_MISSES = [
    *(_also_returned, _without_gradients, _query_changed_between, _scores_changed_in_place),
    *(_a_sink_for_each_query, _the_sink_comes_first),
    lambda q, k, v, sinks, keep: _scores(q, k).softmax(2) @ v,
    lambda q, k, v, sinks, keep: F.dropout(_scores(q, k).softmax(-1), 0.5) @ v,
    lambda q, k, v, sinks, keep: (_scores(q, k) * -0.5).softmax(-1) @ v,
    lambda q, k, v, sinks, keep: (_scores(q, k).tanh() * -2).softmax(-1) @ v,
    lambda q, k, v, sinks, keep: (_scores(q, k).tanh().tanh() * 2).softmax(-1) @ v,
    lambda q, k, v, sinks, keep: (_scores(q, k) * sinks[0]).softmax(-1) @ v,
    lambda q, k, v, sinks, keep: (_scores(q, k) + torch.where(keep[:, None, None], 0.0, -3.0)).softmax(-1) @ v,
    lambda q, k, v, sinks, keep: (_scores(q, k) + torch.where(keep[:, None, None], 1.0, -1e35)).softmax(-1) @ v,
    lambda q, k, v, sinks, keep: _scores(q, k).masked_fill(~keep[:, None, None], -1e35).tanh().softmax(-1) @ v,
    lambda q, k, v, sinks, keep: _scores(q, k).masked_fill(~keep[:, None, :, None], -1e35).softmax(-1) @ v,
    lambda q, k, v, sinks, keep: torch.div(_scores(q, k), 2, rounding_mode="floor").softmax(-1) @ v,
    lambda q, k, v, sinks, keep: _scores(q, k).detach().softmax(-1) @ v,
    lambda q, k, v, sinks, keep: _scores(q, k).long().double().softmax(-1) @ v,
]


@pytest.mark.parametrize("function", NEAR_MISSES)
def test_what_only_looks_like_it_stays(function):
    assert not is_fused(function, *operands())


def fused_on_a_gpu(length, width, **parts):
    usual = {"cap": 0, "has_sinks": False, "window": 0, "padded": True, "filling": "add", "shifts": False}
    attend = functools.partial(written_out, **usual | parts)
    assert is_fused(lambda *args: attend(*args), *operands(length, width, device="cuda"), tolerance=3e-4)


@pytest.mark.long
@pytest.mark.inductor
def test_on_a_gpu():
    cases = [
        functools.partial(fused_on_a_gpu, 37, 16, has_sinks=True, window=5, shifts=True),
        functools.partial(fused_on_a_gpu, 21, 5, cap=1.5),
        # No fused kernel takes heads this wide.
        functools.partial(fused_on_a_gpu, 141, 520, cap=1.5, has_sinks=True),
    ]
    run_cases(1, *cases, device="cuda", timeout=400)
