from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.planner import stack
from tests.schedule.planning.problems import PRICES, chain, check, problems
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.hardware import PROFILES
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.schedule.planning.search import BudgetError, best_plan, step_seconds

quick = settings(derandomize=True, deadline=None, max_examples=80, database=None)
MiB = 2**20


def minimum(weights, accesses):
    with pytest.raises(BudgetError, match="needs at least") as error:
        best_plan(weights, accesses, PRICES, budget=-1)
    return error.value.minimum


def gathered_bytes(plan):
    starts = (event for events in plan.events for event in events if event.kind == "gather_start" and not event.kept)
    return sum(plan.buckets[event.bucket].nbytes for event in starts)


@quick
@given(problems(), st.floats(1, 6), st.sampled_from([None, 0, 1, 5]), st.sampled_from([None, 0, 3]), st.booleans())
def test_any_budget_from_the_minimum_up_gives_a_safe_plan_within_it(problem, slack, prefetch, in_flight, keep):
    budget = int(minimum(*problem) * slack)
    plan = best_plan(*problem, PRICES, budget, prefetch=prefetch, reduces_in_flight=in_flight, keep=keep)
    check(plan, problem[1])
    assert plan.arena_bytes <= budget


@quick
@given(problems())
def test_the_stated_minimum_is_the_least_that_works(problem):
    least = minimum(*problem)
    check(best_plan(*problem, PRICES, least), problem[1])
    with pytest.raises(BudgetError):
        best_plan(*problem, PRICES, least - 1)


@quick
@given(problems(), st.integers(1, 9))
def test_collectives_do_not_depend_on_where_nodes_lie(problem, spread):
    weights, accesses = problem
    moved = [replace(access, first=spread * i, last=spread * i + spread - 1) for i, access in enumerate(accesses)]
    plan = best_plan(weights, accesses, PRICES)
    check(plan, accesses)
    assert best_plan(weights, moved, PRICES).events == plan.events


def test_a_growing_budget_moves_from_zero_3_to_zero_2():
    problem = chain([1024] * 16)
    plans = [best_plan(*problem, PRICES, budget * MiB) for budget in (2, 4, 8, 12, 16, 32)]
    moved = [gathered_bytes(plan) // MiB for plan in plans]
    assert moved == sorted(moved, reverse=True)
    assert (moved[0] >= 30, len(set(moved)) >= 5, moved[-1]) == (True, True, 16)
    seconds = [step_seconds(plan, PRICES) for plan in plans]
    assert seconds == sorted(seconds, reverse=True)


def test_the_default_arena_ignores_depth():
    arenas = {best_plan(*chain([8192, *[1024, 2816] * depth, 8192]), PRICES).arena_bytes for depth in (8, 32, 80)}
    # Two of the layers' largest weight, with their gradients. The head's gradient takes the head's own room.
    assert arenas == {4 * 2816 * 1024}


@pytest.mark.parametrize("ranks", [8, 64])
def test_a_layer_of_llama_8b_is_one_bucket_on_h100s(ranks):
    width, mlp, costs = 4096, 14336, Costs(PROFILES["h100-80gb"], MeshPlan(ranks))
    layer = [(width,), (width, width), (1024, width), (1024, width), (width, width), (width,), *[(mlp, width)] * 3]
    block = best_plan(*stack(layer, ranks), costs.prices(), part=True)
    whole = best_plan(*stack([(128256, width), *layer * 32, (128256, width)], ranks), costs.prices())
    assert len(block.buckets) == 1
    assert len(whole.buckets) <= 32 + 3
    assert whole.arena_bytes < 2.01 * block.arena_bytes


def test_the_default_hides_all_but_the_first_gather_and_the_last_reduce_behind_enough_compute():
    weights, accesses = chain([8192] * 8)
    compute = 3 * sum(access.work for access in accesses) * 1e-9
    exposed = step_seconds(best_plan(weights, accesses, PRICES), PRICES, intensity=3) - compute
    assert exposed == pytest.approx(2 * PRICES.reduce.seconds(8 * MiB))
