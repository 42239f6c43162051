"""Counts a steady step of TRL's `SFTTrainer(bf16=True)`, otherwise at its defaults, on Llama 3 8B and 8 ranks."""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
import time
import warnings
from dataclasses import replace
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
from torch._dynamo.utils import counters

from benchmarks.hollow import Log, recording, run, why_unavailable
from benchmarks.hollow.counting import WARM_UP, figures
from benchmarks.hollow.jobs import LLAMA_3_8B, hugging_face_llama
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.integrations import SFTTrainer
from yafsdp_compile.llama import LlamaShape

# TRL's defaults: sequences for each rank, and their most tokens.
BATCH, TOKENS = 8, 1024


def train(kind: Any, model: Any, lengths: list[int], settings: dict[str, Any], **arguments: Any) -> Any:
    """The user's script, for one epoch over sequences of these lengths. `kind` is the trainer's class."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, model.config.vocab_size, (length,), generator=generator).tolist() for length in lengths]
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
    """Logs the first steady step, in two parts. Clipping falls into the first."""

    def __init__(self) -> None:
        self._stack, self.logs, self.seconds = contextlib.ExitStack(), [], 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
            self.logs.append(self._stack.enter_context(recording()))
            self.seconds -= time.process_time()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == WARM_UP:
            self.seconds += time.process_time()
            self._stack.close()
            self.logs.append(self._stack.enter_context(recording()))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stack.close()


def count(shape: LlamaShape, options: dict[str, Any]) -> tuple[dict[str, Any], Log]:
    warnings.simplefilter("ignore")
    with torch.device("meta"):
        model = hugging_face_llama(shape)
    # Memory that nothing has written to takes no room.
    model.to_empty(device="cpu")
    recorder, sequences = _Recorder(), BATCH * torch.distributed.get_world_size() * (WARM_UP + 1)
    train(
        SFTTrainer, model, [TOKENS] * sequences, {}, callbacks=[recorder], compile_kwargs={"options": options or None}
    )
    return figures(*recorder.logs, [recorder.seconds]) | {
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": list(counters["graph_break"]),
        "calls_of_each_piece": sorted(len(region.bindings) for region in compiled_units),
    }, recorder.logs[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hollow.sft", description=__doc__)
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B.layers)
    parser.add_argument("--options", type=json.loads, default={}, help="options for the backend, as JSON")
    args = parser.parse_args()
    if reason := why_unavailable():
        parser.error(reason)
    # Under its own name, the other process can import it.
    from benchmarks.hollow.sft import count

    print(json.dumps(run(count, replace(LLAMA_3_8B, layers=args.layers), args.options, timeout=1800)[0], indent=1))


if __name__ == "__main__":
    main()
