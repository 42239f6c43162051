"""DPO, GRPO and other adapted trainers against TRL's own under DDP."""

import copy
import functools
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.harness import run_cases
from tests.integrations.common import (
    NO_INDUCTOR,
    SETTINGS,
    assert_follows,
    is_sharded,
    llama,
    on_ranks,
    rows,
    save_llama,
    stored,
    tokenizer,
    train_and_save,
    transformers,
)
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.sharding import registry

pytestmark = pytest.mark.extras
datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))

from yafsdp_compile.integrations import DPOTrainer, GRPOTrainer, adapt  # noqa: E402


def pairs(count):
    rows = [
        {"prompt": f"{n} is", "chosen": f" {n}" + "!" * (n % 7), "rejected": " no" * (1 + n % 3)} for n in range(count)
    ]
    return datasets.Dataset.from_list(rows)


def on_disk(dataset, folder):
    if dist.get_rank() == 0:
        dataset.save_to_disk(folder)
    dist.barrier()
    return datasets.load_from_disk(folder)


def lora():
    return peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


def ours(kind):
    return NO_INDUCTOR if kind.__module__.startswith("yafsdp_compile") else {}


def dpo_trainer(kind, folder, base, adapter=None, **settings):
    args = trl.DPOConfig(str(folder), **{**SETTINGS, "bf16": False, **settings})
    data = {"train_dataset": pairs(24), "eval_dataset": pairs(5)}
    if args.precompute_ref_log_probs:
        # TRL passes them to the other ranks through a file beside the dataset's own.
        data = {name: on_disk(one, folder / name) for name, one in data.items()}
    return kind(base, args=args, **data, processing_class=tokenizer(), peft_config=adapter and adapter(), **ours(kind))


def finish(trainer, resume=None):
    result = train_and_save(trainer, resume, sharded=bool(ours(type(trainer))))
    helpers = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    for helper in (one for one in helpers if isinstance(one, torch.nn.Module) and ours(type(trainer))):
        assert is_sharded(helper)
        assert registry.mark_of(helper).sharding.runtime is registry.mark_of(trainer.model).sharding.runtime
    return result


DPO = {
    "synced reference": {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5},
    "lora": {"adapter": lora},
    "reference": {},
    "precomputed": {"precompute_ref_log_probs": True},
}


def _dpo(root, base, name):
    runs = [
        finish(dpo_trainer(kind, root / str(n), base, **DPO[name]))
        for n, kind in enumerate((trl.DPOTrainer, DPOTrainer))
    ]
    if name in ("lora", "reference"):
        runs.append(finish(dpo_trainer(DPOTrainer, root / "resumed", base, **DPO[name]), root / "1/checkpoint-2"))
    return runs


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [*list(DPO)[:2], *(pytest.param(name, marks=pytest.mark.slow) for name in list(DPO)[2:])]
)
def test_dpo_follows_ddp(tmp_path, name):
    ddp, *others = on_ranks(_dpo, 2, tmp_path, save_llama(tmp_path / "base"), name)[1]
    for other in others:
        assert_follows(other, ddp)
    torch.testing.assert_close(stored(tmp_path / "1"), stored(tmp_path / "0"), rtol=0, atol=1e-5)


def _count_graphs(root, base):
    counts = []

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    settings = {"max_steps": 50, "gradient_accumulation_steps": 1, "eval_strategy": "no", "save_strategy": "no"}
    trainer = dpo_trainer(DPOTrainer, root, base, **settings, logging_steps=100)
    trainer.add_callback(Counting)
    trainer.train()
    return counts


@pytest.mark.long
def test_ragged_batches_compile_nothing_after_the_fifth_step(tmp_path):
    for counts in on_ranks(_count_graphs, 2, tmp_path, save_llama(tmp_path / "base")):
        # The policy and the reference, each for the first length and then for any.
        assert len(counts) == 50 and 0 < counts[4] == counts[-1] <= 4


def length(completions, **kwargs):
    return [float(len(text)) for text in completions]


def grpo_trainer(kind, folder, base, adapter=None, **settings):
    judge = transformers.LlamaForSequenceClassification.from_pretrained(base, num_labels=1)
    torch.nn.init.normal_(judge.score.weight, generator=torch.Generator().manual_seed(0))
    # With so many ways to stop, ranks end at different tokens.
    sampling = {
        "num_generations": 2,
        "max_completion_length": 8,
        "generation_kwargs": {"eos_token_id": [*range(200, 257)]},
    }
    args = trl.GRPOConfig(str(folder), **{**SETTINGS, "bf16": False, "beta": 0.1, **sampling, **settings})
    prompts = pairs(24).select_columns("prompt")
    data = {"train_dataset": prompts, "eval_dataset": prompts.take(2), "processing_class": tokenizer()}
    rewards = {"reward_funcs": [length, judge], "reward_processing_classes": [None, tokenizer()]}
    return kind(base, args=args, **rewards, **data, peft_config=adapter and adapter(), **ours(kind))


