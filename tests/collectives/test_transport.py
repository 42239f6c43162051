"""Every way of averaging, against the mean of the ranks' own gradients in float64."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import Traffic, compiled, device, new_mesh, run_cases, whole
from yafsdp_compile import _torch, no_sync, shard
from yafsdp_compile.collectives.transport import Transport

SHAPES = [(37, 29), (), (3,), (0, 5), (64, 8), (8, 64), (5,), (3,), (2,)]


class Given(nn.Module):
    """Each weight's gradient is the input in its place."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in SHAPES)

    def forward(self, gradients):
        return sum((self.weights[i] * gradient).float().sum() for i, gradient in enumerate(gradients))


def draw(rank, micro):
    """Magnitudes differ, so that a sum in bfloat16 would lose the small terms."""
    generator = torch.Generator().manual_seed(10 * rank + micro)
    return [(torch.randn(shape, generator=generator) * 10.0 ** -((rank + micro) % 3)).bfloat16() for shape in SHAPES]


def error_of(transport, microbatches, ranks_per_host=None, **precision):
    """The largest error of a gradient, and the bytes of the reduces."""
    torch.compiler.reset()
    model = shard(Given().to(device()), mesh=new_mesh(ranks_per_host), param_dtype=torch.bfloat16, **precision)
    # Eight ranks of a GPU would get the same choice of dtype from the cost model.
    call, traffic = compiled(model, options={"transport": transport, "hardware": "cpu"}), Traffic()
    for micro in range(microbatches):
        with no_sync(model) if micro < microbatches - 1 else contextlib.nullcontext():
            call([gradient.to(device()) for gradient in draw(dist.get_rank(), micro)]).backward()
    ranks = dist.get_world_size()
    terms = zip(*(draw(*pair) for pair in itertools.product(range(ranks), range(microbatches))))
    exact = torch.cat([(sum(term.double() for term in each) / ranks).flatten() for each in terms])
    actual = torch.cat([whole(parameter.grad).flatten().cpu() for parameter in model.parameters()])
    return (actual - exact).abs().max().item(), sum(traffic.reduces)


def narrow_sums_are_as_accurate_as_wide_ones():
    wide, sent = error_of("collective", 1, reduce_dtype=torch.float32, wire_dtype=torch.float32)
    assert wide < 2e-7 < 1e-3 < error_of("collective", 1)[0]
    for transport, ranks_per_host in (("p2p", None), ("collective", None), ("collective", 2)):
        narrow, halved = error_of(transport, 1, ranks_per_host, reduce_dtype=torch.float32)
        assert narrow < 2e-7 and 2 * halved == sent, (transport, ranks_per_host, narrow, halved)
    assert error_of("collective", 3, reduce_dtype=torch.float32)[0] < 5e-7


def an_exchange_in_turns_gives_the_same():
    choose = Transport.choose
    with mock.patch.object(Transport, "choose", lambda *args: replace(choose(*args), inbox_bytes=600)):
        for ranks_per_host in (None, 2):
            assert error_of("collective", 1, ranks_per_host, reduce_dtype=torch.float32)[0] < 2e-7


def two_levels_keep_the_exchange_within_a_host():
    calls, all_to_all = [], _torch.collectives.all_to_all

    def spy(group, *args):
        calls.append(dist.get_process_group_ranks(group))
        return all_to_all(group, *args)

    with mock.patch.object(_torch.collectives, "all_to_all", spy):
        error_of("collective", 1, 2, reduce_dtype=torch.float32)
    first = dist.get_rank() // 2 * 2
    assert calls and all(ranks == [first, first + 1] for ranks in calls)


def averages_do_not_overflow():
    ranks = dist.get_world_size()
    replicas = torch.distributed.init_device_mesh(device(), (ranks, 1))
    for transport, mesh in (("collective", None), ("p2p", None), ("collective", replicas)):
        # NCCL sums float32 before it is divided.
        for dtype, large in ((torch.float16, 40000.0), (torch.float32, 3e38 if device() == "cpu" else 3e38 / ranks)):
            torch.compiler.reset()
            model = shard(Given(dtype).to(device()), mesh=mesh)
            gradients = [torch.full(shape, large, dtype=dtype, device=device()) for shape in SHAPES]
            compiled(model, options={"transport": transport})(gradients).backward()
            torch.testing.assert_close([whole(parameter.grad) for parameter in model.parameters()], gradients)


def test_on_gloo():
    run_cases(4, narrow_sums_are_as_accurate_as_wide_ones)


@pytest.mark.long
def test_on_gpus():
    cases = narrow_sums_are_as_accurate_as_wide_ones, an_exchange_in_turns_gives_the_same
    run_cases(4, *cases, two_levels_keep_the_exchange_within_a_host, device="cuda", timeout=400)


def test_overflow():
    run_cases(2, averages_do_not_overflow)
