"""The hollow GPU itself, on plain torch."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks import hollow


def a_product_and_a_gather():
    x, whole = torch.empty(64, 32, dtype=torch.bfloat16, device="cuda"), torch.empty(8 * 100, device="cuda")
    with hollow.recording() as log:
        (x @ x.t()).sum().item()
        dist.all_gather_into_tensor(whole, whole[:100])
    return log, whole.data_ptr()


def test_the_log_has_what_was_asked_of_the_device():
    log, address = hollow.run(a_product_and_a_gather)
    assert [call.details for call in log.of_kind("gemm")] == [("64", "64", "32")]
    assert any("reduce_kernel" in name for name in log.kernels)
    assert (log.host_waits, log.sent_bytes) == (1, 7 * 400)
    ((gather,),) = log.launches
    assert (gather.reads, gather.writes) == (range(address, address + 400), range(address, address + 3200))


def sums_in_parts_of_the_job():
    mesh = init_device_mesh("cuda", (4, 16))
    with hollow.recording() as log:
        for group in (mesh.get_group(0), mesh.get_group(1), dist.new_subgroups(2)[0], None):
            dist.all_reduce(torch.empty(4, device="cuda"), group=group)
    return [one.ranks for one in log.collectives]


def test_a_split_has_its_true_size():
    assert hollow.run(sums_in_parts_of_the_job, ranks=64) == [4, 16, 2, 64]


def an_event_before_and_after_a_wait():
    with hollow.recording():
        event = torch.cuda.current_stream().record_event()
        before = event.query()
        torch.cuda.current_stream().synchronize()
        return before, event.query()


def test_the_device_lags_until_the_host_waits():
    assert hollow.run(an_event_before_and_after_a_wait, ranks=None) == (False, True)


@pytest.mark.parametrize(
    ("call", "message"), [((int, "x"), "ValueError"), ((os.abort,), "status -6"), ((time.sleep, 60), "Timeout")]
)
def test_a_failure_comes_back(call, message):
    with pytest.raises(hollow.HollowFailure, match=message):
        hollow.run(*call, ranks=None, timeout=1)
