"""Short runs that between them set every argument which changes the loss, the batches or the schedule."""

import functools
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from tests.harness import run_cases
from tests.integrations.common import NO_INDUCTOR, SETTINGS, llama, rows, tokenizer, transformers, whole
from yafsdp_compile import integrations
from yafsdp_compile.backend.compiled_unit import compiled_units

datasets, trl = map(pytest.importorskip, ("datasets", "trl"))


@dataclass
class Recipe:
    """`parts` gives the trainer's other arguments. One that `resumes` runs again from its second step."""

    settings: dict
    parts: object = dict
    resumes: bool = False
    model: object = llama
    trainer: str = "Trainer"
    config: str = "TrainingArguments"


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def masking(examples):
    batch = transformers.default_data_collator(examples)
    hidden = torch.rand(batch["labels"].shape) < random.uniform(0.1, 0.4)
    hidden[:, -1] = False
    return {**batch, "labels": batch["labels"].masked_fill(hidden, -100)}


def with_sizes():
    def without_size(examples):
        return transformers.default_data_collator([{k: v for k, v in one.items() if k != "size"} for one in examples])

    data = datasets.Dataset.from_list([{**row, "size": 1 + n * 7 % 11} for n, row in enumerate(rows(23))])
    return {"train_dataset": data, "data_collator": without_size}


def checksum(prediction):
    """It depends on each row and on their order."""
    parts = prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses
    total = 0.0
    for part in (one for one in parts if one is not None):
        values = torch.cat([torch.as_tensor(one).flatten() for one in part]).double()
        total += float((values.abs() * torch.arange(len(values))).mean())
    return {"checksum": total}


def running_checksum():
    seen = []

    def compute(prediction, compute_result):
        seen.append(checksum(prediction)["checksum"])
        return {"checksum": sum(seen)}

    return {"compute_metrics": compute}


def squared_error(outputs, labels, num_items_in_batch):
    return (outputs.logits[..., 0] - labels / 100).square().sum() / num_items_in_batch


TRAINER = {
    "label smoothing": Recipe(
        {
            "label_smoothing_factor": 0.1,
            "lr_scheduler_type": "cosine_with_min_lr",
            "lr_scheduler_kwargs": {"min_lr_rate": 0.3},
            "warmup_steps": 0.25,
            "adam_beta1": 0.7,
            "adam_beta2": 0.9,
            "seed": 3,
            "data_seed": 5,
            "include_num_input_tokens_seen": "all",
            "eval_on_start": True,
            "logging_nan_inf_filter": False,
        }
    ),
    "streams": Recipe(
        {"max_steps": 3, "optim": "adagrad", "learning_rate": 1e-4},
        lambda: {"train_dataset": Stream(rows(24)), "eval_dataset": Stream(rows(5, 1))},
        resumes=True,
    ),
    "masks in workers": Recipe(
        {
            "dataloader_num_workers": 1,
            "dataloader_persistent_workers": True,
            "dataloader_prefetch_factor": 3,
            "dataloader_multiprocessing_context": "fork",
            "dataloader_in_order": False,
            "optim": "sgd",
            "optim_args": "momentum=0.5",
        },
        lambda: {"data_collator": masking},
    ),
    "epochs by length": Recipe(
        {
            "max_steps": -1,
            "num_train_epochs": 1.5,
            "dataloader_drop_last": True,
            "train_sampling_strategy": "group_by_length",
            "length_column_name": "size",
            "remove_unused_columns": False,
            "average_tokens_across_devices": False,
            "optim": "adafactor",
            "eval_delay": 3,
        },
        with_sizes,
        resumes=True,
    ),
    "rebalanced": Recipe(
        {
            "train_sampling_strategy": "batch_rebalance",
            "optim": "rmsprop",
            "optim_args": "eps=0.01",
            "auto_find_batch_size": True,
            "ignore_data_skip": True,
            "restore_callback_states_from_checkpoint": True,
            "prediction_loss_only": True,
            "ddp_broadcast_buffers": False,
            "ddp_find_unused_parameters": False,
        },
        resumes=True,
    ),
    "metrics": Recipe(
        {
            "include_for_metrics": ["inputs", "loss"],
            "eval_accumulation_steps": 1,
            "eval_do_concat_batches": False,
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
            "eval_steps": 1,
            "load_best_model_at_end": True,
            "metric_for_best_model": "loss",
            "greater_is_better": True,
            "optim": "adamw_torch",
        },
        lambda: {"compute_metrics": checksum},
    ),
    "own loss, split batches": Recipe(
        {
            "accelerator_config": {"split_batches": True, "dispatch_batches": True},
            "per_device_train_batch_size": 4,
            "batch_eval_metrics": True,
            "label_names": ["labels"],
        },
        lambda: {"compute_loss_func": squared_error, **running_checksum()},
    ),
    "objects": Recipe(
        {"eval_use_gather_object": True, "max_steps": 2, "gradient_checkpointing": True}
        | {"gradient_checkpointing_kwargs": {"use_reentrant": False}},
        lambda: {"compute_metrics": lambda prediction: {"rows": len(prediction.predictions)}},
    ),
    "noise": Recipe(
        {
            "neftune_noise_alpha": 5.0,
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"every_n_layers": 1},
            "use_cache": True,
            "full_determinism": True,
        }
    ),
}


def texts(count):
    return datasets.Dataset.from_list([{"words": f"{n} and {n * 37}" + "!" * (n % 9)} for n in range(count)])


def completions(count):
    return datasets.Dataset.from_list([{"prompt": f"{n} is", "completion": " so" * (1 + n % 4)} for n in range(count)])


