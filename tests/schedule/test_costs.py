from dataclasses import replace

import pytest
import torch

from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.hardware import PROFILES, Link
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.mesh import MeshPlan

H100 = PROFILES["h100-80gb"]
WIDE = Layout((4096, 4096), torch.bfloat16, torch.float32, 8, may_narrow=True)


def test_a_collective_pays_for_the_slowest_link_that_it_crosses():
    links = {"within_host": Link(0.1, 100.0), "between_hosts": Link(0.2, 1.0)}
    hardware = replace(PROFILES["cpu"], launch_seconds=1.0, **links)
    assert Costs(hardware, MeshPlan(4)).reduce(WIDE).seconds(400) == pytest.approx(1 + 3 * 0.1 + 300 / 100)
    secondary = Costs(hardware, MeshPlan(16, secondary_ranks=8))
    # Each of a host's 8 ranks sends its piece to the 8 on the other host.
    assert secondary.gather().seconds(160) == pytest.approx(1 + 14 * 0.1 + 0.2 + 8 * 8 * 10 / 1)
    assert secondary.gather(secondary=True).seconds(160) == pytest.approx(1 + 7 * 0.1 + 140 / 100)


@pytest.mark.parametrize(("mebibytes", "gigabytes_per_second"), [(2, 91), (8, 169), (32, 247), (128, 305)])
def test_a_gather_on_8_h100s_follows_nccls_curve(mebibytes, gigabytes_per_second):
    nbytes = mebibytes * 2**20
    seconds = Costs(H100, MeshPlan(8)).gather().seconds(nbytes) - H100.launch_seconds
    assert nbytes * 7 / 8 / seconds / 1e9 == pytest.approx(gigabytes_per_second, rel=0.03)


@pytest.mark.parametrize(
    ("topology", "slower", "narrows"),
    [
        (MeshPlan(8), 1, True),
        (MeshPlan(8, replicas=8), 1, True),
        (MeshPlan(64), 10, False),
        (MeshPlan(64, host_ranks=8), 1, True),
        (MeshPlan(64, host_ranks=8, concurrent=False), 1, False),
        (MeshPlan(16, host_ranks=8), 4, True),
    ],
)
def test_gradients_travel_narrow_where_that_is_quicker(topology, slower, narrows):
    link = replace(H100.between_hosts, bandwidth=H100.between_hosts.bandwidth / slower)
    chosen = Costs(replace(H100, between_hosts=link), topology).cheapest(WIDE)
    assert (chosen.gradient_dtype, chosen.sum_dtype) == (torch.bfloat16 if narrows else torch.float32, torch.float32)


@pytest.mark.parametrize("hosts", [2, 8, 32])
def test_two_levels_never_send_more_than_a_ring(hosts):
    costs = Costs(H100, MeshPlan(8 * hosts, host_ranks=8))
    ring, exchange = costs.reduce(WIDE), costs.reduce(WIDE.narrowed())
    # A narrow byte stands for two wide ones.
    assert exchange.sent + exchange.then.sent < 2 * ring.sent
    assert exchange.crossing == 0 < exchange.then.crossing < 2 * ring.crossing
