"""Each feature with the options that users get, Inductor included. Most other tests plan tightly and generate no code.

The trainers, diffusers, embeddings' rows and attention's kernels have such a test in their own files.
"""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import (
    Block,
    Stack,
    assert_matches,
    assert_same_weights,
    batch,
    by_default,
    new_mesh,
    plain_step,
    run_cases,
    start_collectives_on_time,
    whole,
)
from tests.scenarios import test_pipelines, test_taking_turns
from tests.scenarios import test_topologies as topologies
from tests.scenarios.test_loops import no_sync
from tests.sharding.test_experts import moe
from yafsdp_compile.llama import Llama, LlamaShape

pytestmark = pytest.mark.inductor


def a_whole_run(folder):
    """It accumulates, clips, is watched, evaluates, and has its weights taken out and put back."""
    monitors = []

    def prepare(model):
        monitors.append(yafsdp.monitor(model := by_default(yafsdp.shard(model)), every=None))
        return model

    def step(model, rank, number):
        with no_sync(model):
            plain_step(model, rank, number + 10)
        return plain_step(model, rank, number)

    def clip(model):
        return whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1))

    model = assert_matches(lambda: Stack(3), step, prepare, between=clip, steps=4)
    assert monitors[0].read()["tokens_per_second"] > 0
    assert len(yafsdp.explain(model).regions) == 5

    (plain := Stack(3)).load_state_dict(dict(yafsdp.full_weights(model)))
    assert_same_weights(model, plain, rtol=0, atol=0)
    with yafsdp.uneven(model), torch.no_grad():
        for number in range(1 + dist.get_rank()):
            torch.testing.assert_close(model(batch(0, number)), plain(batch(0, number)))

    yafsdp.save_checkpoint(folder / "state", model, optimizer := torch.optim.SGD(model.parameters(), lr=1.0))
    yafsdp.export(model, folder / "weights")
    for restore in (
        lambda: yafsdp.load_checkpoint(folder / "state", model, optimizer),
        lambda: yafsdp.load(model, folder / "weights"),
    ):
        plain_step(model, dist.get_rank(), 0)
        optimizer.step()
        restore()
        with torch.no_grad():
            torch.testing.assert_close(model(batch(0, 0)), plain(batch(0, 0)))


# It is in the quick tier, so that the oldest torch generates code too.
def test_a_whole_run(tmp_path):
    run_cases(2, functools.partial(a_whole_run, tmp_path), setup=start_collectives_on_time, timeout=400)


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def offloaded_replicated_cut_by_columns_and_checkpointed():
    settings = {"offload": True, "replicate": ["head"], "placement": lambda _: Shard(-1)}
    assert_matches(lambda: Stack(3, Checkpointed), prepare=lambda model: by_default(yafsdp.shard(model, **settings)))


def divided_experts():
    assert_matches(moe(3), prepare=lambda model: by_default(yafsdp.shard(model, expert_ranks=2)))


def ranks_take_turns():
    start_collectives_on_time()
    assert_matches(test_taking_turns.Routed, test_taking_turns.following([(0, 1), (1,)]), by_default)


@pytest.mark.long
def test_layouts_and_routes():
    run_cases(2, offloaded_replicated_cut_by_columns_and_checkpointed, divided_experts, ranks_take_turns, timeout=500)


def a_divided_sequence_in_the_least_memory():
    shape = LlamaShape(width=16, layers=3, heads=2, mlp=96, vocabulary=2000)

    def step(model, rank, number):
        tokens = torch.randint(shape.vocabulary, (1, 901), generator=torch.Generator().manual_seed(number))
        (loss := model(tokens, tokens)).backward()
        return loss

    def fitted(model, peak):
        return by_default(yafsdp.shard(model, mesh=new_mesh(), context_ranks=2), peak_memory=peak)

    with pytest.raises(Exception, match="needs at least") as caught:
        step(fitted(Llama(shape), 1), 0, 0)
    least = int(re.search(r"at least (\d+) bytes", str(caught.value))[1])
    del caught
    torch.compiler.reset()
    model = assert_matches(lambda: Llama(shape), step, lambda model: fitted(model, least), steps=2)
    report = str(yafsdp.explain(model))
    assert "recomputes" in report and "the loss is chunked" in report, report


@pytest.mark.long
def test_context_ranks_and_peak_memory():
    run_cases(2, a_divided_sequence_in_the_least_memory, timeout=500)


@pytest.mark.long
def test_topologies():
    cases = [
        (topologies.hybrid, topologies.odd_stack, plain_step),
        (topologies.secondary, topologies.odd_stack, plain_step),
        (topologies.sequence_parallel, topologies.wide_head, topologies.paired_step),
    ]
    run_cases(4, *(functools.partial(topologies.check, *case, by_default) for case in cases), timeout=500)


@pytest.mark.long
def test_a_pipeline():
    run_cases(4, functools.partial(test_pipelines.trains, "1F1B", options={"inductor": True}), timeout=500)


@pytest.mark.long
@pytest.mark.extras
def test_quantized_weights_and_float8():
    from tests.encodings import test_float8, test_quantized

    run_cases(
        2,
        functools.partial(test_quantized.follows_one_process, test_quantized.four_bits, by_default, steps=2),
        # Fused kernels round differently, and a value on the edge between two float8 numbers then takes the other.
        functools.partial(test_float8.follows_fsdp2, "tensorwise", True, by_default, steps=3, rtol=5e-3),
        timeout=500,
    )
