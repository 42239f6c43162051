"""A context group is one device: in samplers, seeds, workers, schedulers, generation and evaluation."""

import functools
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.harness import run_cases
from tests.integrations import recipes
from tests.integrations.common import llama, on_ranks, rows, tokenizer, transformers
from tests.integrations.recipes import Stream, trl
from yafsdp_compile import ShardingError, integrations, shard

pytestmark = pytest.mark.extras
accelerate, numpy = map(pytest.importorskip, ("accelerate", "numpy"))
PAIRS = {"context_ranks": 2}

FIRST = ["streams", "masks in workers"]
# The backend refuses to divide the tokens at NEFTune's noise.
REST = [name for name in recipes.TRAINER if name not in (*FIRST, "noise")]
CASES = [
    pytest.param("TRAINER", FIRST, 1, marks=pytest.mark.long, id="streams and workers"),
    pytest.param("TRAINER", REST, 1, marks=pytest.mark.sweep, id="Trainer"),
    pytest.param("SFT", [*recipes.SFT], 1, marks=pytest.mark.sweep, id="SFTTrainer"),
    pytest.param("OTHERS", [*recipes.OTHERS], 1, marks=pytest.mark.slow, id="other trainers"),
    pytest.param("TRAINER", [*FIRST, "rebalanced"], 2, marks=pytest.mark.slow, id="two groups"),
    pytest.param("OTHERS", ["KTO"], 2, marks=pytest.mark.sweep, id="two groups, other trainers"),
]


@pytest.mark.parametrize(("table", "names", "groups"), CASES)
def test_a_trainer_follows_one_with_a_process_for_each_group(tmp_path, table, names, groups):
    recipes.all_follow(table, names, tmp_path, 2 * groups, groups, PAIRS)


def each(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def paired():
    return integrations.Accelerator(cpu=True, shard_kwargs=PAIRS)


def a_schedule_ends_with_the_epoch():
    accelerator, model, loader = paired(), nn.Linear(3, 3), DataLoader(range(16), 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=len(loader))
    _, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    rates = []
    for _ in loader:
        optimizer.step()
        scheduler.step()
        rates += scheduler.get_last_lr()
    assert rates == pytest.approx([0.75, 0.5, 0.25, 0.0])


def results_count_once():
    accelerator, group = paired(), dist.get_rank() // 2
    assert (accelerator.num_processes, accelerator.process_index) == (2, group)
    assert each((accelerator.is_main_process, accelerator.is_last_process)).count((False, False)) == 2
    own = torch.tensor([1.0 + group])
    assert accelerator.gather(own).tolist() == [1, 2]
    assert [accelerator.reduce(own, kind).item() for kind in ("sum", "mean")] == [3, 1.5]
    with accelerator.split_between_processes([*"abc"], apply_padding=True) as part:
        assert part == [["a", "b"], ["c", "c"]][group]
    if dist.get_rank() == 3:
        accelerator.set_trigger()
    assert accelerator.check_trigger()


def a_stream_is_read_once():
    accelerator = paired()
    loader = accelerator.prepare(DataLoader(Stream(range(11)), 2))
    assert [one for batch in loader for one in accelerator.gather_for_metrics(batch).tolist()] == [*range(11)]
    rest = [batch.tolist() for batch in accelerator.skip_first_batches(loader, 1)]
    assert rest[0] == [[4, 5], [6, 7]][dist.get_rank() // 2]


def a_group_draws_alike():
    accelerator = paired()
    accelerate.utils.set_seed(0, device_specific=True)
    accelerator.prepare(nn.Linear(3, 3))
    for draws in zip(*each((random.random(), numpy.random.rand(), torch.rand(()).item()))):
        assert draws[0] == draws[1] != draws[2] == draws[3]


def only_its_own_model_counts():
    earlier = shard(nn.Linear(3, 3), **PAIRS)
    for model, batches in ((earlier, 4), (nn.Linear(3, 3), 2)):
        assert len(integrations.Accelerator(cpu=True).prepare(DataLoader(range(8)), model)[0]) == batches
    accelerator = integrations.Accelerator(cpu=True)
    accelerator.prepare(DataLoader(range(8)))
    with pytest.raises(ShardingError, match="Prepare the model before its loaders"):
        accelerator.prepare(nn.Linear(3, 3))


def test_under_accelerate():
    run_cases(
        4,
        a_schedule_ends_with_the_epoch,
        results_count_once,
        a_stream_is_read_once,
        a_group_draws_alike,
        only_its_own_model_counts,
    )


class OwnLoader(integrations.Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset)


class OwnLoss(integrations.Trainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


def _refusals(folder):
    args = functools.partial(transformers.TrainingArguments, folder, use_cpu=True)
    prompts = {"train_dataset": recipes.completions(8).select_columns("prompt"), "processing_class": tokenizer()}
    grpo = trl.GRPOConfig(folder, use_cpu=True, bf16=False, num_generations=2)
    with pytest.raises(ShardingError, match=r"GRPOTrainer is not among .* Leave context_ranks out"):
        integrations.GRPOTrainer(llama(), lambda **_: [0.0], grpo, **prompts, shard_kwargs=PAIRS)
    with pytest.raises(ShardingError, match="has its own get_train_dataloader"):
        OwnLoader(shard(llama(), **PAIRS), args(), train_dataset=rows(8))
    late = OwnLoader(llama(), args(), train_dataset=rows(8))
    shard(late.model, **PAIRS)
    with pytest.raises(ShardingError, match="has its own get_train_dataloader"):
        late.train()
    assert OwnLoss(llama(), args(), shard_kwargs=PAIRS).accelerator.num_processes == 1
    assert OwnLoss(llama(), args()).accelerator.num_processes == 2

    theirs, remedy = accelerate.ParallelismConfig(cp_size=2), functools.partial(pytest.raises, match="context_ranks")
    with remedy(ShardingError):
        integrations.Accelerator(cpu=True, parallelism_config=theirs)
    with remedy(ShardingError):
        integrations.Trainer(llama(), args(parallelism_config=theirs))
    launched = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_CP_SIZE": "2"}
    for make in (lambda: integrations.Accelerator(cpu=True), lambda: integrations.Trainer(llama(), args())):
        with mock.patch.dict(os.environ, launched), remedy(ShardingError):
            make()


def test_what_is_not_known_to_be_right_is_refused_at_set_up(tmp_path):
    on_ranks(_refusals, 2, str(tmp_path))
