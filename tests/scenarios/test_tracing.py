"""Whatever Dynamo makes of a model, the numbers stay those of one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, Block, Stack, assert_matches, batch, compile_blocks, compiled, run_cases
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.testing import run_ranks


def uneven_lengths(model, rank, step):
    loss = model(batch(rank, step, (8, 13, 1)[step] if rank else 8)[None]).square().mean()
    loss.backward()
    return loss


def ranks_recompile_at_different_steps():
    assert_matches(step=uneven_lengths)
    assert len(compiled_units) == (3 if dist.get_rank() else 1)


def dynamic_shapes():
    assert_matches(step=uneven_lengths, prepare=lambda model: compiled(model, dynamic=True, fullgraph=True))


class BreaksInLoop(Stack):
    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return self.head(x)


def break_inside_the_layer_loop():
    assert_matches(BreaksInLoop, prepare=lambda model: compiled(yafsdp.shard(model)))


def recompile_limit_reached():
    def step(model, rank, number):
        loss = model(batch(rank, number, 3 + number)).square().mean()
        loss.backward()
        return loss

    with torch._dynamo.config.patch(recompile_limit=1):
        assert_matches(step=step, prepare=lambda model: compiled(model, dynamic=False))
    assert len(compiled_units) == 1


class WeightCrossesBreak(Stack):
    def forward(self, x):
        early = self.first.weight.t()[:, :3]
        x = self.layers[0](self.first(x))
        torch._dynamo.graph_break()
        x = self.layers[1](x)
        return self.head(x) + x @ early


def a_view_of_a_weight_outlives_its_graph():
    assert_matches(WeightCrossesBreak)


def block_by_block():
    def prepare(model):
        compile_blocks(yafsdp.shard(model).layers)
        return model

    assert_matches(lambda: Stack(4), prepare=prepare)
    assert [len(region.bindings) for region in compiled_units] == [4]


def not_compiled_at_all():
    assert_matches(prepare=yafsdp.shard)


def compiled_loss_and_step_functions():
    def loss_of(model, x):
        return model(x).square().mean() + model.head.weight.square().sum()

    def train(model, x):
        loss = loss_of(model, x)
        loss.backward()
        return loss

    fast_train = compiled(train)

    def step(model, rank, number):
        sharded = hasattr(model.head.weight, "placements")
        return (fast_train if sharded else train)(model, batch(rank, number))

    assert_matches(step=step, prepare=yafsdp.shard)


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ weight.t()).square().mean()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        logits = 2 * gradient * (x @ weight.t()) / (len(x) * len(weight))
        return logits @ weight, logits.t() @ x


class WithFusedLoss(Stack):
    def forward(self, x):
        return FusedLoss.apply(self.layers[0](self.first(x)), self.head.weight)


def fused_loss_inside_the_graph():
    assert_matches(WithFusedLoss)


class HeadLoss(nn.Module):
    def forward(self, hidden, head):
        return FusedLoss.apply(hidden, head.weight)


def fused_loss_outside_the_graph():
    def step(model, rank, number):
        loss = HeadLoss()(model.layers[0](batch(rank, number)), model.head)
        loss.backward()
        return loss

    def prepare(model):
        compile_blocks(yafsdp.shard(model).layers)
        return model

    model = assert_matches(step=step, prepare=prepare)
    with pytest.raises(yafsdp.ShardingError, match=r"read `module.weight` inside"):
        FusedLoss.apply(batch(0, 0), model.head.weight)


class Awkward(nn.Module):
    """Scalars, a tie, a transposed parameter, a list, a reparametrization, a reused and an unused layer."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.transposed = nn.Parameter(torch.randn(7, WIDTH).t())
        self.rows = nn.ParameterList(torch.randn(rows, 7) / 3 for rows in (1, 2, 7))
        self.empty = nn.Parameter(torch.randn(0, 7))
        self.normed = parametrizations.weight_norm(nn.Linear(7, 7))
        self.a, self.b, self.unused = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.b.weight = self.a.weight
        self.a.bias.requires_grad_(False)

    def forward(self, x):
        x = self.a(self.normed(x @ self.transposed * self.scale).tanh())
        x = self.b(self.a(x).tanh()).to(self.unused.weight.dtype)
        return x @ torch.cat([self.rows[0], self.rows[1], self.rows[2], self.empty]).t()


