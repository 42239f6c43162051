"""Each capability once through Inductor, and what its generated code does with the plan."""

import functools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._inductor.utils import clone_preserve_strides, run_and_get_code

import yafsdp_compile as yafsdp
from benchmarks import memory
from tests.harness import (
    Stack,
    assert_matches,
    batch,
    compile_blocks,
    compiled,
    plain_step,
    run_cases,
    start_collectives_on_time,
    whole,
)
from tests.scenarios import test_loops, test_precision, test_taking_turns, test_tracing
from yafsdp_compile import _torch
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.passes import default_passes, ops
from yafsdp_compile.testing import run_ranks

pytestmark = pytest.mark.inductor
with_inductor = functools.partial(compiled, inductor=True)


def the_planned_order_survives():
    model = with_inductor(nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(6, 6, bias=False), nn.Tanh()))))
    _, sources = run_and_get_code(plain_step, model, dist.get_rank(), 0)
    (region,) = compiled_units
    for module, source in zip(region.graphs()[1].modules.values(), sources, strict=True):
        planned = [
            "mm" if node.target is torch.ops.aten.mm.default else node.target.__name__.split(".")[0]
            for node in module.graph.nodes
            if node.target in (*ops.ARENA_OPS, torch.ops.aten.mm.default)
        ]
        assert re.findall(r"^\s*(?:torch\.ops\.yafsdp|extern_kernels)\.(\w+)[.(]", source, re.MULTILINE) == planned
        assert planned.count("gather_start") >= 3
    assert "write_matmul" in planned


def awkward_parameters_and_dynamic_shapes():
    assert_matches(test_tracing.Awkward, test_tracing.uneven_lengths, functools.partial(with_inductor, dynamic=True))


class FrozenEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(6, 6).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(8))

    def forward(self, x):
        looked_up = self.embedding(torch.arange(4))
        for layer in self.layers:
            x = layer(x)
        return x + looked_up


class FrozenViews(FrozenEmbedding):
    """Inductor leaves these views to torch, and gives their results names of their own."""

    def __init__(self):
        super().__init__()
        self.waves = nn.Parameter(torch.randn(4, 3, dtype=torch.complex64), requires_grad=False)
        self.packed = nn.Parameter(torch.randn(4, 3), requires_grad=False)

    def forward(self, x):
        early = torch.view_as_real(self.waves).flatten(1) * 2 + self.packed.view(torch.int16) / 2**15
        return early + super().forward(x)


def a_lazy_read_comes_before_its_buffer_is_reused():
    """Nothing saves these reads, so Inductor is free to compute them late."""
    assert_matches(FrozenViews, prepare=with_inductor)


def a_late_read_is_refused():
    with (
        mock.patch.object(_torch.inductor, "finish_reads_before"),
        pytest.raises(Exception, match="moved embedding, which"),
    ):
        with_inductor(FrozenEmbedding(), options={"fx_graph_cache": False})(batch(0, 0))


def products_last(nodes):
    return sorted(nodes, key=lambda node: getattr(node.node, "op_overload", None) is torch.ops.aten.mm.out)


def a_moved_product_is_refused():
    options = {"fx_graph_cache": False, "_post_fusion_custom_pass": products_last}
    with torch.no_grad(), pytest.raises(Exception, match="which reads a weight, across a collective"):
        with_inductor(nn.Sequential(*FrozenEmbedding().layers), options=options)(batch(0, 0))


def a_weight_crosses_a_graph_break():
    assert_matches(test_tracing.WeightCrossesBreak, prepare=with_inductor)


def checkpointed_blocks_with_no_sync_and_evaluation():
    def prepare(model):
        compile_blocks(yafsdp.shard(model).layers, inductor=True)
        return model

    def step(model, rank, number):
        with test_loops.no_sync(model):
            plain_step(model, rank, number + 10)
        with torch.no_grad():
            model(batch(rank, 0))
        return plain_step(model, rank, number)

    assert_matches(lambda: test_tracing.Checkpointed(use_reentrant=False), step, prepare)


