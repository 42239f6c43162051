"""The methods of `torch.distributed.pipelining` that we wrap are called, and with what we read."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from yafsdp_compile import _torch
from yafsdp_compile.testing import run_ranks


def events_of_two_schedules():
    events = []

    @contextlib.contextmanager
    def step(is_final):
        events.append("opens")
        yield
        events.append("closes")

    def backward(module, wants, is_last):
        assert isinstance(module, nn.Linear)
        events.append((wants, is_last))
        return contextlib.nullcontext()

    _torch.pipelines.install(step, backward, lambda module: events.append("scales"))
    found = []
    for kind, count in ((pipelining.ScheduleGPipe, 1), (pipelining.ScheduleZBVZeroBubble, 2)):
        stages = [
            pipelining.PipelineStage(nn.Linear(3, 3), number, count, torch.device("cpu"), group=dist.group.WORLD)
            for number in range(count)
        ]
        kind(stages if count > 1 else stages[0], 2, loss_fn=nn.MSELoss()).step(
            torch.ones(2, 3), target=torch.ones(2, 3)
        )
        found.append([*events])
        events.clear()
    return found


def test_a_step_and_its_backwards_pass_through_our_scopes():
    ((plain, split),) = run_ranks(events_of_two_schedules, 1)
    assert plain == ["opens", ("full", False), ("full", True), "scales", "closes"]
    assert (split[0], split[-1], split.count("scales")) == ("opens", "closes", 2)
    backwards = [event for event in split if isinstance(event, tuple)]
    assert {wants for wants, _ in backwards} <= {"full", "input", "weight"}
    assert sum(is_last for wants, is_last in backwards if wants != "input") == 2
