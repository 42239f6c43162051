"""Keys and values reach attention unrepeated only where that gives the same, on the same kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.passes.models import as_graph
from yafsdp_compile import _torch
from yafsdp_compile.passes.dynamo.group_heads import group_heads
from yafsdp_compile.passes.graphs import JointGraph
from yafsdp_compile.passes.joint.save_or_recompute import recompute_expansions
from yafsdp_compile.passes.nodes import nodes_of


def repeat(x, times=2):
    batch, heads, length, width = x.shape
    return x[:, :, None, :, :].expand(batch, heads, times, length, width).reshape(batch, heads * times, length, width)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, repeat(k), repeat(v), **options)


def assert_same_as_eager(function, backend, lengths=(5,), **compiling):
    torch._dynamo.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, **compiling)
    for length in lengths:
        torch.manual_seed(length)
        inputs = [torch.randn(3, heads, length, 8, requires_grad=True) for heads in (4, 2, 2)]
        results = [one(*inputs) for one in (compiled, function)]
        gradients = [torch.autograd.grad(result.square().sum(), inputs, allow_unused=True) for result in results]
        tolerance = {"rtol": 0.03, "atol": 0.03} if results[0].dtype == torch.bfloat16 else {}
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), **tolerance)


def is_grouped(function, **how):
    found = []

    def backend(module, inputs):
        group_heads(as_graph(module))
        (attention,) = (node for node in nodes_of(module) if node.target is F.scaled_dot_product_attention)
        found.append(attention.kwargs.get("enable_gqa", False))
        return module.forward

    assert_same_as_eager(function, backend, **how)
    return found[-1]


def interleaved(q, k, v):
    return F.scaled_dot_product_attention(q, k.repeat_interleave(2, dim=1), torch.repeat_interleave(v, 2, 1))


def under_autocast(q, k, v):
    with torch.autocast("cpu"):
        return attend(q, k, v.bfloat16())


def checkpointed(q, k, v):
    return checkpoint(attend, q, k, v, use_reentrant=False)


def masked(q, k, v):
    return attend(q, k, v, attn_mask=torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril(1))


@pytest.mark.parametrize("function", [attend, interleaved, under_autocast, checkpointed, masked])
def test_a_repeat_is_undone(function):
    assert is_grouped(function)


def test_for_any_length():
    assert is_grouped(attend, lengths=(5, 6, 7))


def tiled(q, k, v):
    k, v = (x[:, None].expand(3, 2, 2, 5, 8).reshape(3, 4, 5, 8) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v)


def written_later(q, k, v):
    repeated = repeat(k := k.clone())
    k.add_(1)
    return F.scaled_dot_product_attention(q, repeated.mul_(2), repeat(v))


def repeated_without_gradient(q, k, v):
    with torch.no_grad():
        k = repeat(k)
    return F.scaled_dot_product_attention(q, k, repeat(v))


def narrow_values(q, k, v):
    """No fused kernel of the CPU takes these."""
    return attend(q, k, v[..., :4])


def chosen_kernel(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(q, k, v)


@pytest.mark.parametrize("function", [tiled, written_later, repeated_without_gradient, narrow_values, chosen_kernel])
def test_anything_else_stays(function):
    assert not is_grouped(function)


def test_what_stays_repeated_is_not_saved_and_nor_is_the_bias():
    saved = []

    def partition(joint, inputs, **kwargs):
        recompute_expansions(JointGraph(joint, 1, ()))
        forward, backward = _torch.inductor.min_cut_partition(joint, inputs, **kwargs)
        taken = backward.graph.find_nodes(op="placeholder")
        saved.extend(node.meta["val"] for node in taken if not node.name.startswith("tangents"))
        return forward, backward

    def function(q, k, v):
        return attend(q, k, v, attn_mask=q[0, 0] @ q[0, 0].T > -1)

    def run(module, inputs):
        return _torch.inductor.boxed(lambda args: module(*args))

    assert_same_as_eager(function, aot_autograd(fw_compiler=run, partition_fn=partition))
    # The queries and the result have all heads.
    assert sorted(value.shape[1] for value in saved if value.shape[2:] == (5, 8)) == [2, 2, 4, 4]
    assert [value.dtype for value in saved if value.shape[-2:] == (5, 5)] == [torch.bool]
