import dataclasses
import itertools

import pytest
import torch
from expecttest import assert_expected_inline

from tests.passes.models import SLOT, Chain, Function, applied, chain, traced, up_to
from yafsdp_compile.passes import apply_plan, localize_reads, ops, run_passes
from yafsdp_compile.passes.partitioned.schedule import schedule
from yafsdp_compile.schedule.planning.types import Event
from yafsdp_compile.testing import assert_equivalent, graph_text


def test_events_become_operators_and_weights_become_views():
    before = applied(chain("ab"), *up_to(schedule))

    # Written out here, so that the snapshot shows this pass and not the planner.
    def gather(bucket, slot):
        return Event("gather_start", bucket, slot * SLOT), Event("gather_wait", bucket, slot * SLOT)

    (start_a, wait_a), (start_b, wait_b) = gather(0, 0), gather(1, 1)
    events = (
        (start_a, start_b, wait_a),
        (wait_b,),
        (start_b, wait_b),
        (Event("reduce_start", 1, 0),),
        (Event("reduce_start", 0, SLOT), Event("reduce_wait", 1, 0), Event("reduce_defer", 0, SLOT)),
    )
    before.plan = dataclasses.replace(before.plan, events=events, arena_bytes=2 * SLOT)
    after = before.copy()
    run_passes(after, [apply_plan])
    # Whether a layer's input or its weight gets its gradient first is torch's choice.
    text = "\n".join(line for line in graph_text(after).splitlines() if " = " not in line)
    assert_expected_inline(
        text,
        """\
forward:
  gather_start(0, a@0)
  gather_start(1, b@256)
  gather_wait(0)
  mm(_, a)
  gather_wait(1)
  mm(_, b)
backward:
  gather_start(1, b@256)
  gather_wait(1)
  mm(_, b)
  write_gradients(b@0)
  reduce_start(1, b@0)
  write_gradients(a@256)
  reduce_start(0, a@256)
  reduce_wait(1)
  reduce_defer(0)""",
    )
    assert_equivalent(before, after)


@pytest.mark.parametrize("names", ["abcde", "aba"])
def test_any_plan_gives_the_same_numbers(names):
    for slots, prefetch, in_flight, keep in itertools.product((2, 3, 16), (0, 2), (0, 2), (False, True)):
        before, after = chain(names, slots), chain(names, slots)
        run_passes(after, up_to(apply_plan, prefetch=prefetch, reduces_in_flight=in_flight, keep=keep))
        assert_equivalent(before, after)


def test_each_dtype_has_its_own_view_of_the_arena():
    model = Function(lambda m, x: (x @ m.w).bfloat16() @ m.v + m.scalar, w=(8, 7), v=(7, 3), scalar=())
    model.v.data = model.v.data.bfloat16()
    before = traced(model, world_size=3)
    after = before.copy()
    run_passes(after, up_to(apply_plan, bucket_bytes=16 * SLOT, pool=True))
    arena = [node.meta["val"] for node in after.forward.graph.nodes if node.meta.get("yafsdp_arena")]
    assert {view.dtype for view in arena} == {torch.float32, torch.bfloat16}
    assert len({view.nbytes for view in arena}) == 1
    assert_equivalent(before, after)


def test_inference_only_gathers():
    with torch.no_grad():
        before = traced(Chain("ab"))
    after = before.copy()
    run_passes(after, up_to(apply_plan))
    assert after.backward is None
    assert {n.target for n in after.forward.graph.nodes} & set(ops.ARENA_OPS) == {ops.gather_start, ops.gather_wait}
    assert_equivalent(before, after)


def test_it_needs_a_plan():
    with pytest.raises(ValueError, match="Keep `schedule`"):
        applied(chain("ab"), localize_reads, apply_plan)
