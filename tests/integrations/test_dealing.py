"""Who computes which row."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from yafsdp_compile.integrations.dealing import owners


def batches(ranks, rows):
    return st.lists(st.lists(st.integers(1, 300), min_size=rows, max_size=rows), min_size=ranks, max_size=ranks)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.tuples(st.integers(2, 3), st.integers(1, 3)).flatmap(lambda sizes: batches(*sizes)))
def test_each_rank_gets_as_many_rows_and_the_slowest_is_near_the_optimum(lengths):
    ranks, rows, flat = len(lengths), len(lengths[0]), [*itertools.chain(*lengths)]
    dealt = [*itertools.chain(*owners([[[one] for one in row] for row in lengths]))]
    assert sorted(dealt) == sorted([*range(ranks)] * rows)

    def slowest(chosen):
        return max(sum(one for one, owner in zip(flat, chosen) if owner == rank) for rank in range(ranks))

    ways = (one for one in itertools.product(range(ranks), repeat=len(flat)) if sorted(one) == sorted(dealt))
    assert slowest(dealt) <= 4 / 3 * min(map(slowest, ways))
