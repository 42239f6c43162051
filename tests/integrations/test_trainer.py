"""`Trainer` against transformers' own under DDP."""

import copy
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from tests.harness import run_cases
from tests.integrations.common import (
    NO_INDUCTOR,
    SETTINGS,
    assert_follows,
    curve,
    llama,
    on_ranks,
    rows,
    stored,
    train_and_save,
    transformers,
    whole,
)
from yafsdp_compile import load, shard, unsharded
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.integrations import Trainer

pytestmark = pytest.mark.extras
STOCK = transformers.Trainer


def make(kind, folder, model, ours=NO_INDUCTOR, more=None, **settings):
    args = transformers.TrainingArguments(str(folder), **{**SETTINGS, **settings})
    # Seven rows do not divide among the ranks.
    data = {"train_dataset": rows(24), "eval_dataset": rows(7, seed=1)}
    return kind(model, args, **data, **(more or {}), **({} if kind is STOCK else ours))


def run(kind, folder, model, resume=None, **settings):
    trainer = make(kind, folder, model, **settings)
    return train_and_save(trainer, resume, sharded=kind is not STOCK)


def has_compiled():
    return any(region.bindings for region in compiled_units)


def _recipe(root):
    common = {"gradient_checkpointing": True}
    ours = {**common, "torch_compile_backend": "yafsdp"}
    offloaded = {**common, "ours": {**NO_INDUCTOR, "shard_kwargs": {"offload": True}}}
    runs = {
        "ddp": run(STOCK, root / "ddp", llama(), **common),
        "ours": run(Trainer, root / "ours", llama(), **ours),
        "resumed": run(Trainer, root / "resumed", llama(1), root / "ours/checkpoint-2", **ours),
        "moved": run(Trainer, root / "moved", llama(1), root / "ddp/checkpoint-2", **ours),
        "offloaded": run(Trainer, root / "offloaded", llama(1), root / "ours/checkpoint-2", **offloaded),
    }
    assert has_compiled()
    return runs, _refusals(root / "refused"), _stock_misuse(root / "stock")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    root = tmp_path_factory.mktemp("trainer")
    return root, *on_ranks(_recipe, 2, root)[1]


def test_training_follows_ddp(recipe):
    _, runs, *_ = recipe
    assert all(value > SETTINGS["max_grad_norm"] for (key, _), value in runs["ddp"][0].items() if key == "grad_norm")
    assert_follows(runs["ours"], runs["ddp"])


@pytest.mark.parametrize("name", ["resumed", "moved", "offloaded"])
def test_resuming_continues_the_curve(recipe, name):
    _, runs, *_ = recipe
    assert_follows(runs[name], runs["ddp"])


def test_the_saved_model_opens_in_transformers(recipe):
    root, runs, *_ = recipe
    reopened = transformers.AutoModelForCausalLM.from_pretrained(root / "ours")
    torch.testing.assert_close(whole(reopened), runs["ours"][1], rtol=0, atol=0)
    assert stored(root / "ours").keys() == stored(root / "ddp").keys()
    files = {name: {path.stem for path in (root / name / "checkpoint-2").iterdir()} for name in ("ours", "ddp")}
    assert files["ours"] == files["ddp"]


