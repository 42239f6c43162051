"""Races DPO, GRPO and generation against FSDP2 in the same trainers, on 2 CPU ranks behind a slow link.

python -m benchmarks.alignment [dpo grpo generation streaming] [--link 3gbit]

Accelerate offers no FSDP on CPUs, so the peer is TRL's trainer with `fully_shard` on each compiled block.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from benchmarks import launch, memory, network, settings, workloads

MIB = 2**20
RACES = ("dpo", "grpo", "generation", "streaming")
PROMPT_TOKENS, NEW_TOKENS = 32, 32


def model_in(folder: str) -> str:
    """The reference Llama, with a tokenizer that has a word for each of its tokens."""
    import tokenizers
    import transformers

    if dist.get_rank() == 0:
        model = workloads.workload("hf-llama").build("alignment")
        model.config.use_cache = model.generation_config.use_cache = True
        model.config.max_position_embeddings = 512
        model.save_pretrained(folder)
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(4096)}, "w0"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="w2", pad_token="w1").save_pretrained(
            folder
        )
    dist.barrier()
    return folder


def words(count: int, seed: int) -> str:
    return " ".join(
        f"w{n}" for n in torch.randint(3, 4096, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
    )


def with_fsdp2(stock: type, keeps: bool) -> type:
    """With `keeps`, blocks stay gathered during generation, as ours do."""
    from torch.distributed.fsdp import FSDPModule, fully_shard

    def shard(model: torch.nn.Module) -> None:
        for block in model.model.layers:
            block.compile()
            fully_shard(block)
        fully_shard(model)
        # So that Accelerate adds no DDP.
        model._is_accelerate_prepared = True

    class Peer(stock):
        def __init__(self, *args, **kwargs) -> None:
            super().__init__(*args, **kwargs)
            for model in (self.model, self.ref_model):
                shard(model)

        def _generate_single_turn(self, *args, **kwargs):
            units = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
            self.model.set_reshard_after_forward(not keeps)
            with torch.compiler.set_stance("force_eager"):
                result = super()._generate_single_turn(*args, **kwargs)
            self.model.set_reshard_after_forward(True)
            for unit in units:
                unit.reshard()
            return result

    return Peer


def trainer(race: str, kind: type, base: str, folder: str):
    import datasets
    import trl

    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "max_steps": 100}
    rows = [{"prompt": words(PROMPT_TOKENS, n)} for n in range(400)]
    if race == "dpo":
        rows = [
            row | {"chosen": " " + words(NEW_TOKENS, n), "rejected": " " + words(NEW_TOKENS, -n)}
            for n, row in enumerate(rows)
        ]
        config = trl.DPOConfig(folder, per_device_train_batch_size=1, **common)
        return kind(base, args=config, train_dataset=datasets.Dataset.from_list(rows))
    # A fixed length, since FSDP2's ranks must stop together.
    sampling = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
    config = trl.GRPOConfig(folder, per_device_train_batch_size=2, num_generations=2, beta=0.04, **sampling, **common)

    def reward(completion_ids: list[list[int]], **_) -> list[float]:
        return [sum(ids) / 4096 for ids in completion_ids]

    return kind(base, reward, config, train_dataset=datasets.Dataset.from_list(rows))


def stepper(trainer) -> Callable[[], float]:
    """The trainer's own `training_step`, which includes generation, and then its optimizer."""
    trainer.create_optimizer()
    model, batches = trainer._wrap_model(trainer.model), iter(trainer.get_train_dataloader())
    trainer.model_wrapped, trainer.current_gradient_accumulation_steps = model, 1

    def step() -> float:
        torch.manual_seed(trainer.state.global_step * 2 + dist.get_rank())
        trainer.training_step(model, next(batches), None)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        trainer.state.global_step += 1
        return norm.item()

    return step


