"""Each rank finds its own file at the path, as on node-local disks."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from torch import nn

from tests.weights.models import assert_same, on_cpu, on_meta, plain, refusal, whole
from yafsdp_compile.testing import run_ranks
from yafsdp_compile.weights import digests, export, load, weight_files
from yafsdp_compile.weights.loading import restore

safetensors = pytest.importorskip("safetensors.torch")


def _net():
    return nn.Sequential(nn.Linear(300, 301), nn.Linear(301, 3))


def _save(folder, state, **metadata):
    folder.mkdir(parents=True)
    safetensors.save_file(state, folder / "model.safetensors", metadata)


def _load_own(root, cases):
    real, meta = on_cpu(_net), on_meta(_net)
    os.chdir(root / str(dist.get_rank()))
    for case, names in cases.items():
        for call, model, path in ((load, meta, case), (load, real, Path.cwd() / case), (restore, real, Path(case))):
            message = refusal(call, model, path)
            assert message.startswith("Nothing was loaded. Ranks 0 and 2 found different"), message
            assert f"differ in {names}." in message and "Copy" in message, message
    assert all(parameter.is_meta for parameter in meta.parameters())
    load(meta, "same")
    return whole(real), whole(meta)


def test_other_values_at_one_path_are_refused_and_equal_ones_load(tmp_path):
    state = dict(plain(_net, seed=1).state_dict())
    one_value = state["0.weight"].clone()
    one_value[20, 7] += 1
    others = {
        "head": {**state, "1.weight": state["1.weight"] + 1},
        "slightly": {name: t.nextafter(t + 1) for name, t in state.items()},
        "one_value": {**state, "0.weight": one_value},
        "rounded": {**state, "1.bias": state["1.bias"].bfloat16()},
    }
    for case, other in others.items():
        for rank, own in enumerate((state, state, other)):
            _save(tmp_path / str(rank) / case, own)
    for rank in range(3):
        _save(tmp_path / str(rank) / "same", state, saved_by="x" * 9 * rank)
    cases = dict(zip(others, ("1.weight", ", ".join(sorted(state)), "0.weight", "1.bias")))
    for untouched, loaded in run_ranks(_load_own, 3, tmp_path, cases):
        assert_same(untouched, whole(plain(_net)))
        assert_same(loaded, state)


def _load_shared(folder):
    with mock.patch.object(digests, "_hash", side_effect=AssertionError):
        load(model := on_meta(_net), folder)
    return whole(model)


def test_files_that_the_ranks_share_are_not_compared(tmp_path):
    _save(tmp_path / "shared", state := dict(plain(_net, seed=1).state_dict()))
    assert_same(run_ranks(_load_shared, 2, tmp_path / "shared")[1], state)


def _two_adapters():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(_net(), config)
    model.add_adapter("second", config)
    return model


def _restore_own(root):
    model = on_cpu(_two_adapters)
    own = root / str(dist.get_rank())
    return refusal(load, model, own / "second"), refusal(restore, model, own), whole(model)


@pytest.mark.extras
def test_no_adapter_is_restored_if_the_last_one_differs(tmp_path):
    pytest.importorskip("peft")
    for rank in range(2):
        export(plain(_two_adapters, seed=1 + rank), tmp_path / str(rank))
    shutil.copy(tmp_path / "0" / weight_files.ADAPTER_WEIGHTS, tmp_path / "1")
    for *messages, untouched in run_ranks(_restore_own, 2, tmp_path):
        assert all("differ in base_model.model.0.lora_A.weight" in message for message in messages)
        assert_same(untouched, whole(plain(_two_adapters)))
