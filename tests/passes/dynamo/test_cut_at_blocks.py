"""The one-liner compiles one block of each kind, and its numbers stay those of one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import TIGHT, WIDTH, Block, Stack, assert_matches, batch, compiled, plain_step, run_cases
from tests.scenarios.test_habits import decaying, first_output_only_after_step_1
from tests.scenarios.test_loops import is_sharded
from tests.scenarios.test_tracing import uneven_lengths
from yafsdp_compile.backend.compiled_unit import compiled_units

DEEP = functools.partial(Stack, 5)


def calls_of_each_graph(build=DEEP, step=plain_step, prepare=compiled, **settings):
    """Trains against one process, and returns how many call sites each compiled graph serves."""
    torch.compiler.reset()
    before = set(compiled_units)
    model = assert_matches(build, step, prepare, steps=4, **settings)
    return sorted(len(region.bindings) for region in set(compiled_units) - before if region.bindings), model


def equal_blocks_share_a_graph():
    counts, model = calls_of_each_graph(prepare=lambda model: compiled(model, fullgraph=True))
    assert counts == [1, 1, 5]
    assert len(yafsdp.explain(model).regions) == 7
    assert calls_of_each_graph(prepare=lambda model: compiled(model, options={"share_blocks": False}))[0] == [1]
    assert calls_of_each_graph(Stack)[0] == [1]


def dynamic_shapes():
    assert calls_of_each_graph(step=uneven_lengths_again, prepare=lambda one: compiled(one, dynamic=True))[0][-1] == 5
    assert calls_of_each_graph(step=uneven_lengths_again)[0].count(5) == (3 if dist.get_rank() else 1)


def uneven_lengths_again(model, rank, step):
    return uneven_lengths(model, rank, step % 3)


class Scaled(Block):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return super().forward(x) * self.scale


def scaled(*scales, block=Scaled):
    model = Stack(0)
    model.layers.extend(map(block, scales))
    return model


def constants_tell_blocks_apart():
    for dynamic in (None, True):
        prepare = functools.partial(compiled, dynamic=dynamic)
        assert calls_of_each_graph(lambda: scaled(0.5, 0.9, 0.5, 0.9, 0.5), prepare=prepare)[0] == [1, 1, 2, 3]
    counts, model = calls_of_each_graph(lambda: scaled(1, 2, 3, 4, block=Rolled))
    assert counts == [1] and "Compiled whole, because each Rolled computes something else" in str(yafsdp.explain(model))


class Rolled(Scaled):
    def forward(self, x):
        return Block.forward(self, x).roll(self.scale, 1)


class Mixed(Scaled):
    def forward(self, x):
        def run(x):
            y = Block.forward(self, x).tanh()
            return y / self.scale + (self.scale - y.mean()) * (self.scale * y.bfloat16()).detach()

        return checkpoint(run, x, use_reentrant=False)


class Sliced(Stack):
    """Each block has an input of its own, as in Gemma 4."""

    def forward(self, x):
        parts = (x := self.first(x)).repeat(1, 8).view(len(x), WIDTH, 8).cumsum(2).mT.contiguous()
        parts = torch.cat([parts, parts], 2)[..., :8].contiguous()
        for number, layer in enumerate(self.layers):
            x = layer(x, parts[:, number, :WIDTH])
        return self.head(x)


class Fed(Block):
    def forward(self, x, own):
        return super().forward(x * own.sigmoid())


def blocks_that_differ_in_a_number_share_a_graph():
    for inductor in (False, True):
        prepare = functools.partial(compiled, inductor=inductor)
        assert calls_of_each_graph(lambda: scaled(0.5, 0.6, 2, 0.8), prepare=prepare)[0] == [1, 1, 4]
        assert calls_of_each_graph(lambda: Sliced(4, Fed), prepare=prepare)[0] == [1, 1, 4]
    assert calls_of_each_graph(lambda: scaled(1.5, 1.6, 1.7, 1.8, block=Mixed))[0] == [1, 1, 4]


def a_constant_that_changes_later_in_one_block():
    def step(model, rank, number):
        model.layers[2].scale = 0.5 if number < 2 else 0.9
        return plain_step(model, rank, number)

    for dynamic in (None, True):
        calls_of_each_graph(lambda: scaled(*[0.5] * 4), step, functools.partial(compiled, dynamic=dynamic))


class Varied(Stack):
    def __init__(self, how):
        super().__init__(6)
        self.how = how

    def forward(self, x):
        return self.how(self, x)


def partly_checkpointed(self, x):
    x = self.first(x)
    for number, layer in enumerate(self.layers):
        x = checkpoint(layer, x, use_reentrant=False) if number % 2 else layer(x)
    return self.head(x)


def under_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        x = Stack.forward(self, x)
    return x.float()


def partly_without_gradients(self, x):
    with torch.no_grad():
        for layer in self.layers[:3]:
            x = layer(x)
    x = self.first(x)
    for layer in self.layers[3:]:
        x = layer(x)
    return self.head(x)


def with_work_between(self, x):
    x, total = self.first(x), torch.zeros(len(x), WIDTH)
    for layer in self.layers:
        x = layer(x.t().contiguous().t()).mul_(0.5)
        total += x[:, :1]
    return self.head(x + total)


def one_block_again_and_again(self, x):
    for _ in range(4):
        x = self.layers[0](x)
    return self.head(x)


def written_through_a_view(self, x):
    x = self.first(x)
    view = x[:, :1]
    for layer in self.layers:
        x.add_(layer(x * 1) * 0.1)
        view.mul_(0.9)
    return self.head(x)


def ways_to_call_blocks():
    loose = {"rtol": 0.05, "atol": 0.02}
    assert calls_of_each_graph(lambda: Varied(partly_checkpointed))[0] == [1, 1, 3, 3]
    assert calls_of_each_graph(lambda: Varied(under_autocast), **loose)[0][-1] >= 5
    assert calls_of_each_graph(lambda: Varied(partly_without_gradients))[0] == [1, 1, 3, 3]
    assert calls_of_each_graph(lambda: Varied(with_work_between))[0][-1] == 6
    calls_of_each_graph(lambda: Varied(one_block_again_and_again))
    counts, model = calls_of_each_graph(lambda: Varied(written_through_a_view))
    assert counts == [1] and "two views" in str(yafsdp.explain(model))


class TwoStreams(Block):
    def forward(self, a, b):
        x = super().forward(torch.cat([a, b]))
        return x[:1], x[1:]


class Joined(Stack):
    def forward(self, x):
        a, b = self.first(x[:1]), self.first(x[1:])
        for layer in self.layers:
            a, b = layer(a, b)
        return self.head(b)


def the_ends_of_a_stack_may_differ_in_their_slices():
    assert calls_of_each_graph(lambda: Joined(4, TwoStreams))[0][-1] == 4


def all_states(self, x):
    states = [self.first(x)]
    for layer in self.layers:
        states.append(layer(states[-1]))
    return states[2], states[-1], self.head(states[-1])


def blocks_behind_an_unused_output_rest():
    calls_of_each_graph(lambda: Varied(all_states), first_output_only_after_step_1, optimizer=decaying)


def custom_passes():
    seen = []

    def counting(graphs):
        seen.append(len(graphs.weights))

    def naming(graphs):
        seen.append([weight.name for weight in graphs.weights][-3])

    calls_of_each_graph(prepare=lambda model: compiled(model, options={"passes": [counting, *TIGHT]}))
    assert seen == [2, 5, 2]
    counts, model = calls_of_each_graph(
        prepare=lambda model: compiled(
            model, options={"passes": [*TIGHT, lambda g: naming(g) if len(g.weights) > 2 else None]}
        )
    )
    assert counts == [1] and seen[-1] == "layers.4.down.weight"
    assert "reads the names of weights" in str(yafsdp.explain(model))


def inside_a_compiled_function():
    def step(model, rank, number):
        loss = (function if is_sharded(model) else loss_of)(model, batch(rank, number))
        loss.backward()
        return loss

    def loss_of(model, x):
        return model(x).square().mean()

    function = compiled(loss_of)
    assert calls_of_each_graph(step=step, prepare=yafsdp.shard)[0] == [1, 1, 5]


def two_towers():
    counts, _ = calls_of_each_graph(lambda: nn.Sequential(Stack(4), nn.Linear(3, WIDTH), Stack(4)))
    assert counts[-1] == 8


GROUPS = {
    "kinds": [equal_blocks_share_a_graph, constants_tell_blocks_apart, custom_passes, two_towers],
    "shapes": [
        dynamic_shapes,
        a_constant_that_changes_later_in_one_block,
        the_ends_of_a_stack_may_differ_in_their_slices,
    ],
    "calls": [ways_to_call_blocks, blocks_behind_an_unused_output_rest, inside_a_compiled_function],
}


@pytest.mark.parametrize("group", GROUPS)
def test_sharing(group):
    run_cases(2, *GROUPS[group])


@pytest.mark.long
@pytest.mark.inductor
def test_numbers_that_differ():
    run_cases(2, blocks_that_differ_in_a_number_share_a_graph)


def test_explain_shares_too():
    with torch.device("meta"):
        report = yafsdp.explain(Stack(5), torch.zeros(4, WIDTH), world_size=4)
    assert len(report.regions) == 7 and len({id(region.graphs.forward) for region in report.regions}) == 3
    assert report.regions[4].graphs.weights[0].name.startswith("layers.3.")