class Tagger(nn.Module):
    """Not a transformers model. It has a layer that is never used, and first dimensions of 1 and 7."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(256, 7)
        self.unused = nn.Linear(7, 7)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)) for _ in range(2))
        self.head = nn.Linear(7, 1)

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = layer(x).tanh()
        scores = self.head(x).squeeze(-1)
        return {"loss": (scores - labels / 100).square().mean(), "scores": scores}


def _message(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def _refusals(folder):
    def attempt(ours=NO_INDUCTOR, resume=None, **settings):
        return _message(lambda: make(Trainer, folder, Tagger(), ours, **settings).train(resume))

    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("across", "alone"))["alone"]
    found = {
        "Name 'yafsdp'": attempt(torch_compile_backend="aot_eager"),
        "Leave the mode out": attempt(torch_compile_mode="reduce-overhead"),
        "Did you mean 'param_dtype'": attempt({"shard_kwargs": {"params_dtype": torch.bfloat16}}),
        "Did you mean 'inductor'": attempt({"compile_kwargs": {"options": {"inducter": False}}}),
        "mesh of all ranks": attempt({"shard_kwargs": {"mesh": alone}}),
        "bf16_full_eval would cast": attempt(bf16_full_eval=True),
        "save_on_each_node": attempt(save_on_each_node=True),
        "fsdp is turned on": attempt(fsdp=True),
        "use_cpu=True": attempt(use_cpu=False) if not torch.accelerator.is_available() else "use_cpu=True",
        "has no model.safetensors": attempt(resume=str(folder)),
        "none of the model's names": attempt(resume=str(folder.parent / "ddp/checkpoint-2")),
    }
    run(STOCK, folder, Tagger(), max_steps=2)
    frozen = Tagger()
    frozen.head.requires_grad_(False)
    found["Train the same parameters"] = _message(lambda: make(Trainer, folder, frozen).train(True))
    return found


def test_refusals_name_the_remedy(recipe):
    assert {words: message for words, message in recipe[2].items() if words not in message} == {}


class LenientTagger(Tagger):
    """The stock trainer passes a compiled model arguments for the loss, since it cannot see the signature."""

    def forward(self, input_ids, labels, **_):
        return super().forward(input_ids, labels)


def _stock_misuse(folder):
    compiled = torch.compile(LenientTagger(), backend="yafsdp", options={"inductor": False})
    return {
        "named": _message(lambda: make(STOCK, folder, Tagger(), torch_compile_backend="yafsdp")),
        "compiled": _message(make(STOCK, folder, compiled, remove_unused_columns=False).train),
        "sharded": _message(make(STOCK, folder, shard(Tagger())).train),
    }


def test_the_stock_trainer_never_reduces_twice(recipe):
    found = recipe[3]
    # docs/trainers.md quotes this, since Accelerate raises it before any of our code runs.
    assert "'YAFSDP' is not a valid DynamoBackend" in found["named"]
    assert "yafsdp_compile.integrations" in found["compiled"]
    # DDP cannot broadcast shards.
    assert "shard" in found["sharded"].lower()


def _in_twelves(kind, folder, seed, **settings):
    """Takes the same 12 rows for a step on 1, 2 or 3 ranks."""
    size = {"per_device_train_batch_size": 12 // dist.get_world_size(), "gradient_accumulation_steps": 1}
    return run(kind, folder, Tagger(seed), **size, eval_strategy="no", **settings)


def _start(root):
    _in_twelves(Trainer, root / "start", 0)


def _resume(root):
    return _in_twelves(Trainer, root / "end", 1, resume=root / "start/checkpoint-2"), _in_twelves(
        STOCK, root / "ddp", 0
    )


def test_resuming_on_another_number_of_ranks(tmp_path):
    on_ranks(_start, 3, tmp_path)
    assert_follows(*on_ranks(_resume, 2, tmp_path)[0])


class Factored(torch.optim.Optimizer):
    """Its state has another shape than the parameter, and is a partial sum over the ranks."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                energy = p.grad.square().sum().repeat(2)
                state = self.state[p]
                state["energy"] = state["energy"] + energy if state else energy
                p.sub_(p.grad.div_((state["energy"].sum() + 1e-4).sqrt()), alpha=group["lr"])


KINDS = (Trainer, STOCK)


def follows(root, only_ours=(), **settings):
    pair = (
        run(Trainer, root / "ours", Tagger(), **settings, **dict(only_ours)),
        run(STOCK, root / "ddp", Tagger(), **settings),
    )
    assert_follows(*pair)
    return pair


def the_best_model_is_loaded(root):
    ours, _ = follows(root, load_best_model_at_end=True, greater_is_better=True, save_total_limit=1)
    torch.testing.assert_close(stored(root / "ours/checkpoint-2"), ours[1])


def unclipped(root):
    follows(root, {"torch_compile": True}, max_grad_norm=0.0, eval_on_start=True)


def sgd(root):
    follows(root, optim="sgd")


def a_factored_optimizer_resumes(root):
    factored = {"optimizer_cls_and_kwargs": (Factored, {"lr": 0.02})}
    _, ddp = follows(root, more=factored)
    for name in ("ours", "ddp"):
        assert_follows(
            run(Trainer, root / f"{name}-again", Tagger(1), root / name / "checkpoint-2", more=factored), ddp
        )


def own_optimizer(root):
    def own():
        model = Tagger()
        return {"model": model, "more": {"optimizers": (torch.optim.Adagrad(model.parameters(), eps=0.01), None)}}

    assert_follows(*(run(kind, root / str(n), **own()) for n, kind in enumerate(KINDS)))


def model_init(root):
    more = {"model_init": lambda: Tagger()}
    assert_follows(*(run(kind, root / str(n), None, more=more) for n, kind in enumerate(KINDS)))


def compiled_by_the_user(root):
    plain, earlier = run(STOCK, root / "plain", Tagger()), set(compiled_units)
    compiled = torch.compile(Tagger(), backend="yafsdp", options={"inductor": False})
    assert_follows(run(Trainer, root / "compiled", compiled, ours={}), plain)
    assert not any(region.options.inductor for region in compiled_units if region.bindings and region not in earlier)
    with mock.patch.dict(os.environ, ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION="true"):
        assert_follows(run(Trainer, root / "regional", model := Tagger()), plain)
        assert all(layer._compiled_call_impl for layer in model.layers)


