"""A rank is killed in the middle of a call."""

import os
import signal
from unittest import mock

import pytest
import torch.distributed as dist

from tests.weights.models import Odd, assert_same, on_cpu, on_meta, plain, refusal
from yafsdp_compile.distributed import meetings
from yafsdp_compile.testing import RankFailure, run_ranks
from yafsdp_compile.weights import export, initialize, load

safetensors = pytest.importorskip("safetensors.torch")

# The victim dies in the last call of this, and in the first call of any other place.
EXCHANGE = "yafsdp_compile.distributed.meetings.maximum"


def _die(*args, **options):
    os.kill(os.getpid(), signal.SIGKILL)


def _call(root, call, victim, place):
    model = on_cpu(Odd, seed=1) if call is export else on_meta(Odd)
    dist.barrier()
    dying = _die
    if place == EXCHANGE:
        exchange = meetings.maximum
        with mock.patch(EXCHANGE, wraps=exchange) as counted:
            export(model, root / "rehearsal")
        steps = iter([exchange] * (counted.call_count - 1))

        def dying(*args):
            return next(steps, _die)(*args)

    if dist.get_rank() == victim:
        mock.patch(place, dying).start()
    arguments = () if call is initialize else (root / "model",)
    (root / "message").write_text(refusal(call, model, *arguments))


@pytest.mark.parametrize(
    ("call", "victim", "place", "state", "seed"),
    [
        (export, 1, "yafsdp_compile.weights.module_tree.distinct_tensors", "holds what it did before", 0),
        (export, 1, "yafsdp_compile.weights.shards.gather", "holds what it did before", 0),
        (export, 0, "os.replace", "either the earlier files or the new ones", 0),
        (export, 1, EXCHANGE, "holds the new files", 1),
        (load, 0, "yafsdp_compile.weights.module_tree.distinct_tensors", "Nothing was loaded.", 0),
        (load, 1, "yafsdp_compile.weights.shards.install", "the model is incomplete", 0),
        (initialize, 1, "yafsdp_compile.weights.module_tree.distinct_tensors", "Nothing was initialised.", 0),
        (initialize, 0, "yafsdp_compile.weights.shards.equalize_replicas", "Nothing was initialised.", 0),
    ],
)
def test_the_survivor_learns_what_happened_and_what_is_left(tmp_path, call, victim, place, state, seed):
    export(plain(Odd), tmp_path / "model")
    with pytest.raises(RankFailure, match=f"rank {victim} died") as failure:
        run_ranks(_call, 2, tmp_path, call, victim, place, timeout=60)
    assert f"--- rank {1 - victim}" not in str(failure.value), failure.value
    message = (tmp_path / "message").read_text()
    assert state in message and "another rank has died" in message, message
    assert_same(
        safetensors.load_file(tmp_path / "model" / "model.safetensors"), dict(plain(Odd, seed=seed).state_dict())
    )
