import json
from dataclasses import replace

import pytest

from yafsdp_compile.cli import main, published
from yafsdp_compile.cli.models import PRESETS
from yafsdp_compile.cli.published import Row, fit, published_rows, render
from yafsdp_compile.llama import LlamaShape
from yafsdp_compile.schedule.hardware import PROFILES


def test_the_table_has_16_set_ups_of_the_presets():
    rows = published_rows()
    assert len(set(rows)) == 16
    assert {row.model for row in rows} == set(PRESETS)


def test_the_fit_recovers_two_constants_and_changes_nothing_else():
    def ratios(hardware):
        work = [(1e14, 4e10), (2e14, 4e10), (4e14, 4e10)]
        rate, bandwidth = hardware.half_flops, hardware.between_hosts.bandwidth
        return [max(flops / rate, sent / bandwidth) / max(flops / 2e14, sent / 5e10) for flops, sent in work]

    start = PROFILES["a100-80gb"]
    fitted = fit(start, ratios)
    assert (fitted.half_flops, fitted.between_hosts.bandwidth) == pytest.approx((2e14, 5e10), rel=0.01)
    assert replace(fitted, half_flops=start.half_flops, between_hosts=start.between_hosts) == start


def test_only_the_first_model_is_fitted(monkeypatch, capsys):
    rows = [Row(name, 16, 64, 0, 0.01) for name in ("llama2-7b", "llama3-8b")]
    monkeypatch.setattr(published, "published_rows", lambda: rows)
    for row in rows:
        monkeypatch.setitem(PRESETS, row.model, LlamaShape(256, 1, 4, 512, 512))
    assert main(["published", "--json"]) == 0
    comparison = json.loads(capsys.readouterr().out)
    assert [row["used_in_fit"] for row in comparison["rows"]] == [True, False]
    assert comparison["median_error"] < 0.05 < comparison["unfitted_median_error"]
    assert "A simulation" in render(comparison) and "Code Llama" in render(comparison)


@pytest.mark.slow
def test_rows_outside_the_fit_are_predicted(capsys):
    assert main(["published", "--json"]) == 0
    comparison = json.loads(capsys.readouterr().out)
    assert [row["model"] for row in comparison["rows"] if row["used_in_fit"]] == ["llama2-7b"] * 6
    # A guard against regressions. docs/planning.md has the figure.
    assert comparison["median_error"] < 0.2
    # They ran, so they fit.
    assert all(row["fits"] for row in comparison["rows"])
