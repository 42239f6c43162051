"""The CUDA path's values, on this machine's GPUs or else on emulated ones. Ranks share a card if there are too few."""

import contextlib
import copy
import functools
import gc
import os
import re
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from tests.collectives.test_activation_offload import offloaded_blocks
from tests.collectives.test_transport import averages_do_not_overflow
from tests.harness import (
    WIDTH,
    Block,
    Stack,
    assert_matches,
    batch,
    compile_blocks,
    compiled,
    new_mesh,
    run_cases,
    run_on,
    whole,
)
from tests.passes.partitioned.test_tile_mlps import want_tiles
from tests.runtime.test_accumulation import every_write_accumulates, small_terms_are_not_lost_in_bfloat16
from tests.sharding.test_experts import divided, moe
from tests.sharding.test_offload import (
    conversions_leave_shards_on_the_host,
    trains_and_clips,
    weights_come_in_and_go_out,
)
from tests.sharding.test_placements import cut
from tests.test_optim import muon_is_exact
from yafsdp_compile import RankMismatchError, ShardingError, _torch, no_sync, shard, unsharded
from yafsdp_compile.collectives.activation_offload import saved_to_host
from yafsdp_compile.collectives.transport import Transport
from yafsdp_compile.distributed import watchdog
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.passes import default_passes

pytestmark = pytest.mark.long
# `make gpu-check` leaves out slow tests, and only emulation makes these slow.
ONE, FOUR = (pytest.param(ranks, marks=[] if torch.cuda.is_available() else pytest.mark.slow) for ranks in (1, 4))


def on_gpus(*cases, ranks=2):
    run_cases(ranks, *cases, device="cuda", timeout=560)


def step(model, rank, number, micro=0):
    loss = model(batch(rank, number, micro=micro)).float().square().mean()
    loss.backward()
    return loss


def blockwise(model):
    compile_blocks(shard(model).layers)
    return model


def both_transports():
    """With one rank, NCCL still gets the in-place coalesced calls."""
    for name in ("collective", "p2p"):
        assert_matches(prepare=functools.partial(compiled, options={"transport": name}))


def blocks_and_eager_reads():
    assert_matches(lambda: Stack(4), prepare=blockwise, steps=4)


def checkpointing_on_the_autograd_thread():
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    assert_matches(lambda: Stack(block=Checkpointed), prepare=shard)


def accumulation():
    def accumulate(model, rank, number):
        with no_sync(model) if hasattr(model, "_orig_mod") else contextlib.nullcontext():
            step(model, rank, number, micro=1)
        return step(model, rank, number) + step(model, rank, number, micro=2)

    assert_matches(step=accumulate)


def narrow_wire():
    """The all-to-all."""

    def prepare(model):
        return compiled(shard(model, wire_dtype=torch.bfloat16), options={"transport": "collective"})

    assert_matches(prepare=prepare, rtol=2e-2, atol=5e-3)


def gradients_are_written_in_a_wider_dtype():
    """On CUDA the product itself writes float32."""

    def prepare(model):
        return compiled(shard(model, param_dtype=torch.bfloat16, reduce_dtype=torch.float32, wire_dtype=torch.float32))

    assert_matches(prepare=prepare, rtol=5e-2, atol=2e-2)


def weights_that_nccl_has_no_call_for():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.complex = nn.Parameter(torch.randn(3, WIDTH, dtype=torch.complex64))
            self.empty = nn.Parameter(torch.randn(0, WIDTH))
            self.scalar = nn.Parameter(torch.tensor(0.5))

        def forward(self, x):
            return (x[:, None] * self.complex).abs() * self.scalar + (x @ self.empty.t()).sum()

    choose = Transport.choose
    with mock.patch.object(Transport, "choose", lambda name, *rest: choose("collective", *rest)):
        assert_matches(Odd, prepare=lambda model: shard(model, mesh=new_mesh()))


def another_stream_in_each_step():
    """The stream is slow to start, so whatever fails to wait for it reads the wrong values."""

    def on_a_new_stream(model, rank, number):
        outer, stream = torch.cuda.current_stream(), torch.cuda.Stream()
        stream.wait_stream(outer)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000 * (rank + 1))
            loss = model(batch(rank, number)).square().mean()
        outer.wait_stream(stream)
        loss.backward()
        return loss

    assert_matches(step=on_a_new_stream)
    assert_matches(step=on_a_new_stream, prepare=blockwise)


