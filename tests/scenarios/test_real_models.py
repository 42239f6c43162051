"""Real models, with default options, match one process that takes the whole batch at once."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist

import yafsdp_compile as yafsdp
from benchmarks.architectures import deviations
from tests.harness import assert_same_weights, make_hostile, reference_step, sgd, start_collectives_on_time, whole
from tests.scripts import DISTILGPT2, require_distilgpt2, torchrun
from tests.tiers import tiered
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.testing import run_ranks

# Ranks inherit the models that are imported before the first of them starts, which saves each rank seconds.
with contextlib.suppress(ImportError):
    import transformers.models.llama.modeling_llama  # noqa: F401

# 12 rows divide among 2, 3 and 4 ranks. No size of the small models divides among all three.
BATCHES = torch.randint(101, (3, 12, 6), generator=torch.Generator().manual_seed(0))
LEARNING_RATE = 0.01


def build(name):
    torch.manual_seed(0)
    if name == "demo":
        return Llama(LlamaShape(width=32, layers=2, heads=4, mlp=50, vocabulary=101))
    from transformers import AutoModelForCausalLM, LlamaConfig

    if name == "distilgpt2":
        return AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=101, num_hidden_layers=2, tie_word_embeddings=True, eos_token_id=None)
    return AutoModelForCausalLM.from_config(config)


def train(name, model, call, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.5)
    losses = []
    for x in batches:
        optimizer.zero_grad()
        loss = call(x, x.roll(-1, 1)) if name == "demo" else call(input_ids=x, labels=x).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {
        "losses": torch.tensor(losses),
        "weights": {key: whole(value.detach()) for key, value in model.named_parameters()},
        "gradients": {key: whole(value.grad) for key, value in model.named_parameters()},
    }


@functools.lru_cache(maxsize=1)
def one_process(name):
    if name == "distilgpt2":
        require_distilgpt2()
    elif name != "demo":
        pytest.importorskip("transformers")
    model = build(name)
    return train(name, model, model, BATCHES)


def train_sharded(name, file):
    make_hostile()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = build(name)
    call = torch.compile(model, backend="yafsdp", options={"inductor": False})
    result = train(name, model, call, BATCHES[:, rank::ranks])
    for parameter in model.parameters():
        # However it is cut, a rank holds no more than its share of the rows would take.
        assert parameter.to_local().numel() <= -(-len(parameter) // ranks) * parameter.shape[1:].numel()
    if name != "demo":
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    dist.all_reduce(result["losses"])
    result["losses"] /= ranks
    if rank == 0:
        torch.save(result, file)


def assert_same_training(file, expected):
    actual = torch.load(file, mmap=True)
    file.unlink()
    torch.testing.assert_close(actual["losses"], expected["losses"], rtol=1e-4, atol=0)
    for kind, tolerance in (("gradients", 1e-3), ("weights", 1e-4)):
        assert not {key: off for key, off in deviations(actual[kind], expected[kind]).items() if off > tolerance}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param("tied-llama", 3, marks=pytest.mark.extras),
        pytest.param("demo", 4, marks=pytest.mark.slow),
        pytest.param("distilgpt2", 3, marks=[pytest.mark.extras, pytest.mark.sweep]),
    ],
)
def test_matches_one_process(name, ranks, tmp_path):
    expected = one_process(name)
    run_ranks(train_sharded, ranks, name, tmp_path / "result", timeout=400)
    assert_same_training(tmp_path / "result", expected)


ONE_LINER = f"""
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

dist.init_process_group("gloo")
model = torch.compile(AutoModelForCausalLM.from_pretrained(sys.argv[3]), backend="yafsdp")
optimizer = torch.optim.SGD(model.parameters(), lr={LEARNING_RATE}, momentum=0.5)
losses = []
for x in torch.load(sys.argv[1])[:, dist.get_rank() :: 2].contiguous():
    optimizer.zero_grad()
    loss = model(input_ids=x, labels=x).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

losses = torch.tensor(losses) / 2
dist.all_reduce(losses)
named = [(name.removeprefix("_orig_mod."), value) for name, value in model.named_parameters()]
weights = {{name: value.detach().full_tensor() for name, value in named}}
gradients = {{name: value.grad.full_tensor() for name, value in named}}
if dist.get_rank() == 0:
    torch.save({{"losses": losses, "weights": weights, "gradients": gradients}}, sys.argv[2])
dist.destroy_process_group()
"""


@pytest.mark.extras
@pytest.mark.inductor
@pytest.mark.parametrize("name", tiered(["tied-llama", "distilgpt2"], long=["tied-llama"]))
def test_the_one_liner_needs_no_import(name, tmp_path):
    expected = one_process(name)
    script, batches, result, model = (tmp_path / file for file in ("train.py", "batches", "result", "model"))
    build(name).save_pretrained(model)
    script.write_text(ONE_LINER)
    torch.save(BATCHES, batches)
    torchrun(script, batches, result, model)
    assert_same_training(result, expected)


def language_step(model, rank, step):
    x = BATCHES[step, rank::2]
    loss = model(input_ids=x, labels=x).loss
    loss.backward()
    return loss


def generation_ends_unevenly(in_place):
    make_hostile()
    rank = dist.get_rank()
    model = build("tied-llama")
    reference = copy.deepcopy(model)
    optimizers = sgd(model.parameters()), sgd(reference.parameters())
    if in_place:
        # Then `generate` runs compiled code too.
        model.compile(backend="yafsdp", options={"inductor": False})
    else:
        model = torch.compile(model, backend="yafsdp", options={"inductor": False})
    prompt, count = BATCHES[0, rank : rank + 1], (2, 7)[rank]
    how = {"max_new_tokens": count, "return_dict_in_generate": True, "output_logits": True}
    for step in range(3):
        torch.testing.assert_close(language_step(model, rank, step), reference_step(reference, language_step, step))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with yafsdp.unsharded(model):
            actual = model.generate(prompt, **how)
        expected = reference.generate(prompt, **how)
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert len(actual.logits) == count
        torch.testing.assert_close(actual.logits, expected.logits)
    assert_same_weights(model, reference)

    # Outside `unsharded`, the rank that ends first serves the other from its next forward.
    start_collectives_on_time()
    assert model.generate(prompt, **how).sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(language_step(model, rank, 0), reference_step(reference, language_step, 0))


@pytest.mark.long
@pytest.mark.extras
@pytest.mark.parametrize("in_place", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generation_ends_unevenly(in_place):
    pytest.importorskip("transformers")
    run_ranks(generation_ends_unevenly, 2, in_place, timeout=300)
