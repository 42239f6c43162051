"""Each pass of the first two stages, alone, and what a user can do with them."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

from tests.harness import Stack, batch
from tests.passes.models import Chain, Function, applied
from yafsdp_compile import explain, passes
from yafsdp_compile.passes import default_passes, expert_ops, ops
from yafsdp_compile.passes.dynamo.expect_gradients import unused_outputs
from yafsdp_compile.passes.partitioned.drop_unused_gradients import Reach, drop_unused_gradients
from yafsdp_compile.testing import assert_parity, graph_text, trace

QUICK = {"inductor": False}


def after(step, model, *inputs, **options):
    return applied(trace(model, *inputs, before=step, options=QUICK | options), step)


def attention(model, x):
    query, places = x @ model.w, torch.arange(4)
    shared = x[:, :1].repeat_interleave(2, 1)
    return F.scaled_dot_product_attention(query, shared, shared, attn_mask=places[None, :] <= places[:, None])


ATTENDS = Function(attention, w=(8, 8)), torch.randn(1, 2, 4, 8)


def test_drop_plain_masks():
    assert_expected_inline(
        graph_text(after(passes.drop_plain_masks, *ATTENDS)),
        """\
dynamo:
  full_weight(): float32[8, 8]
  matmul(): float32[1, 2, 4, 8]
  getitem(): float32[1, 1, 4, 8]
  repeat_interleave(): float32[1, 2, 4, 8]
  scaled_dot_product_attention(attn_mask=None, is_causal=True): float32[1, 2, 4, 8]""",
    )


def test_group_heads():
    assert_expected_inline(
        graph_text(after(passes.group_heads, *ATTENDS)),
        """\
dynamo:
  full_weight(): float32[8, 8]
  matmul(): float32[1, 2, 4, 8]
  getitem(): float32[1, 1, 4, 8]
  scaled_dot_product_attention(attn_mask=None, is_causal=True, enable_gqa=True): float32[1, 2, 4, 8]""",
    )


def test_chunk_loss():
    model = Function(lambda model, x: F.cross_entropy(F.linear(x, model.w), x.argmax(1)), w=(16, 8))
    graph = after(passes.chunk_loss, model, torch.randn(4, 8), peak_memory="1GiB")
    assert_expected_inline(
        graph_text(graph),
        """\
dynamo:
  full_weight(): float32[16, 8]
  argmax(): int64[4]
  to(): float32[4, 8]
  to(): float32[16, 8]
  flatten(): float32[4, 8]
  flatten(): int64[4]
  head_loss(): float32[]
  to(): float32[]""",
    )


def test_expect_gradients():
    model = Function(lambda model, x: ((y := x @ model.w).sum(), y), w=(8, 8))
    graph = after(passes.expect_gradients, model, torch.randn(4, 8))
    assert unused_outputs(graph.module) == (1,)


def test_cut_at_blocks():
    model = nn.Sequential(*(Chain("ab") for _ in range(4)))
    assert_expected_inline(
        graph_text(after(passes.cut_at_blocks, model, torch.randn(4, 8, requires_grad=True))),
        """\
piece 0, 4 x Chain:
  full_weight(): float32[8, 8]
  linear(): float32[4, 8]
  tanh(): float32[4, 8]
  full_weight(): float32[8, 8]
  linear(): float32[4, 8]
  tanh(): float32[4, 8]
  contiguous(): float32[4, 8]""",
    )


def test_capture_weights():
    assert_expected_inline(
        graph_text(after(passes.capture_weights, Chain("ab"), torch.randn(4, 8))),
        """\
dynamo:
  detach()
  unshard(a): float32[8, 8]
  unshard(b): float32[8, 8]
  linear(): float32[4, 8]
  tanh(): float32[4, 8]
  linear(): float32[4, 8]
  tanh(): float32[4, 8]""",
    )


def test_read_parts():
    model = Function(lambda model, x: x * ops.part(model.w, [8], torch.float32, 32), w=(8, 8)).requires_grad_(False)
    joint = after(passes.read_parts, model, torch.randn(4, 8))
    (read,) = joint.module.graph.find_nodes(op="call_function", target=ops.unshard)
    assert read.args[2:] == (0, [8], torch.float32, 32)
    assert_expected_inline(
        graph_text(joint),
        """\
