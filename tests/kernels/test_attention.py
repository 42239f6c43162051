"""The kernels that take boundaries give what torch's attention gives with the mask."""

import functools
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from tests.harness import run_cases
from yafsdp_compile.kernels.attention import flex, tapes, tiles
from yafsdp_compile.passes import attention_ops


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


def operands(length, width=8, value_width=8, rows=2, heads=(4, 2), **like):
    torch.manual_seed(length)
    shapes = (heads[0], width), (heads[1], width), (heads[1], value_width)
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
    found = tiles._tiles(attention_ops.key_ranges(numbers, 2048, 2048, None, 0, numbers), None, 2048, None)
    assert [(tile.queries[2], tile.keys[2], tile.mask) for tile in found] == [
        (slice(at, at + 512), slice(at, at + 512), None) for at in range(0, 2048, 512)
    ]


def chosen(counts, numbers):
    listed = torch.arange(numbers.shape[-1]) < counts[..., None]
    return torch.zeros_like(listed).scatter(-1, numbers.long(), listed)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(sizes=st.sampled_from([(32, 32), (64, 32)]), **MASKS)
def test_blocks_cover_the_mask_and_full_ones_hide_nothing(sizes, **kind):
    (ranges, keep, mask), length = boundaries(**kind), kind["length"]
    tables = flex.block_tables(ranges, keep, 2, length, sizes)
    ours = BlockMask((length, length), *tables, BLOCK_SIZE=sizes, mask_mod=None)
    theirs = create_block_mask(lambda b, h, q, k: mask[b, 0, q, k], 2, 1, length, length, "cpu", BLOCK_SIZE=sizes)
    (part, full), (their_part, their_full) = (
        (chosen(one.kv_num_blocks, one.kv_indices), chosen(one.full_kv_num_blocks, one.full_kv_indices))
        for one in (ours, theirs)
    )
    assert torch.equal(full, their_full)
    assert torch.equal(chosen(ours.q_num_blocks, ours.q_indices), part.mT)
    assert torch.equal(chosen(ours.full_q_num_blocks, ours.full_q_indices), full.mT)
    assert not (their_part & ~part).any() and not (part & full).any()
    assert keep is not None or torch.equal(part, their_part)


def assert_as_with_the_mask(result, inputs, mask):
    """Each token is judged by itself, so that a single wrong one shows. Even a zero is a sum of terms around 1."""
    rounding = max(torch.finfo(inputs[0].dtype).eps, 1e-5)
    wide = [one.detach().cpu().double().requires_grad_() for one in inputs]
    expected = F.scaled_dot_product_attention(*wide, mask.cpu(), enable_gqa=True)
    upstream = torch.randn(expected.shape).to(result.dtype)
    actual = result, *torch.autograd.grad(result, inputs, upstream.to(result.device))
    expected = expected, *torch.autograd.grad(expected, wide, upstream.double())
    # A fused backward starts from the rounded result. That moves a query's gradient along the mean of its keys.
    keys = F.scaled_dot_product_attention(*wide[:2], wide[1], mask.cpu(), enable_gqa=True)
    drift = (upstream * (expected[0] - result.cpu())).sum(-1, keepdim=True) * keys * keys.shape[-1] ** -0.5
    for name, ours, theirs in zip(("result", "query", "key", "value"), actual, expected):
        errors, sizes = (ours.cpu() - theirs).norm(dim=-1), theirs.norm(dim=-1)
        errors = torch.minimum(errors, (ours.cpu() - theirs - drift).norm(dim=-1)) if name == "query" else errors
        assert (errors <= 4 * rounding * (sizes + 1)).all(), f"{name}: {(errors / (sizes + 1)).max()}"


# The interpreter's time goes with the blocks that are not hidden, so long rows have short documents.
FLEX_CASES = {
    "length": st.sampled_from([37, 203, 345, 1021, 1027]),
    "heads": st.sampled_from([(1, 1), (3, 1), (3, 3), (5, 1)]),
    "widths": st.sampled_from([(16, 16), (24, 24), (40, 16), (64, 64)]),
    "dtype": st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    "is_dynamic": st.booleans(),
    "before": MASKS["before"],
    "padding": MASKS["padding"],
}


def flex_gives_what_the_mask_does(length, heads, widths, dtype, is_dynamic, before, padding):
    # Its tiles for float32 are a sixteenth as large.
    length = min(length, 141) if dtype == torch.float32 else length
    rows, heads = (1, (min(heads[0], 3), 1)) if length > 1000 else (2, heads)
    torch.compiler.reset()
    *described, mask = boundaries(length, length, 0.03, before, 0, padding, rows, "cuda")
    inputs = operands(length, *widths, rows, heads, device="cuda", dtype=dtype)
    with torch._dynamo.config.patch(assume_static_by_default=not is_dynamic):
        assert_as_with_the_mask(attention_ops.attend(*inputs, *described, None, dtype), inputs, mask)