def awkward_parameters(transport="auto"):
    model = assert_matches(Awkward, prepare=lambda model: compiled(model, options={"transport": transport}))
    assert model.a.weight is model.b.weight
    assert model.unused.weight.grad is None


def awkward_parameters_without_a_graph():
    assert_matches(Awkward, prepare=yafsdp.shard)


def keep_matmuls(context, op, *args, **kwargs):
    saved = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


def selective_contexts():
    return create_selective_checkpoint_contexts(keep_matmuls)


class Checkpointed(Stack):
    def __init__(self, **how):
        super().__init__()
        self.how = how

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = checkpoint(layer, x, **self.how)
        return self.head(x)


def checkpointing_inside_the_graph():
    assert_matches(lambda: Checkpointed(use_reentrant=False))
    assert_matches(lambda: Checkpointed(use_reentrant=False, context_fn=selective_contexts))


def checkpointing_around_compiled_blocks():
    def prepare(model):
        compile_blocks(yafsdp.shard(model).layers)
        return model

    for reentrant in (False, True):
        assert_matches(lambda: Checkpointed(use_reentrant=reentrant), prepare=prepare)  # noqa: B023


class Branching(Stack):
    def forward(self, x):
        x = self.first(x)
        return self.head(torch.cond(x.sum() > 0, self.layers[0].forward, self.layers[1].forward, (x,)))


def data_dependent_branches_inside_the_graph():
    def step(model, rank, number):
        loss = model(batch(rank, number)).square().mean() + sum(0 * layer(batch(0, 0)).sum() for layer in model.layers)
        loss.backward()
        return loss

    assert_matches(Branching, step, steps=1)


class GradientsBackOn(Block):
    def forward(self, x):
        with torch.no_grad():
            weight = self.down.weight
            offset = self.up(x).mean()
        return self.up(x) @ weight.t() + offset


def weights_read_under_no_grad_still_train():
    assert_matches(GradientsBackOn)
    assert_matches(GradientsBackOn, prepare=yafsdp.shard)


class Penalised(Stack):
    def forward(self, x):
        return super().forward(x).square().mean() + sum(p.square().sum() for p in self.parameters()) / 100


def a_penalty_over_parameters_in_forward_matches_unless_it_is_compiled():
    assert_matches(Penalised, prepare=yafsdp.shard)
    with pytest.raises(BackendCompilerFailed, match=r"ShardingError: A term over `parameters\(\)`.*module\.weight"):
        assert_matches(Penalised)


# A case that counts compiled_units comes first in its group.
GROUPS = {
    "shapes": [ranks_recompile_at_different_steps, dynamic_shapes],
    "skipped frames": [
        recompile_limit_reached,
        break_inside_the_layer_loop,
        a_view_of_a_weight_outlives_its_graph,
        not_compiled_at_all,
        awkward_parameters_without_a_graph,
    ],
    "blocks": [block_by_block, checkpointing_inside_the_graph, checkpointing_around_compiled_blocks],
    "foreign reads": [
        compiled_loss_and_step_functions,
        fused_loss_inside_the_graph,
        fused_loss_outside_the_graph,
        weights_read_under_no_grad_still_train,
        a_penalty_over_parameters_in_forward_matches_unless_it_is_compiled,
    ],
}


@pytest.mark.parametrize("group", GROUPS)
def test_matches_one_process(group):
    run_cases(2, *GROUPS[group])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch.cond refuses DTensor operands")
def test_cond():
    run_cases(2, data_dependent_branches_inside_the_graph)


@pytest.mark.parametrize(("ranks", "transport"), [(1, "auto"), (3, "p2p"), (3, "collective")])
def test_awkward_parameters(ranks, transport):
    run_ranks(awkward_parameters, ranks, transport)
