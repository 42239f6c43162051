"""Blocks that are copied give the graph, the guards and the numbers that tracing each would give."""

import contextlib
import functools
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import WIDTH, Block, Stack, assert_matches, batch, plain_step, run_cases
from yafsdp_compile.backend import repeat_blocks
from yafsdp_compile.backend.twins import twin_objects

DEPTH = 6


class Scaled(Block):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.gain, self.unread, self.settings = 1.0, object(), {"shift": [0.0]}

    def forward(self, x):
        return super().forward(x) * self.gain * self.scale + self.settings["shift"][0] + hasattr(self, "extra")


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Logging(Block):
    log = []

    def forward(self, x):
        self.log.append(x.detach())
        return super().forward(x)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class InPlace(Block):
    def forward(self, x):
        return x.add_(self.down(self.up(x.clone())))


class Remembering(Block):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


@contextlib.contextmanager
def counting_copies():
    copies, repeat = [], repeat_blocks._Traced.repeat
    with mock.patch.object(repeat_blocks._Traced, "repeat", lambda *args: (repeat(*args), copies.append(1))[0]):
        yield copies


def stack(block=Scaled, change=lambda layers: None):
    torch.manual_seed(0)
    model = Stack(DEPTH, block)
    change(model.layers)
    return model


def outline(module):
    """The nodes, with inputs by their names and all else by its place."""
    places = {}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            places[node] = node.name
            continue
        places[node] = len(places) - len([one for one in places if one.op == "placeholder"])
        inner = getattr(module, node.target) if node.op == "get_attr" else None
        target = (
            len(inner.graph.nodes)
            if isinstance(inner, torch.fx.GraphModule)
            else re.sub(" at 0x\\w+", "", str(node.target))
        )
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        yield target, str(torch.fx.map_arg((node.args, node.kwargs), places.get)), paths


def traced(model, copying, *args, **kwargs):
    """The graphs, the guards on the model, the result and the number of copies."""
    torch.compiler.reset()
    graphs, guards = [], Counter()

    def backend(module, _):
        graphs.append(list(outline(module)))
        return module.forward

    def note(entries):
        guards.update({(entry.name, entry.guard_type) for entry in entries if "_modules" in entry.name})
        return [True] * len(entries)

    run = torch.compile(model, backend=backend, options={"guard_filter_fn": note})
    with repeat_blocks.repeating_blocks(model.modules() if copying else []), counting_copies() as copies:
        return graphs, guards, run(*args, **kwargs), len(copies)


def assert_traced_alike(build, copies, *args, **kwargs):
    graphs, guards, result, _ = traced(build(), False, *args, **kwargs)
    found = traced(build(), True, *args, **kwargs)
    assert found[0] == graphs
    assert guards and not guards - found[1]
    torch.testing.assert_close(found[2], result, rtol=0, atol=0)
    assert found[3] == copies


def tie(layers):
    layers[4].up.weight = layers[3].up.weight


def twice(layers):
    layers[4] = layers[3]


def in_turns(layers):
    for layer in layers[::2]:
        layer.gain = 2.0


CHANGES = {
    "an attribute": lambda layers: setattr(layers[4], "gain", 2.0),
    "an int for a float": lambda layers: setattr(layers[4], "gain", 1),
    "one that hides the class's": lambda layers: setattr(layers[4], "scale", 3.0),
    "one that was missing": lambda layers: setattr(layers[4], "extra", None),
    "deep in a container": lambda layers: layers[4].settings["shift"].insert(0, 1.0),
    "in a child": lambda layers: setattr(layers[4].norm, "eps", 0.5),
    "a hook": lambda layers: layers[4].up.register_forward_hook(lambda module, args, output: 2 * output),
    "another forward": lambda layers: setattr(layers[4].up, "forward", lambda x: x.repeat(1, 3)[:, : 2 * WIDTH + 1]),
    "a frozen weight": lambda layers: layers[4].up.weight.requires_grad_(False),
    "no bias": lambda layers: setattr(layers[4].up, "bias", None),
}


