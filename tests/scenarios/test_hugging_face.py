"""The habits of people who train Hugging Face models."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist

import yafsdp_compile as yafsdp
from tests.harness import assert_matches, compiled, run_cases, start_collectives_on_time, whole
from tests.integrations.common import SETTINGS, llama, transformers
from tests.scenarios.test_habits import decaying
from tests.scenarios.test_loops import is_sharded
from tests.sharding.test_reshard import whole_model

pytestmark = pytest.mark.extras
peft = pytest.importorskip("peft")
Llava = transformers.LlavaForConditionalGeneration
IMAGE = 95
LOOSE = {"rtol": 1e-3, "atol": 1e-4}


def llava():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=8, patch_size=4)
    text = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=96)
    return Llava(transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE))


def tokens(rank, number, length=12):
    return torch.randint(IMAGE, (1, length), generator=torch.Generator().manual_seed(rank * 100 + number))


def text_step(model, rank, number):
    loss = model(input_ids=tokens(rank, number), labels=tokens(rank, number)).loss
    loss.backward()
    return loss.detach()


def images_come_and_go():
    # For each step and rank: whether there is an image, and the length of the text.
    plan = [[(1, 12), (1, 12)], [(1, 12), (1, 9)], [(1, 12), (0, 9)], [(0, 12), (0, 9)], [(1, 12), (1, 9)]]

    def step(model, rank, number):
        has_image, length = plan[number][rank]
        x = tokens(rank, number, length)
        x[0, 1 : 1 + 4 * has_image] = IMAGE
        loss = model(input_ids=x, labels=x, pixel_values=torch.randn(1, 3, 8, 8) if has_image else None).loss
        if is_sharded(model):
            dist.barrier()
        loss.backward()
        return loss

    assert_matches(llava, step, optimizer=decaying, steps=len(plan), **LOOSE)


def untied():
    model = llama()
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def resizing_the_vocabulary():
    for build in (llama, untied):
        torch.compiler.reset()

        def step(model, rank, number):
            if number == 1 and (is_sharded(model) or rank == 0):
                torch.manual_seed(0)
                with whole_model(model):
                    model.resize_token_embeddings(262, mean_resizing=False)
            return text_step(model, rank, number)

        def update(model):
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()

        model = assert_matches(build, step, optimizer=functools.partial(torch.optim.SGD, lr=0), between=update, **LOOSE)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (build is llama)
        assert len(model.lm_head.weight) == 262


def lora(model, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))


def loading_an_adapter_by_assignment(folder):
    saved = lora(llama())
    for parameter in saved.parameters():
        parameter.data += parameter.requires_grad
    saved.save_pretrained(folder / str(dist.get_rank()))
    model = yafsdp.shard(lora(llama()))
    with yafsdp.unsharded(model):
        model.load_adapter(folder / str(dist.get_rank()), "default", low_cpu_mem_usage=True)
    torch.testing.assert_close(model(tokens(0, 0)).logits, saved(tokens(0, 0)).logits)


def trainable_tokens():
    settings = {"trainable_token_indices": [1, 200]}
    assert_matches(lambda: lora(llama(), **settings), text_step, **LOOSE)
    with pytest.raises(yafsdp.ShardingError, match="Add adapters before sharding"):
        lora(yafsdp.shard(llama()), **settings)
    model, reference = yafsdp.shard(llama()), lora(llama(), **settings)
    with yafsdp.unsharded(model):
        model = lora(model, **settings)
    torch.testing.assert_close(text_step(compiled(model), 0, 0), text_step(reference, 0, 0))
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(whole(ours.grad), theirs.grad, **LOOSE)


def save_pretrained_needs_the_whole_model(folder):
    model = llama()
    reference, folder = copy.deepcopy(model), folder / "saved"
    for one in (yafsdp.shard(model), compiled(model), yafsdp.shard(lora(llama()))):
        with pytest.raises(yafsdp.ShardingError, match=r"export\(model, folder\)"):
            one.save_pretrained(folder)
    assert not folder.exists()
    with yafsdp.unsharded(model):
        model.save_pretrained(folder)
    dist.barrier()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict())


def the_stock_trainer_is_told_of_ours(folder):
    data = [{"input_ids": tokens(0, number)[0], "labels": tokens(0, number)[0]} for number in range(16)]
    arguments = transformers.TrainingArguments(folder, **{**SETTINGS, "eval_strategy": "no"})
    for model in (compiled(llama()), compiled(yafsdp.shard(llama())), yafsdp.shard(llama())):
        with pytest.raises(yafsdp.ShardingError, match=r"import Trainer.*from yafsdp_compile\.integrations"):
            transformers.Trainer(model, arguments, train_dataset=data).train()


@pytest.mark.slow
def test_llava():
    run_cases(2, images_come_and_go, setup=start_collectives_on_time, timeout=400)


@pytest.mark.long
def test_changing_the_model(tmp_path):
    run_cases(
        2, resizing_the_vocabulary, functools.partial(loading_an_adapter_by_assignment, tmp_path), trainable_tokens
    )


def test_remedies(tmp_path):
    cases = save_pretrained_needs_the_whole_model, the_stock_trainer_is_told_of_ours
    run_cases(2, *(functools.partial(case, tmp_path) for case in cases))