def trains_twice_and_predicts(root):
    assert_follows(*(_train_twice_and_predict(kind, root / str(n)) for n, kind in enumerate(KINDS)))


def _train_twice_and_predict(kind, folder):
    trainer = make(kind, folder, Tagger())
    # A stock trainer that has evaluated takes its model for prepared, and then trains it without DDP.
    before = (make(kind, folder, Tagger()) if kind is STOCK else trainer).evaluate()["eval_loss"]
    transformers.set_seed(0)
    trainer.train()
    trainer.train()
    scores = torch.tensor(trainer.predict(rows(7, seed=2)).predictions)
    return {**curve(trainer.state.log_history), ("before", 9): before}, {**whole(trainer.model), "scores": scores}


@pytest.mark.long
def test_other_settings_follow_ddp(tmp_path):
    cases = [
        the_best_model_is_loaded,
        unclipped,
        sgd,
        a_factored_optimizer_resumes,
        own_optimizer,
        model_init,
        compiled_by_the_user,
        trains_twice_and_predicts,
    ]
    run_cases(2, *(functools.partial(case, tmp_path / case.__name__) for case in cases), timeout=400)


def _precisions(root):
    halved = {**NO_INDUCTOR, "shard_kwargs": {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}}
    return [
        run(STOCK, root / "fp32", llama()),
        run(STOCK, root / "ddp", llama(), bf16=True),
        run(Trainer, root / "ours", llama(), bf16=True),
        run(Trainer, root / "halved", llama(), ours=halved, bf16=True),
    ]


@pytest.mark.slow
def test_bf16(tmp_path):
    fp32, ddp, ours, halved = on_ranks(_precisions, 2, tmp_path)[0]
    assert ours[0]["loss", 1] == pytest.approx(ddp[0]["loss", 1], rel=1e-6)
    assert ours[0]["loss", 1] != pytest.approx(fp32[0]["loss", 1], rel=1e-6)
    assert_follows(ours, ddp, 1e-2)
    assert_follows(halved, ddp, 2e-2)
    assert {tensor.dtype for tensor in stored(tmp_path / "halved").values()} == {torch.float32}


def _from_meta(root):
    with torch.device("meta"):
        model = llama()
    load(shard(model), root / "start")
    return run(Trainer, root / "ours", model), run(STOCK, root / "ddp", llama())


@pytest.mark.long
def test_a_model_from_the_meta_device(tmp_path):
    llama().save_pretrained(tmp_path / "start")
    assert_follows(*on_ranks(_from_meta, 2, tmp_path)[0])


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """As in docs/trainers.md."""

    def evaluation_loop(self, *args, **kwargs):
        with unsharded(shard(self.model)):
            return super().evaluation_loop(*args, **kwargs)


def _generate(root):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 23, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    tokens = {"vocab_size": 256, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **tokens))
    results = []
    for kind, ours in ((Seq2SeqTrainer, NO_INDUCTOR), (transformers.Seq2SeqTrainer, {})):
        args = transformers.Seq2SeqTrainingArguments(str(root), **SETTINGS, predict_with_generate=True)
        trainer = kind(copy.deepcopy(model), args, train_dataset=rows(24), eval_dataset=rows(4), **ours)
        trainer.train()
        generated = trainer.predict(rows(4), max_new_tokens=2 + 5 * dist.get_rank()).predictions
        results.append((curve(trainer.state.log_history), {**whole(trainer.model), "tokens": torch.tensor(generated)}))
    return results


@pytest.mark.slow
def test_another_subclass_generates_unevenly(tmp_path):
    assert_follows(*on_ranks(_generate, 2, tmp_path)[0])


def _through_inductor(root):
    runs = run(Trainer, root / "ours", llama(), ours={}), run(STOCK, root / "ddp", llama())
    assert any(region.bindings and region.options.inductor for region in compiled_units)
    return runs


@pytest.mark.long
@pytest.mark.inductor
def test_through_inductor(tmp_path):
    assert_follows(*on_ranks(_through_inductor, 2, tmp_path, timeout=550)[0])


def _alone(root):
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    results = []
    for kind, seed, resume in ((STOCK, 0, None), (Trainer, 0, None), (Trainer, 1, str(root / "checkpoint-2"))):
        trainer = make(kind, root, Tagger(seed))
        trainer.train(resume)
        results.append((curve(trainer.state.log_history), whole(trainer.model)))
    return results


def test_a_single_process(tmp_path):
    stock, ours, resumed = on_ranks(_alone, 1, tmp_path)[0]
    assert_follows(ours, stock)
    assert_follows(resumed, stock)
