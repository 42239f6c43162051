"""`verify` finds wrong gradients, raises no false alarm, and leaves no trace."""

import contextlib
import functools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from benchmarks.model_zoo import ARCHITECTURES
from tests.harness import WIDTH, Block, Stack, assert_matches, batch, compiled, plain_step, run_cases, whole
from tests.scenarios import test_long_context
from tests.scenarios.test_loops import by_blocks, is_sharded
from tests.tiers import tiered
from yafsdp_compile.kernels.attention import tapes
from yafsdp_compile.passes import default_passes
from yafsdp_compile.verification import verify_step


class Noisy(Block):
    def __init__(self):
        super().__init__()
        self.statistics, self.dropout = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)

    def forward(self, x):
        return self.dropout(self.statistics(super().forward(x))) + random.random()


def leaves_no_trace():
    """It runs between two microbatches, of which the first is deferred."""

    def step(model, rank, number):
        random.seed(number)
        with yafsdp.no_sync(model) if is_sharded(model) else contextlib.nullcontext():
            plain_step(model, rank, number + 10)
        if is_sharded(model):
            buffers, x = [one.clone() for one in model.buffers()], batch(rank, 20).requires_grad_()
            with model.head.weight.register_post_accumulate_grad_hook(lambda _: pytest.fail("a hook has run")):
                yafsdp.verify(model, x)
            assert all(map(torch.equal, buffers, model.buffers())) and x.grad is None and model.layers[0].training
        return plain_step(model, rank, number)

    assert_matches(lambda: Stack(2, Noisy), step, by_blocks, steps=2, rtol=1e-3, atol=1e-4)


def steeper_tanh(graphs):
    for node in graphs.backward.graph.nodes if graphs.backward else ():
        if node.target is torch.ops.aten.tanh_backward.default:
            node.target = torch.ops.aten.sigmoid_backward.default


def names_the_weights_of_a_wrong_pass():
    for block, dtype in ((Block, None), (Block, torch.bfloat16), (Noisy, None)):
        torch.compiler.reset()
        model = yafsdp.shard(Stack(1, block), param_dtype=dtype)
        with pytest.raises(yafsdp.ShardingError, match=r"are first\.weight \(off by .* and layers\.0\.up\.bias"):
            yafsdp.verify(compiled(model, options={"passes": [steeper_tanh, *default_passes()]}), batch(0, 0, 9))
        assert all(one.grad is None for one in model.parameters())


def refuses_what_it_cannot_check():
    with pytest.raises(yafsdp.ShardingError, match="No compiled graph ran"):
        yafsdp.verify(Stack(), batch(0, 0))
    model = compiled(Stack())
    with pytest.raises(yafsdp.ShardingError, match="not finite"):
        yafsdp.verify(model, batch(0, 0) / dist.get_rank())
    with pytest.raises(ValueError, match="no parameter"):
        yafsdp.verify(compiled(Stack().requires_grad_(False)), batch(0, 0))
    yafsdp.verify(model, x=batch(0, 0), loss=lambda y: y.exp().sum())
    plain_step(model, 0, 0)
    assert whole(model.head.weight.grad).isfinite().all()


def test_on_two_ranks():
    run_cases(2, leaves_no_trace, names_the_weights_of_a_wrong_pass, refuses_what_it_cannot_check)


def no_false_alarm(name):
    """With dropout, in float32 and under autocast."""
    torch.manual_seed(0)
    model = ARCHITECTURES[name].build()
    for module in model.modules():
        for key, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in key or (key == "p" and isinstance(module, nn.Dropout))):
                setattr(module, key, 0.1)
    model = torch.compile(model, backend="yafsdp")
    torch.manual_seed(dist.get_rank())
    # Many CPUs have no kernel for an LSTM in bfloat16.
    for is_narrow in {"demo": (True, False), "lstm": (False,)}.get(name, (True,)):
        forward = torch.autocast("cpu", torch.bfloat16, enabled=is_narrow)(ARCHITECTURES[name].loss)
        verify_step(model, functools.partial(forward, model))


@pytest.mark.extras
@pytest.mark.inductor
@pytest.mark.parametrize("name", tiered(ARCHITECTURES, long=["bert"], slow=["mixtral", "resnet", "lstm", "bag"]))
def test_no_false_alarm(name):
    pytest.importorskip("transformers")
    run_cases(2, functools.partial(no_false_alarm, name), timeout=590)


def misread_logarithms(play, tape, owners, upstream):
    """As when Inductor had padded the stride of their rows, and flex attention's backward read them as contiguous."""
    rows, norms = len(owners[-1]), owners[-1].flatten(1)
    padded = nn.functional.pad(norms, (0, -norms.shape[1] % 32)).flatten()
    return play(tape, [*owners[:-1], padded[: norms.numel()].view(rows, -1)], upstream)


def finds_a_wrong_kernel():
    torch.manual_seed(0)
    model = test_long_context.build("llama", head_dim=16).cuda()
    model = torch.compile(yafsdp.shard(model, param_dtype=torch.bfloat16), backend="yafsdp")
    given = {name: one.cuda() for name, one in test_long_context.batch(0, 300, "packed").items()}
    yafsdp.verify(model, **given)
    wrong = mock.patch.object(
        tapes._Tape,
        "play",
        functools.partialmethod(lambda *args, play=tapes._Tape.play: misread_logarithms(play, *args)),
    )
    with wrong, pytest.raises(yafsdp.ShardingError, match=r"layers\.0\.(self_attn|input_layernorm)"):
        yafsdp.verify(model, **given)


@pytest.mark.extras
@pytest.mark.inductor
@pytest.mark.long
def test_on_a_gpu_it_finds_a_wrong_attention_gradient():
    pytest.importorskip("transformers")
    run_cases(1, finds_a_wrong_kernel, device="cuda", timeout=590)
