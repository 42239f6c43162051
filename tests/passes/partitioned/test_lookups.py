import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from tests.passes.models import pinned
from yafsdp_compile.passes import run_passes
from yafsdp_compile.testing import assert_equivalent, graph_text, trace

ROWS, WIDTH = 30_000, 32


class Table(nn.Module):
    def __init__(self, finish=lambda m, x, ids: x @ m.w, rows=ROWS, width=WIDTH):
        super().__init__()
        self.table, self.finish = nn.Embedding(rows, width, padding_idx=1), finish
        self.w = nn.Parameter(torch.randn(width, 2))

    def forward(self, ids):
        return self.finish(self, self.table(ids), ids)


def rewritten(model, inductor=False, **settings):
    before = trace(model, torch.arange(6).view(2, 3), options={"inductor": inductor}, **settings)
    after = before.copy()
    run_passes(after, pinned())
    assert_equivalent(before, after, rtol=1e-4, atol=1e-4)
    return after


@pytest.mark.parametrize("inductor", [False, True])
def test_rows_travel_in_place_of_the_table(inductor):
    after = rewritten(Table(), inductor)
    assert after.weights[0].looked_up and after.plan.arena_bytes < ROWS
    if inductor:
        return
    assert_expected_inline(
        graph_text(after),
        """\
forward:
  look_up(table.weight, _)
  gather_start(0, table.weight@0)
  gather_start(1, w@0)
  gather_wait(0)
  gather_wait(1)
  mm(_, w)
backward:
  gather_start(1, w@0)
  gather_wait(1)
  write_matmul(w@256)
  mm(_, w)
  reduce_start(1, w@256)
  write_rows(table.weight@0)
  reduce_start(0, table.weight@0)
  reduce_defer(1)
  reduce_defer(0)""",
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: Table(rows=100),
        lambda: Table(width=33),
        lambda: Table(lambda m, x, ids: x @ m.table.weight.t()),
        lambda: Table(lambda m, x, ids: x * m.table(ids + 1)),
    ],
    ids=["small", "uneven columns", "also a head", "looked up twice"],
)
def test_other_tables_are_gathered(make):
    assert not rewritten(make()).weights[0].looked_up
