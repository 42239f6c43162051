"""The kernels that take boundaries give what torch's attention gives with the mask."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

from yafsdp_compile.passes import attention_ops
from yafsdp_compile.runtime import attention_by_blocks, attention_by_tiles


def boundaries(seed, length, documents, before, after, padding, rows=2, device="cpu"):
    """The ranges, the keys to keep, and the mask that they stand for."""
    generator, places = torch.Generator().manual_seed(seed), torch.arange(length)
    mask = torch.ones(rows, length, length, dtype=torch.bool)
    mask = mask if after is None else mask.tril(after)
    mask = mask if before is None else mask.triu(-before)
    numbers = (torch.rand(rows, length, generator=generator) < documents).cumsum(1) if documents else None
    edge = torch.randint(length + 1, (rows, 1), generator=generator)
    holes = torch.rand(rows, length, generator=generator) < 0.9
    keep = {None: None, "left": places >= edge, "right": places < edge, "holes": holes}[padding]
    mask = mask if numbers is None else mask & (numbers[:, :, None] == numbers[:, None])
    mask = mask if keep is None else mask & keep[:, None]
    ranges = attention_ops.key_ranges(places, length, length, before, after, numbers)
    return [None if one is None else one.to(device) for one in (ranges, keep, mask[:, None])]


def operands(length, width=8, value_width=8, rows=2, **like):
    torch.manual_seed(length)
    shapes = (4, width), (2, width), (2, value_width)
    return [torch.randn(rows, heads, length, each, requires_grad=True, **like) for heads, each in shapes]


def with_gradients(result, inputs):
    return result, *torch.autograd.grad(result.sin().sum(), inputs)


def with_the_mask(inputs, mask):
    wide = [one.detach().double().requires_grad_() for one in inputs]
    found = with_gradients(F.scaled_dot_product_attention(*wide, mask, enable_gqa=True), wide)
    return [one.to(inputs[0].dtype) for one in found]


MASKS = {
    "seed": st.integers(0, 99),
    "length": st.sampled_from([2, 37, 256, 300, 700]),
    "documents": st.sampled_from([0, 0.004, 0.03, 0.7]),
    "before": st.sampled_from([None, None, 0, 50, 290]),
    "after": st.sampled_from([0, 0, None, 20]),
    "padding": st.sampled_from([None, None, "left", "right", "holes"]),
}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(value_width=st.sampled_from([8, 8, 4, 12]), **MASKS)
def test_the_cpu_gives_what_the_mask_does(value_width, **kind):
    *described, mask = boundaries(**kind)
    inputs = operands(kind["length"], value_width=value_width)
    found = with_gradients(attention_ops.attend(*inputs, *described, None, torch.float32), inputs)
    torch.testing.assert_close(list(found), with_the_mask(inputs, mask), rtol=1e-3, atol=1e-4)


def test_the_cpu_skips_the_work_between_documents():
    numbers = torch.arange(2048)[None] // 512
    tiles = list(
        attention_by_tiles._tiles(attention_ops.key_ranges(numbers, 2048, 2048, None, 0, numbers), None, 2048, None)
    )
    assert [(tile.queries[2], tile.keys[2], tile.mask) for tile in tiles] == [
        (slice(at, at + 512), slice(at, at + 512), None) for at in range(0, 2048, 512)
    ]


def chosen(counts, numbers):
    listed = torch.arange(numbers.shape[-1]) < counts[..., None]
    return torch.zeros_like(listed).scatter(-1, numbers.long(), listed)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(**MASKS)
def test_blocks_cover_the_mask_and_full_ones_hide_nothing(**kind):
    (ranges, keep, mask), length = boundaries(**kind), kind["length"]
    ours = attention_by_blocks.block_mask(ranges, keep, 2, length, 32)
    theirs = create_block_mask(lambda b, h, q, k: mask[b, 0, q, k], 2, 1, length, length, "cpu", BLOCK_SIZE=32)
    (part, full), (their_part, their_full) = (
        (chosen(one.kv_num_blocks, one.kv_indices), chosen(one.full_kv_num_blocks, one.full_kv_indices))
        for one in (ours, theirs)
    )
    assert torch.equal(full, their_full)
    assert torch.equal(chosen(ours.q_num_blocks, ours.q_indices), part.mT)
    assert torch.equal(chosen(ours.full_q_num_blocks, ours.full_q_indices), full.mT)
    assert not (their_part & ~part).any() and not (part & full).any()
    assert keep is not None or torch.equal(part, their_part)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("padding", [None, "left"])
def test_flex_attention_is_called_rightly(padding):
    """torch's reference for flex attention stands in for the GPU's kernels. The second length compiles for all."""
    torch.compiler.reset()
    forward, backward = (
        attention_by_blocks.as_kernel(one, "aot_eager")
        for one in (attention_by_blocks.forward, attention_by_blocks.backward)
    )
    for length in (150, 200):
        (*described, mask), inputs = boundaries(1, length, 0.02, 60, 0, padding), operands(length, 16, 16)
        given = [*(one.transpose(1, 2).contiguous() for one in inputs), *described, 0.25]
        result, norms = forward(*given)
        found = [one.transpose(1, 2) for one in (result, *backward(*given, result, norms, result.cos()))]
        torch.testing.assert_close(found, with_the_mask(inputs, mask), rtol=1e-3, atol=1e-4)
