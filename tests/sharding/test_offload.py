"""`shard(model, offload=True)`, with every copy put off until it is waited for."""

import contextlib
import copy
import functools
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import yafsdp_compile as yafsdp
from tests.collectives.late_copies import late_copies
from tests.harness import (
    WIDTH,
    Stack,
    Traffic,
    assert_matches,
    assert_same_weights,
    batch,
    compile_blocks,
    compiled,
    device,
    make_hostile,
    new_mesh,
    plain_step,
    run_cases,
    start_collectives_on_time,
    whole,
)
from tests.runtime import test_steady_step
from tests.scenarios import test_across_graphs, test_loops, test_taking_turns, test_topologies
from yafsdp_compile.passes import default_passes
from yafsdp_compile.runtime import runtime
from yafsdp_compile.sharding import registry

offload = functools.partial(yafsdp.shard, offload=True)


def by_blocks(model, **options):
    compile_blocks(model.layers, **options)
    return model


def runtime_of(model):
    return runtime.runtime_of(registry.record_of(next(model.parameters())))


def assert_on_the_host(model):
    for parameter in model.parameters():
        local = parameter.to_local()
        assert local.is_cpu and (device() == "cpu" or not local.numel() or local.is_pinned())
        assert parameter.grad is None or parameter.grad.to_local().is_cpu
        assert registry.record_of(parameter).offload


def trains_and_clips():
    make_hostile()
    bf16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    variants = [({}, compiled), ({}, by_blocks), ({}, lambda model: model), (bf16, compiled)]
    for settings, prepare in [*variants, ({"param_dtype": torch.bfloat16}, by_blocks)]:
        torch.compiler.reset()
        torch.manual_seed(0)
        reference, close = Stack(4), {"rtol": 5e-2, "atol": 2e-2} if settings else {"rtol": 1e-4, "atol": 1e-5}
        model = copy.deepcopy(reference)
        optimizers = [torch.optim.AdamW(one.parameters(), 0.01, eps=0.01, fused=True) for one in (model, reference)]
        model = prepare(offload(model, **settings))
        for number in range(4):
            with late_copies() as copies:
                for micro in range(2):
                    with contextlib.nullcontext() if micro else yafsdp.no_sync(model):
                        x = batch(dist.get_rank(), number, micro=micro)
                        model(x.to(device())).float().square().mean().backward()
                    for rank in range(ranks := dist.get_world_size()):
                        (reference(batch(rank, number, micro=micro).cpu()).square().mean() / ranks).backward()
            assert len({entry.link for entry, _ in copies}) == 2
            assert_on_the_host(model)
            for actual, expected in zip(model.parameters(), reference.parameters()):
                torch.testing.assert_close(whole(actual.grad), expected.grad, **close)
            norms = [nn.utils.clip_grad_norm_(one.parameters(), 0.1).item() for one in (model, reference)]
            assert norms[0] == pytest.approx(norms[1], rel=close["rtol"]) and norms[1] > 0.1
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=bool(number % 2))
        assert all(state["exp_avg"].is_cpu for state in optimizers[0].state.values())
        assert_same_weights(model, reference, **close)


def conversions_leave_shards_on_the_host():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)).eval()
    model, x = offload(copy.deepcopy(reference)), batch(0, 0).cpu()
    assert model[1].running_mean.device.type == device()
    for one, where in ((model, device()), (reference, "cpu")):
        one[0].weight.data = torch.ones(WIDTH, WIDTH, device=where)
        one.to(where, torch.float64)
    with yafsdp.unsharded(model), torch.no_grad():
        assert model[0].weight.device.type == device()
        for one in (model, reference):
            one[0].bias.add_(1)
    resident = yafsdp.shard(copy.deepcopy(reference).to(device()))
    resident.load_state_dict(model.state_dict())
    model.load_state_dict(resident.state_dict())
    for one in (model, copy.deepcopy(model), resident):
        torch.testing.assert_close(one(x.double().to(device())).cpu(), reference(x.double()))
        assert_on_the_host(one) if one is not resident else None


def weights_come_in_and_go_out():
    def empty(**settings):
        with torch.device("meta"):
            return yafsdp.shard(nn.Sequential(Stack(), nn.BatchNorm1d(3)), **settings)

    resident, model, loaded = empty(), empty(offload=True), empty(offload=True)
    for one in (resident, model):
        torch.manual_seed(0)
        yafsdp.initialize(one)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        yafsdp.export(model, folder[0])
        yafsdp.load(loaded, folder[0])
    x = batch(0, 0).to(device())
    for one in (model, loaded):
        assert_on_the_host(one)
        assert torch.equal(one(x), resident(x))


def only_a_frozen_base_is_offloaded():
    """Its weights share buckets with those that stay."""

    def build():
        model = Stack(3)
        model.layers[0].requires_grad_(False)
        return model

    def prepare(model):
        offload(model.layers[0])
        offload(model.layers[1].up)
        return compiled(yafsdp.shard(model), options={"passes": default_passes()})

    with late_copies():
        model = assert_matches(build, prepare=prepare)
    assert [registry.record_of(layer.up.weight).offload for layer in model.layers] == [True, True, False]


