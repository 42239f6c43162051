"""What ranks settle when they make their groups, and how NCCL is set up, as far as stand-ins can show it."""

import contextlib
import os
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tests.harness import new_mesh, run_cases
from yafsdp_compile import _torch
from yafsdp_compile.collectives.arena import Arena
from yafsdp_compile.distributed import process_groups
from yafsdp_compile.distributed.streams import Streams
from yafsdp_compile.schedule.hardware import PROFILES


def the_side_group_connects_only_ranks_that_talk():
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    def opened_by(ranks):
        before = descriptors()
        made.append(_torch.distributed.unlisted_gloo_group(str(ranks), ranks, timedelta(seconds=60)))
        return descriptors() - before

    made, rank = [], dist.get_rank()
    assert opened_by([rank]) == opened_by([0, 1, 2, 3])
    assert "TORCH_GLOO_LAZY_INIT" not in os.environ
    dist.barrier()
    before = descriptors()
    dist.barrier()
    (made[1].send if rank % 2 else made[1].recv)([torch.ones(1)], rank ^ 1, 0).wait()
    assert descriptors() == before + 1


def ranks_with_different_gpus_plan_for_the_oldest():
    own = PROFILES["a100-80gb" if dist.get_rank() == 2 else "h200-141gb"]
    with mock.patch.object(process_groups, "default_hardware", lambda device: own):
        found = process_groups.Groups(new_mesh(ranks_per_host=2), None)
    assert (found.hardware.name, found.hardware.ranks_per_host, found.topology.host_ranks) == ("a100-80gb", 2, 2)
    assert found.hardware.between_hosts.bandwidth == PROFILES["a100-80gb"].between_hosts.bandwidth / 4
    assert (
        process_groups.Groups(new_mesh(ranks_per_host=3 if dist.get_rank() < 3 else 1), None).topology.host_ranks
        is None
    )


def the_arena_is_registered_on_all_ranks_or_on_none():
    found = process_groups.Groups(new_mesh(), None)
    found.backend = "nccl"
    for on_rank_1, expected in ((["pool"], True), ([None], False), (RuntimeError("no memory"), False)):
        with (
            mock.patch.object(_torch, "collectives") as nccl,
            mock.patch.object(torch.cuda, "use_mem_pool", contextlib.nullcontext),
        ):
            nccl.nccl_pool.side_effect = on_rank_1 if dist.get_rank() == 1 else ["pool"]
            arena = Arena(256, found)
            registered = nccl.register_pool.call_count - nccl.deregister_pool.call_count
            assert (registered, len(arena.memory)) == (expected, 256)
            arena.close()
        assert nccl.deregister_pool.call_count == (expected or dist.get_rank() != 1)


def a_mesh_takes_the_time_out_of_the_job():
    cpu, chosen = torch.device("cpu"), timedelta(seconds=77)
    job = _torch.distributed.group_timeout(dist.group.WORLD, cpu)
    found = process_groups.Groups(init_device_mesh("cpu", (2, 2)), 1)
    timeouts = {_torch.distributed.group_timeout(one, cpu) for one in (found.shard, found.replica, found.secondary)}
    assert timeouts == {job} != {dist.default_pg_timeout}
    own = process_groups.Groups(DeviceMesh.from_group(dist.new_group(timeout=chosen), "cpu"), None)
    assert _torch.distributed.group_timeout(own.shard, cpu) == chosen


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts file descriptors as Linux shows them")
def test_groups():
    run_cases(
        4,
        the_side_group_connects_only_ranks_that_talk,
        ranks_with_different_gpus_plan_for_the_oldest,
        the_arena_is_registered_on_all_ranks_or_on_none,
        a_mesh_takes_the_time_out_of_the_job,
    )


@pytest.mark.parametrize("concurrent", [False, True])
def test_communicators_share_a_stream_of_high_priority_unless_nccl_orders_them(concurrent):
    module = mock.MagicMock(Stream=lambda priority: mock.Mock(priority=priority))
    with mock.patch.object(torch, "get_device_module", lambda device: module):
        device = Streams(SimpleNamespace(type="cuda"), queues=True, concurrent=concurrent)

    def job():
        yield [None]

    reduce = device.run(job())
    device.run(job(), after=reduce)
    first, second = (call.args[0] for call in module.stream.call_args_list)
    assert (first.priority, second.priority, first is not second) == (-1, -1, concurrent)
    first.wait_stream.assert_called_once_with(module.current_stream())
    second.wait_event.assert_called_once_with(reduce.event)
