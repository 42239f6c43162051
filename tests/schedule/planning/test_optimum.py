import statistics

from benchmarks.planner import LATENCY, gaps, optimum


def test_the_optimum_of_two_layers_by_hand():
    # One layer at a time, forward and backward, with only the first gather and the last reduce exposed.
    # The second gather's latency also shows, since it takes that much longer than the first layer's forward.
    assert optimum([1, 1], budget=4) == (1 + LATENCY) + LATENCY + 6 + (1 + LATENCY)
    assert optimum([1, 1], budget=2) > optimum([1, 1], budget=4)


def test_plans_are_close_to_the_optimum_and_never_below_it():
    found = gaps(30, most_layers=4)
    assert min(found) > -1e-9
    assert statistics.mean(found) < 0.04
    # The optimum ignores fragmentation, which costs a real arena most near the smallest budget.
    assert max(found) < 0.3