def hooks_find_whole_gradients():
    seen = {}

    def prepare(model):
        for name, parameter in offload(model).named_parameters():
            parameter.register_post_accumulate_grad_hook(lambda one, name=name: seen.update({name: one.grad.clone()}))
        return by_blocks(model)

    def between(model):
        for name, parameter in model.named_parameters() if test_loops.is_sharded(model) else ():
            assert torch.equal(seen[name].to_local(), parameter.grad.to_local())
        return 0

    with late_copies():
        assert_matches(prepare=prepare, between=between)


def refusals():
    with pytest.raises(yafsdp.RankMismatchError, match="offload=True"):
        yafsdp.shard(Stack(), offload=dist.get_rank() == 0)
    with pytest.raises(TypeError, match="True or False"):
        yafsdp.shard(Stack(), offload="cpu")
    resident = yafsdp.shard(Stack())
    with pytest.raises(yafsdp.ShardingError, match="other settings"):
        offload(resident)
    model = yafsdp.shard(offload(Stack()))
    assert_on_the_host(model)
    model.load_state_dict(resident.state_dict(), assign=True)
    with pytest.raises(yafsdp.ShardingError, match="without assign=True"):
        model(batch(0, 0))


def test_training():
    run_cases(2, trains_and_clips, only_a_frozen_base_is_offloaded, hooks_find_whole_gradients)


def with_inductor():
    with late_copies():
        assert_matches(lambda: Stack(1), prepare=lambda model: compiled(offload(model), inductor=True))


@pytest.mark.inductor
def test_with_inductor():
    run_cases(2, with_inductor, timeout=400)


def test_weights():
    cases = conversions_leave_shards_on_the_host, weights_come_in_and_go_out
    run_cases(2, *cases, refusals)


def test_a_single_process_is_refused():
    with pytest.raises(yafsdp.ShardingError, match="torchrun"):
        offload(Stack())


def always_offload():
    """From now on in this rank's process, and with late copies."""
    yafsdp.shard.__kwdefaults__["offload"] = True
    _for_good.enter_context(late_copies())


_for_good = contextlib.ExitStack()


def test_weights_that_change():
    run_cases(2, *test_loops.GROUPS["changing weights"], setup=always_offload)


def offload_on_time():
    always_offload()
    start_collectives_on_time()


@pytest.mark.slow
def test_other_loops():
    run_cases(2, *test_loops.GROUPS["order of calls"], *test_loops.GROUPS["updates"], setup=always_offload)


def test_ranks_that_take_turns():
    cases = test_taking_turns.a_missing_tower_by_surprise, test_taking_turns.with_an_optimizer_in_backward
    run_cases(2, *cases, test_across_graphs.one_rank_skips_a_block, setup=offload_on_time)


def copies_start_early_and_end_before_the_users_code_runs():
    model = compiled(offload(Stack(8), mesh=new_mesh()))
    streams, traffic = runtime_of(model).groups.streams, Traffic()
    for number in range(3):
        plain_step(model, dist.get_rank(), number)
    traffic.clear()
    with late_copies() as copies:
        loss = model(batch(0, 0)).sum()
        assert len(copies) == len(traffic.gathers) and all(entry.finished for entry, _ in copies)
        copies.clear()
        # The downloads that had started, and not ended, when each later reduce started.
        waiting = []
        count = traffic.reduces.append
        traffic.reduces = mock.Mock(append=lambda nbytes: (count(nbytes), waiting.append(downloads().count([]))))

        def downloads():
            return [entry.finished for entry, _ in copies if entry.link is streams.downloads]

        loss.backward()
    assert len(downloads()) == len(waiting) > 8 and all(downloads())
    assert min(waiting[2:]) >= 2 and max(waiting) <= 4


def backward_uploads_nothing_that_the_budget_keeps():
    model = by_blocks(offload(Stack(4), mesh=new_mesh()), passes=default_passes(), memory_budget="1MiB")
    for number in range(3):
        plain_step(model, dist.get_rank(), number)
    loss = model(batch(0, 0)).sum()
    with late_copies() as copies:
        loss.backward()
    assert {entry.link for entry, _ in copies} == {runtime_of(model).groups.streams.downloads}


@pytest.mark.long
def test_copies_on_gpus():
    cases = copies_start_early_and_end_before_the_users_code_runs, backward_uploads_nothing_that_the_budget_keeps
    run_cases(2, *cases, device="cuda")


@pytest.mark.long
def test_writes_that_only_the_device_sees():
    cases = (
        test_steady_step.writes_in_every_forward_are_learnt,
        test_steady_step.a_write_by_surprise_is_refused_before_the_optimizer_steps,
    )
    run_cases(2, *cases, test_taking_turns.a_missing_tower_by_surprise, setup=always_offload, device="cuda")


def hybrid_saves_and_resumes(folder):
    """It also resumes without offloading."""
    mesh = init_device_mesh("cpu", (2, 2))
    with late_copies():
        test_topologies.check(functools.partial(offload, mesh=mesh), folder=folder)


def other_meshes():
    always_offload()
    test_topologies.check(test_topologies.secondary, step=test_topologies.accumulating_step)
    test_topologies.check(test_topologies.tensor_parallel, test_topologies.even_stack, test_topologies.paired_step)
    test_topologies.evaluates_unsharded()


def test_a_hybrid_mesh_and_checkpoints(tmp_path):
    run_cases(4, functools.partial(hybrid_saves_and_resumes, tmp_path))


@pytest.mark.slow
def test_secondary_shards_and_tensor_parallelism():
    run_cases(4, other_meshes, timeout=400)
