"""What reaches NCCL."""

import logging
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from benchmarks import hollow
from tests.hollow.common import LAYERS, ORDERED, SHAPE, run, small, warmed_up
from yafsdp_compile import _torch
from yafsdp_compile.distributed.process_groups import Groups

WIDE, NARROW = {"wire_dtype": torch.float32}, {"wire_dtype": torch.bfloat16}
# Below this, a message's time is its latency.
LARGE = 2**18


def observe(job):
    """A steady step's log, all that was registered, and the warnings."""
    with hollow.recording() as start, mock.patch.object(logging.getLogger("yafsdp_compile"), "warning") as warning:
        training = warmed_up(job)
    with hollow.recording() as log:
        training.forward_backward()
    return log, start.registered, [call.args[0] % call.args[1:] for call in warning.call_args_list]


def is_registered(collective, registered):
    spans = [span for communicator, span in registered if communicator == collective.communicator]
    parts = collective.reads, collective.writes
    return all(any(span.start <= part.start and part.stop <= span.stop for span in spans) for part in parts)


def of_weights(log):
    """Without the launches of the embedding's rows, which are its indices and then an all-to-all."""
    indices = {place for place, launch in enumerate(log.launches) if launch[0].dtype == "int64"}
    return [launch for place, launch in enumerate(log.launches) if not {place, place - 1} & indices]


@pytest.mark.parametrize(("wire", "reduce"), [(WIDE, "scatter"), (NARROW, "alltoall")], ids=["wide", "narrow"])
def test_a_bucket_is_one_launch_in_registered_memory(wire, reduce):
    log, registered, _ = run(observe, small(shard=wire))
    launches = of_weights(log)
    kinds = ["+".join({one.name for one in launch}) for launch in launches]
    assert set(kinds) == {"gather", reduce}
    # The head is one more, and backward gathers again what it has not kept.
    assert kinds.count(reduce) == LAYERS + 1 <= kinds.count("gather") <= 2 * (LAYERS + 1)
    assert max(map(len, launches)) == 9, "a layer has 7 matrices and 2 norms"
    assert all(is_registered(one, registered) for launch in launches for one in launch)
    assert {one.reduction for one in log.collectives} <= {None, "sum"}
    assert log.host_waits == 0


@pytest.mark.parametrize("ordered", [False, True])
def test_the_two_levels_of_a_reduce_overlap_if_nccl_keeps_their_order(ordered):
    job = small(mesh=(16,), shard=NARROW | {"secondary_ranks": 8}, env=ORDERED if ordered else {})
    log, registered, _ = run(observe, job)
    members = [one for launch in of_weights(log) for one in launch]
    streams = {(one.name, one.ranks): one.stream for one in members}
    assert streams.keys() == {("gather", 16), ("gather", 8), ("alltoall", 8), ("scatter", 2)}
    assert (streams["alltoall", 8] != streams["scatter", 2]) == ordered
    assert all(is_registered(one, registered) for one in members)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_hybrid_mesh_has_one_stream_unless_nccl_keeps_the_order(ordered):
    log, _, warnings = run(observe, small(mesh=(2, 8), env=ORDERED if ordered else {}))
    assert {one.ranks for one in log.collectives} == {2, 8}
    assert len({one.stream for one in log.collectives}) == 1 + ordered
    assert any("NCCL_LAUNCH_ORDER_IMPLICIT=1" in text for text in warnings) != ordered


def time_outs(timeout):
    hollow.join(32, timeout=timeout)
    groups = Groups(init_device_mesh("cuda", (2, 16)), 8)
    made = groups.shard, groups.replica, groups.secondary, *groups.levels
    return {_torch.distributed.group_timeout(group, groups.device) for group in made}


def test_every_group_has_the_jobs_time_out():
    assert hollow.run(time_outs, timedelta(hours=2), ranks=None) == {timedelta(hours=2)}


@pytest.mark.long
@pytest.mark.extras
def test_autocast_sends_what_param_dtype_does_but_for_the_norms():
    pytest.importorskip("transformers")
    given, autocast = (run(observe, small(model="hf", inputs="packed", autocast=each))[0] for each in (False, True))
    assert len(autocast.launches) == len(given.launches)
    assert {one.dtype for launch in of_weights(autocast) for one in launch if one.nbytes > LARGE} == {
        "uint8",
        "bfloat16",
    }
    rows = 256 * SHAPE.width * 2
    assert given.sent_bytes < autocast.sent_bytes < 1.001 * given.sent_bytes + rows
