"""Training under `peak_memory`, against one unsharded process."""

import functools
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import Traffic, assert_matches, new_mesh, run_cases, sgd
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.passes import default_passes, relax_checkpoints
from yafsdp_compile.runtime import runtime
from yafsdp_compile.schedule.hardware import PROFILES
from yafsdp_compile.sharding import registry
from yafsdp_compile.simulation.peak_planner import TooLittleMemory

SHAPE = LlamaShape(width=32, layers=3, heads=2, mlp=96, vocabulary=1200)
TOKENS = 600


def tokens(rank, step, length=TOKENS):
    return torch.randint(SHAPE.vocabulary, (1, length), generator=torch.Generator().manual_seed(rank * 100 + step))


def lm_step(model, rank, step, length=lambda rank, step: TOKENS):
    x = tokens(rank, step, length(rank, step))
    loss = model(x, x.roll(-1, 1))
    loss.backward()
    return loss


def fitted(model, peak, inductor=False, offload=False, **options):
    yafsdp.shard(model, mesh=new_mesh(), offload=offload)
    return torch.compile(model, backend="yafsdp", options={"peak_memory": peak, "inductor": inductor, **options})


@functools.cache
def least(build=lambda: Llama(SHAPE), step=lm_step, **options):
    model = fitted(build(), 1, **options)
    optimizer = sgd(model.parameters())
    with pytest.raises(Exception, match="needs at least") as caught:
        step(model, 0, 0)
    del optimizer
    torch.compiler.reset()
    return int(re.search(r"at least (\d+) bytes", str(caught.value))[1])


def coordinator_of(model):
    return runtime.runtime_of(registry.record_of(next(model.parameters()))).coordinator


def plan_of(model):
    return min(coordinator_of(model).plans, key=lambda plan: (plan.room, -plan.peak))


def trains(peak, step=lm_step, build=lambda: Llama(SHAPE), steps=3, **options):
    torch.compiler.reset()
    return assert_matches(build, step, lambda model: fitted(model, peak, **options), steps=steps)


def from_the_least_to_plenty():
    lowest = least()
    plans = [plan_of(trains(peak)) for peak in (lowest, lowest + 1_200_000, "1GiB")]
    assert all(plan.peak <= plan.target for plan in plans)
    assert plans[0].seconds > plans[1].seconds > plans[2].seconds
    assert plans[0].treatments[1].recomputed and plans[0].treatments[-1].head != "whole"
    assert not any(one.recomputed for one in plans[2].treatments)


def a_whole_graph():
    lowest = least(share_blocks=False)
    lean, plenty = (plan_of(trains(peak, share_blocks=False)) for peak in (lowest, "1GiB"))
    # The lowest peak need not save the least: what is recomputed takes room in backward.
    (treatment,) = lean.treatments
    assert treatment.recomputed and not plenty.treatments[0].recomputed
    assert treatment.saved < treatment.usual / 2, treatment
    assert lean.peak <= lowest and lean.parts["activations"] < plenty.parts["activations"], (lean, plenty)


def ranks_with_other_batches_keep_to_one_contract(**options):
    step = functools.partial(lm_step, length=lambda rank, step: (TOKENS, 40)[rank])
    model = trains(least(**options), step, steps=4, **options)
    chosen = [None, None]
    dist.all_gather_object(chosen, [(one.share, one.head) for one in plan_of(model).treatments])
    assert chosen[0] != chosen[1]
    contracts = coordinator_of(model).contracts
    assert not contracts.diverged and contracts.ends_unchecked


def whole_graphs_with_other_batches():
    ranks_with_other_batches_keep_to_one_contract(share_blocks=False)


def with_offloaded_shards():
    plan = plan_of(trains(least(offload=True), offload=True))
    assert not plan.parts["shards, gradients and optimizer state"] and plan.treatments[1].recomputed


def a_longer_batch_is_planned_again():
    lengths = [40, 60, 50, 500, 300, 512]
    step = functools.partial(lm_step, length=lambda rank, step: lengths[step] if rank else 40)
    graphs = torch._dynamo.utils.counters["stats"]
    lowest = least()
    before = graphs["unique_graphs"]
    model = trains(lowest, step, steps=len(lengths))
    assert graphs["unique_graphs"] - before == (1, 3)[dist.get_rank()]
    assert any(one.recomputed for one in plan_of(model).treatments) == bool(dist.get_rank())
    rooms = [None, None]
    dist.all_gather_object(rooms, (plan_of(model).room, coordinator_of(model).room))
    assert rooms[0][0] > rooms[1][0] == rooms[0][1] == rooms[1][1]


def all_ranks_hear_of_a_batch_that_cannot_fit():
    model = fitted(Llama(SHAPE), least() + 500_000)
    with pytest.raises(Exception, match=r"needs at least \d+ bytes.*for activations"):
        lm_step(model, dist.get_rank(), 0, lambda rank, step: (TOKENS, 4 * TOKENS)[rank])
    assert all(parameter.grad is None for parameter in model.parameters())


def spare_memory_keeps_weights_and_defers_gradients():
    def accumulate(model, rank, step):
        with yafsdp.no_sync(model) if dist.is_initialized() and hasattr(model, "_orig_mod") else torch.enable_grad():
            lm_step(model, rank, step + 50)
        return lm_step(model, rank, step)

    traffic, sent = Traffic(), []
    weights = sum(parameter.nbytes for parameter in Llama(SHAPE).parameters())
    for peak in (least(), "1GiB"):
        model = trains(peak, accumulate, steps=4)
        traffic.clear()
        accumulate(model, dist.get_rank(), 0)
        sent.append((sum(traffic.gathers) / weights, sum(traffic.reduces) / weights))
    assert sent[0][0] > 2.5 and sent[0][1] == 2, sent
    assert sent[1][0] < 2 and sent[1][1] == 1