def a_step_never_waits_for_the_device():
    x = batch(dist.get_rank(), 0)
    for kind, prepare in (("foreach", compiled), ("fused", blockwise)):
        model = prepare(shard(Stack(4).cuda(), param_dtype=torch.bfloat16, reduce_dtype=torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        for number in range(4):
            with contextlib.ExitStack() as stack:
                waits = stack.enter_context(mock.patch.object(torch.cuda.Event, "synchronize"))
                if number < 2:
                    stack.close()
                else:
                    torch.cuda.set_sync_debug_mode("error")
                    stack.callback(torch.cuda.set_sync_debug_mode, "default")
                model(x).sum().backward()
            assert not waits.called, kind
            optimizer.step()


def an_update_before_backward_is_refused():
    """These two kinds of optimizer, the usual ones on GPUs, do not raise a DTensor's version by themselves."""
    for kind in ("foreach", "fused"):
        model = compiled(shard(Stack().cuda()))
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        step(model, dist.get_rank(), 0)
        loss = model(batch(dist.get_rank(), 1)).sum()
        optimizer.step()
        with pytest.raises(ShardingError, match="changed between a forward and its backward"):
            loss.backward()


def a_model_on_the_cpu_moves_to_the_ranks_device():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    reference = copy.deepcopy(model).cuda()
    shard(model)
    expected = torch.device("cuda", torch.cuda.current_device())
    assert {tensor.device for tensor in model.state_dict().values()} == {expected}
    x = batch(dist.get_rank(), 0)
    with unsharded(model), torch.no_grad():
        torch.testing.assert_close(model(x), reference(x))


@pytest.mark.parametrize("ranks", [ONE, 2])
def test_runtime(ranks):
    cases = [
        a_model_on_the_cpu_moves_to_the_ranks_device,
        both_transports,
        blocks_and_eager_reads,
        checkpointing_on_the_autograd_thread,
        accumulation,
        narrow_wire,
        averages_do_not_overflow,
        gradients_are_written_in_a_wider_dtype,
        weights_that_nccl_has_no_call_for,
        another_stream_in_each_step,
        a_step_never_waits_for_the_device,
        an_update_before_backward_is_refused,
    ]
    on_gpus(*cases, ranks=ranks)


def a_write_on_the_host_does_not_overtake_a_copy():
    """The device is slow to start, so a forward returns long before its copies would have run."""
    torch.manual_seed(0)
    reference = Stack(4)
    model, x = blockwise(shard(copy.deepcopy(reference).cuda(), offload=True)), batch(0, 0).cpu()
    there = x.cuda()
    for _ in range(4):
        with torch.no_grad():
            torch.cuda._sleep(200_000_000)
            actual, expected = model(there), reference(x)
            for parameter in (*model.parameters(), *reference.parameters()):
                parameter.mul_(0.5)
        torch.testing.assert_close(actual.cpu(), expected)


def offloaded_activations_free_the_device():
    def peak(context):
        x = torch.rand(2**20, device="cuda", requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        y = x
        for _ in range(16):
            with context():
                y = y.sin()
        y.sum().backward()
        return x.grad.cpu(), torch.cuda.max_memory_allocated()

    results = []
    for context in (contextlib.nullcontext, saved_to_host):
        torch.manual_seed(0)
        results.append(peak(context))
    (expected, before), (actual, after) = results
    assert torch.equal(actual, expected)
    assert after <= before - 8 * expected.nbytes


def test_offloading():
    cases = [
        offloaded_activations_free_the_device,
        offloaded_blocks,
        a_write_on_the_host_does_not_overtake_a_copy,
        trains_and_clips,
        weights_come_in_and_go_out,
        *[conversions_leave_shards_on_the_host] * _torch.distributed.SUBCLASS_SEES_OPERATORS,
    ]
    on_gpus(*cases)


def test_accumulation_in_place():
    """On CUDA a product of bfloat16 operands adds to a float32 total by itself."""
    on_gpus(every_write_accumulates, small_terms_are_not_lost_in_bfloat16)


def several_communicators():
    mesh = init_device_mesh("cuda", (2, 2))
    for settings in ({"mesh": mesh}, {"secondary_ranks": 2}):
        assert_matches(prepare=lambda model, settings=settings: compiled(shard(model, **settings)))


def test_topologies():
    on_gpus(several_communicators, ranks=4)


def llama_in_bfloat16():
    """A CPU input in a device graph, fused attention, and a head that only rank 0's Inductor pads."""
    torch.manual_seed(0)
    model = Llama(LlamaShape(width=64, layers=1, heads=2, mlp=128, vocabulary=131)).cuda()
    reference = copy.deepcopy(model)
    options = {"force_shape_pad": dist.get_rank() == 0}
    model = torch.compile(shard(model, param_dtype=torch.bfloat16), backend="yafsdp", options=options)
    tokens = torch.randint(131, (dist.get_world_size(), 16)).cuda()
    own = tokens[dist.get_rank(), None]
    reference(tokens, tokens.roll(-1, 1)).backward()
    for _ in range(2):
        model.zero_grad()
        model(own, own.roll(-1, 1)).backward()
        for actual, expected in zip(model.parameters(), reference.parameters()):
            assert (whole(actual.grad) - expected.grad).norm() < 0.05 * expected.grad.norm()


@pytest.mark.inductor
def test_inductor():
    on_gpus(llama_in_bfloat16)


def the_peak_stays_below_its_target():
    """Triton's interpreter would take too long for tensors that dwarf the allocator's rounding."""
    shape, options = LlamaShape(128, 4, 2, 352, 8192), {"inductor": not os.environ.get("TRITON_INTERPRET")}
    tokens = torch.randint(shape.vocabulary, (2, 256), generator=torch.Generator().manual_seed(0)).cuda()
    losses = []

    def train(target):
        torch.compiler.reset()
        gc.collect()
        torch.manual_seed(0)
        model = shard(Llama(shape).cuda(), param_dtype=torch.bfloat16)
        model = torch.compile(model, backend="yafsdp", options={"peak_memory": target, **options})
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            for _ in range(2):
                (loss := model(tokens, tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        return torch.cuda.max_memory_allocated()

    roomy = train("auto")
    with pytest.raises(Exception, match="needs at least") as caught:
        train(1)
    least = int(re.search(r"at least (\d+) bytes", str(caught.value))[1]) + 2**20
    del caught
    for target in (least, (least + roomy) // 2):
        assert train(target) <= target < roomy
    assert losses == pytest.approx(losses[:1] * 3, rel=0.02)


@pytest.mark.inductor
def test_peak_memory():
    on_gpus(the_peak_stays_below_its_target)


def other_cuts_and_divided_experts():
    assert_matches(prepare=cut(functools.partial(compiled, inductor=True)))
    assert_matches(moe(3), prepare=divided(prepare=functools.partial(compiled, inductor=True), mesh=new_mesh()))
    muon_is_exact(shard, device="cuda")


@pytest.mark.inductor
@pytest.mark.parametrize("ranks", [2, FOUR])
def test_layouts(ranks):
    on_gpus(other_cuts_and_divided_experts, ranks=ranks)


def a_divided_sequence():
    """With two heads, four ranks divide the queries too. The MLPs are tiled."""
    shape = LlamaShape(width=32, layers=3, heads=2, mlp=96, vocabulary=64, kv_heads=1, checkpointed_layers=3)

    def step(model, rank, number):
        tokens = torch.randint(64, (1, 77), generator=torch.Generator().manual_seed(number)).cuda()
        (loss := model(tokens, tokens)).backward()
        return loss

    def prepare(model):
        shard(model, context_ranks=dist.get_world_size())
        return compiled(model, options={"passes": [want_tiles, *default_passes()]})

    model = assert_matches(lambda: Llama(shape), step, prepare=prepare, rtol=2e-3, atol=2e-4)
    with pytest.raises(ShardingError, match="different values"):
        step(model, 0, dist.get_rank())
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("ranks", [2, FOUR])
def test_context_ranks(ranks):
    on_gpus(a_divided_sequence, ranks=ranks)


def a_rank_that_waits_for_its_own_collective_is_found():
    watchdog._SECONDS = 0.3
    model, total = shard(Stack().cuda()), torch.ones(1, device="cuda")
    with torch.no_grad():
        # Messages between two ranks, and a device that is merely slow, are no deadlock.
        for work in dist.batch_isend_irecv(
            [dist.P2POp((dist.isend, dist.irecv)[dist.get_rank()], total, 1 - dist.get_rank())]
        ):
            work.wait()
        model(x := batch(0, 0))
        torch.cuda._sleep(4 * 10**9 * (dist.get_rank() == 0))
        total.item()
        model(x)
        if dist.get_rank() == 1:
            with pytest.raises(RankMismatchError, match=r"waits for rank 1 in a collective on its GPU.*uneven"):
                model(x)
        dist.all_reduce(total)
        assert total.item() == 2


def a_launch_that_never_ends_times_out():
    nccl = mock.Mock(ncclGroupEnd=lambda: 7, ncclCommGetAsyncError=lambda *_: 0)
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.all_reduce(x := torch.ones(2, 4, device="cuda"), group=group)
    patches = {"_nccl": lambda: nccl, "_launches_members_apart": lambda *_: True}
    with (
        mock.patch.multiple(_torch.collectives, **patches),
        pytest.raises(dist.DistBackendError, match="time-out of 3 s"),
    ):
        _torch.collectives.all_to_all(group, [torch.empty_like(x)], [x])


def test_deadlocks_end():
    on_gpus(a_rank_that_waits_for_its_own_collective_is_found, a_launch_that_never_ends_times_out)


def follows_the_models_device():
    mesh, own = init_device_mesh("cuda", (dist.get_world_size(),)), torch.device("cuda", dist.get_rank())
    torch.cuda.set_device(0)
    assert {parameter.device for parameter in shard(Stack().to(own), mesh=mesh).parameters()} == {own}


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs 2 GPUs")
def test_the_current_device_need_not_be_set():
    on_gpus(follows_the_models_device)


def refuses_gloo():
    with pytest.raises(ShardingError, match="nccl"):
        shard(Stack().cuda())


def test_gloo_is_refused_for_weights_on_a_gpu():
    run_on("cuda", refuses_gloo, 1, backend="gloo")