GRPO = {
    "streamed": {"ds3_gather_for_generation": False, "sync_ref_model": True, "ref_model_sync_steps": 2},
    "kept, with lora": {"adapter": lora},
}


def _grpo(root, base, name):
    kinds = enumerate((trl.GRPOTrainer, GRPOTrainer))
    runs = [finish(grpo_trainer(kind, root / str(n), base, **GRPO[name])) for n, kind in kinds]
    if "lora" in name:
        runs.append(finish(grpo_trainer(GRPOTrainer, root / "resumed", base, **GRPO[name]), root / "1/checkpoint-2"))
    return runs


@pytest.mark.long
@pytest.mark.parametrize("name", GRPO)
def test_grpo_follows_ddp(tmp_path, name):
    ddp, *others = on_ranks(_grpo, 2, tmp_path, save_llama(tmp_path / "base"), name)[1]
    for other in others:
        # Advantages add up to zero, so a loss can be tiny.
        assert other[0] == pytest.approx({key: ddp[0][key] for key in other[0]}, rel=1e-3, abs=1e-6)
        torch.testing.assert_close(other[1], ddp[1], rtol=0, atol=1e-5)


def follows_ddp_by_default(root, base, build, kinds, **settings):
    settings |= {"eval_strategy": "no", "gradient_accumulation_steps": 1, "adapter": lora}
    with mock.patch.dict(NO_INDUCTOR, compile_kwargs={}):
        ddp, found = (finish(build(kind, root / kind.__module__, base, **settings)) for kind in kinds)
    assert any(unit.bindings and unit.options.inductor for unit in compiled_units)
    assert ddp[0]["grad_norm", 1] > 0
    assert found[0] == pytest.approx(ddp[0], rel=1e-4, abs=1e-6)
    torch.testing.assert_close(found[1], ddp[1], rtol=0, atol=1e-5)


@pytest.mark.long
@pytest.mark.inductor
def test_with_the_default_options(tmp_path):
    case = functools.partial(follows_ddp_by_default, tmp_path, save_llama(tmp_path / "base"))
    # Each sees one length, and so compiles once.
    dpo = functools.partial(case, dpo_trainer, (trl.DPOTrainer, DPOTrainer), max_steps=2, pad_to_multiple_of=32)
    run_cases(2, dpo, functools.partial(case, grpo_trainer, (trl.GRPOTrainer, GRPOTrainer), max_steps=1), timeout=550)


def _others(root, base, name):
    class Distilling(transformers.Trainer):
        def __init__(self, teacher, **kwargs):
            super().__init__(**kwargs)
            self.ref_model = self.accelerator.prepare_model(teacher, evaluation_mode=True)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with torch.no_grad():
                target = self.ref_model(**inputs).logits
            loss = ((outputs := model(**inputs)).logits - target).square().mean()
            return (loss, outputs) if return_outputs else loss

    def make(kind, folder):
        if name == "own":
            args = transformers.TrainingArguments(str(folder), **SETTINGS)
            return kind(
                llama(1, layers=2), model=llama(), args=args, train_dataset=rows(24), eval_dataset=rows(4), **ours(kind)
            )
        args = getattr(trl, f"{name}Config")(str(folder), **SETTINGS, bf16=False)
        torch.manual_seed(0)
        data = {"train_dataset": pairs(24), "eval_dataset": pairs(4), "processing_class": tokenizer()}
        return kind(base, args=args, **data, **ours(kind))

    stock = Distilling if name == "own" else getattr(trl, f"{name}Trainer")
    return [finish(make(kind, root / str(n))) for n, kind in enumerate((adapt(stock), stock))]


@pytest.mark.long
@pytest.mark.parametrize("name", ["own", *(pytest.param(name, marks=pytest.mark.slow) for name in ("KTO", "Reward"))])
def test_any_trainer_can_be_adapted(tmp_path, name):
    assert_follows(*on_ranks(_others, 2, tmp_path, save_llama(tmp_path / "base"), name)[1])


def test_adapt_takes_only_trainers_and_each_once():
    assert adapt(DPOTrainer) is DPOTrainer is adapt(trl.DPOTrainer)
    with pytest.raises(TypeError, match=r"subclass of transformers\.Trainer"):
        adapt(dict)


