"""Races `SFTTrainer` against the stock one with FSDP2, on 2 CPU ranks, with rows of log-normal lengths.

Both have TRL's defaults but for bf16, which a CPU computes slowly. Accelerate offers no FSDP on CPUs, so the peer calls
`fully_shard` on each block, as `fsdp=True` would.
"""

from __future__ import annotations

import argparse
import tempfile
import time

import torch
import torch.distributed as dist

from benchmarks import settings
from yafsdp_compile.testing import run_ranks

# An eighth of the lengths in benchmarks/hollow/real_run.py, for a model that is a sixteenth as wide.
MEDIAN, SIGMA, LONGEST, WARM_UP = 69, 0.9, 128, 2
SIZES = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_key_value_heads": 1}


def train(is_ours: bool, steps: int, longest: int) -> tuple[float, list[float]]:
    """The seconds of the steps after the first ones, and all losses."""
    import datasets
    import tokenizers
    import transformers
    import trl
    from torch.distributed.fsdp import fully_shard

    from yafsdp_compile.integrations import SFTTrainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_hidden_layers=12, vocab_size=2048))
    lengths = (MEDIAN * (SIGMA * torch.randn(16 * (WARM_UP + steps + 1))).exp()).long().clamp(min=2).tolist()
    data = datasets.Dataset.from_dict({"input_ids": [torch.randint(1, 2048, (one,)).tolist() for one in lengths]})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0}))
    tokenizer, ends = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>"), []
    with tempfile.TemporaryDirectory() as folder:
        given = {"max_steps": WARM_UP + steps, "max_length": longest, "logging_steps": 1, "save_strategy": "no"}
        config = trl.SFTConfig(folder, use_cpu=True, bf16=False, disable_tqdm=True, **given)
        kind = SFTTrainer if is_ours else trl.SFTTrainer
        trainer = kind(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        for unit in () if is_ours else (*model.model.layers, model):
            # So that Accelerate adds no DDP.
            fully_shard(unit)._is_accelerate_prepared = True
        trainer.train()
    dist.barrier()
    return ends[-1] - ends[WARM_UP - 1], [log["loss"] for log in trainer.state.log_history if "loss" in log]


def race(steps: int, longest: int) -> list[tuple[float, list[float]]]:
    torch.set_num_threads(1)
    return [train(is_ours, steps, longest) for is_ours in (False, True)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.real_tokens", description=__doc__)
    parser.add_argument("--steps", type=settings.positive, default=20)
    parser.add_argument("--max-length", type=settings.positive, default=LONGEST)
    args = parser.parse_args()
    # Under its own name, the ranks can import it.
    from benchmarks.real_tokens import race

    (theirs, expected), (ours, losses) = run_ranks(race, 2, args.steps, args.max_length, timeout=1800)[0]
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    print(f"FSDP2 {theirs / args.steps * 1e3:.0f} ms, yafsdp {ours / args.steps * 1e3:.0f} ms: {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
