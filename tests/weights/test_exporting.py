import itertools
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.weights.kills import states_during
from tests.weights.models import Odd, assert_same, compiled, on_cpu, on_meta, plain, refusal
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.testing import run_ranks
from yafsdp_compile.weights import export, exporting

safetensors = pytest.importorskip("safetensors.torch")

ONE_FILE, SEVERAL_FILES = 10**6, 120


def _read(folder):
    """As `from_pretrained` does: the single file if there is one, and else the index."""
    files = ["model.safetensors"]
    if not (folder / files[0]).exists():
        files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    return {name: t for file in set(files) for name, t in safetensors.load_file(folder / file).items()}


def _export(model, folder, file_bytes):
    with mock.patch.object(exporting, "FILE_BYTES", file_bytes):
        export(model, folder)


def _export_wrapped(folder, file_bytes):
    model = on_cpu(Odd)
    model.narrow = block = compiled(checkpoint_wrapper(model.narrow))
    _export(compiled(model), folder, file_bytes)
    assert model.narrow is block


@pytest.mark.parametrize("file_bytes", [ONE_FILE, SEVERAL_FILES])
def test_a_plain_model_opens_the_export(tmp_path, file_bytes):
    folder = tmp_path / "new" / "folder"
    run_ranks(_export_wrapped, 3, folder, file_bytes)
    model = Odd()
    model.load_state_dict(_read(folder))
    assert_same(model.state_dict(), plain(Odd).state_dict())
    assert (len(os.listdir(folder)) == 1) == (file_bytes == ONE_FILE)


@pytest.mark.parametrize(("old", "new"), list(itertools.product([ONE_FILE, SEVERAL_FILES], repeat=2)))
def test_an_export_killed_at_any_moment_leaves_one_whole_model(tmp_path, old, new):
    folder = tmp_path / "out"
    _export(plain(Odd, seed=0), folder, old)
    mine = ["tokenizer.json", "config.json", "model-notes.safetensors", "model-00001-of-00009.safetensors"]
    for name in mine:
        (folder / name).write_text("mine")
    moments = states_during(lambda: _export(plain(Odd, seed=1), folder, new), folder)

    states = [dict(plain(Odd, seed=seed).state_dict()) for seed in (0, 1)]
    seen = []
    for moment in [*moments, folder]:
        state = _read(moment)
        seen.append(int(torch.equal(state["gate.weight"], states[1]["gate.weight"])))
        assert_same(state, states[seen[-1]])
        assert all((moment / name).read_text() == "mine" for name in mine)
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1)

    _export(plain(Odd, seed=1), tmp_path / "fresh", new)
    for moment in moments:
        _export(plain(Odd, seed=1), moment, new)
    for cleaned in (folder, *moments):
        assert len(os.listdir(cleaned)) == len(os.listdir(tmp_path / "fresh")) + len(mine)
        assert_same(_read(cleaned), states[1])
        assert all((cleaned / name).read_text() == "mine" for name in mine)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_files_follow_the_umask(tmp_path, umask, mode):
    previous = os.umask(umask)
    try:
        _export(plain(Odd), tmp_path, SEVERAL_FILES)
    finally:
        os.umask(previous)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {mode}


def _fail_each_way(folder):
    model = on_cpu(Odd, seed=1)
    messages = []
    targets = ["safetensors.torch.save_file", "os.replace", "yafsdp_compile.weights.weight_files.Writer.add"]
    for target in targets:
        failure = mock.patch(target, side_effect=OSError("No space left on device"))
        with failure, pytest.raises(ShardingError, match=r"On rank 0: OSError: No space left"):
            _export(model, folder, SEVERAL_FILES)
    messages.append(refusal(export, model, folder / "model.safetensors"))
    messages.append(refusal(export, on_meta(Odd), folder))
    messages.append(refusal(export, [model.narrow, model.gate][dist.get_rank()], folder))
    return messages


def test_a_failure_raises_on_all_ranks_and_keeps_the_previous_export(tmp_path):
    export(plain(Odd), tmp_path)
    for is_a_file, on_the_meta_device, different in run_ranks(_fail_each_way, 2, tmp_path):
        assert "is a file" in is_a_file
        assert "Call initialize() or load() first" in on_the_meta_device
        assert "bias [1]" in different and "on the same model" in different
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(_read(tmp_path), dict(plain(Odd).state_dict()))
