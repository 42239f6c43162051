import io
import re
from unittest import mock

import pytest
import torch
import torch._dynamo.comptime
import torch.distributed as dist
from torch._dynamo.exc import BackendCompilerFailed

from tests.harness import Stack, batch, compiled
from yafsdp_compile.testing import run_ranks


def first_call(terminal=False, **options):
    torch.compiler.reset()
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    with mock.patch("sys.stderr", stream):
        compiled(Stack(4), options=options)(batch(dist.get_rank(), 0))
    return stream.getvalue()


def all_kinds():
    return first_call(), first_call(terminal=True), first_call(progress=False)


def test_rank_0_alone_shows_progress():
    (log, terminal, silenced), others = run_ranks(all_kinds, 2)
    assert re.search(
        r"^yafsdp: compiling one Block for 4 \(\d+ s\)\n(.*\n)*yafsdp: done \(\d+ s\)\n\Z", log, re.MULTILINE
    )
    assert "\r" not in log and terminal.count("\n") == 1 and "\ryafsdp: [####################] done" in terminal
    assert not silenced and not any(others)


class Traced(Stack):
    count = 0

    def forward(self, x):
        torch._dynamo.comptime.comptime(lambda _: setattr(Traced, "count", Traced.count + 1))
        return super().forward(x)


def traces():
    torch.compiler.reset()
    with pytest.raises(BackendCompilerFailed, match="Did you mean 'memory_budget'"):
        compiled(Traced(), options={"memory_budge": 1})(batch(0, 0))
    refused = Traced.count
    compiled(Traced())(batch(0, 0))
    return refused, Traced.count


def test_wrong_options_fail_before_any_tracing_and_the_one_liner_traces_once():
    assert run_ranks(traces, 2) == [(0, 1)] * 2
