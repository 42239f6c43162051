"""Schedules written out by hand, on hardware where a product takes 1 s and a collective on 2 ranks takes 2 s."""

from dataclasses import replace

import pytest
import torch
from torch.fx import Graph, GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.passes import Graphs, ops
from yafsdp_compile.passes.nodes import call
from yafsdp_compile.schedule.hardware import Hardware, Link
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.simulation import simulate

aten = torch.ops.aten
WIDTH = 16
SIZE = 4 * WIDTH * WIDTH  # Of a weight, and of an activation.
LINK = Link(latency=0.0, bandwidth=SIZE / 4)
ROUND = Hardware(
    name="round",
    ranks_per_host=8,
    within_host=LINK,
    between_hosts=LINK,
    launch_seconds=0.0,
    device="cuda",
    float32_flops=2 * WIDTH**3,
    half_flops=1.0,
    attention_share=1.0,
    memory_bandwidth=1e30,
    kernel_seconds=0.0,
    memory_bytes=1,
    host_bandwidth=SIZE,
)


def graph_of(schedule, first_input):
    """Words such as `gather0`. Weight i lies in slot i of the arena, and its gradient in slot 2 + i."""
    graph = Graph()
    x, arena = graph.placeholder(first_input), graph.placeholder("arena")
    with _torch.dry_runs.fake_mode():
        x.meta["val"] = torch.empty(WIDTH, WIDTH)
        arena.meta.update(val=torch.empty(4 * WIDTH * WIDTH), yafsdp_arena=True)
    for word in schedule.split():
        action, index = word[:-1], int(word[-1])
        if action == "gather":
            call(graph, ops.gather_start, [arena], index, [index], [index * SIZE], False)
        elif action == "wait":
            call(graph, ops.gather_wait, [arena], index)
        elif action == "use":
            weight = call(graph, aten.as_strided.default, arena, [WIDTH, WIDTH], [WIDTH, 1], index * WIDTH * WIDTH)
            weight.meta["yafsdp_weight"] = index
            x = call(graph, aten.mm.default, x, weight)
        elif action == "reduce":
            call(graph, ops.write_matmul, [arena], [index], [(2 + index) * SIZE], x, x, False)
            call(graph, ops.reduce_start, [arena], index, [index], [(2 + index) * SIZE])
        else:
            call(graph, {"finish": ops.reduce_wait, "defer": ops.reduce_defer}[action], [arena], index)
    graph.output((x,))
    return GraphModule({}, graph)


def region(forward, backward=None, topology=None, hardware=ROUND, budget=None):
    topology = topology or MeshPlan(2)
    weights = (Layout((WIDTH, WIDTH), torch.float32, torch.float32, topology.shard_ranks),) * 2
    modules = graph_of(forward, "x"), backward and graph_of(backward, "tangents")
    return Graphs(*modules, weights, torch.device("cpu"), topology, hardware, budget)


def lane(timeline, name):
    spans = [(round(s.start, 6), round(s.end, 6)) for s in timeline.spans if s.lane == name]
    return [(start, end) for start, end in spans if end > start]


def test_without_prefetch_every_gather_is_exposed():
    timeline = simulate([region("gather0 wait0 use0 gather1 wait1 use1")])
    assert lane(timeline, "gather") == lane(timeline, "wait") == [(0, 2), (3, 5)]
    assert lane(timeline, "compute") == [(2, 3), (5, 6)]
    assert (timeline.step_seconds, timeline.exposed_seconds) == pytest.approx((6, 4))


def test_prefetch_hides_a_gather_but_the_link_serves_one_at_a_time():
    timeline = simulate([region("gather0 gather1 wait0 use0 wait1 use1")])
    assert lane(timeline, "gather") == [(0, 2), (2, 4)]
    assert lane(timeline, "wait") == [(0, 2), (3, 4)]
    assert timeline.step_seconds == pytest.approx(5)
    assert [(o.offset, round(o.start), round(o.end)) for o in timeline.occupancy] == [(0, 0, 3), (SIZE, 0, 5)]


def test_latency_is_paid_for_each_ring_step():
    hardware = replace(ROUND, launch_seconds=0.5, within_host=replace(LINK, latency=4.0))
    timeline = simulate([region("gather0 wait0 use0", topology=MeshPlan(4))], hardware=hardware)
    assert timeline.step_seconds == pytest.approx(0.5 + 3 * 4 + 3 + 1)