def _to_vllm(root, base):
    """TRL's own `sync_weights` and client. The engine, its HTTP server and its NCCL group are stand-ins."""
    from trl.generation import vllm_client, vllm_generation

    received, requests = {}, []

    def start(engine):
        client = engine.vllm_client = object.__new__(vllm_client.VLLMClient)
        vars(client).update(base_url="", communicator=None, _preserved=[], _updating_weights=False)
        client._post = lambda url, **kwargs: requests.append((url, kwargs))
        client.reset_prefix_cache = client.reset_encoder_cache = lambda: None
        runner = SimpleNamespace(model=SimpleNamespace(load_weights=received.update))
        # TRL calls this one from 1.21 on.
        runner.reload_weights = lambda weights_iterator, **_: received.update(weights_iterator)
        worker = SimpleNamespace(model_runner=runner)
        engine.llm = mock.Mock(**{"llm_engine.model_executor.driver_worker": worker})

    sender = {
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "packed_nccl_broadcast_producer": lambda iterator, **_: received.update(iterator),
    }
    for mode in ("colocate", "server"):
        plain = peft.get_peft_model(llama(), peft.LoraConfig(init_lora_weights=False))
        with (
            mock.patch.object(vllm_generation.VLLMGeneration, "_init_vllm", start),
            mock.patch.dict(vars(vllm_client), sender),
        ):
            settings = {"use_vllm": True, "vllm_mode": mode, "vllm_importance_sampling_correction": False}
            args = trl.GRPOConfig(str(root), **SETTINGS, bf16=False, num_generations=2, **settings)
            data = {"train_dataset": pairs(8), "eval_dataset": pairs(2), "processing_class": tokenizer()}
            trainer = GRPOTrainer(
                copy.deepcopy(plain), length, args, **data, shard_kwargs={"param_dtype": torch.bfloat16}
            )
            trainer._wrap_model(trainer.model)
            received.clear()
            trainer.vllm_generation.sync_weights()
        expected = {name: one.detach().bfloat16() for name, one in plain.merge_and_unload().named_parameters()}
        torch.testing.assert_close(received, expected if mode == "colocate" or dist.get_rank() == 0 else {})
    if dist.get_rank() == 0:
        (announced,) = (kwargs["json"]["update_info"] for url, kwargs in requests if url == "/update_weights")
        assert announced["names"] == [*received] and announced["shapes"] == [[*one.shape] for one in received.values()]


def test_grpo_streams_merged_weights_through_trls_client(tmp_path):
    on_ranks(_to_vllm, 2, tmp_path, save_llama(tmp_path / "base"))


def _to_a_server_that_takes_lora(root):
    """TRL's own engine. Its client is a stand-in, which reads each adapter as the server would."""
    from trl.generation import vllm_generation

    loaded, client = {}, mock.Mock()
    client.get_server_info.return_value = {
        "lora_config": {"max_lora_rank": 8, "max_loras": 2},
        "parallel_config": {"data_parallel_size": 1},
    }
    client.load_lora_adapter = lambda name, path: loaded.update({name: stored(Path(path))})
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    for number, sharding in enumerate(({}, {"offload": True, "param_dtype": torch.bfloat16})):
        plain = peft.get_peft_model(llama(), config)
        with mock.patch.multiple(vllm_generation, VLLMClient=lambda **_: client, is_vllm_available=lambda **_: True):
            settings = {"use_vllm": True, "vllm_mode": "server", "vllm_importance_sampling_correction": False}
            args = trl.GRPOConfig(str(root / str(number)), **SETTINGS, bf16=False, num_generations=2, **settings)
            data = {"train_dataset": pairs(8), "eval_dataset": pairs(2), "processing_class": tokenizer()}
            trainer = GRPOTrainer(copy.deepcopy(plain), length, args, **data, shard_kwargs=sharding, **NO_INDUCTOR)
        assert trainer.vllm_generation.lora_sync and is_sharded(trainer._wrap_model(trainer.model))
        for version in (1, 2):
            for model in (plain, trainer.model):
                optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], weight_decay=90)
                for one in optimizer.param_groups[0]["params"]:
                    one.grad = torch.ones_like(one)
                optimizer.step()
            trainer.vllm_generation.sync_weights()
            expected = {f"trl-policy-v{version}": peft.get_peft_model_state_dict(plain)}
            torch.testing.assert_close(loaded, expected if dist.get_rank() == 0 else {})
            loaded.clear()
        assert is_sharded(trainer.model)


def test_grpo_gives_whole_adapters_to_a_server_that_takes_lora(tmp_path):
    on_ranks(_to_a_server_that_takes_lora, 2, tmp_path)


class OwnFormat(transformers.Trainer):
    """As sentence-transformers' trainer does, it has the model write itself."""

    def _save(self, output_dir=None, state_dict=None):
        torch.save(self.model.state_dict(), f"{output_dir}/own.pt")


def _save_own_format(folder):
    args = transformers.TrainingArguments(folder, use_cpu=True)
    trainer = adapt(OwnFormat)(llama(), args, **NO_INDUCTOR)
    trainer.save_model()
    assert is_sharded(trainer.model)


def test_an_adapted_trainer_saves_in_its_own_format(tmp_path):
    on_ranks(_save_own_format, 2, str(tmp_path))
    torch.testing.assert_close(torch.load(tmp_path / "own.pt"), llama().state_dict())
