import torch
from expecttest import assert_expected_inline

from tests.passes.models import Function, applied, chain, traced, up_to
from yafsdp_compile.passes import apply_plan, localize_reads, ops
from yafsdp_compile.passes.nodes import view_chain
from yafsdp_compile.testing import assert_equivalent, graph_text


def forward_text(graphs):
    return graph_text(graphs).partition("\nbackward:")[0]


def test_each_reader_gets_its_own_read():
    before = chain("aba")
    after = applied(before, localize_reads)
    assert_expected_inline(
        forward_text(before),
        """\
forward:
  unshard(a)
  unshard(b)
  mm(_, a)
  mm(_, b)
  mm(_, a)""",
    )
    assert_expected_inline(
        forward_text(after),
        """\
forward:
  unshard(a)
  mm(_, a)
  unshard(b)
  mm(_, b)
  unshard(a)
  mm(_, a)""",
    )
    assert_equivalent(before, after)


def test_only_views_stand_between_a_read_and_its_reader():
    for module in applied(chain("aba"), localize_reads).modules.values():
        for node in module.graph.nodes:
            if view_chain(node)[0].target is ops.unshard:
                assert list(node.users) == [node.next]


def test_a_view_that_leaves_the_graph_is_of_a_copy():
    before = traced(Function(lambda m, x: (x @ m.w, m.w.t()[2:]), w=(8, 8)))
    after = applied(before, localize_reads)
    assert_expected_inline(
        forward_text(after),
        """\
forward:
  unshard(w)
  mm(_, w)
  unshard(w)
  copy_out(w)
  return copy(w)""",
    )
    assert_equivalent(before, after)


def test_parts_of_one_weight_share_a_read_within_one_reader():
    before = traced(Function(lambda m, x: x @ torch.mul(*m.w.chunk(2, dim=1)), w=(8, 8)))
    after = applied(before, localize_reads)
    assert len(after.forward.graph.find_nodes(op="call_function", target=ops.unshard)) == 1
    assert_equivalent(before, after)


def test_an_explicit_offset_counts_from_the_weight_and_not_from_the_arena():
    before = traced(Function(lambda m, x: x @ m.v @ m.w.as_strided((8, 4), (8, 1), 2), v=(8, 8), w=(8, 8)))
    after = applied(before, *up_to(apply_plan))
    assert_equivalent(before, after)


def test_a_second_run_changes_nothing():
    once = applied(chain("aba"), localize_reads)
    assert graph_text(applied(once, localize_reads)) == graph_text(once)


def test_a_view_of_another_dtype_is_of_a_copy():
    def bits(model, x):
        return x @ model.v + model.w.detach().view(torch.int16).sum()

    after = applied(traced(Function(bits, v=(8, 8), w=(8, 8))), localize_reads)
    (view,) = after.forward.graph.find_nodes(op="call_function", target=torch.ops.aten.view.dtype)
    assert view_chain(view)[0].target is ops.copy_out
