"""A mask is dropped only where attention gives the same without it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.passes.models import as_graph
from yafsdp_compile.passes.dynamo.simplify_masks import drop_plain_masks
from yafsdp_compile.passes.nodes import nodes_of


def masks_left(function, *calls, **compiling):
    """Compares with eager code, and says for each attention whether it still has a mask."""
    left = []

    def backend(module, inputs):
        drop_plain_masks(as_graph(module))
        attentions = [node for node in nodes_of(module) if node.target is F.scaled_dot_product_attention]
        left.extend(node.kwargs["attn_mask"] is not None for node in attentions)
        assert all(left) or any(left) or not any("bool" in str(n.meta.get("example_value")) for n in nodes_of(module))
        return module.forward

    torch._dynamo.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, **compiling)
    for arguments in calls:
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
    return left


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)


def grid(x):
    return torch.arange(x.shape[-2])[:, None], torch.arange(x.shape[-2])[None, :]


def inputs(*lengths):
    return [(torch.randn(2, 2, length, 4, generator=torch.Generator().manual_seed(length)),) for length in lengths]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    shift=st.sampled_from([0, 0, 1]),
    start=st.sampled_from([0, 0, 2]),
    window=st.sampled_from([None, 2, 4, 5, 6]),
    compare=st.sampled_from([torch.Tensor.__le__, lambda a, b: a <= b, lambda a, b: a >= b, lambda a, b: b >= a]),
    dynamic=st.booleans(),
)
def test_any_mask_of_positions_gives_what_it_did(shift, start, window, compare, dynamic):
    def function(x):
        query, key = grid(x)
        mask = compare(torch.arange(x.shape[-2] + start)[None, start:], query + shift + start)
        return attend(x, mask if window is None else mask & (key > query - window))

    masks_left(function, *inputs(5, 9), dynamic=dynamic)


@pytest.mark.parametrize(
    ("window", "dynamic", "left"), [(5, False, False), (4, False, True), (64, True, True), (None, True, False)]
)
def test_a_window_goes_only_if_no_length_exceeds_it(window, dynamic, left):
    def function(x):
        query, key = grid(x)
        return attend(x, key <= query if window is None else (key <= query) & (key > query - window))

    assert masks_left(function, *inputs(5), dynamic=dynamic) == [left]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [lambda mask: mask[0].fill_(True), lambda mask: mask.data.fill_(True)])
def test_a_mask_that_is_changed_in_place_stays(write, mode):
    def function(x):
        query, key = grid(x)
        write(mask := key <= query)
        return attend(x, mask)

    with mode():
        assert masks_left(function, *inputs(5)) == [True]


def test_the_result_keeps_its_strides_under_another_kernel():
    def function(x):
        query, key = grid(x)
        # With a mask of three dimensions, the math kernel runs, whose result is contiguous.
        return attend(x.transpose(1, 2).contiguous().transpose(1, 2), (key <= query)[None]).view(4, 5, 4)

    assert masks_left(function, *inputs(5)) == [False]


def test_a_checkpoint_loses_a_mask_and_one_of_data_stays():
    def function(x):
        query, key = grid(x)
        y = checkpoint(attend, x, key <= query, use_reentrant=False)
        y = checkpoint(attend, y, (key <= query) & (x[0, 0, :, 0] < 0) | (key == query), use_reentrant=False)
        return attend(y, query.new_ones((), dtype=torch.bool).expand(5, 5))

    assert sorted(masks_left(function, *inputs(5))) == [False, False, True]


@pytest.mark.extras
@pytest.mark.parametrize(
    ("kind", "changes", "dynamic", "padded", "left"),
    [
        ("llama", {}, True, False, False),
        ("llama", {"use_cache": True}, False, False, False),
        ("llama", {}, False, True, True),
        ("mistral", {"sliding_window": 7}, False, False, False),
        ("mistral", {"sliding_window": 6}, False, False, True),
    ],
)
def test_transformers_models(kind, changes, dynamic, padded, left):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, num_hidden_layers=1, vocab_size=32, **{"use_cache": False, **changes}
    )
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.arange(21).view(3, 7)
    padding = (ids % 7 < 5).long() if padded else None
    assert masks_left(lambda ids: model(ids, padding).logits, (ids,), dynamic=dynamic) == [left]
