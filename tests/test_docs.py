"""The snippets and names in the docs are real. `make docs` checks the links."""

import contextlib
import inspect
import io
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import yafsdp_compile
from benchmarks.model_zoo import ARCHITECTURES
from yafsdp_compile import integrations, passes, testing
from yafsdp_compile.backend.options import OPTION_NAMES
from yafsdp_compile.testing import run_ranks

ROOT = Path(__file__).parents[1]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def compile_quickly(model, *, options=(), compile=torch.compile, **kwargs):
    torch.compiler.reset()
    return compile(model, options={**dict(options), "inductor": False}, **kwargs)


def run_the_first_page():
    text, names = page("index.md"), {}
    with mock.patch("torch.compile", compile_quickly), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(FENCE.search(text)[2], names)
    assert f"`{printed.getvalue().strip().partition(', ')[2]}`" in text
    # Guessing among the 100 tokens gives 4.6.
    assert names["loss"] < 2


def run_the_migration_page():
    text, names, curves = page("migrating.md"), {}, {}
    with mock.patch("torch.compile", compile_quickly):
        for snippet in (match for match in FENCE.finditer(text) if match[1] == "python"):
            # Padded, so that a traceback gives the page's line.
            line = text.count("\n", 0, snippet.start(2))
            exec(compile("\n" * line + snippet[2], os.path.join("docs", "migrating.md"), "exec"), names)
            if "losses" in names:
                curves[f"line {line}"] = torch.tensor(names.pop("losses"))

    assert len(curves) == text.count("losses = train(")
    fsdp2 = next(iter(curves.values()))
    assert fsdp2[-1] < 0.95 * fsdp2[0]
    # Most of the snippets compute in bfloat16.
    torch.testing.assert_close(curves, dict.fromkeys(curves, fsdp2), rtol=0.01, atol=0)
    assert names["norm"].full_tensor() > 0
    assert not any(isinstance(value, DTensor) for value in names["weights"].values())
    assert [value.shape for value in names["weights"].values()] == [p.shape for p in names["build"]().parameters()]


def test_the_first_page_trains_and_prints_what_it_says():
    run_ranks(run_the_first_page, 2, timeout=240)


def test_the_migration_snippets_train_alike():
    run_ranks(run_the_migration_page, 2, timeout=240)


@pytest.mark.parametrize(
    ("system", "parts"),
    [
        ("FSDP2", (fsdp, fsdp.fully_shard, fsdp.FSDPModule, fsdp.MixedPrecisionPolicy)),
        ("FSDP1", (fsdp.FullyShardedDataParallel, fsdp.MixedPrecision, fsdp.ShardingStrategy)),
    ],
)
def test_the_migration_tables_name_what_torch_has(system, parts):
    known = {"False", *(name for part in parts for name in dir(part))}
    known.update(name for part in parts if callable(part) for name in inspect.signature(part).parameters)
    table = page("migrating.md").split(f"| {system} | Here |")[1].split("\n\n")[0]
    named = {name for cell in re.findall(r"^\|(.*?)\|", table, re.MULTILINE) for name in re.findall("`(.*?)`", cell)}
    assert len(named) > 10
    assert not named - known


def test_the_models_page_lists_the_sweep():
    rows = dict(re.findall(r"^\| `([\w-]+)` \|(.*)$", page("models.md"), re.MULTILINE))
    assert list(rows) == list(ARCHITECTURES)
    for name, architecture in ARCHITECTURES.items():
        assert ("Stops" in rows[name]) == (architecture.recipe is not None)
        assert architecture.recipe is None or architecture.recipe.text in page("models.md")


def test_the_api_page_lists_every_name_and_option():
    listed = set(re.findall(r"`(\w+)[`(]", page("api.md")))
    exported = {name for module in (yafsdp_compile, integrations, passes, testing) for name in module.__all__}
    assert not {*exported, *OPTION_NAMES} - listed


def test_the_reference_has_just_the_names_of_the_api_page():
    def rows(heading):
        table = page("api.md").split(f"## {heading}\n\n")[1].split("\n\n")[0]
        return [[re.findall(r"`([\w.]+)[`(]", cell) for cell in row.split("|")[1:3]] for row in table.splitlines()[2:]]

    listed = [name for names, _ in rows("`yafsdp_compile`") for name in names]
    # The row "Its passes" names no module.
    listed += [f"{(module or ['passes'])[0]}.{name}" for module, names in rows("Submodules") for name in names]
    assert sorted(re.findall(r"^::: yafsdp_compile\.(.*)$", page("reference.md"), re.MULTILINE)) == sorted(listed)
