import functools
import itertools
import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.test_plan import CONFIG, machine, plan  # noqa: F401
from yafsdp_compile.cli import main, search
from yafsdp_compile.cli.jobs import Job, explain_job
from yafsdp_compile.cli.layout_output import Ranking
from yafsdp_compile.cli.models import find_model
from yafsdp_compile.cli.search import Search, Trial, layouts
from yafsdp_compile.schedule.hardware import PROFILES, Link

# ruff: noqa: F811
SLOW_LINK = {"ranks_per_host": 2, "between_hosts": Link(5e-6, 2e9, 0.15)}
A100 = PROFILES["a100-80gb"]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return find_model(str(tmp_path))


@given(st.integers(2, 48), st.sampled_from([6, 64]), st.integers(1, 24), st.sampled_from([0, 6, 8]))
@settings(max_examples=30, deadline=None, derandomize=True)
def test_every_layout_has_the_global_batch(ranks, length, sequences, experts):
    job = Job(ranks, length, global_batch=ranks * length * sequences)
    found = layouts(job, {"global_batch"}, 4, experts, 4)
    assert job in found and len(set(found)) == len(found)
    for one in found:
        groups = ranks // (one.context_ranks or 1)
        assert groups * one.batch_size * one.microbatches * length == job.global_batch
        assert (experts or 1) % (one.expert_ranks or 1) == ranks // one.replicas % (one.secondary_ranks or 1) == 0


def test_flags_that_are_given_stay():
    found = layouts(Job(16, 64, batch_size=3, replicas=2), {"batch_size", "replicas"}, 4, 0, 4)
    assert {(one.batch_size, one.replicas, one.secondary_ranks) for one in found} == {(3, 2, None), (3, 2, 4)}


@pytest.mark.parametrize("flags", [[], ["--search"]])
def test_a_global_batch_that_ranks_cannot_share_is_refused(flags, capsys):
    assert main(["plan", "llama2-7b", "--global-batch", "1000", *flags]) == 2
    assert "Try 16384" in capsys.readouterr().err


def test_many_microbatches_take_as_long_as_when_each_is_played(model):
    report = explain_job(model, Job(4, 64), replace(A100, **SLOW_LINK))
    played, reckoned = report._played(7), report.accumulated(7)
    for name in ("step_seconds", "bytes_sent", "peak_bytes"):
        assert getattr(reckoned, name) == pytest.approx(getattr(played, name), rel=1e-3)


@pytest.mark.extras
def test_the_best_layout_is_reproduced_saved_and_plotted(plan, tmp_path):
    from yafsdp_compile.integrations.settings_file import read_settings

    page, saved, profile = tmp_path / "page.html", tmp_path / "saved.yaml", machine(tmp_path, **SLOW_LINK)
    flags = "--ranks", 4, "--seq-len", 64, "--global-batch", 512, "--replicas", 2, "--hardware", profile
    found = plan("--search", *flags, "--json", "--html", page, "--save", saved)["layouts"]
    speeds = [one["tokens_per_second"] for one in found]
    assert len(found) >= 3 and speeds == sorted(speeds, reverse=True)
    again = plan(*found[0]["flags"], "--json")
    assert all(again[key] == found[0][key] for key in ("step_seconds", "tokens_per_second", "peak_bytes"))
    assert again["tokens_per_second"] == 512 / again["step_seconds"]
    values = read_settings(str(saved))
    assert values["mesh"] == [2, 2] and values["hardware"] == str(profile)
    assert (values["param_dtype"], values["reduce_dtype"]) == (torch.bfloat16, torch.float32)
    assert page.read_text().count("<circle") == len(found)


def test_names_stay_text_and_a_search_may_find_nothing(model):
    job = Job(4, 64, peak_memory=1000)
    found = Search(
        replace(model, name="<script>$x"), job, A100, trials=[Trial(job, math.inf, 2000)], notes=["<script>"]
    )
    ranking = Ranking(found, "a100-80gb")
    assert "None fits" in str(ranking) and json.loads(ranking.to_json())["layouts"] == []
    assert "<script>" not in ranking.to_html() and "&lt;script&gt;$x" in ranking.to_html()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_against_trying_every_layout(model, monkeypatch):
    hardware, job = (
        replace(A100, **SLOW_LINK),
        Job(4, 1024, whole_graph=True, peak_memory=48 * 2**20, global_batch=8192),
    )
    explain_once = functools.cache(functools.partial(explain_job, model))
    monkeypatch.setattr(search, "explain_job", lambda _, *rest: explain_once(*rest))
    found, every = Search(model, job, hardware), Search(model, job, hardware)
    found.run()
    # These learn nothing from the trials.
    bounds = Search(model, job, hardware).bounds
    for replicas, secondary, context, batch in itertools.product((1, 2, 4), (None, 2), (None, 2, 4), (1, 2)):
        one = replace(job, replicas=replicas, secondary_ranks=secondary, context_ranks=context, batch_size=batch)
        if one.fault(model.layers) is None and not (secondary and replicas > 1):
            trial = every.simulate(one)
            assert not trial.fits or bounds.seconds(one) <= trial.step_seconds, one
    best = max(one.tokens_per_second for one in every.trials if one.fits)
    assert found.fitting[0].tokens_per_second >= best / (1 + search.TOLERANCE)
    assert len(found.trials) < len(every.trials) / 2