def checkpointing_inside_the_graph():
    """Inductor would like to merge each residual sum with its product, across a reuse of the weight's buffer."""
    assert_matches(lambda: test_tracing.Checkpointed(use_reentrant=False), prepare=with_inductor)


def mixed_precision():
    # Inductor keeps fused intermediates in float32, where eager code rounds them.
    test_precision.bfloat16_matches_fsdp2(inductor=True, rtol=3e-2, atol=1e-2)


def autocast():
    test_precision.autocast(inductor=True, rtol=3e-2, atol=1e-2)


def disagreement():
    start_collectives_on_time()
    assert_matches(test_taking_turns.Routed, test_taking_turns.following(test_taking_turns.EXPERTS), with_inductor)


def backward_reuses_saved_memory_unless_the_graph_is_retained():
    def step(model, rank, number):
        loss = model(batch(rank, number, 500)).log_softmax(-1).mean()
        loss.backward(retain_graph=number > 0)
        if number > 0:
            loss.backward()
        return loss

    build = lambda: nn.Sequential(nn.Linear(6, 64), nn.GELU(), nn.Linear(64, 3))  # noqa: E731
    prepare = functools.partial(with_inductor, options={"passes": default_passes()})
    # The second time, the code comes from the cache.
    for _ in range(2):
        torch.compiler.reset()
        with mock.patch("torch._inductor.utils.clone_preserve_strides", side_effect=clone_preserve_strides) as copies:
            assert_matches(build, step, prepare)
        assert copies.called


def from_meta_to_unsharded_to_export(folder):
    with torch.device("meta"):
        model = Stack(1)
    yafsdp.initialize(yafsdp.shard(model))
    model, optimizer = with_inductor(model), torch.optim.SGD(model.parameters(), lr=0.1)
    plain_step(model, dist.get_rank(), 0)
    optimizer.step()
    yafsdp.export(model, folder)
    restored = yafsdp.shard(Stack(1))
    yafsdp.load(restored, folder)
    with yafsdp.unsharded(model), torch.no_grad():
        output = model(batch(0, 0))
    torch.testing.assert_close(output, restored(batch(0, 0)))


@pytest.mark.parametrize(
    "case",
    [
        the_planned_order_survives,
        a_lazy_read_comes_before_its_buffer_is_reused,
        a_late_read_is_refused,
        a_moved_product_is_refused,
        awkward_parameters_and_dynamic_shapes,
        backward_reuses_saved_memory_unless_the_graph_is_retained,
        checkpointed_blocks_with_no_sync_and_evaluation,
        pytest.param(disagreement, marks=pytest.mark.slow),
    ],
)
def test_capability(case):
    run_cases(2, case, timeout=400)


@pytest.mark.long
def test_graph_breaks_checkpoints_and_precision():
    run_cases(2, a_weight_crosses_a_graph_break, checkpointing_inside_the_graph, mixed_precision, autocast, timeout=500)


@pytest.mark.long
def test_weights_in_and_out(tmp_path):
    run_ranks(from_meta_to_unsharded_to_export, 2, tmp_path / "model", timeout=400)


def large_vocabulary():
    counter, vocabulary = memory.counters("cpu"), 2**15
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(vocabulary, 64, padding_idx=3), nn.Linear(64, vocabulary, bias=False))
    tokens, full = torch.tensor([1, 3, 1, vocabulary - 1]), model[0].weight.nbytes
    expected = torch.autograd.grad(model(tokens).sum(), model[0].weight)[0][tokens]
    model = torch.compile(yafsdp.shard(model), backend="yafsdp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    peaks = []
    for _ in range(3):
        optimizer.zero_grad()
        counter.reset_peak_memory_stats()
        model(tokens).sum().backward()
        optimizer.step()
        peaks.append(counter.max_memory_allocated())
    assert peaks[0] <= 1.05 * peaks[2]
    assert 0 < counter.largest_allocation() < full
    torch.testing.assert_close(whole(next(model.parameters()).grad)[tokens], expected)


def test_the_first_step_needs_no_more_memory_and_no_step_allocates_a_full_weight():
    run_cases(2, large_vocabulary, timeout=400)
