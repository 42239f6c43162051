"""A warm start takes everything but Dynamo's tracing from the cache, and never an entry that does not fit."""

import contextlib
import functools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import yafsdp_compile as yafsdp
from tests.harness import Stack, assert_matches, batch, compiled, new_mesh, plain_step, run_cases
from tests.scenarios.test_habits import decaying, first_output_only_after_step_1
from tests.scenarios.test_taking_turns import TwoHeads
from tests.scenarios.test_topologies import check, paired_step
from yafsdp_compile import _torch
from yafsdp_compile.backend import caching, lowering
from yafsdp_compile.passes import Graphs, default_passes, schedule
from yafsdp_compile.testing import run_ranks

pytestmark = pytest.mark.inductor
BUILD = functools.partial(Stack, 3)


def misses(build=BUILD, step=plain_step, settings=None, **options):
    """Trains against one process, and counts the graphs that were partitioned or planned."""
    torch.compiler.reset()
    dist.barrier()

    def prepare(model):
        return compiled(yafsdp.shard(model, **settings or {}), True, {"passes": default_passes(), **options})

    partition = mock.patch.object(_torch.inductor, "min_cut_partition", wraps=_torch.inductor.min_cut_partition)
    with partition as partitioned, mock.patch.object(lowering, "run_passes", wraps=lowering.run_passes) as planned:
        misses.model = assert_matches(build, step, prepare, decaying, rtol=0.05, atol=0.02)
    plans = sum(isinstance(call.args[0], Graphs) for call in planned.call_args_list)
    assert partitioned.call_count == plans
    # A rank may find what another has just stored.
    dist.all_reduce(count := torch.tensor(plans), dist.ReduceOp.MAX)
    return int(count)


def entries():
    return [file for file in Path(cache_dir(), "aotautograd").rglob("*") if file.is_file()]


@contextlib.contextmanager
def on_rank_0():
    dist.barrier()
    yield dist.get_rank() == 0
    dist.barrier()


def warm_starts():
    assert misses() and not misses()
    report = yafsdp.explain(misses.model)
    assert len(report.regions) == 5 and "apply_plan" in report.regions[2].history
    content, _ = torch.compiler.save_cache_artifacts()
    with on_rank_0() as acts:
        for folder in ("aotautograd", "fxgraph") * acts:
            shutil.rmtree(Path(cache_dir(), folder), ignore_errors=True)
    torch.compiler.load_cache_artifacts(content)
    assert not misses()
    for damage in (lambda data: data[: len(data) // 2], lambda data: data.replace(b"gather_start", b"reduce_start")):
        with on_rank_0() as acts:
            for file in entries() * acts:
                file.write_bytes(damage(file.read_bytes()))
        assert misses()

    def twice(model, rank, number):
        loss = model(batch(rank, number)).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    assert not misses(step=twice)


def other_settings():
    one = functools.partial(misses, functools.partial(Stack, 0))
    assert one() and not one() and not one(settings={"mesh": new_mesh()})
    unpooled = [functools.partial(schedule, pool=False) if step is schedule else step for step in default_passes()]
    for options in ({"memory_budget": "1MiB"}, {"hardware": "a100-80gb"}, {"passes": unpooled}):
        assert one(**options) and not one(**options)
    for settings in ({"secondary_ranks": 1}, {"reduce_dtype": torch.bfloat16}):
        assert one(settings=settings)
    with mock.patch.object(caching, "_source_digest", lambda: "another version"):
        assert one()
    for _ in range(2):
        assert one(passes=[lambda graphs: None, *default_passes()])
    for expected in (True, False):
        assert bool(misses(TwoHeads, first_output_only_after_step_1)) == expected
    assert not counters["aot_autograd"]["autograd_cache_bypass"]


def is_cold():
    return misses(functools.partial(Stack, 0))


def cold_and_warm():
    for _ in range(2):
        torch.compiler.reset()
        dist.barrier()
        yield


def an_update_of_unequal_shards():
    """torchao's optimizers compile theirs like this. One rank's shard is empty, so its code does nothing."""
    for _ in cold_and_warm():
        weight = yafsdp.shard(torch.nn.Linear(1, 1)).weight.detach()
        expected = weight.full_tensor() + 1
        torch.compile(lambda one: one.add_(1))(weight)
        torch.testing.assert_close(weight.full_tensor(), expected)


def graphs_without_weights():
    mesh, value = init_device_mesh("cpu", (2,)), torch.arange(3.0)
    for trains in (False, True):
        for _ in cold_and_warm():
            given = distribute_tensor(value, mesh, [Shard(0)]).requires_grad_(trains)
            torch.testing.assert_close(compiled(lambda one: one * 2, True)(given).full_tensor(), value * 2)


def weights_under_tensor_parallelism():
    """Each rank's code holds the place of its own columns in the input."""
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))

    def split(model):
        parallelize_module(model, mesh["tp"], {"first": RowwiseParallel(input_layouts=Replicate())})
        return yafsdp.shard(model, mesh=mesh["dp"])

    for _ in cold_and_warm():
        check(split, functools.partial(Stack, 0), paired_step, functools.partial(torch.compile, backend="yafsdp"))


@pytest.fixture
def empty_cache(tmp_path):
    """Generated C++ stays where it is, since it takes long to build and is stored by its text."""
    shared = Path(cache_dir())
    for folder in shared.glob("??"):
        (tmp_path / folder.name).symlink_to(folder)
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)):
        yield


def test_warm_starts(empty_cache):
    run_ranks(warm_starts, 2, timeout=500)


def test_no_rank_takes_code_for_the_part_of_another(empty_cache):
    run_cases(2, an_update_of_unequal_shards, graphs_without_weights, weights_under_tensor_parallelism, timeout=300)


@pytest.mark.long
def test_other_settings_and_ranks(empty_cache):
    run_ranks(other_settings, 2, timeout=500)
    assert run_ranks(is_cold, 3, timeout=200) == [1] * 3
