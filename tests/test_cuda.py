"""What the CUDA path relies on. Each case also runs on CPU, which keeps it from rotting."""

import contextlib
import copy
import functools
import gc
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from benchmarks import memory
from tests.harness import (
    WIDTH,
    Block,
    Stack,
    assert_matches,
    batch,
    compile_blocks,
    compiled,
    new_mesh,
    whole,
)
from tests.passes.partitioned.test_tile_mlps import want_tiles
from tests.runtime.test_accumulation import every_write_accumulates, small_terms_are_not_lost_in_bfloat16
from tests.runtime.test_activation_offload import offloaded_blocks
from tests.runtime.test_attention_kernels import boundaries, operands, with_gradients, with_the_mask
from tests.runtime.test_transport import averages_do_not_overflow, narrow_sums_are_as_accurate_as_wide_ones
from tests.sharding.test_experts import divided, moe
from tests.sharding.test_offload import (
    conversions_leave_shards_on_the_host,
    trains_and_clips,
    weights_come_in_and_go_out,
)
from tests.sharding.test_placements import cut
from tests.test_optim import muon_is_exact
from yafsdp_compile import ShardingError, _torch, no_sync, shard, unsharded
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.passes import attention_ops, default_passes
from yafsdp_compile.runtime.activation_offload import saved_to_host
from yafsdp_compile.runtime.transport import Transport
from yafsdp_compile.testing import run_ranks


def gpus(ranks, cards=1):
    """Ranks share a card if there are too few."""
    enough = dist.is_nccl_available() and torch.cuda.device_count() >= cards
    return pytest.param("cuda", ranks, marks=pytest.mark.skipif(not enough, reason=f"needs {cards} GPUs"))


def cpus(count):
    return pytest.param("cpu", count)


def run(cases, device, ranks):
    run_ranks(run_cases, ranks, cases, device, backend="nccl" if device == "cuda" else "gloo", timeout=560)


def run_cases(cases, device):
    for case in cases:
        torch.compiler.reset()
        case(device)


def step(model, rank, number, micro=0):
    loss = model(batch(rank, number, micro=micro).to(next(model.parameters()).device)).float().square().mean()
    loss.backward()
    return loss


def matches(device, build=Stack, step=step, **settings):
    return assert_matches(lambda: build().to(device), step, **settings)


def blockwise(model):
    compile_blocks(shard(model).layers)
    return model


def both_transports(device):
    """With one rank, NCCL still gets the in-place coalesced calls."""
    for name in ("collective", "p2p"):
        matches(device, prepare=functools.partial(compiled, options={"transport": name}))


def blocks_and_eager_reads(device):
    matches(device, lambda: Stack(4), prepare=blockwise, steps=4)


def checkpointing_on_the_autograd_thread(device):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    matches(device, lambda: Stack(block=Checkpointed), prepare=shard)


def accumulation(device):
    def accumulate(model, rank, number):
        with no_sync(model) if hasattr(model, "_orig_mod") else contextlib.nullcontext():
            step(model, rank, number, micro=1)
        return step(model, rank, number) + step(model, rank, number, micro=2)

    matches(device, step=accumulate)


def narrow_wire(device):
    """The all-to-all."""

    def prepare(model):
        return compiled(shard(model, wire_dtype=torch.bfloat16), options={"transport": "collective"})

    matches(device, prepare=prepare, rtol=2e-2, atol=5e-3)


def gradients_are_written_in_a_wider_dtype(device):
    """On CUDA the product itself writes float32."""

    def prepare(model):
        return compiled(shard(model, param_dtype=torch.bfloat16, reduce_dtype=torch.float32, wire_dtype=torch.float32))

    matches(device, prepare=prepare, rtol=5e-2, atol=2e-2)


def weights_that_nccl_has_no_call_for(device):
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
        matches(device, Odd, prepare=lambda model: shard(model, mesh=new_mesh(device)))


def another_stream_in_each_step(device):
    """The stream is slow to start, so whatever fails to wait for it reads the wrong values."""
    module = torch.get_device_module(device)

    def on_a_new_stream(model, rank, number):
        outer, stream = module.current_stream(), module.Stream()
        stream.wait_stream(outer)
        with module.stream(stream):
            if device == "cuda":
                torch.cuda._sleep(50_000_000 * (rank + 1))
            loss = model(batch(rank, number).to(device)).square().mean()
        outer.wait_stream(stream)
        loss.backward()
        return loss

    matches(device, step=on_a_new_stream)
    matches(device, step=on_a_new_stream, prepare=blockwise)


