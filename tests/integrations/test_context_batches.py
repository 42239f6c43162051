"""With `context_ranks`, a trainer follows the stock one on as many ranks as there are groups."""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch

from tests.integrations.common import (
    NO_INDUCTOR,
    SETTINGS,
    assert_follows,
    llama,
    on_ranks,
    rows,
    save_llama,
    tokenizer,
    train_and_save,
    transformers,
)
from tests.integrations.test_sft_trainer import texts, trl
from yafsdp_compile import explain, integrations

pytestmark = pytest.mark.extras
COUNTS = (
    "num_input_tokens_seen",
    "num_tokens",
    "mean_token_accuracy",
    "eval_mean_token_accuracy",
    "eval_rows",
    "epoch",
)


def count_rows(prediction):
    return {"rows": float(prediction.label_ids.clip(0).sum() + prediction.predictions.argmax(-1).sum())}


def train(name, folder, ranks):
    ours = {"shard_kwargs": {"context_ranks": ranks}, **NO_INDUCTOR} if ranks else {}
    settings = {**SETTINGS, "include_num_input_tokens_seen": "all", "max_steps": 2}
    if name == "sft":
        args = trl.SFTConfig(str(folder), **settings, bf16=False, packing=True, max_length=39, pad_to_multiple_of=39)
        data = {"train_dataset": texts(40), "eval_dataset": texts(9), "processing_class": tokenizer()}
        trainer = (integrations.SFTTrainer if ranks else trl.SFTTrainer)(llama(), args, **data, **ours)
    else:
        args = transformers.TrainingArguments(str(folder), **settings)
        data = {"train_dataset": rows(24), "eval_dataset": rows(5, 1), "compute_metrics": count_rows}
        (model := llama()).config.use_cache = False
        trainer = (integrations.Trainer if ranks else transformers.Trainer)(model, args, **data, **ours)
    result = train_and_save(trainer, None, sharded=bool(ranks))
    assert not ranks or any("all_to_all" in one.graphs.forward.code for one in explain(trainer.model).regions)
    counts = {(key, log["step"]): log[key] for log in trainer.state.log_history for key in COUNTS if key in log}
    return result, counts | {"batch": trainer.get_total_train_batch_size(args)}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "groups"), [("sft", 1), ("trainer", 2), pytest.param("sft", 2, marks=pytest.mark.slow)]
)
def test_losses_weights_and_counts(tmp_path, name, groups):
    ours = on_ranks(train, 2 * groups, name, tmp_path / "ours", 2)[-1]
    theirs = on_ranks(train, groups, name, tmp_path / "theirs", None)[-1]
    assert_follows(ours[0], theirs[0])
    assert ours[1] == pytest.approx(theirs[1]) and len(ours[1]) > 4


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


def batches_under_accelerate(settings):
    os.environ["YAFSDP_CONFIG"] = settings
    accelerator = integrations.Accelerator(cpu=True)
    found = [[*accelerator.prepare(torch.utils.data.DataLoader(data, 2))] for data in (range(8), Stream())]
    loader, seen = accelerator.prepare(torch.utils.data.DataLoader(range(7), 2)), []
    for batch in loader:
        seen += accelerator.gather_for_metrics(batch).tolist()
        assert accelerator.gather_for_metrics(batch.tolist()) == accelerator.gather_for_metrics(batch).tolist()
    return [torch.cat(batches).tolist() for batches in found], seen


def test_accelerate_gives_a_group_one_batch_and_counts_it_once(tmp_path):
    (file := tmp_path / "settings.yaml").write_text("context_ranks: 2\n")
    first, second = (([own] * 2, [*range(7)]) for own in ([0, 1, 4, 5], [2, 3, 6, 7]))
    assert on_ranks(batches_under_accelerate, 4, str(file)) == [first, first, second, second]


def the_example(root, ranks):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune_long.py"))["main"]
    flags = (
        f"--use_cpu --bf16 false --no_inductor --max_steps 3 --logging_steps 1 --max_length 700 --context_ranks {ranks}"
    )
    main([*flags.split(), "--model", str(root / "base"), "--output_dir", str(root / str(ranks))])


@pytest.mark.slow
def test_the_example_on_two_ranks_follows_one(tmp_path):
    save_llama(tmp_path / "base")
    for ranks in (1, 2):
        on_ranks(the_example, ranks, tmp_path, ranks)
    one, two = (json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"] for name in "12")
    assert [log["loss"] for log in two[:3]] == pytest.approx([log["loss"] for log in one[:3]], rel=1e-4)
