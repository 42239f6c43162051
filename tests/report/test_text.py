from dataclasses import replace

import pytest

from tests.passes.models import chain, pinned, report_of
from yafsdp_compile.report.summary import label
from yafsdp_compile.report.tracing import GraphBreak


def stack(depth, name):
    block = chain("abc")
    weights = [[replace(w, name=f"{name(layer)}.{w.name}") for w in block.weights] for layer in range(depth)]
    return report_of([replace(block, weights=tuple(each)) for each in weights], pinned())


@pytest.mark.parametrize("name", [lambda n: f"layers.{n}", lambda n: "long" * 40 + f"_{n}"], ids=["list", "unalike"])
def test_it_fits_a_screen_at_any_depth(name):
    texts = []
    for depth in (20, 100):
        report = stack(depth, name)
        report.breaks = [GraphBreak("reason " * 40, f"model.py:{n}", (n,)) for n in range(1, depth)]
        texts.append(str(report).splitlines())
    # These reasons are long, and each goes on for three more lines.
    assert len(texts[0]) == len(texts[1]) <= 32 + 3 * 3
    assert max(map(len, texts[1])) <= 100 and " ".join(texts[1]).count("reason") == 3 * 40
    rows = texts[1][3 : texts[1].index("", 2)]
    assert sum(int(row[53:59]) for row in rows) == 300


def test_equal_buckets_share_a_row():
    rows = [line.split() for line in str(stack(7, "layers.{}".format)).splitlines()]
    (row,) = (row for row in rows if row[:1] == ["layers.*.b"])
    gathers, kept, reduces = map(int, row[5:])
    assert (row[1:5], gathers + kept, reduces) == (["7", "1", "256", "B"], 14, 7)


def test_a_note_is_never_cut_short():
    report = stack(1, str)
    report.notes = ["Try" + " --flag" * 30 + "\x1b"]
    assert str(report).endswith("\n\nTry" + " --flag" * 30 + r"\x1b")


def test_names_cannot_steer_the_terminal(hostile_report):
    text = str(hostile_report)
    assert "\x1b" not in text
    assert r"layers.\x1b[2J層" in text
    assert "Simulation" in text


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["head.weight"], "head"),
        (["head.bias"], "head.bias"),
        (["head.weight", "head.bias"], "head"),
        (["layers.0.mlp.up.weight", "layers.0.mlp.down.bias"], "layers.0.mlp.up .. down"),
        (["layers.1.mlp.weight", "layers.10.mlp.weight"], "layers.1.mlp .. layers.10.mlp"),
        (["block.weight", "block.inner.weight"], "block"),
        (["weight", "bias"], "weight .. bias"),
    ],
)
def test_buckets_are_named_by_their_modules(names, expected):
    assert label(names) == expected