def flex_cases(count):
    """Inductor pads a stride over 1024 that is no multiple of 32, as those of the first case are."""
    check = example(**dict(zip(FLEX_CASES, (1027, (3, 1), (16, 16), torch.bfloat16, False, None, "right"))))
    limits = settings(max_examples=count, deadline=None, derandomize=True, database=None, phases=list(Phase)[:3])
    limits(check(given(**FLEX_CASES)(flex_gives_what_the_mask_does)))()


@pytest.mark.inductor
@pytest.mark.parametrize("count", [pytest.param(6, marks=pytest.mark.long), pytest.param(24, marks=pytest.mark.slow)])
def test_flex_attention_on_a_gpu(count):
    run_cases(1, functools.partial(flex_cases, count), device="cuda", timeout=590)


def sequences_of(seed, rows, length, documents, padding, window, device):
    """Edges as `find_sequences` gives them, and the mask that flash attention would apply, built apart."""
    _, keep, mask = boundaries(seed, length, 0 if padding else documents, None, None, padding, rows)
    starts = ~mask[:, 0].diagonal(-1, 1, 2) if keep is None else torch.zeros(rows, length - 1, dtype=torch.bool)
    edges = F.pad(F.pad(starts, (1, 0), value=True).flatten().nonzero()[:, 0], (0, 3), value=rows * length).int()
    places = torch.arange(length).expand(rows, -1) if keep is None else keep.cumsum(1)
    ahead, (before, after) = places[:, None, None] - places[:, None, :, None], (length if x < 0 else x for x in window)
    mask = mask & (ahead >= -before) & (ahead <= after) & (True if keep is None else keep[:, None, :, None])
    keep, given = None if keep is None else keep.to(device), [edges.to(device), edges.to(device)] if documents else []
    found = attention_ops.find_sequences(torch.device(device), rows, length, keep, None, given, int(edges.diff().max()))
    return keep, *found, mask


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 99),
    rows=st.integers(1, 3),
    length=st.sampled_from([2, 37, 345, 1021, 1027]),
    heads=FLEX_CASES["heads"],
    width=st.sampled_from([16, 24, 64]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    documents=MASKS["documents"],
    padding=MASKS["padding"],
    window=st.sampled_from([[-1, 0], [-1, 0], [-1, -1], [50, 0], [3, 3]]),
)
def sequences_give_what_the_mask_does(device, seed, rows, length, heads, width, dtype, documents, padding, window):
    keep, edges, extent, mask = sequences_of(seed, rows, length, documents, padding, window, device)
    inputs = operands(length, width, width, rows, heads, device=device, dtype=dtype if device == "cuda" else None)
    ranges = attention_ops.sequence_ranges(edges, rows, length, keep, window)
    result = attention_ops.attend(*inputs, ranges, keep, None, inputs[0].dtype, None, edges, extent, window)
    assert_as_with_the_mask(result, inputs, mask)


def test_a_row_may_begin_within_a_document():
    positions = torch.tensor([[5, 6, 0, 1, 2, 0]])
    edges, extent = attention_ops.find_sequences(positions.device, 1, 6, None, positions, [], 6)
    assert (edges[0, :4].tolist(), extent.tolist()) == ([0, 2, 5, 6], [3, 3])


def test_sequences_on_a_cpu():
    sequences_give_what_the_mask_does("cpu")


def sequences_on_a_gpu():
    sequences_give_what_the_mask_does("cuda")


def a_tape_holds_no_operand_and_a_second_backward_records_another():
    _, edges, extent, _ = sequences_of(0, 2, 37, 0.1, None, [-1, 0], "cuda")
    for described in (
        (None, None, None, edges, extent, [-1, 0]),
        (boundaries(0, 37, 0, None, 0, None, 2, "cuda")[0], *[None] * 4, []),
    ):
        inputs = [
            one.transpose(1, 2).contiguous().detach() for one in operands(37, 16, 16, device="cuda", dtype=torch.half)
        ]
        results = attention_ops.attention(*inputs, *described, "", 0.25)
        memory = [weakref.ref(one.untyped_storage()) for one in (*inputs, *results[:2])]
        inputs, results = [one.clone() for one in inputs], [results[0].clone(), results[1].clone(), results[2]]
        assert not any(one() for one in memory)
        with mock.patch.object(tapes._Tape, "record", autospec=True, side_effect=tapes._Tape.record) as record:
            first, second = (
                attention_ops.attention_backward(*inputs, *described, "", 0.25, *results, inputs[0]) for _ in "ab"
            )
        assert record.call_count == 1 and all(map(torch.equal, first, second)) and first[0].any()
        with torch.inference_mode():
            assert torch.equal(
                attention_ops.attention(*(one + 0 for one in inputs), *described, "", 0.25)[0], results[0]
            )


@pytest.mark.long
@pytest.mark.inductor
def test_sequences_and_tapes_on_a_gpu():
    run_cases(1, sequences_on_a_gpu, a_tape_holds_no_operand_and_a_second_backward_records_another, device="cuda")
