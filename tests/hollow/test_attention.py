"""Inductor makes flex attention's kernels for the shapes that users bring. No value is computed here."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from benchmarks import hollow
from tests.tiers import tiered
from yafsdp_compile.kernels.attention import flex
from yafsdp_compile.passes import attention_ops


def compilations(shapes, heads, widths):
    counts = []
    for rows, length in shapes:
        sizes = zip(heads, widths)
        inputs = [torch.empty(rows, count, length, width, device="cuda", requires_grad=True) for count, width in sizes]
        ranges = attention_ops.key_ranges(inputs[0], length, length, None, 0, None)
        keep = torch.ones(rows, length, dtype=torch.bool, device="cuda")
        with hollow.recording() as log:
            attention_ops.attend(*inputs, ranges, keep, None, torch.bfloat16).sum().backward()
        assert [one.grad.shape for one in inputs] == [one.shape for one in inputs]
        counts.append((torch._dynamo.utils.counters["stats"]["unique_graphs"], log.host_waits))
    return counts


@pytest.mark.long
@pytest.mark.inductor
def test_lengths_that_change_stop_compiling():
    shapes = [(4, length) for length in (300, 520, 1024, 777, 2051, 384)]
    counts = hollow.run(compilations, shapes, (14, 2, 2), (64, 64, 64), ranks=None)
    assert counts[2:] == [(2, 0)] * 4, counts


@pytest.mark.inductor
@pytest.mark.slow
def test_short_rows_and_values_of_another_width():
    assert hollow.run(compilations, [(1, 5), (2, 100), (3, 129)], (4, 4, 4), (192, 192, 128), ranks=None)[-1][0] <= 3


def fits(dtype, width):
    """Triton raises if a kernel wants more shared memory than the card has."""
    inputs = [torch.empty(2, 2, 300, width, device="cuda", dtype=dtype, requires_grad=True) for _ in range(3)]
    ranges = attention_ops.key_ranges(inputs[0], 300, 300, None, 0, None)
    with hollow.recording() as log:
        attention_ops.attend(*inputs, ranges, inputs[0][:, 0, :, 0] > 0, None, dtype).sum().backward()
    return sum("tem_fused" in name for name in log.kernels)


# torch's own tiles are too large for the first four.
CARDS = [(86, torch.bfloat16, 256), (89, torch.float32, 128), (80, torch.float32, 160), (90, torch.float32, 160)]
CARDS += [(100, torch.bfloat16, 256)]
HEADS = [(dtype, width) for dtype in (torch.bfloat16, torch.float32) for width in (64, 96, 128, 160, 256)]
ALL_CARDS = [(card, *head) for card in (80, 86, 89, 90, 100) for head in HEADS]


@pytest.mark.inductor
@pytest.mark.parametrize(("capability", "dtype", "width"), tiered(ALL_CARDS, long=CARDS[::3], slow=CARDS), ids=str)
def test_tiles_fit_in_shared_memory(capability, dtype, width):
    assert hollow.run(fits, dtype, width, ranks=None, env={"HOLLOW_CAPABILITY": str(capability)}) == 2


def fits_with_torchs_tiles(*head):
    flex._tiles = lambda *_: {}
    return fits(*head)


@pytest.mark.inductor
@pytest.mark.slow
def test_torchs_own_tiles_do_not():
    with pytest.raises(hollow.HollowFailure, match=r"out of resource|OutOfResources"):
        hollow.run(fits_with_torchs_tiles, *CARDS[0][1:], ranks=None, env={"HOLLOW_CAPABILITY": "86"})


def reason_on_a_turing_card():
    x = torch.empty(1, 1, 8, 64, device="cuda")
    return attention_ops.why_unsupported(x, x, torch.float16)


def test_older_cards_keep_the_mask():
    assert "Ampere" in hollow.run(reason_on_a_turing_card, ranks=None, env={"HOLLOW_CAPABILITY": "75"})


class Flexible(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.out = torch.nn.Linear(64, 192), torch.nn.Linear(64, 64)

    def forward(self, x):
        return self.out(flex_attention(*self.heads(x).chunk(3, -1), lambda score, *_: 2 * score)).sum()


def calls_flex_itself():
    model = torch.compile(Flexible().cuda(), backend="yafsdp")
    with hollow.recording() as log:
        model(torch.zeros(1, 1, 128, 64).cuda()).backward()
    return any("flex" in name for name in log.kernels), all(one.grad is not None for one in model.parameters())


@pytest.mark.long
@pytest.mark.inductor
def test_a_model_may_call_flex_attention_itself():
    assert hollow.run(calls_flex_itself) == (True, True)
