"""A block that no graph covers moves its weights at once, narrow under autocast, and trains as the plain model does."""

import functools
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, Block, Stack, Traffic, assert_matches, batch, compiled, device, new_mesh, run_cases
from tests.harness import start_collectives_on_time as on_time

SIDE, DEPTH = 17, 3
NARROW = {"rtol": 0.02, "atol": 0.004}


class Kernel(torch.autograd.Function):
    """As a library's: it saves the weight, casts it, and writes over what backward is given."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x.bfloat16() @ weight.bfloat16().t()).float()

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        return upstream @ weight.bfloat16().float(), upstream.t() @ x.float()


READS = {
    "product": lambda x, w: F.linear(x, w),
    "views": lambda x, w: x @ w.t()[:, :SIDE].unsqueeze(0).squeeze(0),
    "twice": lambda x, w: F.linear(F.linear(x, w).tanh(), w),
    "narrow and wide": lambda x, w: F.linear(x, w) + w.square().sum(0),
    "wide and narrow": lambda x, w: w[3].exp() + F.linear(x, w),
    "a cast that is written to": lambda x, w: F.linear(x, w.bfloat16().mul_(2)) + F.linear(x, w),
    "another dtype": lambda x, w: (x.double() @ w.double()).float(),
    "detached": lambda x, w: F.linear(x, w.detach()) + F.linear(x, w.data) + x * w[0],
    "a function": Kernel.apply,
    "no autocast": lambda x, w: torch.autocast(x.device.type, enabled=False)(F.linear)(x.float(), w),
}


class Hidden(nn.Module):
    def __init__(self, read=READS["product"], around=lambda function, x: function(x)):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SIDE), nn.Linear(SIDE, WIDTH)
        self.mix, self.read, self.around = nn.Parameter(torch.randn(SIDE, SIDE) / SIDE), read, around

    @torch.compiler.disable
    def forward(self, x):
        return x + self.around(lambda x: self.down(self.read(self.up(self.norm(x)), self.mix).tanh()), x)


def stack(*args, **kwargs):
    return lambda: Stack(DEPTH, functools.partial(Hidden, *args, **kwargs))


def narrow_step(model, rank, step, micro=0):
    with torch.autocast(device(), torch.bfloat16):
        loss = model(batch(rank, step, micro=micro)).float().square().mean()
    loss.backward()
    return loss


def prepare(model, **options):
    return compiled(yafsdp.shard(model, mesh=new_mesh()), options=options)


def any_read_matches():
    for read in READS.values():
        torch.compiler.reset()
        assert_matches(stack(read), narrow_step, prepare, **NARROW)


def with_checkpoints_budgets_and_accumulation():
    for reentrant in (False, True):
        around = functools.partial(checkpoint, use_reentrant=reentrant)
        assert_matches(stack(around=around), narrow_step, prepare, **NARROW)
    assert_matches(stack(), narrow_step, functools.partial(prepare, memory_budget=8192), **NARROW)

    def accumulate(model, rank, step):
        with yafsdp.no_sync(model) if hasattr(model, "_orig_mod") else torch.enable_grad():
            narrow_step(model, rank, step, 1)
        return narrow_step(model, rank, step)

    assert_matches(stack(), accumulate, prepare, **NARROW)


def ranks_skip_different_blocks():
    def step(model, rank, number):
        for place, layer in enumerate(model.layers):
            layer.around = (lambda _, x: 0 * x) if number > 1 and place == rank else lambda function, x: function(x)
        return narrow_step(model, rank, number)

    on_time()
    assert_matches(stack(), step, prepare, steps=4, **NARROW)


def a_block_is_one_narrow_reduce():
    model = assert_matches(stack(), narrow_step, prepare, **NARROW)
    traffic = Traffic()
    narrow_step(model, dist.get_rank(), 0)
    sizes = [*traffic.reduces]
    # In float32 the one matrix alone would be about as large.
    assert len(sizes) == DEPTH + 2 and 2 * SIDE**2 < max(sizes) < 4 * SIDE**2, sizes
    assert len(traffic.gathers) <= 2 * (DEPTH + 2), traffic.gathers


def a_write_is_refused():
    def read(x, w):
        w.data.mul_(2)
        return F.linear(x, w)

    with pytest.raises(yafsdp.ShardingError, match="mix"):
        model = prepare(stack(read)())
        optimizer = torch.optim.SGD(model.parameters())
        narrow_step(model, 0, 0)
        optimizer.step()


def the_user_hears_of_it_once_and_gets_no_total():
    def with_a_compiled_head(model):
        model.head = Block()
        return model

    with mock.patch.object(logging.getLogger("yafsdp_compile"), "warning") as warning:
        model = assert_matches(lambda: with_a_compiled_head(stack()()), narrow_step, prepare, **NARROW)
    messages = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    for report in map(str, (yafsdp.explain(model, batch(0, 0)), yafsdp.explain(model))):
        assert "No total" in report and "Graph break" in report and "Read outside" in report, report
    assert len(messages) == (dist.get_rank() == 0) and all("harness.py:" in one for one in messages), messages


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.long)])
def test_uncompiled_blocks(where):
    cases = any_read_matches, with_checkpoints_budgets_and_accumulation, a_write_is_refused, ranks_skip_different_blocks
    run_cases(2, *cases, device=where)


def test_their_traffic_and_the_message():
    run_cases(2, the_user_hears_of_it_once_and_gets_no_total, a_block_is_one_narrow_reduce)
