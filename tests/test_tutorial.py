"""The tutorial's own code trains, resumes and exports, here with a tiny model."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.integrations.common import save_llama, transformers
from tests.scripts import forked_torchrun
from tests.test_docs import FENCE, page

pytestmark = pytest.mark.extras


def replace_once(text, old, new):
    assert text.count(old) == 1, old
    return text.replace(old, new)


def steps(output):
    return [int(step) for step in re.findall(r"step (\d+): loss \d", output)]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_tutorial_trains_resumes_and_exports(tmp_path, monkeypatch):
    text = page("tutorial.md")
    *training, using = (code for language, code in FENCE.findall(text) if language == "python")
    script = replace_once("\n".join(training), '"HuggingFaceTB/SmolLM2-135M-Instruct"', '"base"')
    script = replace_once(script, 'backend="yafsdp"', 'backend="yafsdp", options={"inductor": False}')
    monkeypatch.chdir(tmp_path)
    save_llama(tmp_path / "base")
    (tmp_path / "train.py").write_text(script, "utf-8")

    commands = re.findall(r"^torchrun --standalone --nproc-per-node 2 (.*)$", text, re.MULTILINE)
    first, second = (forked_torchrun(*command.split()) for command in commands)
    assert steps(first) == list(range(1, 11))
    assert "resumed after step 10" in second
    assert steps(second) == list(range(11, 21))

    names = {}
    exec(using, names)
    exported = names["model"].state_dict()
    saved = {name: torch.empty_like(value) for name, value in exported.items()}
    adam = {"step": torch.zeros(())}
    dcp.load({"model": saved, "optimizer": {"state": {"model.norm.weight": adam}}}, checkpoint_id="checkpoint")
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)
    # An optimizer that had not resumed would have counted 10.
    assert adam["step"] == 20

    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    x = names["tokenizer"]("The for statement is used to iterate over a sequence.", return_tensors="pt").input_ids
    assert names["model"](x, labels=x).loss < base(x, labels=x).loss
