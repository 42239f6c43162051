"""A checkpoint whose dtype holds values that the model's does not."""

from math import inf, nan

import pytest
import torch
from torch import nn

from tests.weights.models import assert_same, on_cpu, on_meta, plain, refusal, whole
from yafsdp_compile.testing import run_ranks
from yafsdp_compile.weights import load

safetensors = pytest.importorskip("safetensors.torch")


def _half():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).half()


def _refuse_then_load(root):
    real, meta = on_cpu(_half), on_meta(_half)
    messages = [refusal(load, model, root / "large") for model in (real, meta)]
    assert all(parameter.is_meta for parameter in meta.parameters())
    untouched = whole(real)
    for model in (real, meta):
        load(model, root / "small")
    return messages, untouched, [whole(real), whole(meta)]


def test_an_overflow_in_one_shard_is_refused_on_all_ranks(tmp_path):
    state = {name: t.float() for name, t in plain(_half, seed=1).state_dict().items()}
    safetensors.save_file(state, tmp_path / "small")
    state["1.weight"][1, 1] = -1e5
    safetensors.save_file(state, tmp_path / "large")
    # The third rank's shards are empty.
    for messages, untouched, loaded in run_ranks(_refuse_then_load, 3, tmp_path):
        for message in messages:
            assert message.startswith("Nothing was loaded.") and "1.weight holds -100000" in message
            assert "torch.float16" in message and "in torch.float32" in message
        assert_same(untouched, whole(plain(_half)))
        assert_same(loaded, [whole(plain(_half, seed=1))] * 2)


def _holder(tmp_path, values, stored, dtype):
    safetensors.save_file({"table": torch.tensor(values, dtype=stored)}, tmp_path / "model.safetensors")
    model = nn.Module()
    model.register_buffer("table", torch.ones(torch.tensor(values, dtype=stored).shape).to(dtype))
    return model


@pytest.mark.parametrize(
    ("values", "stored", "dtype"),
    [
        ([inf, nan, 65520.0], torch.float32, torch.float16),
        (1e5, torch.bfloat16, torch.float16),
        ([1e39], torch.float64, torch.float32),
        ([torch.finfo(torch.float32).min], torch.float32, torch.bfloat16),
        ([1e3], torch.float16, torch.float8_e4m3fn),
        ([1e3], torch.float8_e5m2, torch.int8),
        ([70000], torch.int32, torch.float16),
        ([2**31], torch.int64, torch.int32),
        ([-1], torch.int8, torch.uint8),
        ([2**63], torch.uint64, torch.int64),
        ([2**15], torch.uint16, torch.int16),
        ([2.0**63], torch.float32, torch.int64),
        ([nan], torch.float16, torch.int64),
        ([1e39], torch.float64, torch.complex64),
    ],
)
def test_a_value_out_of_range_is_refused(tmp_path, values, stored, dtype):
    model = _holder(tmp_path, values, stored, dtype)
    assert "table holds" in refusal(load, model, tmp_path)
    assert set(model.table.flatten().tolist()) == {1}


@pytest.mark.parametrize(
    ("values", "stored", "dtype", "expected"),
    [
        ([inf, -inf, nan, 65519.0, 1e-30], torch.float32, torch.float16, [inf, -inf, nan, 65504.0, 0.0]),
        ([-(2**31), 2**31 - 1], torch.int64, torch.int32, [-(2**31), 2**31 - 1]),
        ([2**63 - 1], torch.uint64, torch.int64, [2**63 - 1]),
        ([0.0, 255.0], torch.float32, torch.uint8, [0, 255]),
        ([0, 255], torch.uint8, torch.bool, [False, True]),
        ([False, True], torch.bool, torch.float16, [0.0, 1.0]),
        ([], torch.float32, torch.float16, []),
    ],
)
def test_values_in_range_load(tmp_path, values, stored, dtype, expected):
    model = _holder(tmp_path, values, stored, dtype)
    load(model, tmp_path)
    torch.testing.assert_close(model.table, torch.tensor(expected, dtype=dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.extras
def test_an_overflow_in_a_fused_expert_is_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_key_value_heads=2, vocab_size=8))
    model.model.layers[0].mlp.experts.down_proj.detach()[3, 0, 0] = 1e5
    model.save_pretrained(tmp_path)
    assert "experts.down_proj holds 100000" in refusal(load, model.half(), tmp_path)
