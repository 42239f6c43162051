import math

import pytest
import torch
from torch import nn

from benchmarks import architectures
from benchmarks.model_zoo import ARCHITECTURES, Architecture, Recipe
from tests.tiers import tiered
from yafsdp_compile import shard
from yafsdp_compile.testing import run_ranks

VARIED = ["gemma2", "t5", "clip", "resnet", "mamba", "mixtral-loop"]


@pytest.mark.extras
@pytest.mark.parametrize("name", tiered(ARCHITECTURES, quick=["gru"], slow=VARIED))
def test_matches_or_stops_and_has_a_recipe(name):
    pytest.importorskip("transformers")
    verdict = architectures.judge(name)
    assert verdict.passed, verdict.details
    assert verdict.outcome.startswith("stops") == (ARCHITECTURES[name].recipe is not None)


def train_with_a_bias_that_nobody_averages():
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    recipe = Recipe("", lambda model: shard(model, ignore=["0.bias"]))
    return architectures.train(Architecture("", build, lambda model: model(torch.randn(3)).sum(), recipe), False, True)


def test_the_sweep_notices_a_wrong_gradient():
    for trial in run_ranks(train_with_a_bias_that_nobody_averages, 2):
        assert trial.deviation > 10 * architectures.TOLERANCE


def test_deviations_are_relative_and_miss_nothing():
    one = torch.tensor([1.0, -4.0])
    expected = {"off": one, "nan": one, "missing": one, "extra": None, "unused": None, "zero": 0 * one}
    actual = {"off": one + 1, "nan": one * math.nan, "missing": None, "extra": one, "unused": None, "zero": 0 * one}
    wanted = {"off": 0.25, "nan": math.inf, "missing": math.inf, "extra": math.inf, "unused": 0, "zero": 0}
    assert architectures.deviations(actual, expected) == wanted


def test_an_unknown_name_is_refused_before_anything_starts(capsys):
    with pytest.raises(SystemExit):
        architectures.main(["llama", "mixtrall"])
    assert "Did you mean 'mixtral'" in capsys.readouterr().err
