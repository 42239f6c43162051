"""Which device a rank computes on, and which process group it gets."""

import os
import socket
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from benchmarks import hollow
from yafsdp_compile import _torch, shard

MIXED = "cpu:gloo,cuda:nccl"


def _fourth_rank(first_ranks_device, prepare, bound):
    """The store holds what the host's first rank would have put there. NCCL would wait for that rank, too."""
    os.environ.update(LOCAL_RANK="3", LOCAL_WORLD_SIZE="8", CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6,7")
    model = prepare()
    dist.init_process_group("cpu:gloo,cuda:fake", store=dist.HashStore(), rank=3, world_size=8)
    dist.group.WORLD.bound_device_id = bound
    dist.group.WORLD.get_group_store().set("yafsdp/device/0", f"{first_ranks_device} of 0,1,2,3,4,5,6,7")
    with mock.patch.object(_torch.distributed, "group_timeout", lambda *_: timedelta(minutes=1)):
        return shard(model).weight.device.index, torch.cuda.current_device()


def untouched():
    return nn.Linear(8, 8)


def initialized():
    torch.cuda.init()
    return nn.Linear(8, 8)


def moved_without_a_choice():
    return nn.Linear(8, 8).cuda()


def chosen():
    torch.cuda.set_device(5)
    return nn.Linear(8, 8)


@pytest.mark.parametrize(
    ("first_ranks_device", "prepare", "bound", "expected"),
    [
        (0, untouched, None, 3),
        (0, initialized, None, 3),
        (0, moved_without_a_choice, None, 3),
        (0, chosen, None, 5),
        # The user numbers the devices in another order than the launcher.
        (3, initialized, None, 0),
        # From torch 2.15, NCCL's group binds itself to the launcher's device.
        (0, moved_without_a_choice, torch.device("cuda", 3), 3),
    ],
)
def test_no_two_ranks_share_a_device_by_default(first_ranks_device, prepare, bound, expected):
    assert hollow.run(_fourth_rank, first_ranks_device, prepare, bound, ranks=None) == (expected, expected)


def _prepared_beside_gloo(cpu):
    from yafsdp_compile.integrations import Accelerator

    hollow.join(1, backend=MIXED)
    return Accelerator(cpu=cpu).prepare(nn.Linear(8, 8)).weight.device.type


@pytest.mark.extras
@pytest.mark.parametrize(("cpu", "expected"), [(False, "cuda"), (True, "cpu")])
def test_a_trainers_shards_go_to_its_device(cpu, expected):
    pytest.importorskip("accelerate")
    assert hollow.run(_prepared_beside_gloo, cpu, ranks=None) == expected


def _save_asynchronously(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    model = shard(nn.Linear(8, 8, device="cuda"))
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return set(saved), shard(nn.Linear(8, 8)).weight.device.type


def test_the_group_that_we_make_can_save_asynchronously_and_keeps_shards_on_the_device(tmp_path):
    assert hollow.run(_save_asynchronously, tmp_path, ranks=None) == ({"weight", "bias"}, "cuda")
