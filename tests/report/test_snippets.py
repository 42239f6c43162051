"""The snippets of the two pages about reports and passes run."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (DOCS / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def test_writing_a_pass_prints_what_it_says(capsys):
    exec("".join(blocks("writing-a-pass.md", "python")), {})
    assert capsys.readouterr().out == "1 reads of 1 weights\n" + blocks("writing-a-pass.md", "text")[0]


@pytest.mark.long
def test_inspecting_explains_a_llama(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("inspecting.md", "python")), {"__name__": "snippet"})
    assert "+  write_matmul(head.weight@" in capsys.readouterr().out
    assert "a100-80gb" in (tmp_path / "report.html").read_text("utf-8")
