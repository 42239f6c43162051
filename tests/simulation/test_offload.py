"""Offloaded shards, on hardware with round numbers: a gather takes 2 s, a product 1 s, and a copy of a shard 1 s."""

from dataclasses import replace

import pytest

from tests.simulation.test_step import ROUND, SIZE, lane, region
from yafsdp_compile.simulation.step import simulate

HARDWARE = replace(ROUND, host_bandwidth=SIZE / 2)


def offloaded(*schedules):
    graphs = region(*schedules, hardware=HARDWARE)
    return replace(graphs, weights=tuple(replace(one, offload=True) for one in graphs.weights))


def test_a_gather_waits_for_its_upload_which_overlaps_the_gather_before():
    timeline = simulate([offloaded("gather0 gather1 wait0 use0 wait1 use1")])
    assert lane(timeline, "upload") == [(0, 1), (1, 2)]
    assert lane(timeline, "gather") == [(1, 3), (3, 5)]
    assert timeline.step_seconds == pytest.approx(6)


def test_a_download_follows_its_reduce_and_the_step_waits_for_the_last():
    timeline = simulate([offloaded("gather0 wait0 use0", "reduce0 reduce1 defer0 defer1")])
    reduces = lane(timeline, "reduce")
    assert lane(timeline, "download") == [(end, end + 1) for _, end in reduces]
    assert timeline.step_seconds == pytest.approx(reduces[-1][1] + 1)


def test_gradients_do_not_pile_up_on_the_device():
    schedules = "gather0 wait0 use0", "reduce0 finish0"
    plain, ours = region(*schedules, hardware=HARDWARE), offloaded(*schedules)
    saved = [simulate([plain] * depth).memory[-1][1] - simulate([ours] * depth).memory[-1][1] for depth in (10, 20)]
    assert saved[1] - saved[0] == 10 * SIZE // 2
