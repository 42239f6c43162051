"""transformers and PEFT models, checked against those libraries' own loading and saving."""

from functools import partial
from unittest import mock

import pytest
import torch

from tests.weights.models import assert_same, batch, compiled, on_cpu, on_meta, plain, refusal, train, whole
from yafsdp_compile.testing import run_ranks
from yafsdp_compile.weights import export, exporting, initialize, load

pytestmark = pytest.mark.extras
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SIZES, "intermediate_size": 40, "num_key_value_heads": 2, "pad_token_id": 3}
MODELS = {
    "llama": (transformers.LlamaForCausalLM, {**DECODER, "tie_word_embeddings": True, "use_cache": False}),
    # With more than ten experts, their order as text is not their order as numbers.
    "mixtral": (transformers.MixtralForCausalLM, {**DECODER, "num_local_experts": 11}),
    "gpt2": (transformers.GPT2LMHeadModel, {**SIZES, "bos_token_id": 1, "eos_token_id": 1}),
    "bert": (transformers.BertForMaskedLM, {**SIZES, "intermediate_size": 40}),
    "t5": (transformers.T5ForConditionalGeneration, {**SIZES, "d_ff": 40, "d_kv": 16}),
}


def build(kind):
    model, sizes = MODELS[kind]
    return model(model.config_class(**sizes))


def with_lora(base=None, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options)
    return peft.get_peft_model(base or build("llama"), config)


def _stored(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in safetensors.load_file(file).items()}


def _initialize_each(builders):
    models = [on_meta(builder) for builder in builders]
    for model in models:
        initialize(model)
    return [whole(model) for model in models]


@pytest.mark.long
def test_initial_values_have_the_plain_models_distribution():
    builders = [*(partial(build, kind) for kind in MODELS), with_lora]
    for builder, values in zip(builders, run_ranks(_initialize_each, 2, builders)[1]):
        model = plain(builder)
        expected, buffers = whole(model), dict(model.named_buffers())
        assert values.keys() == expected.keys()
        for name, reference in expected.items():
            assert torch.equal(values[name] == 0, reference == 0), name
            if name in buffers or reference.unique().numel() == 1:
                assert_same(values[name], reference)
            else:
                tolerance = 4 / reference.numel() ** 0.5
                assert values[name].std().item() == pytest.approx(reference.std().item(), rel=tolerance), name


def _round_trip_each(root):
    results = {}
    for kind in MODELS:
        model = on_meta(build, kind)
        load(model, root / kind)
        with mock.patch.object(exporting, "FILE_BYTES", 20_000):
            export(model, root / kind / "exported")
        results[kind] = whole(model)
    return results


@pytest.mark.long
def test_load_and_export_agree_with_transformers(tmp_path):
    for kind in MODELS:
        plain(build, kind).save_pretrained(tmp_path / kind, max_shard_size=30_000)
    assert any(".experts.10.w1." in name for name in _stored(tmp_path / "mixtral"))
    for kind, loaded in run_ranks(_round_trip_each, 3, tmp_path)[2].items():
        saved, exported = tmp_path / kind, tmp_path / kind / "exported"
        assert_same(loaded, whole(plain(build, kind)))
        assert_same(_stored(exported), _stored(saved))
        assert (exported / "config.json").read_text() == (saved / "config.json").read_text()
        assert_same(whole(MODELS[kind][0].from_pretrained(exported)), loaded)


def _load_one(builder, folder):
    model = on_meta(builder)
    load(model, folder)
    return whole(model)


@pytest.mark.long
def test_old_checkpoints_load(tmp_path):
    gpt2, bert = plain(build, "gpt2"), plain(build, "bert")
    without_prefix = {**gpt2.transformer.state_dict(), "h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    old_names = {n.replace("Norm.weight", "Norm.gamma"): t.clone() for n, t in bert.state_dict().items()}
    old_names["bert.embeddings.position_ids"] = torch.arange(512)[None]
    for kind, model, state in (("gpt2", gpt2, without_prefix), ("bert", bert, old_names)):
        file = tmp_path / f"{kind}.safetensors"
        safetensors.save_file(state, file)
        assert_same(run_ranks(_load_one, 2, partial(build, kind), file)[0], whole(model))


def _refusals(root):
    return [
        refusal(load, on_meta(build, "mixtral"), root / "one_expert_short.safetensors"),
        refusal(load, on_meta(build, "llama"), root / "adapter"),
        refusal(load, on_meta(with_lora), root / "adapter"),
        refusal(export, on_cpu(build, "llama"), root / "adapter"),
        refusal(initialize, on_meta(partial(with_lora, init_lora_weights="orthogonal"))),
    ]


@pytest.mark.long
def test_refusals(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    state = {name: t for name, t in _stored(tmp_path).items() if ".experts.4.w1." not in name}
    safetensors.save_file(state, tmp_path / "one_expert_short.safetensors")
    with_lora().save_pretrained(tmp_path / "adapter")
    expected = [
        "cannot make",
        "get_peft_model",
        "base model's folder first",
        "holds a PEFT adapter",
        "lora_A",
    ]
    for message, words in zip(run_ranks(_refusals, 2, tmp_path)[1], expected):
        assert words in message


def _load_train_export(root):
    model = on_meta(build, "llama")
    wrapper = compiled(model)
    load(wrapper, root / "start")
    train(wrapper, torch.optim.SGD(model.parameters(), lr=0.5), range(3))
    export(wrapper, root / "end")
    again = on_meta(build, "llama")
    load(again, root / "end")
    for tied in (model, again):
        assert tied.lm_head.weight is tied.model.embed_tokens.weight
    with torch.no_grad():
        return again(batch(9)).logits


def test_tied_llama_from_meta_through_training_and_back(tmp_path):
    reference = plain(build, "llama")
    reference.save_pretrained(tmp_path / "start")
    logits = torch.cat(run_ranks(_load_train_export, 2, tmp_path))
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.5), range(3))
    torch.testing.assert_close(logits, reference(batch(9)).logits)
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end")
    torch.testing.assert_close(whole(reopened), whole(reference))
    assert reopened.lm_head.weight is reopened.model.embed_tokens.weight


def _with_saved_norm(base=None):
    return with_lora(base, modules_to_save=["post_attention_layernorm"])


def _tune_adapter(root):
    torch.manual_seed(0)
    model = on_meta(_with_saved_norm)
    load(model, root / "base")
    with torch.no_grad():
        before = model(batch(9)).logits
    train(model, torch.optim.SGD(model.parameters(), lr=5.0), range(2))
    with torch.no_grad():
        after = model(batch(9)).logits
    layers = model.base_model.model.model.layers
    layers[0] = compiled(layers[0])
    export(compiled(model), root / "adapter")
    again = on_meta(_with_saved_norm)
    load(again, root / "base")
    load(again, root / "adapter")
    assert_same(whole(again), whole(model))
    return before, after


def test_a_lora_adapter_opens_in_peft(tmp_path):
    base = plain(build, "llama")
    base.model.layers[0].post_attention_layernorm.weight.data.normal_()
    base.save_pretrained(tmp_path / "base")
    before, after = map(torch.cat, zip(*run_ranks(_tune_adapter, 2, tmp_path)))
    torch.testing.assert_close(before, base(batch(9)).logits)
    assert (after - before).abs().max() > 1e-3
    reopened = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(after, reopened(batch(9)).logits)
    reopened.save_pretrained(tmp_path / "stock")
    assert_same(_stored(tmp_path / "adapter"), _stored(tmp_path / "stock"))
