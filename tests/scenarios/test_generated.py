"""Generated models and loops match one process, with collectives delayed and released buffers poisoned.

Hypothesis draws the cases from fixed seeds. A failure prints its case, which can be added to `test_a_few_cases`.
"""

import contextlib
import copy
import functools
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp_compile as yafsdp
from tests.harness import (
    TIGHT,
    assert_same_gradients,
    assert_same_weights,
    least_budget,
    make_hostile,
    run_cases,
    whole,
)
from tests.tiers import tiered
from yafsdp_compile.passes import default_passes, schedule

VOCABULARY = 11
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


@dataclass(frozen=True)
class Layer:
    kind: str = "plain"
    hidden: int = 3
    frozen: str = "nothing"
    used: str = "always"
    checkpointed: str = "no"
    graph_break: str = "no"
    attention: str = "no"
    mixer: str = "no"


@dataclass(frozen=True)
class Microbatch:
    no_sync: bool = False
    takes_branch: bool = False
    # Another call of the model, between this one's forward and its backward.
    other_call: str = "no"


@dataclass(frozen=True)
class Step:
    microbatches: tuple[Microbatch, ...] = (Microbatch(),)
    zero_grad: str = "to None"
    change: str = "no"
    clips: bool = False


@dataclass(frozen=True)
class Case:
    layers: tuple[Layer, ...]
    steps: tuple[Step, ...]
    width: int = 4
    tied_head: bool = False
    ragged: bool = False
    compile: str = "whole"
    budget: str = "tight"
    transport: str = "p2p"
    frozen_embedding: bool = False
    inductor: bool = False
    # All ranks are one context group.
    context: bool = False
    # What limits the gradient of the embeddings, and which tokens the loss takes.
    watcher: str = "no"
    loss: str = "all"


def one_of(*values):
    return st.sampled_from(values)


def tuples(elements, least, most):
    return st.lists(elements, min_size=least, max_size=most).map(tuple)


def causal(tokens):
    places = torch.arange(len(tokens))
    return places[None, :] <= places[:, None]


def in_a_window(tokens):
    places = torch.arange(len(tokens))
    return causal(tokens) & (places[None, :] > places[:, None] - 2)


def in_documents(tokens):
    documents = (tokens < 4).cumsum(0)
    return causal(tokens) & (documents[:, None] == documents[None, :])


MASKS = {
    "unmasked": lambda tokens: None,
    "causal": causal,
    "window": in_a_window,
    "documents": in_documents,
    "padded": lambda tokens: causal(tokens) & (tokens > 2)[None, :],
    "unproved": lambda tokens: tokens[:, None] >= tokens[None, :],
}


def convolved(x, scale):
    kernel = scale * torch.arange(6.0 * x.shape[3]).sin().view(-1, 1, 3)
    rows = x.transpose(2, 3).flatten(1, 2)
    rows = nn.functional.conv1d(rows, kernel, padding=4, dilation=2, groups=len(kernel))[..., : x.shape[2]]
    return rows.unflatten(1, (x.shape[1], -1)).transpose(2, 3)


def linear_attention(x, scale):
    return (x[..., None] * (x.cos()[..., None] * x[..., None, :]).cumsum(2)).mean(3) * scale


def state_space(x, scale):
    """In chunks of two tokens, with a decay for each head."""
    decay, state, results = (scale * torch.arange(1.0, 3)).sigmoid().view(2, 1, 1), 0, []
    for chunk in nn.functional.pad(x, (0, 0, 0, 2 - x.shape[2] % 2)).unflatten(2, (-1, 2)).unbind(2):
        results.append(state + chunk.cumsum(2))
        state = results[-1][:, :, -1:] * decay
    return torch.cat(results, 2)[:, :, : x.shape[2]]


