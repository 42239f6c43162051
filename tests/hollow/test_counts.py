"""What a steady step costs, beside FSDP2 with compiled blocks."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import hollow
from benchmarks.hollow.counting import count
from tests.hollow.common import SHAPE, run, small, warmed_up
from yafsdp_compile.distributed import meetings


@pytest.mark.long
@pytest.mark.inductor
@pytest.mark.extras
def test_the_users_job_costs_less_than_under_fsdp2():
    pytest.importorskip("transformers")
    job = small(True, model="hf", inputs="packed", autocast=True, tokens=2048)
    ours, theirs = (run(count, job, contender, 1)[0] for contender in ("yafsdp", "fsdp2"))
    assert ours["host_waits"] == ours["update"]["host_waits"] == 0
    # The embedding's rows take two launches each way, and its table one.
    assert ours["launches"] <= theirs["launches"] + 2
    assert ours["sent_gb"] < 0.8 * theirs["sent_gb"]
    assert ours["peak_gib"] < 1.05 * theirs["peak_gib"]
    assert ours["gemms"] == theirs["gemms"]


def steady_step(job):
    training = warmed_up(job)
    with hollow.recording() as log, mock.patch.object(meetings, "maximum", wraps=meetings.maximum) as meeting:
        training.forward_backward()
    beside_compute = [call for call in log.of_kind("kernel", "copy") if call.stream]
    comparisons = sum("CompareEq" in name for name in log.kernels)
    return {"waits": log.host_waits, "meetings": meeting.call_count, "kernels": len(beside_compute), "!=": comparisons}


@pytest.mark.long
def test_the_host_waits_for_nothing_and_ranks_meet_as_often_at_any_depth():
    shallow, deep = (run(steady_step, small(shape=replace(SHAPE, layers=layers, vocabulary=512))) for layers in (3, 7))
    assert (shallow["waits"], shallow["meetings"]) == (deep["waits"], deep["meetings"]) == (0, 4)
    # None of the user's code runs between the pieces of one graph, so no weight is compared with its shard.
    assert shallow["!="] == deep["!="]
    # A layer's pieces are added up by one kernel for each of their sizes.
    assert deep["kernels"] - shallow["kernels"] <= 4 * 4


def test_a_whole_graph_meets_once_in_forward_and_once_in_backward():
    counts = run(steady_step, small(shape=replace(SHAPE, layers=1, vocabulary=512), options={"share_blocks": False}))
    assert (counts["waits"], counts["meetings"]) == (0, 2)


def test_weights_that_a_budget_keeps_across_microbatches_cost_one_wait():
    assert run(steady_step, small(microbatches=2, options={"memory_budget": "1GiB"}))["waits"] == 1


def attention(job):
    training = warmed_up(job)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        training.forward_backward()
    calls = (event for event in profile.events() if event.name.startswith("aten::_scaled_dot_product"))
    return {
        (event.name, *(shape[1] for shape in event.input_shapes[:3])) for event in calls if "back" not in event.name
    }


@pytest.mark.long
@pytest.mark.extras
def test_a_plain_batch_reaches_the_flash_kernel_with_grouped_heads():
    pytest.importorskip("transformers")
    heads = SHAPE.heads, SHAPE.kv_heads, SHAPE.kv_heads
    assert run(attention, small(model="hf", autocast=True)) == {("aten::_scaled_dot_product_flash_attention", *heads)}


@pytest.mark.long
@pytest.mark.extras
@pytest.mark.parametrize("changes", [{"inputs": "padded"}, {"inputs": "packed", "shard": {"context_ranks": 4}}])
def test_a_masked_batch_runs_no_masked_kernel_and_the_host_never_waits(changes):
    pytest.importorskip("transformers")
    figures, log = run(count, small(model="hf", tokens=2048, **changes), "yafsdp", 1)
    assert figures["host_waits"] == 0 and figures["attention"].keys() == {"flex"}
    assert log.collectives
