from dataclasses import dataclass
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from yafsdp_compile.passes.across_graphs import Arenas, gathers_due
from yafsdp_compile.simulation.arenas import Arena


@dataclass(frozen=True)
class Part:
    start: int
    end: int


def parts(sizes):
    return [Part(100 * number, 100 * number + size) for number, size in enumerate(sizes)]


SIZES = st.lists(st.integers(1, 50), max_size=12)


@settings(derandomize=True, database=None)
@given(SIZES, st.integers(0, 12), SIZES)
def test_every_gather_starts_once_and_in_order_before_the_last_reduce(sizes, reduces, unread):
    waiting, batches = parts(sizes), []
    for left in range(reduces, 0, -1) or [0]:
        batches += gathers_due(waiting[sum(map(len, batches)) :], left, parts(unread))
    assert [part for batch in batches for part in batch] == waiting
    assert all(len(batch) == 1 or sum(part.end - part.start for part in batch) <= sum(unread) for batch in batches)


def test_a_collective_is_as_large_as_the_compute_that_hides_it():
    a, b, c = parts([2, 3, 4])
    assert gathers_due([a, b, c], 0, parts([5, 4])) == [[a, b, c]]
    assert gathers_due([a, b, c], 0, parts([5])) == [[a, b], [c]]
    assert gathers_due([a, b, c], 0, []) == [[a], [b], [c]]


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=20), st.integers(40, 120))
def test_arenas_fit_their_graphs_and_the_budget(sizes, budget):
    arenas = Arenas(Arena)
    for own, following in pairwise(sizes):
        arena = arenas.take(None, own, [], budget)
        ahead = arenas.take_ahead(following, [], [arena], budget)
        assert arena.nbytes >= own and arena in arenas.arenas and arenas.nbytes <= budget
        assert (ahead is None) == (arena.nbytes + following > budget)
        assert ahead is None or (ahead is not arena and ahead.nbytes >= following)
