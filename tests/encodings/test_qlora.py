"""QLoRA as Hugging Face's users set it up, against one process that quantizes with `from_pretrained`."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import yafsdp_compile as yafsdp
from tests.harness import compiled, reference_step, whole
from yafsdp_compile.testing import run_ranks

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.extras
EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 50}
OWN = {"gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, "llama": {"intermediate_size": 96}}


def quantized(folder):
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, use_kernels=False)


def save_base(name, folder):
    config = transformers.AutoConfig.for_model(name, bos_token_id=0, eos_token_id=0, **SIZES, **OWN[name])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def step(model, rank, number):
    tokens = torch.randint(50, (2, 8), generator=torch.Generator().manual_seed(rank))
    (loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
    return loss.detach()


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def follow_one_process(folder):
    model = runpy.run_path(str(EXAMPLES / "finetune_qlora.py"))["build"](str(folder / "base"), torch.float32)
    yafsdp.export(model, folder / "start")
    plain = peft.PeftModel.from_pretrained(quantized(folder / "base"), folder / "start", is_trainable=True).train()
    model, losses = compiled(model), []
    optimizers = [torch.optim.SGD(trained(each), lr=0.3) for each in (model, plain)]
    for number in range(20):
        losses.append(step(model, dist.get_rank(), number))
        torch.testing.assert_close(losses[-1], reference_step(plain, step, number), rtol=1e-4, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < 0.97 * losses[0]
    yafsdp.export(model, folder / "end")
    opened = peft.PeftModel.from_pretrained(quantized(folder / "base"), folder / "end", is_trainable=True)
    torch.testing.assert_close(trained(opened), trained(plain), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_the_example_follows_one_process_and_exports_to_peft(tmp_path, name):
    save_base(name, tmp_path / "base")
    run_ranks(follow_one_process, 2, tmp_path, timeout=300)


def under_the_trainer(folder):
    from yafsdp_compile.integrations import Trainer

    rows = [{"input_ids": row, "labels": row} for row in torch.arange(128).view(16, 8) ** 2 % 50]
    settings = {"use_cpu": True, "max_steps": 4, "save_steps": 2, "learning_rate": 0.3, "optim": "sgd"}
    settings |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "report_to": "none"}
    results = []
    for kind, resume in ((transformers.Trainer, None), (Trainer, None), (Trainer, folder / "1" / "checkpoint-2")):
        torch.manual_seed(0)
        model = peft.get_peft_model(quantized(folder / "base"), peft.LoraConfig(target_modules="all-linear"))
        own = {"compile_kwargs": {"options": {"inductor": False}}} if kind is Trainer else {}
        arguments = transformers.TrainingArguments(str(folder / str(len(results))), **settings)
        kind(model, arguments, train_dataset=rows, **own).train(resume and str(resume))
        results.append([whole(parameter) for parameter in trained(model)])
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=1e-3, atol=1e-5)


def test_the_trainer_follows_ddp_and_resumes(tmp_path):
    save_base("llama", tmp_path / "base")
    run_ranks(under_the_trainer, 2, tmp_path, timeout=300)
