"""Configs that no model could have, or that would fill the memory, get one line and status 2."""

import json
import resource

import pytest

from tests.cli.test_models import CONFIG
from yafsdp_compile.cli import main
from yafsdp_compile.cli import transformers_models as limits

pytestmark = pytest.mark.extras
pytest.importorskip("transformers")

MIXTRAL = {**CONFIG, "model_type": "mixtral", "num_local_experts": 2}
GEMMA = {"model_type": "gemma3", "text_config": {**CONFIG, "model_type": "gemma3_text"}}
CASES = {
    "multiple of 'num_key_value_heads'": {**MIXTRAL, "num_key_value_heads": 3},
    "'num_experts_per_tok' (5) must be": {**MIXTRAL, "num_experts_per_tok": 5},
    "'num_labels' must be": {**MIXTRAL, "num_labels": 10**9},
    "'num_hidden_layers' must be": {**GEMMA, "vision_config": {"num_hidden_layers": 10**9}},
    "parameters, and the limit": {**CONFIG, "model_type": "qwen3_moe", "moe_intermediate_size": 10**12},
    # By default it has 8 experts.
    "cannot run the model": {**CONFIG, "model_type": "mixtral", "num_experts_per_tok": 9},
    "cannot build": {**CONFIG, "model_type": "qwen3_moe", "moe_intermediate_size": -1, "pad_token_id": 10**6},
    "than 1.0 GiB, the limit": {**CONFIG, "model_type": "gpt_neo", "attention_types": [[["global"] * 10**4, 10**9]]},
}


@pytest.mark.parametrize("words", CASES)
def test_one_line_and_status_2(tmp_path, capfd, words):
    (tmp_path / "config.json").write_text(json.dumps(CASES[words]))
    before = resource.getrlimit(resource.RLIMIT_DATA)
    assert main(["plan", str(tmp_path)]) == 2
    printed = capfd.readouterr()
    (line,) = printed.err.splitlines()
    assert words in line and len(line) < 600 and not printed.out
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_code_that_swallows_errors_is_stopped_too(monkeypatch):
    monkeypatch.setattr(limits, "MOST_SECONDS", 0.01)
    with pytest.raises(ValueError, match=r"waiting takes more than .* the limit"), limits.capped("waiting"):
        while True:
            try:
                sum(range(1000))
            except Exception:
                continue
