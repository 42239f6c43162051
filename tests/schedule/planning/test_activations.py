"""The choice of what each piece saves, against a replay of the step and a brute-force search."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from yafsdp_compile.schedule.planning.activations import Variant, choices


@st.composite
def kinds(draw):
    sizes = draw(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 40)), min_size=1, max_size=4))
    extra = draw(st.integers(0, 20))
    return [Variant(seconds, held, max(size for _, size in sizes) + extra) for seconds, held in sizes]


@st.composite
def steps(draw):
    return [draw(kinds()), *[draw(kinds())] * draw(st.integers(1, 4)), draw(kinds())]


def replay(pieces, picks):
    level = peak = seconds = 0
    for variants, pick in zip(pieces, picks):
        peak = max(peak, level + variants[pick].top)
        level, seconds = level + variants[pick].held, seconds + variants[pick].seconds
    return seconds, peak


@settings(max_examples=150, deadline=None, derandomize=True)
@given(steps())
def test_against_every_assignment(pieces):
    front = choices(pieces)
    everything = [replay(pieces, picks) for picks in itertools.product(*(range(len(each)) for each in pieces))]
    assert front[0].seconds == min(seconds for seconds, _ in everything)
    assert front[-1].peak == min(peak for _, peak in everything)
    assert all(a.peak > b.peak and a.seconds <= b.seconds for a, b in itertools.pairwise(front))
    # The ladder misses the optimum by no more than one piece's worst choice.
    spread = max(max(one.seconds for one in each) - min(one.seconds for one in each) for each in pieces)
    for choice in front:
        assert (choice.seconds, choice.peak) == replay(pieces, choice.picks)
        assert choice.seconds <= min(seconds for seconds, peak in everything if peak <= choice.peak) + spread
        assert len(set(choice.picks[1:-1])) <= 2


def test_early_layers_give_up_their_activations_first():
    block = [Variant(1.0, 10, 12), Variant(1.5, 1, 12)]
    front = choices([block] * 3 + [[Variant(1.0, 0, 5)]])
    assert [(choice.picks, choice.peak) for choice in front] == [
        ((0, 0, 0, 0), 35),
        ((1, 0, 0, 0), 26),
        ((1, 1, 0, 0), 17),
        ((1, 1, 1, 0), 14),
    ]


def test_the_leanest_choice_also_moves_the_least():
    block = [Variant(1.0, 10, 12), Variant(1.1, 0, 12, moving=8), Variant(1.5, 0, 12, moving=2)]
    assert choices([block] * 5 + [[Variant(1.0, 0, 5)]])[-1].peak == 12 + 2 * 2


def test_what_runs_between_the_passes_meets_no_pieces_top():
    pieces = [[Variant(1.0, 10, 25)]] * 2
    assert [choices(pieces, between=between)[0].peak for between in (0, 15, 40)] == [35, 35, 60]
