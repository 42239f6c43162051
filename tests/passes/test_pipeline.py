import logging
from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline

from tests.passes.models import chain, pinned
from yafsdp_compile.passes import ScheduleError, apply_plan, default_passes, ops, run_passes, schedule
from yafsdp_compile.passes.running import pass_name
from yafsdp_compile.testing import assert_equivalent, graph_text


def test_one_weight_through_the_whole_pipeline():
    graphs = chain("a", slots=1)
    run_passes(graphs, pinned())
    assert_expected_inline(
        graph_text(graphs),
        """\
forward:
  gather_start(0, a@0)
  gather_wait(0)
  mm(_, a)
backward:
  write_matmul(a@0)
  reduce_start(0, a@0)
  reduce_defer(0)""",
    )
    assert_equivalent(chain("a"), graphs)


@pytest.mark.parametrize("slots", [2, 5, 64])
def test_the_default_passes_keep_the_numbers(slots):
    graphs = chain("abcde", slots)
    run_passes(graphs, default_passes())
    assert_equivalent(chain("abcde"), graphs)


def test_each_pass_is_observed_and_logged_in_order(caplog):
    traced, seen = chain(), []
    with caplog.at_level(logging.DEBUG, "yafsdp_compile.passes"):
        run_passes(traced, pinned(), lambda name, graphs: seen.append((name, graphs.plan is not None)))
    names = [step.__name__ for step in default_passes()]
    assert seen == [(name, place >= names.index("schedule")) for place, name in enumerate(names)]
    logged = [text.split()[0] for logger, _, text in caplog.record_tuples if logger == "yafsdp_compile.passes"]
    assert logged == names


def test_the_default_list_is_the_callers_to_change():
    default_passes().clear()
    assert schedule in default_passes()


def test_any_callable_has_a_name():
    class Counter:
        def __call__(self, graphs): ...

    assert [pass_name(step) for step in (schedule, partial(schedule), Counter())] == ["schedule", "schedule", "Counter"]


def test_a_pass_that_returns_its_result_is_refused():
    with pytest.raises(TypeError, match="copy returned a value"):
        run_passes(chain(), [type(chain()).copy, *default_passes()])


def test_a_pipeline_must_lower_the_markers():
    with pytest.raises(
        ScheduleError, match=r"\[gather_casts, overlap_exchanges, localize_reads, schedule\].*Keep `apply_plan`"
    ):
        run_passes(chain(), pinned()[: default_passes().index(apply_plan)])


def test_a_gradient_that_a_pass_drops_is_missed():
    def drop_a_gradient(graphs):
        marker = graphs.backward.graph.find_nodes(op="call_function", target=ops.reduce_grad)[0]
        marker.target, marker.args = torch.ops.aten.sum.default, (marker.args[1],)

    with pytest.raises(ScheduleError, match=r"backward graph .*drop_a_gradient.* reduced 0 times"):
        run_passes(chain(), [drop_a_gradient, *pinned()])


def test_a_malformed_graph_is_refused():
    def use_before_definition(graphs):
        first, second = graphs.forward.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)[:2]
        second.append(first)

    with pytest.raises(ScheduleError, match=r"forward graph .*before it has been defined"):
        run_passes(chain(), [*pinned(), use_before_definition])
