"""Counts a steady step of torchtitan's Llama 3 8B recipe on 8 ranks: under its FSDP2, its GraphTrainer and yafsdp."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from benchmarks.hollow import HollowFailure, recording, run, why_unavailable
from benchmarks.hollow.counting import WARM_UP, figures
from benchmarks.hollow.extents import observing
from benchmarks.titan_assets import write_assets

CONTENDERS = ("fsdp2", "graph-trainer", "yafsdp")


def count(contender: str, layers: int, tokens: int, options: dict[str, Any] | None) -> dict[str, Any]:
    from torchtitan.components.data.text_datasets import DATASETS
    from torchtitan.models.common.attention import Attention, FlexInnerAttention
    from torchtitan_recipes.graph_trainer.llama3 import graph_trainer_llama3_8b
    from torchtitan_recipes.models.llama3 import llama3_8b

    from yafsdp_compile.integrations import torchtitan_config

    warnings.simplefilter("ignore")
    config = (graph_trainer_llama3_8b if contender == "graph-trainer" else llama3_8b)(seq_len=tokens)
    config.model.layers, config.hf_assets_path = config.model.layers[:layers], "tests/assets/tokenizer"
    # On an H100 its default attention needs FlashAttention 3, which PyPI does not have.
    for _, attention, *_ in config.model.traverse(Attention.Config):
        attention.inner_attention = FlexInnerAttention.Config()
    config.dataloader.dataset = type(config.dataloader.dataset)(dataset=DATASETS["c4_test"])
    config.profiler.enable_profiling = config.metrics.enable_tensorboard = False
    # The stand-in cannot replay a CUDA graph. And a step that logs waits for the device.
    config.training.disable_cuda_graphs, config.metrics.log_freq = True, 1000
    config = torchtitan_config(config, compile_kwargs={"options": options}) if contender == "yafsdp" else config
    with tempfile.TemporaryDirectory() as folder:
        write_assets(Path(folder), longest=tokens // 2)
        os.chdir(folder)
        with contextlib.closing(config.build()) as trainer:
            batches = trainer.microbatch_generator(trainer.dataloader)
            for _ in range(WARM_UP):
                trainer.train_step(batches)
            torch.cuda.reset_peak_memory_stats()
            start = time.process_time()
            with recording() as log:
                trainer.train_step(batches)
            seconds = time.process_time() - start
            with observing() as step:
                trainer.train_step(batches)
            return figures(log, log, [seconds], step)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hollow.titan", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--peak-memory", help="for yafsdp")
    args = parser.parse_args()
    if reason := why_unavailable():
        parser.error(reason)
    # Under its own name, the other process can import it.
    from benchmarks.hollow.titan import count

    print("| Contender | Launches | GB sent | Peak, GiB | Host waits | Clock, ms |\n" + "| --- " * 6 + "|")
    for name in args.contenders:
        try:
            row = run(count, name, args.layers, args.tokens, {"peak_memory": args.peak_memory}, timeout=1800)
        except HollowFailure as failure:
            print(failure, file=sys.stderr)
            continue
        cells = row["launches"], f"{row['sent_gb']:.1f}", f"{row['peak_gib']:.2f}", row["host_waits"]
        print(f"| {name} | {' | '.join(map(str, cells))} | {row['simulated_ms']['300']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
