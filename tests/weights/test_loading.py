import json
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.weights.models import Odd, assert_same, on_cpu, on_meta, plain, refusal, whole
from yafsdp_compile.testing import run_ranks
from yafsdp_compile.weights import export, load

safetensors = pytest.importorskip("safetensors.torch")

INDEX = "model.safetensors.index.json"


def _state():
    return {name: tensor.clone() for name, tensor in plain(Odd, seed=1).state_dict().items()}


def _save(folder, state, files=1):
    folder.mkdir()
    if files == 1:
        safetensors.save_file(state, folder / "model.safetensors")
        return folder
    places = {name: f"part{number % files}.safetensors" for number, name in enumerate(state)}
    for file in set(places.values()):
        safetensors.save_file({name: state[name] for name in state if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def _without(state, name):
    return {key: value for key, value in state.items() if key != name}


def _load_each(paths):
    results = []
    for path in paths:
        models = [on_meta(Odd)]
        if path is paths[0]:
            models += [on_cpu(Odd), Odd()]
            models[1].offsets.fill_(torch.nan)  # As `to_empty` may leave it.
        for model in models:
            before = list(model.parameters())
            load(model, path)
            assert all(now is then for now, then in zip(model.parameters(), before))
            assert model.head.weight is model.embedding.weight
            results.append(whole(model))
    return results


def test_every_layout_loads_into_meta_and_real_models(tmp_path):
    state = _state()
    from_windows = _save(tmp_path / "windows", state, files=2) / INDEX
    from_windows.write_text(from_windows.read_text(), encoding="utf-8-sig")
    paths = [
        str(_save(tmp_path / "single", state)),
        tmp_path / "single" / "model.safetensors",
        _save(tmp_path / "split", state, files=3),
        from_windows,
        _save(tmp_path / "no_head", _without(state, "head.weight")),
        _save(tmp_path / "no_embedding", _without(state, "embedding.weight")),
        _save(tmp_path / "double", {n: t.double() if t.ndim else t for n, t in state.items()}),
    ]
    for results in run_ranks(_load_each, 3, paths):
        assert len(results) == len(paths) + 2
        for result in results:
            assert_same(result, whole(plain(Odd, seed=1)))


def _refuse_each(cases):
    real, meta = on_cpu(Odd), on_meta(Odd)
    for paths, expected in cases:
        path = paths[dist.get_rank()] if isinstance(paths, list) else paths
        for model in (real, meta):
            message = refusal(load, model, path)
            assert message.startswith("Nothing was loaded.") and expected in message, message
    assert all(tensor.is_meta for tensor in (*meta.parameters(), *meta.buffers()))
    return whole(real)


def test_a_bad_checkpoint_raises_on_all_ranks_and_changes_nothing(tmp_path):
    state = _state()

    def changed(folder, entries):
        return _save(tmp_path / folder, {**state, **entries})

    def index(folder, text):
        (_save(tmp_path / folder, state, files=2) / INDEX).write_text(text)
        return tmp_path / folder

    cut = _save(tmp_path / "cut", state, files=2) / "part1.safetensors"
    cut.write_bytes(cut.read_bytes()[:-1])
    (_save(tmp_path / "lost", state, files=2) / "part1.safetensors").unlink()
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled" / "pytorch_model.bin").write_bytes(b"not safetensors")
    untied = state["head.weight"].clone()
    untied[-1] += 1
    cases = [
        (_save(tmp_path / "missing", _without(state, "gate.bias")), "Only the model has gate.bias."),
        (changed("extra", {"spare": torch.ones(1)}), "Only the checkpoint has spare."),
        (_save(tmp_path / "other", {"x": torch.ones(1)}), "none of the model's names"),
        (
            changed("shape", {"gate.bias": torch.ones(2)}),
            "gate.bias ([2] in the checkpoint, [1] in the model)",
        ),
        (changed("int8", {"gate.bias": torch.ones(1, dtype=torch.int8)}), "torch.int8 in the checkpoint"),
        (changed("fp8", {"gate.bias": torch.ones(1).to(torch.float8_e4m3fn)}), "not quantised"),
        (changed("untied", {"head.weight": untied}), "differ in the checkpoint"),
        (cut.parent, "part1.safetensors is missing, cut short"),
        (tmp_path / "lost", "part1.safetensors is missing, cut short"),
        (tmp_path / "pickled", "it holds pytorch_model.bin"),
        (tmp_path / "pickled" / "pytorch_model.bin", "not a safetensors file"),
        (index("broken", '{"weight_map": {'), "not valid JSON"),
        (index("list", "[]"), 'no "weight_map"'),
        (index("outside", '{"weight_map": {"scale": "../cut/part0.safetensors"}}'), "inside its folder"),
        (index("stale", '{"weight_map": {"gone": "part0.safetensors"}}'), "does not have it"),
        ([_save(tmp_path / "good", state), tmp_path / "elsewhere"], "On rank 1: "),
    ]
    assert_same(run_ranks(_refuse_each, 2, cases)[0], whole(plain(Odd)))


def _load_loosely(folder):
    model = on_meta(Odd)
    if dist.get_rank() == 0:
        with pytest.warns(UserWarning, match=r"model has gate\.weight\. Only the checkpoint has spare"):
            load(model, folder, strict=False)
    else:
        load(model, folder, strict=False)
    return whole(model)


def test_without_strict_a_new_layer_is_initialised(tmp_path):
    folder = _save(tmp_path / "model", {**_without(_state(), "gate.weight"), "spare": torch.ones(1)})
    loaded = run_ranks(_load_loosely, 2, folder)[0]
    assert 0 < loaded["gate.weight"].abs().max() <= 2**-0.5
    assert_same(_without(loaded, "gate.weight"), _without(whole(plain(Odd, seed=1)), "gate.weight"))


def _pair():
    return nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 6))


def _load_tensor_parallel(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    with torch.device("meta"):
        model = _pair()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    load(model, folder)
    export(model, folder / "again")
    return whole(model)


def test_strided_and_column_shards(tmp_path):
    state = dict(plain(_pair).state_dict())
    folder = _save(tmp_path / "model", state)
    assert_same(run_ranks(_load_tensor_parallel, 4, folder)[0], state)
    assert_same(safetensors.load_file(folder / "again" / "model.safetensors"), state)


def test_without_safetensors_the_error_says_what_to_install(tmp_path, monkeypatch):
    folder = _save(tmp_path / "model", _state())
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    assert "pip install safetensors" in refusal(load, Odd(), folder)
    assert "pip install safetensors" in refusal(export, Odd(), folder)
