"""Tiny models and data, and comparisons with the stock classes under DDP."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from yafsdp_compile.testing import run_ranks

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.torch")
pytest.importorskip("accelerate")
Llama = transformers.LlamaForCausalLM

NO_INDUCTOR = {"compile_kwargs": {"options": {"inductor": False}}}
# An epsilon this large makes Adam depend on the gradients' scale, so that a wrong average or clip shows.
SETTINGS = {
    "use_cpu": True,
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.02,
    "adam_epsilon": 1e-2,
    "weight_decay": 0.1,
    "max_grad_norm": 0.05,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "disable_tqdm": True,
    "report_to": "none",
}
CHAT = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}{{ 'a:' if add_generation_prompt }}"


def llama(seed=0, layers=1):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": layers, "num_attention_heads": 2}
    tokens = {"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": 256}
    return Llama(transformers.LlamaConfig(**sizes, **tokens, tie_word_embeddings=True, initializer_range=0.2))


def tokenizer():
    """One token for each byte."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(sorted(bytes_.alphabet()))}, []))
    inner.pre_tokenizer = bytes_(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", pad_token="<eos>", chat_template=CHAT
    )


def save_llama(folder):
    llama().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def rows(count, seed=0):
    """Each has another number of labels, so a loss that is averaged by microbatch or by rank comes out wrong."""
    tokens = torch.randint(256, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < n % 6, -100)} for n, row in enumerate(tokens)
    ]


def curve(history, after=0):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return {(key, log["step"]): log[key] for log in history for key in keys if key in log and log["step"] > after}


def whole(model):
    return {
        name.replace("_orig_mod.", ""): (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone()
        for name, p in model.named_parameters()
    }


def is_sharded(model):
    return all(isinstance(parameter, DTensor) for parameter in model.parameters())


def train_and_save(trainer, resume, sharded):
    trainer.train(resume and str(resume))
    trainer.save_model()
    dist.barrier()
    assert is_sharded(trainer.model) == sharded
    return curve(trainer.state.log_history, after=2 if resume else 0), whole(trainer.model)


def stored(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in safetensors.load_file(file).items()}


def assert_follows(ours, theirs, tolerance=1e-4):
    """Each side is a curve and the final weights."""
    assert ours[0] and ours[0] == pytest.approx({key: theirs[0][key] for key in ours[0]}, rel=tolerance)
    assert ours[0].keys() == {key for key in theirs[0] if key[1] >= min(step for _, step in ours[0])}
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=tolerance / 10)


def on_ranks(function, count, *args, timeout=280):
    return run_ranks(function, count, *args, timeout=timeout)
