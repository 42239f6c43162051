import copy
import json

import pytest
import torch

from yafsdp_compile.cli.jobs import Job, explain_job
from yafsdp_compile.cli.models import find_model
from yafsdp_compile.schedule.hardware import PROFILES

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 200,
}
TEXT = json.dumps(CONFIG, indent=2)


def shapes(module):
    return sorted(tuple(parameter.shape) for parameter in module.parameters())


def read(tmp_path, data):
    (tmp_path / "config.json").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return find_model(str(tmp_path))


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("llama2-7b", 6_738_415_616),
        ("llama2-13b", 13_015_864_320),
        ("llama2-34b", 33_743_970_304),
        ("llama2-70b", 68_976_648_192),
        ("llama3-8b", 8_030_261_248),
        ("Llama3-70B", 70_553_706_496),
    ],
)
def test_presets_have_the_sizes_of_the_released_models(preset, parameters):
    assert sum(parameter.numel() for parameter in find_model(preset).build().model.parameters()) == parameters


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        {**CONFIG, "_name_or_path": "modèle", "rope_scaling": {"factor": 8}, "head_dim": None},
        {**CONFIG, "hidden_size": 64.0, "vocab_size": "200"},
    ],
    ids=["bom", "utf-16", "crlf", "extra keys", "numbers"],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data).build().model.shape == read(tmp_path, CONFIG).build().model.shape


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON"),
        (TEXT[:40].encode(), "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"a": "\xe9"}', "saved as UTF-8"),
        (b" " * 2**23, "too large"),
        (b"[]", "JSON object"),
        (TEXT.replace("{", '{"hidden_size": 128,').encode(), "given twice"),
        ({"peft_type": "LORA"}, "base model's config"),
        ({**CONFIG, "vocab_size": None}, "lacks 'vocab_size'"),
        ({**CONFIG, "num_hidden_layers": 10**9}, "'num_hidden_layers' must be"),
        ({**CONFIG, "hidden_size": -64}, "'hidden_size' must be"),
        ({**CONFIG, "hidden_size": True}, "'hidden_size' must be"),
        ({**CONFIG, "hidden_size": float("nan")}, "'hidden_size' must be"),
        ({**CONFIG, "hidden_size": 66}, "multiple of"),
        ({**CONFIG, "num_key_value_heads": 3}, "multiple of"),
        ({**CONFIG, "tie_word_embeddings": "false"}, "true or false"),
        ({"model_type": "llava", "text_config": "llama"}, "'text_config' is a JSON object"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}}, "'num_hidden_layers' must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_config_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, data)


@pytest.mark.extras
@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": True, "head_dim": 32}, {"attention_bias": True}])
def test_a_config_gives_the_parameters_that_transformers_gives(tmp_path, changes):
    transformers = pytest.importorskip("transformers")
    ours = read(tmp_path, {**CONFIG, **changes}).build().model
    assert shapes(ours) == shapes(transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tmp_path)))


@pytest.mark.extras
@pytest.mark.parametrize(
    ("kind", "inner", "outer"),
    [
        ("llava", "llama", {"text_config": {**CONFIG, "vocab_size": "200", "rms_norm_eps": None}}),
        ("llava", "mistral", {"tie_word_embeddings": True}),
        ("gemma3", "gemma3_text", {"text_config": {**CONFIG, "model_type": None}, "initializer_range": None}),
    ],
)
def test_a_nested_config_gives_the_language_model_that_transformers_builds(tmp_path, kind, inner, outer):
    transformers = pytest.importorskip("transformers")
    clean = {"text_config": {**CONFIG, "model_type": inner}}
    ties = {key: value for key, value in outer.items() if key == "tie_word_embeddings"}
    with torch.device("meta"):
        whole = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(kind, **copy.deepcopy(clean), **ties)
        )
    text = json.dumps({"model_type": kind, **clean, **outer}, indent=2)
    model = read(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert shapes(model.build().model) == shapes(torch.nn.ModuleList([whole.model.language_model, whole.lm_head]))
    assert model.layers == 3 and "Only the language model" in model.notes[0]


@pytest.mark.extras
def test_a_nested_config_leaves_out_sizes_that_equal_the_defaults(tmp_path):
    pytest.importorskip("transformers")
    # As Llava 1.5 7B has it: Llama 2 7B with 64 more tokens.
    model = read(tmp_path, {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}})
    assert sum(p.numel() for p in model.build().model.parameters()) == 6_738_415_616 + 2 * 64 * 4096


@pytest.mark.extras
def test_a_null_counts_as_left_out_unless_it_is_a_size(tmp_path):
    pytest.importorskip("transformers")
    clean = {**CONFIG, "model_type": "mixtral"}
    nulls = dict.fromkeys(["hidden_act", "use_cache", "tie_word_embeddings", "attention_dropout", "text_config"])
    assert shapes(read(tmp_path, {**clean, **nulls}).build().model) == shapes(read(tmp_path, clean).build().model)
    with pytest.raises(ValueError, match="num_local_experts"):
        read(tmp_path, {**clean, "num_local_experts": None})


@pytest.mark.extras
def test_code_that_comes_with_a_model_is_refused(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match="never run"):
        read(tmp_path, {**CONFIG, "model_type": "homemade", "auto_map": {"AutoConfig": "config.Homemade"}})


@pytest.mark.extras
@pytest.mark.parametrize(
    "kind", ["qwen3_vl", *(pytest.param(one, marks=pytest.mark.slow) for one in ("qwen2_5_vl", "mllama"))]
)
def test_a_language_model_without_a_class_of_its_own_is_planned(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    own = {"cross_attention_layers": [1]} if kind == "mllama" else {"rope_parameters": rotary, "head_dim": 16}
    sizes = {key: value for key, value in CONFIG.items() if key != "model_type"}
    config = transformers.AutoConfig.for_model(kind, text_config={**sizes, **own, "pad_token_id": 0})
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        whole = transformers.AutoModelForImageTextToText.from_config(config)
    model = find_model(str(tmp_path))
    assert shapes(model.build().model) == shapes(torch.nn.ModuleList([whole.model.language_model, whole.lm_head]))
    report = explain_job(model, Job(ranks=2, seq_len=32), PROFILES["a100-80gb"])
    assert report.step_seconds > 0 and not any(region.eager for region in report.regions)


@pytest.mark.extras
@pytest.mark.parametrize(("kind", "note"), [("llama4_text", "Every expert"), ("qwen3_next", "Linear attention")])
def test_kernels_that_a_run_may_replace_are_named(tmp_path, kind, note):
    pytest.importorskip("transformers")
    assert read(tmp_path, {**CONFIG, "model_type": kind, "pad_token_id": 0}).notes[0].startswith(note)


@pytest.mark.extras
def test_an_infinity_reads_as_transformers_saves_it(tmp_path):
    pytest.importorskip("transformers").Mamba2Config(num_hidden_layers=2).save_pretrained(tmp_path)
    assert find_model(str(tmp_path)).layers == 2
