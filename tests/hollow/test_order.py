"""Every buffer that a collective or a copy touches is ordered against every kernel that touches it."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import hollow
from benchmarks.hollow.counting import WARM_UP
from benchmarks.hollow.jobs import Training
from tests.harness import WIDTH, Stack, compiled
from tests.hollow.common import ORDERED, run, small, warmed_up
from tests.sharding.test_experts import moe
from tests.sharding.test_routing import Layer, routing
from yafsdp_compile import full_weights, shard
from yafsdp_compile.collectives import tokens
from yafsdp_compile.collectives.all_gather import Gathering
from yafsdp_compile.collectives.reduce_scatter import Reducing
from yafsdp_compile.weights import ranks

NARROW = {"wire_dtype": torch.bfloat16}
JOBS = {
    "one host": small(),
    "wide gradients": small(mesh=(16,), shard={"wire_dtype": torch.float32}),
    "two levels": small(mesh=(16,), shard=NARROW),
    "two levels that overlap": small(mesh=(16,), shard=NARROW, env=ORDERED),
    "accumulation": small(microbatches=2, options={"memory_budget": "1GiB"}),
    "no_sync": small(microbatches=2, no_sync=True),
    "hybrid": small(mesh=(2, 8)),
    "hybrid with two streams": small(mesh=(2, 8), env=ORDERED, microbatches=2),
    "secondary": small(mesh=(16,), shard={"secondary_ranks": 8}),
    "p2p": small(options={"transport": "p2p"}),
    "offload": small(shard={"offload": True}),
    "whole graph": small(options={"share_blocks": False}),
    "peak_memory": small(tokens=4096, options={"peak_memory": "900MiB"}),
}


def first_races(log):
    assert log.collectives and log.kernels
    return [*map(repr, itertools.islice(hollow.races(log), 5))]


def races_from_the_start(job):
    """The first steps take other paths than the steady ones."""
    training = Training(job, "yafsdp")
    training.step()
    with hollow.observing() as log:
        for _ in range(WARM_UP):
            training.step()
    return first_races(log)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_has_no_race(name):
    assert run(races_from_the_start, JOBS[name]) == []


@pytest.mark.long
@pytest.mark.inductor
@pytest.mark.extras
def test_inductors_code_for_the_users_job_has_no_race():
    pytest.importorskip("transformers")
    assert run(races_from_the_start, small(True, model="hf", inputs="packed", autocast=True)) == []


@pytest.mark.long
@pytest.mark.extras
@pytest.mark.parametrize("changes", [{}, {"mesh": (2, 8), "tokens": 250}], ids=["flat", "hybrid"])
def test_a_divided_sequence_has_no_race(changes):
    pytest.importorskip("transformers")
    job = small(model="hf", inputs="packed", shard={"context_ranks": 16 if changes else 4}, **changes)
    assert run(races_from_the_start, job) == []


def races_of_divided_experts():
    model = compiled(shard(moe(3, count=8, used=8)().cuda(), expert_ranks=4))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(16, WIDTH).cuda()

    # No kernel counts the tokens that ranks have for each other, so the host is told that they are spread evenly.
    @mock.patch.object(torch.Tensor, "cpu", lambda sizes: sizes.to("cpu").fill_(16 * 2 // 4))
    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with hollow.observing() as log:
        for _ in range(WARM_UP):
            step()
    assert {one.ranks for one in log.collectives} == {2, 4, 8}
    return first_races(log)


def test_divided_experts_have_no_race():
    assert hollow.run(races_of_divided_experts) == []


def races_and_waits_with_room_for_any_routing():
    """The other ranks have more tokens, so this one pads its own."""
    model = compiled(shard(Layer("silu", checkpoints=True).cuda(), expert_ranks=4))
    given = [one.cuda() for one in routing(0, 0)]

    @mock.patch.object(tokens, "maximum", lambda _, counts: [count or 11 for count in counts])
    def steps():
        for _ in range(WARM_UP):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(*given).sum()
            loss.backward()
            model.zero_grad()

    steps()
    with hollow.observing() as log:
        steps()
    return first_races(log), log.host_waits


@pytest.mark.extras
def test_room_for_any_routing_has_no_race_and_no_host_wait():
    pytest.importorskip("transformers")
    assert hollow.run(races_and_waits_with_room_for_any_routing) == ([], 0)


def races_of_a_sender_with_two_streams():
    """As vLLM's sender draws the weights."""
    model, streams = shard(Stack(6).cuda()), itertools.cycle([torch.cuda.Stream(), torch.cuda.Stream()])
    # No kernel computes what ranks would tell each other.
    with mock.patch.object(ranks, "require_same"), hollow.observing() as log:
        weights = full_weights(model, bucket_bytes=1024)
        for _ in model.parameters():
            with torch.cuda.stream(next(streams)):
                next(weights)[1].sum()
    return first_races(log)


def test_each_full_weight_is_ready_on_the_stream_that_draws_it():
    assert hollow.run(races_of_a_sender_with_two_streams) == []


def races_without_each_wait(job):
    found, training = {}, warmed_up(job)
    waits = {
        "for a gather": (Gathering, "wait"),
        "for a reduce": (Reducing, "wait"),
        "of a collective for the compute": (torch.cuda.Stream, "wait_stream"),
    }
    for name, (owner, method) in waits.items():
        with mock.patch.object(owner, method, lambda *_: None), hollow.observing() as log:
            training.step()
        found[name] = first_races(log)
    return found


@pytest.mark.long
@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.inductor)])
def test_the_check_fails_when_a_wait_is_taken_out(inductor):
    found = run(races_without_each_wait, small(inductor))
    assert all(found.values()), found
    assert any("NCCL's gather" in race for race in found["for a gather"])


def races_of_freed_memory(records_stream):
    side, x = torch.cuda.Stream(), torch.empty(1024, device="cuda")
    with hollow.observing() as log:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_reduce(x)
        if records_stream:
            x.record_stream(side)
        del x
        torch.ones(1024, device="cuda")
    return first_races(log)


@pytest.mark.parametrize("records_stream", [False, True])
def test_the_check_sees_memory_that_is_handed_out_too_soon(records_stream):
    assert bool(hollow.run(races_of_freed_memory, records_stream)) != records_stream
