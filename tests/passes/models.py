"""Tiny models for the tests of the passes. A weight of 8 x 8 floats fills one aligned slot of the arena."""

import functools

import torch
from torch import nn

from yafsdp_compile.passes import default_passes, schedule
from yafsdp_compile.passes.graphs import DynamoGraph, Unit
from yafsdp_compile.passes.running import run_passes
from yafsdp_compile.report.formats import Report
from yafsdp_compile.report.region import Region
from yafsdp_compile.schedule.memory import Holdings, Share
from yafsdp_compile.testing import trace

SLOT = 256


class Chain(nn.Module):
    """One matrix product for each letter of `names`."""

    def __init__(self, names="abc"):
        super().__init__()
        self.names = names
        for name in names:
            self.register_parameter(name, nn.Parameter(torch.randn(8, 8) / 3))

    def forward(self, x):
        for name in self.names:
            x = nn.functional.linear(x, getattr(self, name)).tanh()
        return x


class Function(nn.Module):
    """`function(self, x)` as a module, with a parameter of each given shape."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))

    def forward(self, x):
        return self.function(self, x)


def pinned(**choices):
    """The default passes with nothing left to the planner's search."""
    fixed = {"bucket_bytes": SLOT, "prefetch": 1, "reduces_in_flight": 1, "keep": False, "pool": False, **choices}
    return [functools.partial(schedule, **fixed) if step is schedule else step for step in default_passes()]


def traced(model, x=None, inductor=False, **settings):
    options = {"inductor": inductor, "passes": pinned(), "memory_budget": 64 * SLOT}
    return trace(model, torch.randn(4, 8) if x is None else x, options=options, **settings)


@functools.cache
def _chain(names):
    return traced(Chain(names))


def chain(names="abc", slots=4):
    """The graphs of `Chain(names)` before any pass, with a budget of `slots` weights."""
    graphs = _chain(names).copy()
    graphs.memory_budget = slots * SLOT
    return graphs


def applied(graphs, *passes):
    graphs = graphs.copy()
    for step in passes:
        step(graphs)
    return graphs


def up_to(last, **choices):
    """The pinned passes, as far as `last`."""
    return pinned(**choices)[: default_passes().index(last) + 1]


def as_graph(module):
    """For a backend that tries a pass of the first stage on a function without weights."""
    return DynamoGraph(Unit(module, [], {}, torch.device("cpu")))


def report_of(traced, passes):
    """Of calls of one graph, under other names each time."""
    run_passes(final := traced[0].copy(), passes)
    regions = [Region(final, traced[0], passes).on(graphs.weights) for graphs in traced]
    weights = [weight for graphs in traced for weight in graphs.weights]
    holdings = Holdings(tuple(Share(4 * weight.piece_numel, True, weight) for weight in weights))
    return Report(regions, "Model", sum(weight.numel for weight in weights), holdings)
