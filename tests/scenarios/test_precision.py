"""Mixed precision, against FSDP2's policy and against one process."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import (
    WIDTH,
    Block,
    Stack,
    Traffic,
    assert_matches,
    batch,
    compile_blocks,
    compiled,
    plain_step,
    run_cases,
    whole,
)
from yafsdp_compile.sharding import device_mesh

BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}


def gradients(model):
    return [whole(parameter.grad) for parameter in model.parameters()]


def bfloat16_matches_fsdp2(inductor=False, **tolerance):
    torch.manual_seed(0)
    ours = Stack()
    theirs = copy.deepcopy(ours)
    fully_shard(theirs, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), mp_policy=MixedPrecisionPolicy(**BF16))
    ours = compiled(yafsdp.shard(ours, **BF16), inductor)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (ours, theirs)]
    for number in range(3):
        losses = [plain_step(model, dist.get_rank(), number) for model in (ours, theirs)]
        torch.testing.assert_close(*losses, **tolerance)
        torch.testing.assert_close(gradients(ours), gradients(theirs), **tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert {parameter.dtype for parameter in ours.parameters()} == {torch.float32}


def a_narrow_wire_sums_in_float32():
    """bfloat16 gradients lose nothing on a bfloat16 wire, so only a sum in bfloat16 could differ."""
    traffic, results = Traffic(), []
    for transport, wire in (("p2p", torch.float32), ("p2p", torch.bfloat16), ("collective", torch.bfloat16)):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = compiled(yafsdp.shard(Stack(1), **BF16, wire_dtype=wire), options={"transport": transport})
        traffic.clear()
        plain_step(model, dist.get_rank(), 0)
        results.append((sum(traffic.reduces), gradients(model)))
    for sent, narrow in results[1:]:
        assert 2 * sent == results[0][0]
        torch.testing.assert_close(narrow, results[0][1], rtol=1e-6, atol=1e-7)


def autocast(inductor=False, **tolerance):
    def step(model, rank, number):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch(rank, number)).float().square().mean()
        loss.backward()
        return loss

    assert_matches(step=step, prepare=lambda model: compiled(model, inductor), **tolerance)


def an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    torch.manual_seed(0)
    model = compiled(yafsdp.shard(Stack(1), param_dtype=torch.float16, reduce_dtype=torch.float32))
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=64)
    for number in range(3):
        before = [whole(parameter).clone() for parameter in model.parameters()]
        scaler.scale(model(batch(dist.get_rank(), number)).float().square().mean()).backward()
        if number == 1 and dist.get_rank() == 1:
            model.head.weight.grad.to_local()[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after = [whole(parameter) for parameter in model.parameters()]
        assert [torch.equal(*pair) for pair in zip(before, after)] == [number == 1] * len(after)
        assert max((old - new).abs().max() for old, new in zip(before, after)) < 0.5
    assert scaler.get_scale() == 32


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return x + (self.base(x.bfloat16()) + self.up(self.down(x))).tanh() / 4


def lora_reduces_only_adapters_and_ignores_depth():
    peaks = []
    for depth in (4, 16):
        traffic = Traffic()
        assert_matches(
            lambda depth=depth: nn.Sequential(*(LoRA() for _ in range(depth))),
            prepare=lambda model: compiled(
                yafsdp.shard(model), options={"passes": yafsdp.passes.default_passes(), "memory_budget": 2048}
            ),
        )
        assert sum(traffic.reduces) == 3 * depth * 2 * (2 * WIDTH * 4)
        peaks += [runtime.player.executor.arena_bytes for runtime in device_mesh.runtimes.values()]
    assert peaks == [2048, 2048]


class Noisy(Block):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.3)


class Recomputed(Stack):
    def __init__(self, reentrant):
        super().__init__(2, Noisy)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.head(x)


def recomputation_keeps_the_cast_and_the_dropout():
    def by_blocks(model):
        compile_blocks(model.layers)
        return model

    for prepare in (compiled, by_blocks):
        results = []
        for reentrant in (None, False, True):
            torch.manual_seed(0)
            model = prepare(yafsdp.shard(Recomputed(reentrant), **BF16))
            torch.manual_seed(dist.get_rank())
            plain_step(model, dist.get_rank(), 0)
            results.append(gradients(model))
        torch.testing.assert_close(results[1:], results[:1] * 2)


def test_bfloat16():
    run_cases(3, bfloat16_matches_fsdp2, a_narrow_wire_sums_in_float32)


def test_autocast_and_float16():
    run_cases(2, autocast, an_overflow_in_one_shard_skips_the_step_on_all_ranks)


def test_frozen_weights():
    run_cases(2, lora_reduces_only_adapters_and_ignores_depth)


def test_checkpointing():
    run_cases(2, recomputation_keeps_the_cast_and_the_dropout)
