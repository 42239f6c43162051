"""What real ranks show of themselves: reports, profiles and `TORCH_TRACE` logs."""

import json
import os
import re

import pytest
import torch
import torch.distributed as dist

from tests.harness import Traffic
from tests.passes.models import Chain, pinned
from tests.report.models import HOSTILE_NAMES, Broken, Named
from yafsdp_compile import explain, shard
from yafsdp_compile.passes import default_passes
from yafsdp_compile.testing import run_ranks

OPTIONS = {"inductor": False, "passes": pinned(), "memory_budget": 512}
X = torch.ones(4, 8)


def trained(model, *batches):
    model = torch.compile(model, backend="yafsdp", options=OPTIONS)
    for batch in batches:
        model(batch).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    return model


def observe(folder):
    seen = {}
    # torch reads the variable when it sets its logs up, which it did before this rank was forked.
    os.environ["TORCH_TRACE"] = str(folder / f"trace{dist.get_rank()}")
    torch._logging._internal.LOG_TRACE_HANDLER = None
    torch._logging._init_logs()
    model, traffic = trained(Chain("abc"), X), Traffic()
    model(X).sum().backward()
    seen["sent"] = sum(traffic.gathers + traffic.reduces) // 2
    # A collective on one rank alone would hang.
    if dist.get_rank() == 0:
        seen["live"], seen["dry"] = explain(model).to_json(), explain(model, X, options=OPTIONS).to_json()
    model(torch.ones(9, 8)).sum().backward()
    report = explain(model)
    seen["dynamic"] = len(report.regions), report.step_seconds, report.to_html()
    seen["broken"] = explain(trained(Broken(), X, X)).to_json()

    blocks = shard(torch.nn.Sequential(*(Chain("ab") for _ in range(4))))
    for block in blocks:
        block.compile(backend="yafsdp", options={**OPTIONS, "passes": pinned(keep=True), "memory_budget": 2048})
    for _ in range(4):
        traffic.clear()
        blocks(X.clone().requires_grad_()).sum().backward()
        torch.optim.SGD(blocks.parameters(), lr=0.01).step()
    # A prefetch may carry several buckets, each of one 8 x 8 weight.
    seen["blocks"] = explain(blocks).to_json(), sum(traffic.gathers) // (4 * 8 * 8)

    model = trained(Named(HOSTILE_NAMES[:2]), X)
    with torch.profiler.profile() as profile:
        model(X).sum().backward()
    profile.export_chrome_trace(str(folder / f"profile{dist.get_rank()}.json"))
    return seen


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    return folder, run_ranks(observe, 2, folder)[0]


def test_the_live_report_is_the_dry_one_and_counts_the_real_traffic(run):
    live, dry = (json.loads(run[1][kind]) for kind in ("live", "dry"))
    assert live == dry
    assert live["bytes_sent"] == run[1]["sent"]


def test_after_a_recompile_it_shows_the_latest_graph_at_its_batch(run):
    regions, seconds, page = run[1]["dynamic"]
    assert regions == 1
    assert seconds > json.loads(run[1]["live"])["step_seconds"]
    assert re.search(r"float32\[s\d+, 8\]", page)


def test_equal_blocks_are_counted_as_they_gather(run):
    report, gathers = run[1]["blocks"]
    buckets = json.loads(report)["buckets"]
    assert [use["label"] for use in buckets] == [f"{block}.{name}" for block in range(4) for name in "ab"]
    assert sum(use["forward_gathers"] + use["backward_gathers"] for use in buckets) == gathers
    assert sum(use["kept"] for use in buckets) == 16 - gathers


def test_it_lists_graph_breaks(run):
    assert json.loads(run[1]["broken"]) == json.loads(explain(Broken(), X, world_size=2, options=OPTIONS).to_json())


def test_collectives_carry_their_buckets_names_in_a_profile(run):
    names = {event.get("name") for event in json.loads((run[0] / "profile0.json").read_text("utf-8"))["traceEvents"]}
    for action in ("gather_start", "gather_wait", "reduce_start", "reduce_wait"):
        for module in HOSTILE_NAMES[:2]:
            assert f"yafsdp::{action} layers.{module}.weight" in names


def test_the_graphs_after_each_pass_are_in_the_trace_log(run):
    (log,) = (run[0] / "trace0").iterdir()
    # tlparse reads a line of JSON, and then a payload whose lines start with a tab.
    entries = re.findall(r'\] (\{"artifact".*)\n((?:\t.*\n)*)', log.read_text("utf-8"))
    artifacts = {json.loads(header)["artifact"]["name"]: payload for header, payload in entries}
    for name in ("traced", *(step.__name__ for step in default_passes())):
        for direction in ("forward", "backward"):
            assert "def forward" in artifacts[f"yafsdp_{name}_{direction}"]
    assert "yafsdp.unshard" in artifacts["yafsdp_schedule_forward"]
    assert "yafsdp.gather_start" in artifacts["yafsdp_apply_plan_forward"]