def with_sinks(x, scale):
    scores = (x @ x.mT).masked_fill(~causal(x[0, 0]), -torch.inf)
    sinks = (scale * torch.arange(2.0)).view(1, 2, 1, 1).expand(-1, -1, x.shape[2], -1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ x


def joint_attention(x, scale):
    both = torch.cat([scale * torch.arange(6.0).view(1, 2, 3, 1).expand(-1, -1, -1, x.shape[3]).sin(), x], 2)
    text, patches = nn.functional.scaled_dot_product_attention(both, both, both).split([3, x.shape[2]], 2)
    return patches + text.mean(2, keepdim=True)


# Each takes and gives [1, 2 heads, tokens, width].
MIXERS = {one.__name__: one for one in (convolved, linear_attention, state_space, with_sinks, joint_attention)}

LAYERS = st.builds(
    Layer,
    kind=one_of("plain", "tied", "repeated", "mirrored", "scaled", "concatenated"),
    hidden=one_of(3, 1, 2, 7, 67),
    frozen=one_of("nothing", "nothing", "up", "all"),
    used=one_of("always", "always", "always", "in the branch", "never"),
    checkpointed=one_of("no", "no", "non-reentrant", "reentrant"),
    graph_break=one_of("no", "no", "no", "no", "no", "inside", "after"),
    attention=one_of("no", "no", *MASKS),
    mixer=one_of("no", "no", "no", *MIXERS),
)
MICROBATCHES = st.builds(
    Microbatch,
    no_sync=st.booleans(),
    takes_branch=st.booleans(),
    other_call=one_of("no", "no", "no", "no", "no_grad", "inference_mode", "dropped", "unsharded"),
)
STEPS = st.builds(
    Step,
    microbatches=tuples(MICROBATCHES, 1, 3),
    zero_grad=one_of("to None", "to zero", "no"),
    change=one_of("no", "in place", "through data", "state dict", "unsharded", "freeze", "no update"),
    clips=st.booleans(),
)
CASES = st.builds(
    Case,
    layers=tuples(LAYERS, 2, 4),
    steps=tuples(STEPS, 3, 4),
    width=one_of(4, 3, 5, 17),
    tied_head=st.booleans(),
    frozen_embedding=one_of(False, False, True),
    ragged=one_of(False, False, True),
    compile=one_of("whole", "whole", "blocks", "blocks", "some blocks", "nothing"),
    budget=one_of("tight", "least", "default", "ample"),
    transport=one_of("p2p", "collective"),
    context=one_of(False, True),
    watcher=one_of("no", "no", "function", "hook"),
    loss=one_of("all", "shifted", "distances"),
)


def limit(gradient):
    """It is not linear, yet a factor passes through it."""
    bound = gradient.abs().mean()
    return gradient.clamp(-bound, bound)


class Limit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return limit(gradient)


class Block(nn.Module):
    def __init__(self, layer, width):
        super().__init__()
        self.kind, self.breaks = layer.kind, layer.graph_break == "inside"
        self.mask, self.mixer = MASKS.get(layer.attention), MIXERS.get(layer.mixer)
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, layer.hidden), nn.Linear(layer.hidden, width, bias=False)
        self.scale = nn.Parameter(torch.tensor(0.5))
        for part in {"nothing": [], "up": [self.up], "all": [self]}[layer.frozen]:
            part.requires_grad_(False)

    def forward(self, x, tokens):
        down = self.up.weight if self.kind == "mirrored" else self.down.weight.t()
        if self.kind == "scaled":
            down = down * self.scale
        elif self.kind == "concatenated":
            down = torch.cat([down[:, :1], self.up.weight[:, 1:]], dim=1)
        hidden = self.up(self.norm(x)).tanh()
        if self.mask is not None:
            heads = torch.stack([hidden, hidden.flip(-1).sin()])[None]
            hidden = nn.functional.scaled_dot_product_attention(heads, heads, heads, self.mask(tokens))
            hidden = hidden.view(2, -1).mean(0).view(heads.shape[2:])
        if self.mixer is not None:
            hidden = self.mixer(torch.stack([hidden, hidden.cos()])[None], self.scale).tanh().mean((0, 1))
        if self.breaks:
            torch._dynamo.graph_break()
        return x + hidden @ down


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.layers = [(layer.used, layer.checkpointed, layer.graph_break) for layer in case.layers]
        self.watcher, self.loss = case.watcher, case.loss
        self.embedding, self.head = nn.Embedding(VOCABULARY, case.width), nn.Linear(case.width, VOCABULARY)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.embedding.requires_grad_(not case.frozen_embedding)
        if case.tied_head:
            self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList()
        for layer in case.layers:
            block = self.blocks[0] if layer.kind == "repeated" and self.blocks else Block(layer, case.width)
            if layer.kind == "tied" and self.blocks:
                block.up, block.down.weight = copy.deepcopy(self.blocks[-1].up), self.blocks[-1].down.weight
            self.blocks.append(block)

    def forward(self, tokens, x, takes_branch):
        x = x + self.embedding(tokens)
        if self.watcher == "function":
            x = Limit.apply(x)
        elif self.watcher == "hook" and x.requires_grad:
            x.register_hook(limit)
        for block, (used, checkpointed, graph_break) in zip(self.blocks, self.layers):
            if used == "never" or (used == "in the branch" and not takes_branch):
                continue
            if checkpointed == "no":
                x = block(x, tokens)
            else:
                x = checkpoint(block, x, tokens, use_reentrant=checkpointed == "reentrant")
            if graph_break == "after":
                torch._dynamo.graph_break()
        logits = self.head(x)
        if self.loss == "shifted":
            return nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="sum") / 4
        if self.loss == "distances":
            # The slope is infinite at the token that the slice drops.
            return (logits - logits[:1])[1:].square().sum(-1).sqrt().sum() / 4
        return nn.functional.cross_entropy(logits, tokens.roll(1))


