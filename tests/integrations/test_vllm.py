"""A running vLLM engine takes the weights of a sharded model. Run it with `make test-vllm`."""

import pytest
import torch
import torch.distributed as dist

import yafsdp_compile
from tests.harness import compiled
from yafsdp_compile.testing import run_ranks

pytestmark = pytest.mark.extras

PROMPT, TOKENS = [5, 17, 99, 3], 8
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def trained(folder, with_lora):
    """The weights for the engine, and the sharded model's own greedy tokens with their log-probabilities."""
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) if with_lora else model
    run, optimizer = compiled(model), torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in range(3):
        x = torch.randint(256, (2, 16), generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
        run(input_ids=x, labels=x, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = [(name, one.clone()) for name, one in yafsdp_compile.full_weights(model, merge_lora=with_lora)]
    tokens, scores = list(PROMPT), []
    with torch.no_grad():
        for _ in range(TOKENS):
            score, token = model(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
            tokens, scores = [*tokens, int(token)], [*scores, float(score)]
    return weights, (tokens[len(PROMPT) :], scores)


def serves(folder, updates):
    import vllm

    dist.destroy_process_group()
    settings = {"dtype": "float32", "enforce_eager": True, "max_model_len": 128, "enable_prefix_caching": False}
    engine = vllm.LLM(str(folder), skip_tokenizer_init=True, distributed_executor_backend="uni", **settings)

    def greedy():
        sampling = vllm.SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=0, detokenize=False, ignore_eos=True)
        (found,) = engine.generate([{"prompt_token_ids": PROMPT}], sampling)[0].outputs
        return list(found.token_ids), [scores[token].logprob for token, scores in zip(found.token_ids, found.logprobs)]

    answers = [greedy()]
    for weights in updates:
        engine.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        answers.append(greedy())
    return answers


def test_its_tokens_and_log_probabilities_become_the_trained_models(tmp_path, monkeypatch):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=256, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    updates, expected = zip(
        *(run_ranks(trained, 2, tmp_path, with_lora, timeout=200)[0] for with_lora in (False, True))
    )
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    ((before, *after),) = run_ranks(serves, 1, tmp_path, updates, timeout=400)
    for (tokens, scores), (trained_tokens, trained_scores) in zip(after, expected, strict=True):
        assert tokens == trained_tokens != before[0]
        assert scores == pytest.approx(trained_scores, abs=1e-3)