def timed(contenders: dict[str, Callable[[], object]], laps: int, link: Callable) -> dict[str, float]:
    seconds = {name: [] for name in contenders}
    with link():
        for _ in range(laps + 1):
            for name, step in contenders.items():
                dist.barrier()
                start = time.perf_counter()
                step()
                dist.barrier()
                seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def race_trainers(race: str, base: str, laps: int, link: Callable) -> list[str]:
    import trl

    from yafsdp_compile.integrations import adapt

    stock, counters = {"dpo": trl.DPOTrainer, "grpo": trl.GRPOTrainer}[race], memory.counters("cpu")
    kinds = {"FSDP2": with_fsdp2(stock, False), "yafsdp": adapt(stock)}
    if race == "grpo":
        kinds["FSDP2, kept while generating"] = with_fsdp2(stock, True)
    else:
        # A mesh of its own gives it an arena of its own.
        mesh = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("lean",))
        lean = {"shard_kwargs": {"mesh": mesh}, "compile_kwargs": {"options": {"memory_budget": "25MiB"}}}
        kinds["yafsdp, 25MiB"] = functools.partial(adapt(stock), **lean)
    steps, peaks, norms = {}, {}, {}
    for name, kind in kinds.items():
        gc.collect()
        others, steps[name] = counters.memory_allocated(), stepper(trainer(race, kind, base, f"{base}/output"))
        norms[name] = [steps[name]() for _ in range(3)]
        gc.collect()
        counters.reset_peak_memory_stats()
        steps[name]()
        peaks[name] = counters.max_memory_allocated() - others
    torch.testing.assert_close(norms, dict.fromkeys(norms, norms["FSDP2"]), rtol=1e-3, atol=0)
    seconds = timed(steps, laps, link)
    return [
        f"{race}, {name}: {each * 1e3:.0f} ms, {seconds['FSDP2'] / each:.2f}x, peak {peaks[name] / MIB:.1f} MiB"
        for name, each in seconds.items()
    ]


def race_generation(base: str, laps: int, link: Callable) -> list[str]:
    from transformers import AutoModelForCausalLM

    from yafsdp_compile import shard

    def sharded(**options):
        return torch.compile(shard(AutoModelForCausalLM.from_pretrained(base)), backend="yafsdp", options=options)

    def generating(model, count: int) -> Callable[[], object]:
        prompt = torch.arange(3, 3 + PROMPT_TOKENS).expand(2, -1)
        return lambda: model.generate(
            prompt,
            attention_mask=prompt > 0,
            pad_token_id=1,
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
        )

    plain, kept, streamed = AutoModelForCausalLM.from_pretrained(base), sharded(memory_budget="1GiB"), sharded()
    runs = {"plain": (plain, 256), "weights kept": (kept, 256), "weights streamed": (streamed, 8)}
    seconds = timed({name: generating(*run) for name, run in runs.items()}, laps, link)
    each = {name: seconds[name] / count for name, (_, count) in runs.items()}
    return [
        f"generation, {name}: {one * 1e3:.1f} ms a token, {one / each['plain']:.2f} of plain"
        for name, one in each.items()
    ]


def measure_streaming(base: str, laps: int, link: Callable) -> list[str]:
    from transformers import AutoModelForCausalLM

    from yafsdp_compile import full_weights, shard

    counters, bucket = memory.counters("cpu"), 16 * MIB
    model = shard(AutoModelForCausalLM.from_pretrained(base))
    gc.collect()
    before = counters.memory_allocated()
    counters.reset_peak_memory_stats()
    (seconds,) = timed({"": lambda: sum(1 for _ in full_weights(model, bucket_bytes=bucket))}, laps, link).values()
    above = counters.max_memory_allocated() - before
    return [
        f"streaming: {seconds * 1e3:.0f} ms, {above / MIB:.1f} MiB above the shards, or {above / bucket:.2f} buckets"
    ]


def run_rank(arguments: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    memory.counters("cpu")

    def link():
        is_limited = dist.get_rank() == 0 and arguments.link.bits_per_second
        return network.limited_loopback(arguments.link.bits_per_second) if is_limited else contextlib.nullcontext()

    base, others = model_in(arguments.folder), {"generation": race_generation, "streaming": measure_streaming}
    for race in arguments.races or RACES:
        facts = base, arguments.steps, link
        for line in others[race](*facts) if race in others else race_trainers(race, *facts):
            if dist.get_rank() == 0:
                print(line, flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.alignment", description=__doc__.partition("\n")[0])
    parser.add_argument("races", nargs="*", help=f"default: {' '.join(RACES)}")
    parser.add_argument("--link", type=settings.Link.parse, default=settings.Link.parse("3gbit"))
    parser.add_argument("--steps", type=settings.positive, default=5)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := {*arguments.races} - {*RACES}:
        parser.error(f"unknown race {min(unknown)!r}; choose from {', '.join(RACES)}")
    if arguments.folder:
        return run_rank(arguments)
    with tempfile.TemporaryDirectory() as folder, network.one_host() as host:
        program = ["-m", "benchmarks.alignment", *sys.argv[1:], "--folder", folder]
        environment = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", **os.environ}
        agent = host.popen([*launch.torchrun([host], 0, 2), *program], env=environment, cwd=Path(__file__).parents[1])
        launch.wait([agent], 3600)


if __name__ == "__main__":
    main()
