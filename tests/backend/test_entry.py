"""The backend as a user's process meets it."""

import copy
import gc
import textwrap
import weakref

import pytest
import torch
from torch import nn

from tests.harness import Stack, batch, compiled, plain_step, run_cases
from tests.scripts import torchrun


def test_a_plain_process_runs_as_one_rank_and_says_so(caplog):
    model = Stack(1)
    reference = copy.deepcopy(model)
    torch.testing.assert_close(plain_step(compiled(model), 0, 0), plain_step(reference, 0, 0))
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert "one rank with no communication" in caplog.text


def test_under_torchrun_it_makes_the_process_group(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
        import torch
        model = torch.compile(torch.nn.Linear(3, 4), backend="yafsdp", options={"inductor": False})
        model(torch.ones(3)).sum().backward()
        print(f"rows={len(model.weight.grad.to_local())} sum={model.weight.grad.full_tensor().sum():.0f};")
        """)
    )
    assert torchrun(script, timeout=200).count("rows=2 sum=12;") == 2


def bad_settings_leave_the_model_unchanged():
    model = Stack(1)
    with pytest.raises(Exception, match="Leave the mode out"):
        torch.compile(model, backend="yafsdp", mode="reduce-overhead")(batch(0, 0))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def a_budget_too_small_gives_the_minimum():
    model = nn.Sequential(nn.Linear(64, 64, bias=False))
    options = {"inductor": False, "memory_budget": 100}
    with pytest.raises(Exception, match=r"at least 32768 bytes.*0\.weight"):
        torch.compile(model, backend="yafsdp", options=options)(torch.ones(2, 64, requires_grad=True))
    options["memory_budget"] = 32768
    torch.compile(model, backend="yafsdp", options=options)(torch.ones(2, 64, requires_grad=True)).sum().backward()
    assert (model[0].weight.grad.full_tensor() == 2).all()


def test_bad_settings():
    run_cases(2, bad_settings_leave_the_model_unchanged, a_budget_too_small_gives_the_minimum)


def train_and_let_go():
    for layers in (1, 3):
        model, x = compiled(Stack(layers)), batch(0, 0)
        model(x).sum().backward()
        first, x = weakref.ref(x), None
        gc.collect()
        assert first() is None


def test_compiled_code_does_not_keep_the_first_batch():
    run_cases(2, train_and_let_go)