def a_step_never_waits_for_the_device(device):
    x = batch(dist.get_rank(), 0).to(device)
    for kind, prepare in (("foreach", compiled), ("fused", blockwise)):
        model = prepare(shard(Stack(4).to(device), param_dtype=torch.bfloat16, reduce_dtype=torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        for number in range(4):
            with contextlib.ExitStack() as stack:
                waits = stack.enter_context(mock.patch.object(torch.get_device_module(device).Event, "synchronize"))
                if number < 2:
                    stack.close()
                elif device == "cuda":
                    torch.cuda.set_sync_debug_mode("error")
                    stack.callback(torch.cuda.set_sync_debug_mode, "default")
                model(x).sum().backward()
            assert not waits.called, kind
            optimizer.step()


def an_update_before_backward_is_refused(device):
    """These two kinds of optimizer, the usual ones on GPUs, do not raise a DTensor's version by themselves."""
    for kind in ("foreach", "fused"):
        model = compiled(shard(Stack().to(device)))
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        step(model, dist.get_rank(), 0)
        loss = model(batch(dist.get_rank(), 1).to(device)).sum()
        optimizer.step()
        with pytest.raises(ShardingError, match="changed between a forward and its backward"):
            loss.backward()


def a_model_on_the_cpu_moves_to_the_ranks_device(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    reference = copy.deepcopy(model).to(device)
    shard(model)
    expected = torch.device(device, torch.cuda.current_device() if device == "cuda" else None)
    assert {tensor.device for tensor in model.state_dict().values()} == {expected}
    x = batch(dist.get_rank(), 0).to(device)
    with unsharded(model), torch.no_grad():
        torch.testing.assert_close(model(x), reference(x))


@pytest.mark.parametrize(("device", "ranks"), [gpus(1), gpus(2), cpus(1), cpus(2)])
def test_runtime(device, ranks):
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
    run(cases, device, ranks)


def a_write_on_the_host_does_not_overtake_a_copy(device):
    """The device is slow to start, so a forward returns long before its copies would have run."""
    torch.manual_seed(0)
    reference = Stack(4)
    model, x = blockwise(shard(copy.deepcopy(reference).to(device), offload=True)), batch(0, 0)
    there = x.to(device)
    for _ in range(4):
        with torch.no_grad():
            if device == "cuda":
                torch.cuda._sleep(200_000_000)
            actual, expected = model(there), reference(x)
            for parameter in (*model.parameters(), *reference.parameters()):
                parameter.mul_(0.5)
        torch.testing.assert_close(actual.cpu(), expected)


def offloaded_activations_free_the_device(device):
    def peak(context):
        x = torch.rand(2**20, device=device, requires_grad=True)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        y = x
        for _ in range(16):
            with context():
                y = y.sin()
        y.sum().backward()
        return x.grad.cpu(), torch.cuda.max_memory_allocated() if device == "cuda" else 0

    results = []
    for context in (contextlib.nullcontext, saved_to_host):
        torch.manual_seed(0)
        results.append(peak(context))
    (expected, before), (actual, after) = results
    assert torch.equal(actual, expected)
    assert device == "cpu" or after <= before - 8 * expected.nbytes


@pytest.mark.parametrize(("device", "ranks"), [gpus(1), gpus(2), cpus(1)])
def test_offloading(device, ranks):
    """On 2 CPU ranks, the imported cases run in their own files."""
    cases = [
        offloaded_activations_free_the_device,
        offloaded_blocks,
        a_write_on_the_host_does_not_overtake_a_copy,
        trains_and_clips,
        weights_come_in_and_go_out,
        *[conversions_leave_shards_on_the_host] * _torch.distributed.SUBCLASS_SEES_OPERATORS,
    ]
    run(cases, device, ranks)


@pytest.mark.parametrize(("device", "ranks"), [gpus(1), gpus(2), cpus(1)])
def test_accumulation_in_place(device, ranks):
    """On CUDA a product of bfloat16 operands adds to a float32 total by itself."""
    run([every_write_accumulates, small_terms_are_not_lost_in_bfloat16], device, ranks)


def several_communicators(device):
    mesh = init_device_mesh(device, (2, 2))
    for settings in ({"mesh": mesh}, {"secondary_ranks": 2}):
        matches(device, prepare=lambda model, settings=settings: compiled(shard(model, **settings)))


@pytest.mark.parametrize(("device", "ranks"), [gpus(4), cpus(4)])
def test_topologies(device, ranks):
    run([several_communicators, narrow_sums_are_as_accurate_as_wide_ones], device, ranks)


def llama_in_bfloat16(device):
    """A CPU input in a device graph, fused attention, and a head that only rank 0's Inductor pads."""
    torch.manual_seed(0)
    model = Llama(LlamaShape(width=64, layers=1, heads=2, mlp=128, vocabulary=131)).to(device)
    reference = copy.deepcopy(model)
    options = {"force_shape_pad": dist.get_rank() == 0}
    model = torch.compile(shard(model, param_dtype=torch.bfloat16), backend="yafsdp", options=options)
    tokens = torch.randint(131, (dist.get_world_size(), 16)).to(device)
    own = tokens[dist.get_rank(), None]
    reference(tokens, tokens.roll(-1, 1)).backward()
    for _ in range(2):
        model.zero_grad()
        model(own, own.roll(-1, 1)).backward()
        for actual, expected in zip(model.parameters(), reference.parameters()):
            assert (whole(actual.grad) - expected.grad).norm() < 0.05 * expected.grad.norm()


@pytest.mark.inductor
@pytest.mark.parametrize(("device", "ranks"), [gpus(1), gpus(2), cpus(2)])
def test_inductor(device, ranks):
    run([llama_in_bfloat16], device, ranks)


def the_peak_stays_below_its_target(device):
    counters, shape = memory.counters(device), LlamaShape(128, 4, 2, 352, 8192)
    tokens = torch.randint(shape.vocabulary, (2, 1024), generator=torch.Generator().manual_seed(0)).to(device)
    losses, others = [], counters.memory_allocated() if device == "cpu" else 0

    def train(target):
        torch.compiler.reset()
        gc.collect()
        torch.manual_seed(0)
        model = shard(Llama(shape).to(device), param_dtype=torch.bfloat16 if device == "cuda" else None)
        model = torch.compile(model, backend="yafsdp", options={"peak_memory": target})
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        counters.reset_peak_memory_stats()
        for _ in range(3):
            for _ in range(2):
                (loss := model(tokens, tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        return counters.max_memory_allocated() - others

    roomy = train("auto")
    with pytest.raises(Exception, match="needs at least") as caught:
        train(1)
    least = int(re.search(r"at least (\d+) bytes", str(caught.value))[1]) + 2**20
    del caught
    for target in (least, (least + roomy) // 2):
        assert train(target) <= target < roomy
    assert losses == pytest.approx(losses[:1] * 3, rel=0.02 if device == "cuda" else 1e-4)


@pytest.mark.inductor
@pytest.mark.parametrize(("device", "ranks"), [gpus(2), pytest.param("cpu", 2, marks=pytest.mark.slow)])
def test_peak_memory(device, ranks):
    run([the_peak_stays_below_its_target], device, ranks)


def other_cuts_and_divided_experts(device):
    matches(device, prepare=cut(functools.partial(compiled, inductor=True)))
    matches(device, moe(3), prepare=divided(prepare=functools.partial(compiled, inductor=True), mesh=new_mesh(device)))
    muon_is_exact(shard, device=device)


@pytest.mark.inductor
@pytest.mark.parametrize(("device", "ranks"), [gpus(2), gpus(4), pytest.param("cpu", 2, marks=pytest.mark.slow)])
def test_layouts(device, ranks):
    run([other_cuts_and_divided_experts], device, ranks)


def boundaries_give_what_masks_do(device):
    """On a GPU these are flex attention's kernels, first for one length and then for any."""
    for dtype, tolerance in ((torch.float32, 2e-3), (torch.bfloat16, 8e-2)):
        for length, padding in ((512, "holes"), (700, "left"), (333, "right")):
            *described, mask = boundaries(length, length, 0.01, 290, 0, padding, device=device)
            inputs = operands(length, 64, 64, device=device, dtype=dtype)
            found = with_gradients(attention_ops.attend(*inputs, *described, None, dtype), inputs)
            torch.testing.assert_close(list(found), with_the_mask(inputs, mask), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("device", "ranks"), [gpus(1), cpus(1)])
def test_attention_without_a_mask(device, ranks):
    run([boundaries_give_what_masks_do], device, ranks)


def a_divided_sequence(device):
    """With two heads, four ranks divide the queries too. The MLPs are tiled."""
    shape = LlamaShape(width=32, layers=3, heads=2, mlp=96, vocabulary=64, kv_heads=1, checkpointed_layers=3)

    def step(model, rank, number):
        tokens = torch.randint(64, (1, 301), generator=torch.Generator().manual_seed(number)).to(device)
        (loss := model(tokens, tokens)).backward()
        return loss

    def prepare(model):
        shard(model, context_ranks=dist.get_world_size())
        return compiled(model, options={"passes": [want_tiles, *default_passes()]})

    model = matches(device, lambda: Llama(shape), step, prepare=prepare, rtol=2e-3, atol=2e-4)
    with pytest.raises(ShardingError, match="different values"):
        step(model, 0, dist.get_rank())
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(("device", "ranks"), [gpus(2), gpus(4), cpus(2)])
def test_context_ranks(device, ranks):
    run([a_divided_sequence], device, ranks)


def follows_the_models_device(device):
    mesh, own = init_device_mesh(device, (dist.get_world_size(),)), torch.device(device, dist.get_rank())
    torch.cuda.set_device(0)
    assert {parameter.device for parameter in shard(Stack().to(own), mesh=mesh).parameters()} == {own}


@pytest.mark.parametrize(("device", "ranks"), [gpus(2, cards=2)])
def test_the_current_device_need_not_be_set(device, ranks):
    run([follows_the_models_device], device, ranks)


def refuses_gloo():
    with pytest.raises(ShardingError, match="nccl"):
        shard(Stack().cuda())


@pytest.mark.parametrize(("device", "ranks"), [gpus(1)])
def test_gloo_is_refused_for_weights_on_a_gpu(device, ranks):
    run_ranks(refuses_gloo, ranks)