def least_schedule(graphs):
    graphs.memory_budget = least_budget(graphs)
    assert graphs.memory_budget > 1, "a budget of one byte was not refused"
    schedule(graphs)


BUDGETS = {
    "tight": {"passes": TIGHT},
    "least": {"passes": [least_schedule if step is schedule else step for step in default_passes()]},
    "default": {},
    "ample": {"memory_budget": "64MiB"},
}


def prepare(model, case):
    options = {"inductor": case.inductor, "transport": case.transport, **BUDGETS[case.budget]}
    how = {"backend": "yafsdp", "options": options}
    if case.context or case.compile != "whole" or any(layer.graph_break != "no" for layer in case.layers):
        yafsdp.shard(model, context_ranks=dist.get_world_size() if case.context else None)
    for block in {"blocks": model.blocks, "some blocks": model.blocks[::2]}.get(case.compile, []):
        block.compile(**how)
    return torch.compile(model, **how) if case.compile == "whole" else model


def draw_batch(case, rank, number):
    generator = torch.Generator().manual_seed(1000 * rank * (not case.context) + number)
    length = 1 + int(torch.randint(5, (), generator=generator)) if case.ragged else 4
    tokens = torch.randint(VOCABULARY, (length,), generator=generator)
    return tokens, torch.randn(length, case.width, generator=generator).requires_grad_()


def run_microbatch(model, case, microbatch, rank, number, sharded):
    """Returns what this rank can see: losses and its input's gradient."""
    tokens, x = draw_batch(case, rank, number)
    with yafsdp.no_sync(model) if sharded and microbatch.no_sync else contextlib.nullcontext():
        seen = [model(tokens, x, microbatch.takes_branch)]
    if microbatch.other_call != "no":
        with contextlib.ExitStack() as stack:
            if microbatch.other_call == "unsharded" and sharded:
                stack.enter_context(yafsdp.unsharded(model))
            if microbatch.other_call != "dropped":
                stack.enter_context(getattr(torch, microbatch.other_call, torch.no_grad)())
            seen.append(model(*draw_batch(case, rank, number + 500), microbatch.takes_branch).detach())
    # The backend averages over ranks, and one process must do that by hand.
    share = 1 if sharded else 1 / dist.get_world_size()
    (seen[0] * share).backward()
    return [*seen, x.grad / share]


def change_weights(model, how, sharded):
    block = model.blocks[0]
    if how == "in place":
        with torch.no_grad():
            block.up.weight.mul_(0.5)
    elif how == "through data":
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
    elif how == "state dict":
        model.load_state_dict({name: value * 1.1 for name, value in model.state_dict().items()})
    elif how == "unsharded":
        with yafsdp.unsharded(model) if sharded else contextlib.nullcontext(), torch.no_grad():
            model.head.weight.copy_(model.head.weight.flip(0))
    elif how == "freeze":
        block.requires_grad_(not block.up.weight.requires_grad)