def the_budget_caps_the_arena():
    assert coordinator_of(trains("1GiB", memory_budget=400_000)).executor.arena_bytes <= 400_000


def by_blocks():
    def prepare(model):
        yafsdp.shard(model, mesh=new_mesh())
        for block in model.layers:
            block.compile(backend="yafsdp", options={"peak_memory": "auto", "inductor": False})
        return model

    traffic = Traffic()
    model = assert_matches(lambda: Llama(SHAPE), lm_step, prepare)
    traffic.clear()
    lm_step(model, dist.get_rank(), 0)
    assert sum(traffic.gathers) == sum(parameter.numel() * 4 for parameter in model.parameters())


def checkpointed():
    return Llama(replace(SHAPE, checkpointed_layers=SHAPE.layers))


def checkpoints_recompute_what_they_must():
    kept = tuple(step for step in default_passes("joint") if step is not relax_checkpoints)
    lowest = least(checkpointed)
    assert lowest <= least(checkpointed, joint_passes=kept)
    step = functools.partial(lm_step, length=lambda rank, step: (TOKENS, 40)[rank])
    model = trains(lowest, step, checkpointed, steps=4)
    assert any(one.recomputed for one in plan_of(model).treatments[1:-1]) == (dist.get_rank() == 0)
    assert not coordinator_of(model).contracts.diverged


def offloaded_activations():
    # A link to the host that is quick enough for the cost model to prefer it.
    hardware = replace(PROFILES["h100-80gb"], host_bandwidth=1e13, kernel_seconds=1e-3)
    model = trains(
        least(hardware=hardware) + 1_300_000, hardware=hardware, build=lambda: Llama(replace(SHAPE, layers=8))
    )
    assert any(one.offloaded for one in plan_of(model).treatments)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(x).tanh(), 0.5) * torch.empty_like(x[:, :1]).bernoulli_(0.7))


class CheckpointedDropping(Dropping):
    def forward(self, x):
        return x + checkpoint(lambda y: self.down(F.dropout(self.up(y).tanh(), 0.5)), x, use_reentrant=False)


def random_numbers_replay(inductor, block=Dropping):
    """Inductor draws other numbers than eager code, so the reference is the same model with nothing recomputed."""

    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(block() for _ in range(4)))

    def step(model, rank, number):
        torch.manual_seed(dist.get_rank())
        model(torch.randn(3000, 8)).square().mean().backward()
        return [parameter.grad.full_tensor() for parameter in model.parameters()]

    lean = fitted(build(), least(build, step, inductor=inductor), inductor)
    optimizer = sgd(lean.parameters())
    gradients = step(lean, 0, 0)
    optimizer.step()
    assert any(one.recomputed for one in plan_of(lean).treatments)
    torch.compiler.reset()
    torch.testing.assert_close(gradients, step(fitted(build(), "1GiB", inductor), 0, 0))


def test_plans_train_like_one_process():
    run_cases(2, from_the_least_to_plenty, offloaded_activations, timeout=500)


def test_ranks_and_batches_differ():
    run_cases(2, ranks_with_other_batches_keep_to_one_contract, all_ranks_hear_of_a_batch_that_cannot_fit, timeout=500)


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [
        a_whole_graph,
        pytest.param(whole_graphs_with_other_batches, marks=pytest.mark.slow),
        a_longer_batch_is_planned_again,
        checkpoints_recompute_what_they_must,
        with_offloaded_shards,
    ],
)
def test_with_other_features(case):
    run_cases(2, case, timeout=500)


def test_weights_get_what_is_left():
    run_cases(2, spare_memory_keeps_weights_and_defers_gradients, the_budget_caps_the_arena, by_blocks, timeout=500)


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=[pytest.mark.inductor, pytest.mark.long])])
def test_random_numbers_replay(inductor):
    run_cases(2, functools.partial(random_numbers_replay, inductor), timeout=400)


@pytest.mark.long
@pytest.mark.inductor
def test_dropout_replays_in_a_checkpoint():
    run_cases(2, functools.partial(random_numbers_replay, True, CheckpointedDropping), timeout=400)


def saved_share(budget, **options):
    with torch.device("meta"):
        model, x = Llama(SHAPE), torch.zeros(1, TOKENS, dtype=torch.int64)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        report = yafsdp.explain(model, x, world_size=2, options=options)
    inputs = (node for region in report.regions for node in region.graphs.backward.graph.find_nodes(op="placeholder"))
    saved = sum(
        node.meta["val"].nbytes for node in inputs if not node.name.startswith(("tangents", "arena", "primals"))
    )
    return saved


@pytest.mark.parametrize("share_blocks", [True, False])
def test_torchs_activation_budget_counts(share_blocks):
    assert saved_share(0.3, share_blocks=share_blocks) <= 0.33 * saved_share(1.0, share_blocks=share_blocks)


def test_the_least_that_an_error_names_is_enough():
    with torch.device("meta"):
        model, x = Llama(SHAPE), torch.zeros(1, TOKENS, dtype=torch.int64)
    with pytest.raises(TooLittleMemory, match=r"for shards.*for the arena.*for activations") as caught:
        yafsdp.explain(model, x, x, world_size=2, options={"peak_memory": "1MiB"})
    report = yafsdp.explain(model, x, x, world_size=2, options={"peak_memory": caught.value.least})
    assert report.peak_bytes <= report.plans[0].peak == caught.value.least
