import pytest

from tests.passes.models import chain, pinned, report_of
from yafsdp_compile.passes import apply_plan, localize_reads, ops, schedule
from yafsdp_compile.testing import assert_equivalent, graph_text


@pytest.fixture(scope="module")
def region():
    return report_of([chain("abc")], [localize_reads, *pinned()]).regions[0]


def test_the_history_runs_from_the_traced_graphs_to_the_final_ones(region):
    names = ["traced", "localize_reads", "gather_casts", "overlap_exchanges", "localize_reads#2"]
    assert list(region.history)[:5] == names
    first, *_, last = region.history.values()
    assert graph_text(first, full=True) == graph_text(chain("abc"), full=True)
    assert graph_text(last, full=True) == graph_text(region.graphs, full=True)


def test_a_pass_is_found_as_itself_or_by_name(region):
    assert region.after(schedule) is region.before(apply_plan) is region.before("apply_plan")
    assert region.after("localize_reads#2") is region.before("schedule")
    assert "gather_start" in region.after(apply_plan).forward.code
    with pytest.raises(ValueError, match="Did you mean 'schedule'"):
        region.before("shedule")


def test_a_diff_has_what_the_pass_changed(region):
    lines = region.diff(apply_plan).splitlines()
    assert sum(line.startswith("-") and "= unshard(" in line for line in lines) == 5
    assert sum(line.startswith("+  gather_start(") for line in lines) == 5
    assert region.diff(schedule) == ""


def test_the_unoptimized_schedule_overlaps_nothing(region):
    graphs = region.unoptimized()
    for module in graphs.modules.values():
        for start, wait in ((ops.gather_start, ops.gather_wait), (ops.reduce_start, ops.reduce_wait)):
            for node in module.graph.find_nodes(op="call_function", target=start):
                assert (node.next.target, node.next.args[1]) == (wait, node.args[1])
    assert_equivalent(region.traced, graphs)
