"""What we rely on in c10d and `DTensor`."""

import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.harness import run_cases
from yafsdp_compile import _torch

CPU = torch.device("cpu")


def our_gloo_groups_have_one_worker():
    dist.distributed_c10d.ProcessGroupGloo = usual = torch._C._distributed_c10d.ProcessGroupGloo
    with _torch.distributed.one_gloo_worker():
        listed = dist.new_group(timeout=timedelta(seconds=77))
    assert dist.distributed_c10d.ProcessGroupGloo is usual
    for group in (listed, _torch.distributed.unlisted_gloo_group("test", [0, 1], timedelta(seconds=77))):
        assert group._get_backend(CPU).options._threads == 1
        assert _torch.distributed.group_timeout(group, CPU).seconds == 77
        assert _torch.distributed.group_backend(group, CPU) == "gloo"
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 2


def another_thread_sees_a_blocking_collective():
    store, seen = dist.group.WORLD.get_group_store(), []

    def watch():
        while not (found := _torch.distributed.blocking_collective()):
            time.sleep(0.01)
        seen.append(found)
        store.set("seen", "")

    assert _torch.distributed.blocking_collective() is None
    if dist.get_rank():
        store.wait(["seen"])
    else:
        threading.Thread(target=watch, daemon=True).start()
    dist.barrier()
    assert seen == [("barrier", [0, 1])] * (dist.get_rank() == 0)


def a_collective_in_an_unlisted_group_is_not_the_users():
    group = _torch.distributed.unlisted_gloo_group("own", [0, 1], timedelta(seconds=77))
    code = SimpleNamespace(co_name="all_gather")
    frame = SimpleNamespace(f_globals=vars(dist.distributed_c10d), f_code=code, f_locals={"group": group})
    with mock.patch("sys._current_frames", lambda: {threading.main_thread().ident: frame}):
        assert _torch.distributed.blocking_collective() is None


def the_quick_ways_to_a_dtensor_give_what_the_public_ones_do():
    whole = torch.arange(15.0).view(5, 3)
    model = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])
    local = _torch.distributed.local_tensor(model)
    assert local.data_ptr() == model.to_local().data_ptr()
    assert torch.equal(_torch.distributed.wrap_like(2 * local, model).full_tensor(), 2 * whole)
    assert torch.equal(_torch.distributed.local_as(model), whole)
    assert torch.equal(_torch.distributed.cut_like(whole, model), local)
    assert torch.equal(whole[_torch.distributed.local_box(model, [dist.get_rank()])], local)


def coalesced_collectives_work_in_place():
    rank, group = dist.get_rank(), dist.group.WORLD
    wholes = [torch.full((2, width), rank + 1.0) for width in (1, 3)]
    flat, own = [one.view(-1) for one in wholes], [one[rank] for one in wholes]
    _torch.collectives.all_gather(group, flat, own, True).wait()
    assert [one[:, 0].tolist() for one in wholes] == [[1, 2]] * 2
    _torch.collectives.reduce_scatter(group, own, flat, False, True).wait()
    assert [one.tolist() for one in own] == [[2 * rank + 2], [2 * rank + 2] * 3]


def test_on_two_ranks():
    run_cases(
        2,
        our_gloo_groups_have_one_worker,
        another_thread_sees_a_blocking_collective,
        a_collective_in_an_unlisted_group_is_not_the_users,
        the_quick_ways_to_a_dtensor_give_what_the_public_ones_do,
        coalesced_collectives_work_in_place,
    )
