"""Random sequences of what a user may do, on two ranks, against one process that sees all the data.

Hypothesis drives the ranks from outside. YAFSDP_EXAMPLES makes the run longer, and YAFSDP_SEED picks another.
"""

import contextlib
import copy
import multiprocessing
import os
import threading
import traceback

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import yafsdp_compile as yafsdp
from tests.harness import (
    Stack,
    assert_same_gradients,
    assert_same_weights,
    batch,
    compile_blocks,
    compiled,
    make_hostile,
    start_collectives_on_time,
)
from yafsdp_compile.testing import run_ranks

RANKS, LAYERS = 2, 3
EXAMPLES, SEED = int(os.environ.get("YAFSDP_EXAMPLES", 6)), int(os.environ.get("YAFSDP_SEED", 0))


class Model(Stack):
    def __init__(self):
        super().__init__(LAYERS)

    def forward(self, x, skipped, breaks):
        x = self.first(x)
        if breaks:
            torch._dynamo.graph_break()
        for number, layer in enumerate(self.layers):
            x = x if number == skipped else layer(x)
        return self.head(x), x


class Session:
    """On one rank: the sharded model, and a plain one that gets every rank's data."""

    def __init__(self, way, budget, replicate):
        torch.manual_seed(0)
        self.model, self.rank = Model(), dist.get_rank()
        self.reference, self.call, self.losses, self.count = copy.deepcopy(self.model), self.model, [], 0
        yafsdp.shard(self.model, replicate=["layers.1.norm"] * replicate)
        options = {"memory_budget": "1MiB", "passes": yafsdp.passes.default_passes()} if budget else {}
        if way == "whole":
            self.call = compiled(self.model, options=options)
        compile_blocks(self.model.layers if way == "blocks" else [], **options)
        self.both = self.model, self.reference
        self.optimizers = [torch.optim.SGD(one.parameters(), 0.02, 0.5, weight_decay=0.1) for one in self.both]

    def forward(self, quirk, trains, deferring):
        self.count += 1

        def loss(model, rank):
            odd = quirk if rank == 1 else None
            outputs = model(batch(rank, self.count), 1 if odd == "skip" else None, odd == "break")
            return outputs[odd == "other output" or quirk == "no head"].tanh().square().mean()

        with torch.set_grad_enabled(trains), yafsdp.no_sync(self.model) if deferring else contextlib.nullcontext():
            ours, theirs = loss(self.call, self.rank), [loss(self.reference, rank) for rank in range(RANKS)]
        torch.testing.assert_close(ours, theirs[self.rank], rtol=1e-3, atol=1e-5)
        self.losses += [(ours, sum(theirs) / RANKS)] * trains

    def backward(self):
        for loss in self.losses.pop():
            loss.backward()
        assert_same_gradients(*self.both, rtol=1e-3, atol=1e-5)

    def step(self, set_to_none):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        assert_same_weights(*self.both, rtol=1e-3, atol=1e-5)

    def train(self, steps):
        for _ in range(steps):
            self.forward(None, True, False)
            self.backward()
            self.step(True)

    @torch.no_grad()
    def write(self, how, layer):
        for model in self.both:
            weight = model.layers[layer].up.weight
            if how == "in place":
                weight.mul_(0.9)
            elif how == "data":
                weight.data.mul_(0.9)
            elif how == "assigned":
                weight.data = weight.data * 0.9
            elif how == "foreach":
                torch._foreach_mul_(list(model.parameters()), 0.9)
            elif how == "load":
                model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})
            else:
                with yafsdp.unsharded(model) if model is self.model else contextlib.nullcontext():
                    model.layers[layer].up.weight[-1] = 0.1

    def freeze(self, layer, trains):
        for model in self.both:
            model.layers[layer].requires_grad_(trains)


def obey(pipes):
    make_hostile()
    start_collectives_on_time()
    torch._dynamo.config.recompile_limit = 64
    pipe, session = pipes[dist.get_rank()], None
    while (order := pipe.recv()) is not None:
        name, *arguments = order
        try:
            if name == "begin":
                session = Session(*arguments)
            else:
                getattr(session, name)(*arguments)
            pipe.send(None)
        except Exception:
            pipe.send(traceback.format_exc())


class Failure(BaseException):
    """It gets past Hypothesis, which would replay and shrink the steps on ranks that have fallen out of step."""


class User(RuleBasedStateMachine):
    pipes = orders = ()
    open_graphs = 0

    def order(self, *order):
        self.orders += (order,)
        for pipe in self.pipes:
            pipe.send(order)
        answers = [pipe.recv() if pipe.poll(60) else "A rank hangs." for pipe in self.pipes]
        if any(answers):
            raise Failure("\n".join([*filter(None, answers), "The steps:", *map(repr, self.orders)]))

    @initialize(way=st.sampled_from(["blocks", "whole", "eager"]), budget=st.booleans(), replicate=st.booleans())
    def begin(self, way, budget, replicate):
        self.order("begin", way, budget, replicate)

    @precondition(lambda self: self.open_graphs < 2)
    @rule(
        quirk=st.sampled_from([None, None, "skip", "break", "other output", "no head"]),
        trains=st.sampled_from([True, True, False]),
        deferring=st.sampled_from([False, False, True]),
    )
    def forward(self, quirk, trains, deferring):
        self.order("forward", quirk, trains, deferring)
        self.open_graphs += trains

    @precondition(lambda self: self.open_graphs)
    @rule()
    def backward(self):
        self.order("backward")
        self.open_graphs -= 1

    @precondition(lambda self: not self.open_graphs)
    @rule(set_to_none=st.booleans())
    def step(self, set_to_none):
        self.order("step", set_to_none)

    @precondition(lambda self: not self.open_graphs)
    @rule(steps=st.integers(1, 4))
    def train(self, steps):
        self.order("train", steps)

    @precondition(lambda self: not self.open_graphs)
    @rule(
        how=st.sampled_from(["in place", "data", "assigned", "foreach", "load", "unsharded"]),
        layer=st.integers(0, LAYERS - 1),
    )
    def write(self, how, layer):
        self.order("write", how, layer)

    @rule(layer=st.integers(0, LAYERS - 1), trains=st.booleans())
    def freeze(self, layer, trains):
        self.order("freeze", layer, trains)


@pytest.mark.long
@pytest.mark.timeout(120 + 30 * EXAMPLES)
def test_any_sequence_of_actions_matches_one_process():
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(RANKS)))
    ranks = threading.Thread(target=run_ranks, args=(obey, RANKS, theirs), kwargs={"timeout": 100 + 30 * EXAMPLES})
    ranks.start()
    machine = seed(SEED)(type("User", (User,), {"pipes": ours}))
    limits = {"max_examples": EXAMPLES, "stateful_step_count": 25, "deadline": None, "database": None}
    try:
        run_state_machine_as_test(machine, settings=settings(**limits, suppress_health_check=list(HealthCheck)))
    except Failure as failure:
        pytest.fail(str(failure), pytrace=False)
    finally:
        for pipe in ours:
            pipe.send(None)
        ranks.join()
