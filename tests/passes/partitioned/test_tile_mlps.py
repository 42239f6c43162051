"""Tiled MLPs give the gradients of one process, in less memory and with the same collectives."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp_compile
from tests.backend.test_peak_memory import least, plan_of, trains
from tests.harness import TIGHT, WIDTH, Stack, assert_matches, batch, compiled, run_cases
from yafsdp_compile.passes import default_passes, loss_ops, run_passes, tile_mlps
from yafsdp_compile.passes.programs import program_of
from yafsdp_compile.simulation.kernels import Footprint
from yafsdp_compile.testing import trace

WIDE, ROWS = 96, 203


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, WIDE, bias=False) for _ in range(2))
        self.down = nn.Linear(WIDE, WIDTH, bias=False)

    def mlp(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, x):
        return x + checkpoint(self.mlp, x[None], use_reentrant=False)[0]


class Fused(Gated):
    def __init__(self):
        nn.Module.__init__(self)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDE), nn.Linear(WIDE, WIDTH)

    def mlp(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.gelu(gate) * up)


class Unchecked(Gated):
    def forward(self, x):
        return x + self.mlp(x)


def want_tiles(graphs):
    graphs.tiled = True


def step(model, rank, number, rows=(ROWS, ROWS)):
    loss = model(batch(rank, number, rows[number % len(rows)])).square().mean()
    loss.backward()
    return loss


def is_tiled(module):
    return any(node.target is loss_ops.add_product for node in module.graph.nodes)


@pytest.mark.parametrize("inductor", [False, True])
@pytest.mark.parametrize("block", [Gated, Fused])
def test_it_takes_less_memory_and_moves_no_collective(block, inductor):
    whole = trace(block(), torch.randn(4096, WIDTH, requires_grad=True), options={"inductor": inductor})
    tiled = replace(whole.copy(), tiled=True)
    for graphs in (whole, tiled):
        run_passes(graphs, default_passes())
    assert is_tiled(tiled.backward) and not is_tiled(whole.backward)
    assert Footprint.of(tiled).top < Footprint.of(whole).top / 3
    assert all(program_of(tiled, back).collectives == program_of(whole, back).collectives for back in (False, True))


def test_wide_activations_that_are_saved_stay_whole():
    graphs = replace(trace(Gated(), torch.randn(ROWS, WIDTH), before=tile_mlps), tiled=True)
    kept = replace(trace(Unchecked(), torch.randn(ROWS, WIDTH), before=tile_mlps), tiled=True)
    for one, changes in ((graphs, True), (kept, False)):
        before = len(one.forward.graph.nodes)
        tile_mlps(one)
        assert (len(one.forward.graph.nodes) > before) == changes


class Centred(Gated):
    def mlp(self, x):
        wide = self.up(x[0])
        return self.down(wide - wide.sum(0))[None]


def test_an_mlp_that_mixes_tokens_stays_whole():
    graphs = replace(trace(Centred(), torch.randn(ROWS, WIDTH), before=tile_mlps), tiled=True)
    before = len(graphs.forward.graph.nodes)
    tile_mlps(graphs)
    assert len(graphs.forward.graph.nodes) == before


def matches(block, inductor=False, passes=TIGHT, rows=(ROWS,)):
    prepare = functools.partial(compiled, inductor=inductor, options={"passes": [want_tiles, *passes]})
    model = assert_matches(lambda: Stack(1, block), functools.partial(step, rows=rows), prepare)
    graphs = yafsdp_compile.explain(model).regions[0].graphs
    assert graphs.forward.code.count("aten.cat") and (passes is TIGHT or is_tiled(graphs.backward))


def peak_memory_chooses_tiles_when_it_must():
    build, long = functools.partial(Stack, 4, Unchecked), functools.partial(step, rows=(4096,))
    lowest = least(build, long)
    assert [any(one.tiled for one in plan_of(trains(peak, long, build)).treatments) for peak in (lowest, "1GiB")] == [
        True,
        False,
    ]


def test_gradients_match():
    roomy = functools.partial(matches, passes=default_passes(), rows=(ROWS, 160, 77))
    cases = [functools.partial(kind, block) for kind in (matches, roomy) for block in (Gated, Fused)]
    run_cases(2, *cases, peak_memory_chooses_tiles_when_it_must)


@pytest.mark.inductor
def test_gradients_match_through_inductor():
    run_cases(2, functools.partial(matches, Gated, True, default_passes(), (ROWS, 160)))
