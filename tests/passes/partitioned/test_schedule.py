from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline

from examples.custom_pass import clip_before_averaging
from tests.passes.models import SLOT, Chain, applied, chain, traced, up_to
from yafsdp_compile.passes import apply_plan, localize_reads, schedule
from yafsdp_compile.testing import assert_equivalent, graph_text


def plan_text(graphs):
    """A line for each stage: the events before it, then what it reads and completes."""
    plan = graphs.plan
    names = ["".join(graphs.weights[index].name for index in bucket.weights) for bucket in plan.buckets]
    work = [[f"read {names[b]}" for b in s.reads] + [f"make d({names[b]})" for b in s.gradients] for s in plan.stages]
    lines = (
        [f"{event.kind} {names[event.bucket]}{' (kept)' * event.kept}" for event in events] + stage
        for events, stage in zip(plan.events, [*work, []])
    )
    return "\n".join(", ".join(line) for line in lines)


def events(graphs, kind):
    return [event for stage in graphs.plan.events for event in stage if event.kind == kind]


def test_gathers_start_a_stage_ahead():
    before = applied(chain("abc", slots=16), localize_reads)
    after = applied(before, up_to(schedule)[-1])
    assert_expected_inline(
        plan_text(after),
        """\
gather_start a, gather_start b, gather_wait a, read a
gather_start c, gather_wait b, read b
gather_wait c, read c
gather_start c, gather_start b, gather_wait c, read c, make d(c)
reduce_start c, gather_wait b, read b, make d(b)
reduce_start b, reduce_wait c, make d(a)
reduce_start a, reduce_defer b, reduce_defer a""",
    )
    assert graph_text(after, full=True) == graph_text(before, full=True)
    assert_equivalent(before, applied(after, apply_plan))


def test_without_overlap_every_start_is_followed_by_its_wait():
    graphs = applied(chain("abc", slots=16), *up_to(schedule, prefetch=0, reduces_in_flight=0))
    for stage in graphs.plan.events:
        starts = {(e.kind.split("_")[0], e.bucket) for e in stage if e.kind.endswith("start")}
        assert starts == {(e.kind.split("_")[0], e.bucket) for e in stage if e.kind.endswith("wait")}
    assert len(events(graphs, "reduce_wait")) == 3


def test_bucket_bytes_groups_neighbours():
    graphs = applied(chain("abcde", slots=16), *up_to(schedule, bucket_bytes=2 * SLOT))
    # Backward does not read `a`, as the input needs no gradient.
    assert [bucket.weights for bucket in graphs.plan.buckets] == [(0,), (1, 2), (3, 4)]


def test_spare_memory_keeps_weights_for_backward():
    def gathers(slots):
        graphs = applied(chain("abcde", slots), *up_to(schedule, keep=True))
        assert graphs.plan.arena_bytes <= slots * SLOT
        return sum(not event.kept for event in events(graphs, "gather_start"))

    assert gathers(16) == 5 < gathers(2) <= 9


def test_a_frozen_weight_is_gathered_but_not_reduced():
    model = Chain("abc")
    model.b.requires_grad_(False)
    graphs = applied(traced(model), *up_to(schedule))
    assert [graphs.plan.buckets[event.bucket].trained for event in events(graphs, "reduce_start")] == [(2,), (0,)]
    assert (1,) in [graphs.plan.buckets[event.bucket].weights for event in events(graphs, "gather_start")]


def test_the_batch_does_not_change_the_collectives():
    small, large = chain("abc"), traced(Chain("abc"), torch.randn(4096, 8))
    large.memory_budget = small.memory_budget
    small, large = (applied(graphs, localize_reads, schedule).plan for graphs in (small, large))
    assert (small.buckets, small.events) == (large.buckets, large.events)


def test_only_a_gradient_that_was_computed_narrow_travels_narrow():
    def sent(*earlier):
        graphs = traced(Chain("a"), param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        return applied(graphs, *earlier, localize_reads, schedule).weights[0].gradient_dtype

    assert sent() == torch.bfloat16
    assert sent(partial(clip_before_averaging, max_norm=1.0)) == torch.float32


def test_a_budget_that_is_too_small_names_the_least_that_works():
    with pytest.raises(ValueError, match=f"at least {2 * SLOT} bytes"):
        applied(chain("abc", slots=1), localize_reads, partial(schedule, pool=False))
    assert applied(chain("abc", slots=2), localize_reads, schedule).plan.arena_bytes <= 2 * SLOT