def matches_one_process(case):
    make_hostile()
    # At the limit, ranks with different batches would stop compiling at different calls, which is an error.
    torch._dynamo.config.recompile_limit = 256
    torch.manual_seed(0)
    model = Model(case)
    reference = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.05, momentum=0.5) for one in (model, reference)]
    compiled = prepare(model, case)
    rank, ranks, number = dist.get_rank(), dist.get_world_size(), 0
    for step in case.steps:
        for microbatch in (*step.microbatches[:-1], replace(step.microbatches[-1], no_sync=False)):
            number += 1
            expected = [run_microbatch(reference, case, microbatch, r, number, False) for r in range(ranks)]
            actual = run_microbatch(compiled, case, microbatch, rank, number, True)
            torch.testing.assert_close(actual, expected[rank], **TOLERANCE)
        if step.clips:
            norms = [whole(nn.utils.clip_grad_norm_(one.parameters(), 0.5)) for one in (model, reference)]
            torch.testing.assert_close(*norms, **TOLERANCE)
        assert_same_gradients(model, reference, **TOLERANCE)
        for one, optimizer in zip((model, reference), optimizers):
            # An update would tell the backend that the weights changed, and so hide a miss of the other change.
            if step.change not in ("no update", "through data"):
                optimizer.step()
            if step.zero_grad != "no":
                optimizer.zero_grad(set_to_none=step.zero_grad == "to None")
            change_weights(one, step.change, sharded=one is model)
    assert_same_weights(model, reference, **TOLERANCE)


def all_match_one_process(ranks, cases):
    run_cases(ranks, *(functools.partial(matches_one_process, case) for case in cases), timeout=550)


def generate(number, count):
    """Draws cases ahead of time, so that one set of ranks can run them all: starting ranks costs as much as a case."""
    drawn = []

    @seed(number)
    @settings(max_examples=10 * count, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(CASES)
    def collect(case):
        drawn.append(case)

    collect()
    # Hypothesis starts with trivial examples, and often follows one with its near copies.
    return drawn[9::10]


# Their shards have one shape on rank 0, where Dynamo took the graph of one for that of the other.
UNEQUAL_BLOCKS = Case((Layer("mirrored", hidden=7), Layer("mirrored", hidden=8)), (Step(),), compile="blocks")


DIVIDED = Case(
    (
        Layer(attention="documents"),
        Layer(attention="padded", checkpointed="non-reentrant"),
        *(Layer(hidden=7, mixer=name) for name in MIXERS),
    ),
    (Step(), Step()),
    context=True,
    watcher="hook",
    loss="distances",
)


@pytest.mark.long
def test_a_few_cases():
    all_match_one_process(2, [UNEQUAL_BLOCKS, DIVIDED, *generate(0, 3)])


@pytest.mark.parametrize(("number", "ranks"), tiered([(1, 2), (2, 3), (3, 2), (4, 3)], slow=[(2, 3)]))
def test_many_cases(number, ranks):
    all_match_one_process(ranks, generate(number, 10))


@pytest.mark.inductor
@pytest.mark.parametrize("number", tiered(range(8), slow=[2]))
def test_cases_through_inductor(number):
    """One graph in little memory, since Inductor can move a read only within a graph, and only reuse makes it wrong."""
    case = generate(5, 8)[number]
    other_call = ("no_grad", "inference_mode")[number % 2]
    case = replace(
        case,
        layers=(
            replace(case.layers[0], graph_break="no", used="always", attention=[*MASKS][number % len(MASKS)]),
            *(replace(layer, graph_break="no") for layer in case.layers[1:]),
        ),
        steps=(Step(), Step((Microbatch(other_call=other_call),))),
        compile="whole",
        budget=("least", "tight")[number // 4],
        inductor=True,
        context=number % 4 > 1,
    )
    all_match_one_process(2, [case])