def chats(count):
    turns = [[("user", f"{n}?"), ("assistant", "yes" + "!" * (n % 5))] for n in range(count)]
    return datasets.Dataset.from_list([{"messages": [{"role": r, "content": c} for r, c in one]} for one in turns])


def preferences(count):
    pairs = [{"prompt": f"{n} is", "chosen": f" {n}" + "!" * (n % 7), "rejected": " no"} for n in range(count)]
    return datasets.Dataset.from_list(pairs)


def of(data, template=None):
    def parts():
        words = tokenizer()
        words.chat_template = template or words.chat_template
        return {"train_dataset": data(40), "eval_dataset": data(9), "processing_class": words}

    return parts


def mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    experts = {"num_key_value_heads": 1, "num_local_experts": 3, "vocab_size": 257, "initializer_range": 0.2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **experts))


def judge():
    config = llama().config
    config.num_labels = 1
    return transformers.LlamaForSequenceClassification(config)


def of_trl(name, settings, parts, **more):
    return Recipe(
        {"bf16": False, "max_steps": 2, **settings}, parts, **more, trainer=f"{name}Trainer", config=f"{name}Config"
    )


_MARKED = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<eos>"
    "{% endgeneration %}{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
_PADDED = {"pad_to_multiple_of": 32}
SFT = {
    "label smoothing": of_trl(
        "SFT", {"label_smoothing_factor": 0.1, "completion_only_loss": False, **_PADDED}, of(completions)
    ),
    "packed, dft": of_trl(
        "SFT",
        {"packing": True, "eval_packing": False, "max_length": 32, "shuffle_dataset": True, "loss_type": "dft"}
        | {"dataset_text_field": "words", "include_num_input_tokens_seen": "non_padding", **_PADDED},
        of(texts),
    ),
    "wrapped, by rank": of_trl(
        "SFT",
        {"packing": True, "packing_strategy": "wrapped", "max_length": 13, "average_tokens_across_devices": False}
        | {"dataset_text_field": "words", "eos_token": "!", "pad_token": "?"},
        of(texts),
    ),
    "padding free": of_trl(
        "SFT",
        {"padding_free": True, "assistant_only_loss": True, "max_length": None, "pad_to_multiple_of": 64},
        of(chats, _MARKED),
    ),
    "experts, cut": of_trl(
        "SFT",
        {"router_aux_loss_coef": 0.5, "max_length": 7, "truncation_mode": "keep_end", "dataset_text_field": "words"},
        of(texts),
        model=mixtral,
    ),
}


def with_reference():
    return {**of(preferences)(), "ref_model": llama(1)}


OTHERS = {
    "DPO": of_trl("DPO", _PADDED, with_reference),
    "KTO": of_trl("KTO", _PADDED, with_reference),
    "Reward": of_trl("Reward", _PADDED, of(preferences), model=judge),
    "Seq2Seq": Recipe(
        {"predict_with_generate": True, "generation_max_length": 11, "max_steps": 2},
        lambda: {"compute_metrics": checksum},
        trainer="Seq2SeqTrainer",
        config="Seq2SeqTrainingArguments",
    ),
}
_TIMES = ("runtime", "per_second", "preparation_time")


def follow(recipe, folder, shard_kwargs=None, **more):
    """Every logged figure and the final weights, of the stock trainer or with `shard_kwargs` of ours."""
    torch.compiler.reset()
    library = transformers if hasattr(transformers, recipe.trainer) else trl
    kind, ours, earlier, logs = getattr(library, recipe.trainer), {}, set(compiled_units), {}
    if shard_kwargs is not None:
        kind = getattr(integrations, recipe.trainer, None) or integrations.adapt(kind)
        ours = {"shard_kwargs": shard_kwargs, **NO_INDUCTOR, **more}
    for resume in (None, str(folder / "checkpoint-2"))[: 1 + recipe.resumes]:
        args = getattr(library, recipe.config)(str(folder), **{**SETTINGS, **recipe.settings})
        parts = {"train_dataset": rows(24), "eval_dataset": rows(7, 1), **recipe.parts()}
        trainer = kind(model=recipe.model(), args=args, **parts, **ours)
        trainer.train(resume)
        trainer.accelerator.wait_for_everyone()
        for log in trainer.state.log_history:
            logs |= {(bool(resume), log["step"], key): log[key] for key in log if not key.endswith(_TIMES)}
    torch.use_deterministic_algorithms(False)
    assert not ours or any(unit.bindings for unit in set(compiled_units) - earlier)
    return logs | {"batch": trainer.get_total_train_batch_size(args)}, whole(trainer.model)


def run_stock(recipes, name, root):
    result = follow(globals()[recipes][name], root / name)
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.save(result, root / f"{name}.pt")


def follows_the_saved(recipes, name, root, shard_kwargs):
    ours = follow(globals()[recipes][name], root / name / "ours", shard_kwargs)
    if dist.get_rank() == dist.get_world_size() - 1:
        assert_same(ours, torch.load(root / f"{name}.pt", weights_only=False))


def all_follow(recipes, names, root, ranks, stock_ranks, shard_kwargs):
    """Runs the stock trainer on each recipe, and then ours. `recipes` is the name of one of the tables above."""
    run_cases(stock_ranks, *(functools.partial(run_stock, recipes, name, root) for name in names))
    cases = (functools.partial(follows_the_saved, recipes, name, root, shard_kwargs) for name in names)
    run_cases(ranks, *cases, timeout=500)


def assert_same(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], rel=2e-4, abs=1e-6)
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=2e-5)