@pytest.mark.parametrize("block", [Scaled, Checkpointed])
@pytest.mark.parametrize("dynamic", [False, True])
def test_all_but_two_blocks_are_copied(block, dynamic):
    x = batch(0, 0)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    assert_traced_alike(functools.partial(stack, block), DEPTH - 2, x)


@pytest.mark.parametrize("change", CHANGES)
def test_a_block_that_differs_is_traced(change):
    assert_traced_alike(functools.partial(stack, change=CHANGES[change]), DEPTH - 3, batch(0, 0))


def test_two_kinds_take_turns():
    assert_traced_alike(functools.partial(stack, change=in_turns), DEPTH - 4, batch(0, 0))


@pytest.mark.parametrize("change", [tie, twice])
def test_blocks_that_share_weights(change):
    build = functools.partial(stack, change=change)
    assert_traced_alike(build, traced(build(), True, batch(0, 0))[3], batch(0, 0))


@pytest.mark.parametrize("block", [Logging, Counting, InPlace, Remembering])
def test_a_block_with_effects_is_traced(block):
    assert_traced_alike(functools.partial(stack, block), 0, batch(0, 0))


def test_a_block_that_the_traced_code_has_changed_is_traced():
    class Changing(Stack):
        def forward(self, x):
            self.layers[4].gain = 5.0
            return super().forward(x)

    assert_traced_alike(lambda: (torch.manual_seed(0), Changing(DEPTH, Scaled))[1], DEPTH - 3, batch(0, 0))


def test_modes_and_arguments_count():
    class Moody(Stack):
        def forward(self, x):
            for number, layer in enumerate(self.layers):
                with torch.set_grad_enabled(number != 3), torch.autocast("cpu", enabled=number == 5):
                    x = x + layer(x)
            return x

    graphs = [traced((torch.manual_seed(0), Moody(DEPTH))[1], copying, batch(0, 0))[0] for copying in (False, True)]
    assert graphs[0] == graphs[1]


def test_twins_are_compared_only_where_they_were_read():
    one, other = Scaled(), Scaled()
    assert twin_objects(one, other, {"gain", "settings", "_modules", "_parameters"}) >= {id(other.up.weight)}
    assert twin_objects(one, other, {"unread"}) is None


def changed_later(name):
    def step(model, rank, number):
        if number == 1 and not vars(model.layers[0]).setdefault("done", {}).get(name):
            model.layers[0].done[name] = CHANGES[name](model.layers) or True
        return plain_step(model, rank, number)

    with counting_copies() as copies:
        assert_matches(stack, step)
    assert len(copies) >= DEPTH - 2


def test_a_later_change_to_a_copied_block_is_seen():
    names = "an attribute", "one that hides the class's", "one that was missing", "in a child", "a hook"
    run_cases(2, *(functools.partial(changed_later, name) for name in names))


@pytest.mark.extras
@pytest.mark.parametrize(
    ("kind", "copies"),
    [
        ("llama", 4),
        *(
            pytest.param(*one, marks=pytest.mark.slow)
            for one in [("checkpointed", 4), ("lora", 3), ("gemma3", 3), ("cache", 0)]
        ),
    ],
)
def test_hugging_face(kind, copies):
    from tests.passes.dynamo.test_cut_real_models import SLIDING, causal
    from tests.scenarios.test_hugging_face import lora, tokens

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            sliding = SLIDING | {"layer_types": SLIDING["layer_types"][:2] * 3}
            name, settings = ("gemma3_text", sliding) if kind == "gemma3" else ("llama", {})
            model = causal(name, num_hidden_layers=DEPTH, use_cache=kind == "cache", **settings)
            if kind == "checkpointed":
                model.gradient_checkpointing_enable()
            self.model = lora(model) if kind == "lora" else model

        def forward(self, x):
            return self.model(input_ids=x, labels=x).loss

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_traced_alike(Loss, copies, tokens(0, 0, 6))


def test_a_block_may_be_the_first_thing_in_the_graph():
    class Bare(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    assert_traced_alike(lambda: (torch.manual_seed(0), Bare(DEPTH))[1], DEPTH - 3, batch(0, 0))