def test_only_the_ring_steps_between_hosts_pay_their_latency():
    links = {"within_host": Link(1.0, 1e20), "between_hosts": Link(10.0, 1e20)}
    hardware = replace(ROUND, ranks_per_host=4, **links)
    timeline = simulate([region("gather0 wait0", topology=MeshPlan(8))], hardware=hardware)
    assert timeline.step_seconds == pytest.approx(6 * 1 + 10)


def test_traffic_that_takes_half_the_core_halves_the_speed_of_compute():
    hardware = replace(ROUND, within_host=replace(LINK, core_share=0.5))
    timeline = simulate([region("gather0 wait0 gather1 use0 use0 wait1", hardware=hardware)])
    assert lane(timeline, "compute") == [(2, 5)]
    assert (timeline.compute_seconds, timeline.exposed_seconds) == pytest.approx((2, 3))


def test_a_kept_weight_moves_once_and_the_step_waits_for_a_deferred_reduce():
    timeline = simulate([region("gather0 wait0 use0", "gather0 wait0 reduce0 use0 defer0")])
    assert lane(timeline, "gather") == [(0, 2)]
    assert lane(timeline, "reduce") == [(4, 6)]
    assert (timeline.step_seconds, timeline.bytes_sent) == (pytest.approx(6), SIZE)


def test_with_a_budget_later_microbatches_find_their_weights_gathered():
    step = region("gather0 wait0 use0", "gather0 wait0 reduce0 use0 defer0", budget=4 * SIZE)
    timeline = simulate([step], microbatches=3)
    assert lane(timeline, "gather") == [(0, 2)]
    assert lane(timeline, "reduce") == [(4, 6), (8, 10), (12, 14)]
    assert timeline.peak_bytes <= simulate([step]).peak_bytes + SIZE // 2


def test_only_frozen_weights_stay_gathered_across_the_optimizer_step():
    timeline = simulate([region("gather0 gather1 wait0 use0 wait1 use1", "reduce1 finish1", budget=4 * SIZE)])
    assert [span.weights for span in timeline.spans if span.lane == "gather"] == [(1,)]


def test_a_block_prefetches_for_the_next():
    block = region("gather0 wait0 use0 use0 use0", "reduce0 defer0")
    timeline = simulate([block] * 3)
    assert lane(timeline, "gather") == [(0, 2), (2, 4), (5, 7)]
    assert lane(timeline, "wait")[0] == (0, 2)
    assert lane(timeline, "wait")[1][0] >= 11
    assert timeline.arena_bytes == 2 * SIZE


def test_the_peak_holds_the_shards_the_arena_and_the_live_activations():
    timeline = simulate([region("gather0 wait0 use0 use0 use0")], resident_bytes=7)
    # The caller's input, and the operand and result of one product.
    assert timeline.peak_bytes == 7 + SIZE + 3 * SIZE


@pytest.mark.parametrize(
    ("topology", "sent", "crossing"),
    [
        # A ring over 2 hosts of 2 ranks: each collective sends 3/4, and one rank of each host sends it across.
        (MeshPlan(4), 3 * 3 / 4, 3 * 3 / 8),
        # The second gather stays within a host.
        (MeshPlan(4, secondary_ranks=2), 2 * 3 / 4 + 1 / 2, 2 * 3 / 8),
        # Only the all-reduce of a half-sized shard crosses.
        (MeshPlan(2, replicas=2), 3 / 2 + 1 / 2, 1 / 2),
    ],
)
def test_bytes_between_hosts(topology, sent, crossing):
    step = region("gather0 wait0 use0", "gather0 wait0 use0 reduce0 finish0", topology)
    # Backward gathers to another place, so it cannot find the weight kept.
    start = step.backward.graph.find_nodes(op="call_function", target=ops.gather_start)[0]
    start.update_arg(3, [SIZE])
    timeline = simulate([step], hardware=replace(ROUND, ranks_per_host=2))
    assert (timeline.bytes_sent, timeline.bytes_between_hosts) == (sent * SIZE, crossing * SIZE)
