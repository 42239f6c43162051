"""Counts a steady step of TRL's `SFTTrainer(bf16=True)`: ours, or the stock one with FSDP2."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
import warnings
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from torch._dynamo.utils import counters

from benchmarks.hollow import Log, clock, recording, world
from benchmarks.hollow.counting import GIGABYTES_PER_SECOND, WARM_UP, figures
from benchmarks.hollow.extents import observing
from benchmarks.hollow.fine_tunings import FineTuning
from benchmarks.hollow.work import work_of
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.integrations import SFTTrainer


def train(kind: Any, model: Any, lengths: list[int], settings: dict[str, Any], **arguments: Any) -> Any:
    """The user's script, for one epoch over sequences of these lengths. `kind` is the trainer's class."""
    generator, vocabulary = torch.Generator().manual_seed(0), min(model.config.get_text_config().vocab_size, 100_000)
    rows = [torch.randint(1, vocabulary, (length,), generator=generator).tolist() for length in lengths]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0}))
    with tempfile.TemporaryDirectory() as folder:
        trainer = kind(
            model,
            trl.SFTConfig(folder, bf16=True, num_train_epochs=1, save_strategy="no", disable_tqdm=True, **settings),
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
            processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>"),
            **arguments,
        )
        trainer.train()
    return trainer


class _Recorder(transformers.TrainerCallback):
    """Logs the first steady step, in two parts. Clipping falls into the first. Then it observes a whole step."""

    def __init__(self) -> None:
        self._stack, self.logs, self.seconds = contextlib.ExitStack(), [], 0.0
        self.starts = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.starts.append(time.process_time())
        if state.global_step == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
            self.logs.append(self._stack.enter_context(recording()))
            self.seconds -= time.process_time()
        elif state.global_step > WARM_UP:
            self._stack.close()
            self.logs += [self._stack.enter_context(observing())] if len(self.logs) == 2 else []
            control.should_training_stop = state.global_step > WARM_UP + 1

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == WARM_UP:
            self.seconds += time.process_time()
            self._stack.close()
            self.logs.append(self._stack.enter_context(recording()))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if len(self.logs) == 2:
            self._stack.close()


def count(job: FineTuning, contender: str = "yafsdp") -> tuple[dict[str, Any], Log]:
    warnings.simplefilter("ignore")
    job, recorder = job.as_run_by(contender), _Recorder()
    model, arguments = job.build(), {"callbacks": [recorder]}
    settings = {"per_device_train_batch_size": job.rows, "max_length": job.tokens, "use_liger_kernel": job.liger}
    if contender == "yafsdp":
        arguments |= {"compile_kwargs": {"options": job.options or None}, "shard_kwargs": job.shard}
    else:
        settings |= {"fsdp": True, "torch_compile": contender == "fsdp2-blocks"}
        os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "1"
    if job.lora:
        # The usual targets, which leave stacks of experts alone.
        names = [name for name, one in model.get_decoder().named_modules() if isinstance(one, torch.nn.Linear)]
        targets = sorted({name.rpartition(".")[2] for name in names})
        stacks = ["experts.gate_up_proj", "experts.down_proj"] if job.adapts_experts else None
        arguments["peft_config"] = peft.LoraConfig(r=16, target_modules=targets, target_parameters=stacks)
    # Otherwise the stock trainer would take whatever the memory held for padding, and keep its mask.
    world.compute_indices()
    if job.has_pictures:
        collate = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)
        arguments["data_collator"] = lambda rows: job.with_pictures(model.config, collate(rows))
    batches = torch.distributed.get_world_size() // job.shard.get("context_ranks", 1)
    lengths = [job.tokens] * job.rows * batches * (WARM_UP + 3)
    train(SFTTrainer if contender == "yafsdp" else trl.SFTTrainer, model, lengths, settings, **arguments)
    found = figures(*recorder.logs[:2], [recorder.seconds], step := recorder.logs[2])
    if "expert_ranks" in job.shard:
        # Only tokens are reduce-scattered in bfloat16.
        (tokens,) = {one.communicator for one in step.collectives if (one.name, one.dtype) == ("scatter", "bfloat16")}
        hardware = clock.with_one_link(GIGABYTES_PER_SECOND[0] * 1e9)
        times = clock.without_host(work_of(step), tokens, hardware)
        found |= {"without_host_ms": 1e3 * times[0], "exposed_exchanges_ms": 1e3 * times[1]}
    return found | {
        "first_step_s": recorder.starts[1] - recorder.starts[0],
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": list(counters["graph_break"]),
        "calls_of_each_piece": sorted(len(region.bindings) for region in compiled_units),
    }, recorder.logs[0]
