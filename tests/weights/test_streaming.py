"""`full_weights`, against what transformers and PEFT save of the plain model."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import yafsdp_compile as yafsdp
from benchmarks import memory
from tests.harness import Stack, Traffic, new_mesh, run_cases
from tests.sharding.test_generation import language_model
from yafsdp_compile.testing import run_ranks


def plain_models_come_whole_in_any_dtype():
    torch.manual_seed(0)
    plain = Stack()
    plain.scale, plain.counts = nn.Parameter(torch.tensor(2.0)), nn.Buffer(torch.arange(3))
    expected = {name: one.half() if one.is_floating_point() else one for name, one in plain.state_dict().items()}
    for settings in ({}, {"placement": lambda _: Shard(-1)}, {"offload": True}, {"replicate": ["head"]}):
        model = torch.compile(yafsdp.shard(copy.deepcopy(plain), mesh=new_mesh(), **settings), backend="yafsdp")
        for size in (1, 2**20):
            found = dict(yafsdp.full_weights(model, dtype=torch.float16, bucket_bytes=size))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            assert all(type(one) is torch.Tensor and one.is_contiguous() for one in found.values())
    with pytest.raises(TypeError, match="floating-point dtype"):
        yafsdp.full_weights(model, dtype="bfloat16")


def two_buckets_are_alive_and_one_is_on_its_way():
    counters, traffic, bucket = memory.counters("cpu"), Traffic(), 4 * 2**20
    model = yafsdp.shard(nn.Sequential(*(nn.Linear(512, 513, bias=False) for _ in range(40))))
    before, ahead = counters.memory_allocated(), []
    counters.reset_peak_memory_stats()
    for count, (_, weight) in enumerate(yafsdp.full_weights(model, bucket_bytes=bucket), 1):
        ahead.append(sum(traffic.gathers) - count * weight.nbytes)
    assert counters.max_memory_allocated() - before <= 2 * bucket
    assert len(traffic.gathers) <= 20 and min(ahead[:-4]) >= bucket / 2


def test_plain_models():
    run_cases(3, plain_models_come_whole_in_any_dtype, two_buckets_are_alive_and_one_is_on_its_way)


def equal_what_is_saved(folder):
    import peft
    import transformers
    from safetensors.torch import load_file

    def saved(model):
        model.save_pretrained(own := folder / str(torch.distributed.get_rank()), is_main_process=True)
        torch.distributed.barrier()
        return load_file(own.with_name("0") / "model.safetensors")

    expected = saved(mixtral := language_model("mixtral", layers=1))
    assert any(".experts.7.w1." in name for name in expected)
    torch.testing.assert_close(dict(yafsdp.full_weights(yafsdp.shard(mixtral, expert_ranks=2))), expected)

    config = peft.LoraConfig(
        init_lora_weights=False, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"]
    )
    plain = peft.get_peft_model(language_model(), config)
    nn.init.normal_(plain.base_model.model.lm_head.modules_to_save.default.weight)
    model = yafsdp.shard(copy.deepcopy(plain))
    torch.testing.assert_close(dict(yafsdp.full_weights(model)), dict(language_model().state_dict()))
    torch.testing.assert_close(dict(yafsdp.full_weights(model, merge_lora=True)), saved(plain.merge_and_unload()))

    dora = yafsdp.shard(peft.get_peft_model(language_model(), peft.LoraConfig(use_dora=True)))
    with pytest.raises(yafsdp.ShardingError, match=r"not plain LoRA.*merge_adapter"):
        yafsdp.full_weights(dora, merge_lora=True)

    expected = saved(language_model())
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "0", quantization_config=four_bits, use_kernels=False
    )
    found = dict(yafsdp.full_weights(yafsdp.shard(peft.get_peft_model(base, peft.LoraConfig())), merge_lora=True))
    torch.testing.assert_close(found, expected, rtol=0, atol=0.012)


@pytest.mark.extras
def test_hugging_face_names_adapters_and_quantized_bases(tmp_path):
    pytest.importorskip("transformers.models.llama.modeling_llama")
    pytest.importorskip("bitsandbytes")
    run_ranks(equal_what_is_saved, 2, tmp_path)
