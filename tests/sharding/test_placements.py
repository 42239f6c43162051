"""Weights that are cut along another dimension than their first."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import yafsdp_compile as yafsdp
from tests.harness import (
    WIDTH,
    Stack,
    Traffic,
    assert_matches,
    assert_same_weights,
    batch,
    compiled,
    new_mesh,
    plain_step,
    run_cases,
    whole,
)
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.passes import ops
from yafsdp_compile.schedule.layout import Layout, choose_cut
from yafsdp_compile.testing import assert_equivalent, run_ranks, trace


def last(parameter):
    return Shard(-1)


def cut(prepare=compiled, **settings):
    return lambda model: prepare(yafsdp.shard(model, placement=last, **settings))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.integers(1, 7), st.data())
def test_pieces_end_to_end_are_the_weight(shape, ranks, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    layout = Layout(tuple(shape), torch.float32, torch.float32, ranks, cut=dim)
    weight, flat = torch.arange(layout.numel).view(shape), torch.full((ranks, layout.piece_numel), -1)
    chunks = weight.chunk(ranks, dim)
    for rank in range(ranks):
        shard = chunks[rank] if rank < len(chunks) else weight.narrow(dim, 0, 0)
        assert torch.equal(layout.own_part(weight, rank), shard)
        layout.in_pieces(flat[rank], rank).copy_(shard)
    assert torch.equal(layout.in_pieces(flat.view(-1)), weight)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5000), min_size=1, max_size=3), st.integers(1, 2048))
def test_the_default_cut_is_near_the_best_and_keeps_even_rows(shape, ranks):
    sizes = [Layout(tuple(shape), None, None, ranks, cut=dim).padded_numel for dim in range(len(shape))]
    chosen = choose_cut(tuple(shape), ranks)
    assert sizes[chosen] <= min(sizes) + max(0.01 * math.prod(shape), 64)
    assert chosen == 0 or shape[0] % ranks


class Stacked(nn.Module):
    """Three experts, which two ranks cannot share evenly."""

    def __init__(self, flattens=False):
        super().__init__()
        self.flattens = flattens
        self.up, self.down = nn.Parameter(torch.randn(3, 32, WIDTH) / 3), nn.Parameter(torch.randn(3, WIDTH, 32) / 6)

    def forward(self, x):
        if self.flattens:
            hidden = F.linear(x, self.up.view(-1, WIDTH)).view(len(x), 3, 32).transpose(0, 1)
        else:
            hidden = x @ self.up.transpose(1, 2)
        return x + (hidden.tanh() @ self.down.transpose(1, 2)).mean(0)


@pytest.mark.parametrize("flattens", [False, True])
def test_only_a_view_that_needs_the_usual_order_costs_a_copy(flattens):
    graphs = trace(Stacked(flattens), batch(0, 0), world_size=2)
    before = graphs.copy()
    yafsdp.passes.run_passes(graphs, yafsdp.passes.default_passes())
    assert [weight.cut for weight in graphs.weights] == [1, 1]
    assert all(weight.padded_numel == weight.numel for weight in graphs.weights)
    copies = graphs.forward.graph.find_nodes(op="call_function", target=ops.copy_out)
    assert len(copies) == flattens
    assert_equivalent(before, graphs)


def stacks_travel_without_padding():
    traffic = Traffic()
    model = assert_matches(lambda: Stack(block=Stacked))
    assert model.layers[0].up.placements == (Shard(1),) and model.first.weight.placements == (Shard(0),)
    traffic.clear()
    plain_step(model, 0, 0)
    assert sum(traffic.reduces) <= 1.02 * sum(parameter.nbytes for parameter in model.parameters())
    assert_matches(lambda: Stack(block=functools.partial(Stacked, True)))
    rows = yafsdp.shard(Stacked(), placement=lambda parameter: Shard(0))
    assert rows.up.placements == (Shard(0),)


def with_every_way_to_run():
    def accumulate(model, rank, step):
        is_sharded = hasattr(model.head.weight, "placements")
        with yafsdp.no_sync(model) if is_sharded else torch.enable_grad():
            plain_step(model, rank, step + 10)
        return plain_step(model, rank, step)

    fused = functools.partial(torch.optim.AdamW, fused=True, eps=1e-3)
    assert_matches(
        prepare=cut(), optimizer=fused, between=lambda m: whole(nn.utils.clip_grad_norm_(m.parameters(), 0.1))
    )
    assert_matches(prepare=cut(), step=accumulate)
    assert_matches(prepare=cut(lambda model: model), step=accumulate)
    assert_matches(prepare=cut(offload=True, mesh=new_mesh()))
    assert_matches(prepare=cut(functools.partial(compiled, options={"transport": "collective"}), mesh=new_mesh()))


def tied_and_with_a_chunked_loss():
    def build():
        model = Llama(LlamaShape(width=16, layers=1, heads=2, mlp=24, vocabulary=301))
        model.head.weight = model.embedding.weight
        return model

    def step(model, rank, number):
        tokens = torch.randint(301, (1, 12), generator=torch.Generator().manual_seed(rank + 10 * number))
        (loss := model(tokens, tokens.roll(1, 1))).backward()
        return loss

    assert_matches(build, step, cut())
    assert_matches(build, step, cut(functools.partial(compiled, options={"peak_memory": "1GiB"}), mesh=new_mesh()))


def changes_inside_unsharded_are_kept():
    torch.manual_seed(0)
    plain, model = Stack(), cut(lambda model: model)(Stack())
    with yafsdp.unsharded(model):
        model.load_state_dict(plain.state_dict())
    assert_same_weights(model, plain)


def mistakes_are_named():
    with pytest.raises(ValueError, match=r"placement gave Shard\(dim=2\) for first.weight"):
        yafsdp.shard(Stack(), placement=lambda parameter: Shard(2))
    with pytest.raises(TypeError, match="placement must be a function"):
        yafsdp.shard(Stack(), placement=Shard(0))
    with pytest.raises(yafsdp.RankMismatchError, match="cut along 1"):
        yafsdp.shard(Stack(), placement=lambda parameter: Shard(-dist.get_rank()))


def test_cuts():
    cases = stacks_travel_without_padding, with_every_way_to_run, tied_and_with_a_chunked_loss
    run_cases(2, *cases, changes_inside_unsharded_are_kept, mistakes_are_named)


def on_other_meshes():
    assert_matches(prepare=cut(mesh=init_device_mesh("cpu", (2, 2))))
    assert_matches(prepare=cut(secondary_ranks=2))


def test_with_replicas_and_secondary_shards():
    run_cases(4, on_other_meshes)


def through_inductor():
    assert_matches(lambda: Stack(block=Stacked), prepare=functools.partial(compiled, inductor=True))
    assert_matches(prepare=cut(functools.partial(compiled, inductor=True)))


@pytest.mark.inductor
def test_with_inductor():
    run_cases(2, through_inductor)


def pass_a_checkpoint_to_fsdp2_and_back(folder):
    def start(wrap):
        torch.manual_seed(0)
        model = wrap(Stack(block=Stacked))
        return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    def train(model, optimizer, number):
        plain_step(model, dist.get_rank(), number)
        optimizer.step()
        optimizer.zero_grad()

    def state(pair):
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*pair)))

    steady, pair = start(fully_shard), None
    for number, wrap in enumerate((yafsdp.shard, fully_shard, yafsdp.shard)):
        earlier, pair = pair, start(wrap)
        if earlier is not None:
            dcp.save(state(earlier), checkpoint_id=folder / str(number))
            dcp.load(loaded := state(pair), checkpoint_id=folder / str(number))
            set_state_dict(*pair, **loaded)
        train(*pair, number)
        train(*steady, number)
    # Each rank's own file, from a run that cut everything by rows.
    torch.save([part.state_dict() for part in steady], file := folder / f"rank{dist.get_rank()}")
    resumed = start(yafsdp.shard)
    for part, saved in zip(resumed, torch.load(file, weights_only=False)):
        part.load_state_dict(saved)
    for each in (steady, pair, resumed):
        train(*each, 3)
    for model, _ in (pair, resumed):
        torch.testing.assert_close(*([*map(whole, one.parameters())] for one in (model, steady[0])))


def test_checkpoints_pass_between_cuts(tmp_path):
    run_ranks(pass_a_checkpoint_to_fsdp2_and_back, 2, tmp_path)
