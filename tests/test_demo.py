"""The demo and the fine-tuning example run under torchrun, and learn."""

import re
from pathlib import Path

import pytest
import torch

from tests.scripts import DISTILGPT2, forked_torchrun, require_distilgpt2

EXAMPLES = Path(__file__).parents[1] / "examples"


def first_and_last_loss(output):
    return map(float, re.search(r"Loss per \w+: ([\d.]+) -> ([\d.]+)", output).groups())


@pytest.mark.long
def test_the_demo_shards_and_learns():
    output = forked_torchrun(EXAMPLES / "demo.py", "--steps", 20, "--no-inductor")
    first, last = first_and_last_loss(output)
    assert last < 0.7 * first
    held, total = (int(count.replace(",", "")) for count in re.search(r"holds (\S+) of (\S+)", output).groups())
    assert 2 * held == total
    assert "20/20" in output


@pytest.mark.slow
@pytest.mark.extras
def test_fine_tuning_exports_a_model_that_has_learnt_the_text(tmp_path):
    require_distilgpt2()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sentence = "Quiet otters shard seven purple gradients before breakfast. "
    (tmp_path / "text").write_text(sentence * 30)
    options = ("--text", tmp_path / "text", "--output", tmp_path / "trained", "--steps", 4, "--no-inductor")
    first, last = first_and_last_loss(forked_torchrun(EXAMPLES / "finetune_distilgpt2.py", *options))
    assert last < first

    x = AutoTokenizer.from_pretrained(tmp_path / "trained")(sentence, return_tensors="pt").input_ids
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(name)(x, labels=x).loss for name in (DISTILGPT2, tmp_path / "trained")
        )
    assert after < 0.9 * before
