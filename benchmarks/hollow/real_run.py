"""Simulates 20 steps of Llama 3 8B in `SFTTrainer(bf16=True)` on 8 H100s, with rows of log-normal lengths.

Ranks wait for each other in every layer, so the one rank that exists gets the costliest batch of each step.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import warnings
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from benchmarks.hollow import HollowFailure, clock, run, why_unavailable, world
from benchmarks.hollow.counting import WARM_UP
from benchmarks.hollow.extents import observing
from benchmarks.hollow.fine_tunings import FineTuning
from benchmarks.hollow.work import work_of

RANKS, ROWS, MEDIAN, SIGMA = 8, 8, 550, 0.9


@dataclass(frozen=True)
class Contender:
    """`unpadded` is TRL's `padding_free`, with flash attention."""

    is_ours: bool = False
    liger: bool = False
    blocks: bool = False
    unpadded: bool = False
    checkpoints: bool = True
    options: tuple[tuple[str, Any], ...] = ()


CONTENDERS = {
    "fsdp2-liger": Contender(liger=True),
    "tuned-liger": Contender(liger=True, unpadded=True, checkpoints=False),
    "tuned-blocks": Contender(blocks=True, unpadded=True, checkpoints=False),
    "tuned-checkpoints": Contender(liger=True, unpadded=True),
    "yafsdp": Contender(is_ours=True),
    "yafsdp-padded": Contender(is_ours=True, options=(("drop_padding", False),)),
    "yafsdp-recomputing": Contender(is_ours=True, options=(("peak_memory", None),)),
}


def draw_lengths(steps: int, longest: int) -> torch.Tensor:
    """For each step, rank and row."""
    normal = torch.randn(steps, RANKS, ROWS, generator=torch.Generator().manual_seed(0))
    return (MEDIAN * (SIGMA * normal).exp()).round().long().clamp(2, longest)


def slowest_batch(lengths: torch.Tensor, who: Contender, is_first: bool) -> list[int]:
    from yafsdp_compile.integrations.dealing import owners

    is_padded = ("drop_padding", False) in who.options if who.is_ours else not who.unpadded
    if who.is_ours and not is_padded and not is_first:
        return lengths[torch.tensor(owners(lengths[..., None].tolist())) == 0].tolist()
    return max(lengths.tolist(), key=max if is_padded else sum)


def simulate(who: Contender, longest: int, steps: int, layers: int) -> dict[str, Any]:
    import transformers
    import trl
    from torch._dynamo.utils import counters

    from benchmarks.hollow import sft
    from yafsdp_compile.integrations import SFTTrainer, real_tokens

    warnings.simplefilter("ignore")
    lengths, seconds, stack = draw_lengths(WARM_UP + steps + 2, longest), [], contextlib.ExitStack()
    batches = (slowest_batch(one, who, not step) for step, one in enumerate(lengths))
    collate = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0, padding_free=who.unpadded)

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            stack.close()
            seconds.extend([clock.replay(work_of(self.log)).step] if state.global_step > WARM_UP else [])
            self.log = stack.enter_context(observing()) if state.global_step >= WARM_UP else None
            control.should_training_stop = len(seconds) == steps

    model, arguments = FineTuning("llama3-8b", layers).build(), {"callbacks": [Timer()]}
    settings = {"max_length": longest, "use_liger_kernel": who.liger, "gradient_checkpointing": who.checkpoints}
    if who.is_ours:
        arguments["compile_kwargs"] = {"options": dict(who.options)}
    else:
        settings |= {"fsdp": True, "torch_compile": who.blocks}
        os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "1"
    if who.unpadded:
        world.use_flash_attention(model)
    world.compute_indices()
    arguments["data_collator"] = lambda _: collate(
        [dict.fromkeys(("input_ids", "labels"), [1] * n) for n in next(batches)]
    )
    # The batches are dealt already, and there is nobody to exchange rows with.
    with stack, mock.patch.object(real_tokens, "_can_travel", lambda _: False):
        sft.train(
            SFTTrainer if who.is_ours else trl.SFTTrainer, model, lengths.flatten().tolist(), settings, **arguments
        )
    return {
        "tokens": lengths[WARM_UP:][:steps].sum().item() / sum(seconds) / RANKS,
        "ms": 1e3 * sum(seconds) / steps,
        "peak": torch.cuda.max_memory_allocated() / 2**30,
        "reserved": torch.cuda.max_memory_reserved() / 2**30,
        "graphs": counters["stats"]["unique_graphs"],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hollow.real_run", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    if reason := why_unavailable():
        parser.error(reason)
    # Under its own name, the other process can import it.
    from benchmarks.hollow.real_run import CONTENDERS as contenders
    from benchmarks.hollow.real_run import simulate

    print("| Contender | Real tokens a second on each GPU | Step, ms | Peak, GiB | Reserved, GiB | Graphs |")
    print("| --- " * 6 + "|")
    for name in args.contenders:
        try:
            row = run(simulate, contenders[name], args.max_length, args.steps, args.layers, timeout=1800)
        except HollowFailure as failure:
            print(f"| {name} | {'does not fit' if 'OutOfMemoryError' in str(failure) else 'failed'} | | | | |")
            print(str(failure)[-3000:], file=sys.stderr)
            continue
        print(
            "| {} | {tokens:,.0f} | {ms:.0f} | {peak:.1f} | {reserved:.1f} | {graphs} |".format(name, **row), flush=True
        )


if __name__ == "__main__":
    main()