joint:
  unshard(w)
  mul(_, w)""",
    )


def test_recompute_expansions():
    first = [step for step in default_passes("dynamo") if step is not passes.group_heads]
    joint = after(passes.recompute_expansions, *ATTENDS, dynamo_passes=first)
    assert_expected_inline(
        "\n".join(line for line in graph_text(joint).splitlines() if "#" in line),
        """\
  unshard(w)  # MUST_RECOMPUTE
  mm(_, w)  # MUST_SAVE
  clone(_)  # MUST_RECOMPUTE""",
    )


def test_recompute_weights():
    assert_expected_inline(
        graph_text(after(passes.recompute_weights, Chain("ab"), torch.randn(4, 8))),
        """\
joint:
  unshard(a)  # MUST_RECOMPUTE
  unshard(b)  # MUST_RECOMPUTE
  mm(_, a)  # MUST_SAVE
  mm(_, b)  # MUST_SAVE
  d(b) = mm(_, _)
  mm(_, b)
  d(a) = mm(_, _)
  reduce_grad(b)
  reduce_grad(a)""",
    )


def test_allow_recomputing():
    joint = trace(Chain("ab"), torch.randn(4, 8, requires_grad=True), before=passes.allow_recomputing, options=QUICK)
    joint.share, joint.is_block = 0.5, True
    assert_expected_inline(
        graph_text(applied(joint, passes.allow_recomputing)),
        """\
joint:
  unshard(a)  # MUST_RECOMPUTE
  unshard(b)  # MUST_RECOMPUTE
  mm(_, a)
  mm(_, b)
  d(b) = mm(_, _)
  mm(_, b)
  d(a) = mm(_, _)
  mm(_, a)
  reduce_grad(b)
  reduce_grad(a)""",
    )


def test_save_exchanges():
    def exchanging(model, x):
        return expert_ops.exchange(x.tanh() * model.w.sum(), x.new_ones(2, 2).long(), None, 4, 2, 0, False)

    joint = after(passes.save_exchanges, Function(exchanging, w=(8,)), torch.randn(4, 8))
    assert_expected_inline(
        "\n".join(line for line in graph_text(joint).splitlines() if "exchange" in line),
        """  exchange(_, _)  # MUST_SAVE""",
    )


def test_drop_unused_gradients():
    model = Function(lambda model, x: (x @ model.a, (x @ model.b).sqrt()), a=(8, 8), b=(8, 8))
    graphs = trace(model, torch.randn(4, 8), options=QUICK)
    graph = graphs.backward.graph
    drop_unused_gradients(graph, Reach.of(graph), missing=0b100)
    assert [node.name for node in graph.find_nodes(op="placeholder") if "tangent" in node.name] == ["tangents_1"]
    assert not [node for node in graph.nodes if node.target is torch.ops.aten.div.Tensor]


def test_explain_shows_what_a_pass_of_any_stage_did():
    report = explain(*ATTENDS, options=QUICK)
    (region,) = report.regions
    for step in (step for stage in ("dynamo", "joint", "partitioned") for step in default_passes(stage)):
        assert type(region.before(step)) is type(region.after(step.__name__))
    assert "is_causal=True" in region.diff("drop_plain_masks") and "MUST_RECOMPUTE" in region.diff("recompute_weights")
    assert "drop_plain_masks" in report.to_html() and "recompute_weights" in report.to_html()


def negate_tanh_twice(graph):
    for node in graph.module.graph.find_nodes(op="call_method", target="tanh"):
        with node.graph.inserting_before(node):
            node.update_arg(0, node.graph.call_method("neg", (node.graph.call_method("neg", node.args),)))


def save_everything(joint):
    for node in joint.module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def test_passes_of_the_first_stages_can_be_added_and_dropped():
    first = [negate_tanh_twice, *(step for step in default_passes("dynamo") if step is not passes.cut_at_blocks)]
    options = {**QUICK, "dynamo_passes": first, "joint_passes": [*default_passes("joint"), save_everything]}
    (region,) = explain(Stack(4), batch(0, 0), options=options).regions
    assert "neg(" in region.diff(negate_tanh_twice) and "MUST_SAVE" in region.diff(save_everything)
    assert_parity(Stack(1), [batch(0, 0), batch(1, 0)], options=options, steps=2)


def test_a_list_without_capture_is_refused():
    with pytest.raises(passes.ScheduleError, match="Keep `capture_weights`"):
        explain(Chain(), torch.randn(4, 8), options={"dynamo_passes": []})
    with pytest.raises(ValueError, match="Choose from dynamo, joint"):
        default_passes("first")
