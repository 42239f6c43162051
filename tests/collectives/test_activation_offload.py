"""Saved activations on the host."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.collectives.late_copies import late_copies
from tests.harness import Block, Stack, assert_matches, compiled, device, run_cases
from yafsdp_compile.backend.compiled_unit import CompiledUnit
from yafsdp_compile.collectives import activation_offload
from yafsdp_compile.collectives.activation_offload import saved_on_device, saved_to_host

ROWS, WIDTH = 40, 64
NBYTES = 4 * ROWS * WIDTH


@pytest.fixture(autouse=True)
def copies(monkeypatch):
    # Small pages, so that tensors straddle them.
    monkeypatch.setattr(activation_offload, "PAGE_BYTES", 3 * 2**10)
    activation_offload._store.cache_clear()
    with late_copies() as log:
        yield log
    gc.collect()
    activation_offload._store.cache_clear()


class Square(torch.autograd.Function):
    """Saves a tensor that nothing else refers to, and counts those that are alive."""

    alive = weakref.WeakSet()

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(twice := 2 * x)
        Square.alive.add(twice.untyped_storage())
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def leaf(seed=0):
    return torch.rand(ROWS, WIDTH, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def chain(x, plan="HHHD", piece=lambda x: Square.apply(x).cos()):
    for kind in plan:
        with {"H": saved_to_host, "D": saved_on_device, "-": contextlib.nullcontext}[kind]():
            x = piece(x)
    return x.sum()


def gradient(plan, seed=0):
    return torch.autograd.grad(chain(x := leaf(seed), plan), x)[0]


def on_device():
    """How many offloaded pieces have tensors there."""
    pieces = activation_offload._Order.resident
    return sum(any(view.saved.tensor is not None for block in one.blocks for view in block.views) for one in pieces)


@pytest.mark.parametrize("plan", ["HHHH", "HHHD", "HDDH", "DH-H", "HH--"])
def test_gradients_are_exact(plan, copies):
    assert torch.equal(gradient(plan), gradient("----"))
    assert sum(nbytes for _, nbytes in copies) >= 2 * NBYTES * plan.count("H")


def test_a_piece_leaves_the_device_when_the_next_ends():
    Square.alive.clear()
    x, counts = leaf(), []
    for context in (saved_to_host, saved_to_host, saved_to_host, saved_on_device, saved_on_device):
        with context():
            x = Square.apply(x)
        counts.append(len(Square.alive))
    assert counts == [1, 1, 1, 1, 2]


def test_the_last_piece_leaves_when_backward_starts():
    Square.alive.clear()
    loss = chain(x := leaf(), "HH--")
    assert len(Square.alive) == 3
    activation_offload.begin_backward()
    assert len(Square.alive) == 2
    assert torch.equal(torch.autograd.grad(loss, x)[0], gradient("----"))


def test_pieces_come_back_one_ahead(copies):
    seen = []

    def piece(x):
        y = Square.apply(x)
        y.grad_fn.register_hook(lambda *_: seen.append((len(copies), on_device())))
        return y

    loss = chain(leaf(), "HHHDD", piece)
    copies.clear()
    loss.backward(retain_graph=True)
    # After each piece's backward: the copies that have started, and the pieces that wait on the device.
    assert seen == [(0, 0), (1, 1), (2, 1), (3, 1), (3, 0)]


def test_views_travel_once_and_keep_their_strides_and_alignment(copies):
    def views(base):
        return base, base.t(), base[1:, 3::2], base[2, 5], base[:1].expand(9, -1), base.view(torch.int16)[:, 1:]

    class Views(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, saved):
            ctx.save_for_backward(*saved)
            return x.clone()

    base, large = leaf().detach(), torch.rand(100 * ROWS * WIDTH)
    saved = (*views(base), large[50_001 : 50_001 + ROWS * WIDTH])
    with saved_to_host():
        y = Views.apply(leaf(), saved)
    assert len(copies) == 1 and 2 * NBYTES <= copies[0][1] <= 2 * NBYTES + 256
    activation_offload.begin_backward()
    back = y.grad_fn.saved_tensors
    for old, new in zip(saved, back):
        assert torch.equal(old, new) and old.data_ptr() != new.data_ptr()
        assert (old.stride(), old.data_ptr() % 64) == (new.stride(), new.data_ptr() % 64)
    assert len({one.untyped_storage().data_ptr() for one in back}) == 2


def test_what_is_tiny_or_skipped_or_a_parameter_stays(copies):
    x, table, weight = leaf(), torch.rand(2, ROWS, WIDTH), torch.nn.Parameter(torch.rand(ROWS, WIDTH))
    sparse, small = torch.eye(ROWS).to_sparse(), torch.rand(WIDTH)
    with saved_to_host(but=[table, x, 3, sparse]):
        y = torch.sparse.mm(sparse, x * table[1] + x * small + x * weight)
    y.sum().backward()
    assert not copies
    torch.testing.assert_close(x.grad, table[1] + small + weight.detach())


@pytest.mark.parametrize("plan", ["H", "HH", "HD"])
@pytest.mark.parametrize("rows", [1, ROWS])
def test_a_change_in_place_raises(plan, rows):
    factors = []

    def piece(x):
        factors.append(torch.rand(rows, WIDTH))
        return x * factors[-1]

    for position in (0, -1):
        factors.clear()
        loss = chain(leaf(), plan, piece)
        factors[position][0].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_graph_can_be_retained():
    loss = chain(x := leaf())
    for _ in range(3):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], gradient("----"))
        assert on_device() == 0


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_several_forwards_before_a_backward(order):
    leaves = [leaf(seed) for seed in range(3)]
    losses = [chain(x, "HHH") for x in leaves]
    for number in order:
        losses[number].backward()
        assert on_device() == 0
        assert torch.equal(leaves[number].grad, gradient("---", number))


def test_pages_are_reused_and_a_forward_without_a_backward_leaves_nothing():
    Square.alive.clear()
    gc.disable()
    try:
        with mock.patch.object(activation_offload, "host_empty", wraps=activation_offload.host_empty) as allocate:
            chain(leaf(), "HHHH")
            pages = allocate.call_count
            assert (
                not activation_offload._Order.resident
                and len(activation_offload._store(torch.device("cpu")).free) == pages > 0
            )
            assert not Square.alive
            for seed in range(3):
                assert torch.equal(gradient("HHHH", seed), gradient("----", seed))
            assert allocate.call_count == pages
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    x = leaf()
    checkpoint(chain, x, use_reentrant=reentrant).backward()
    assert torch.equal(x.grad, gradient("----"))


def test_the_users_own_hooks_stand(copies):
    with torch.autograd.graph.save_on_cpu():
        assert torch.equal(gradient("HHHD"), gradient("----"))
    torch.func.grad(lambda x: chain(x, "HD", torch.cos))(leaf())
    with torch.no_grad():
        chain(leaf())
    assert not copies


def offloaded_blocks(inductor=False, width=6):
    """Every piece of a compiled model but the last goes to the host."""
    run = CompiledUnit.run

    def offloading_run(region, *args):
        with saved_on_device() if any("head" in weight.name for weight in region.unit.weights) else saved_to_host():
            return run(region, *args)

    def step(model, rank, number):
        x = torch.randn(300 + number // 2, width, generator=torch.Generator().manual_seed(rank * 10 + number))
        loss = model(x.to(device())).square().mean()
        loss.backward()
        return loss

    with mock.patch.object(CompiledUnit, "run", offloading_run), late_copies() as log:
        assert_matches(lambda: Stack(4, Block), step, lambda model: compiled(model, inductor), steps=4)
    assert len(log) == 4 * 2 * 5 and not any(entry.finished for entry, _ in log)


def test_compiled_blocks():
    run_cases(2, offloaded_blocks)


def offloaded_blocks_with_inductor():
    offloaded_blocks(inductor=True)


@pytest.mark.inductor
def test_blocks_that_inductor_has_compiled():
    run_cases(1, offloaded_blocks_with_inductor, timeout=400)
