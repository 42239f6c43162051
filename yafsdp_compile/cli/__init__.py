"""The `yafsdp` command. It parses the command line, and turns a refusal into one line and an exit status."""

from __future__ import annotations

import argparse
import importlib
import re
import sys
from collections.abc import Callable, Sequence

from yafsdp_compile.cli.models import PRESETS
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.progress import say
from yafsdp_compile.schedule.hardware import PROFILES


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser().parse_args(["report"] if [*argv] == ["--version"] else argv)
    try:
        return importlib.import_module(f"yafsdp_compile.cli.{arguments.command}").run(arguments)
    except (ValueError, OSError, ShardingError) as error:
        say(" ".join(f"yafsdp {arguments.command}: {error}".splitlines()))
        return 2
    except KeyboardInterrupt:
        return 130


def _count(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, not {text!r}")
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("yafsdp", description="Plans sharded training, and runs scripts with it.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> Callable[..., argparse.Action]:
        return commands.add_parser(name, help=text, description=text).add_argument

    add = command("plan", "Simulate a training step: its time, its memory, and whether it fits.")
    add("model", help=f"a name on the Hugging Face Hub, a config.json, its folder, or one of {', '.join(PRESETS)}")
    add("--ranks", type=_count(2, 2**17), default=8, help="devices in all (default: 8)")
    add("--seq-len", type=_count(1, 2**24), default=2048, help="tokens in a sequence (default: 2048)")
    add("--batch-size", type=_count(1, 2**16), help="sequences on each rank or context group (default: 1)")
    add("--global-batch", type=_count(1, 2**36), metavar="TOKENS", help="in an optimizer step, over all microbatches")
    add("--checkpoint-layers", type=_count(0, 2**16), default=0, help="layers that backward recomputes")
    add("--lora-rank", type=_count(1, 2**12), help="train only adapters of this rank. It implies --whole-graph")
    add("--optimizer-bytes", type=_count(0, 64), help="of state for each trained element (default: AdamW's 8)")
    dtypes = "bf16", "fp16", "fp32"
    add("--precision", "--param-dtype", choices=dtypes, default="bf16", help="of compute and gathers (default: bf16)")
    add("--reduce-dtype", choices=dtypes, help="what gradients are summed in (default: --precision)")
    add("--wire-dtype", choices=dtypes, help="what gradients are sent in (default: whichever is quicker)")
    add("--memory-budget", metavar="SIZE", help="for full weights and gradients, such as 8GiB")
    add("--peak-memory", metavar="SIZE", help="plan the fastest step within this, or auto. It implies --whole-graph")
    profiles = ", ".join(PROFILES)
    add("--hardware", default="a100-80gb", help=f"{profiles} or a file from `yafsdp calibrate` (default: a100-80gb)")
    add("--offload", action="store_true", help="keep shards and optimizer state in host memory")
    add("--replicas", type=_count(1, 2**17), help="copies of the model, for hybrid sharding")
    add("--secondary-ranks", type=_count(2, 2**17), help="gather within groups of this size in backward")
    add("--expert-ranks", type=_count(1, 2**17), help="divide each layer's experts among this many ranks")
    add("--context-ranks", type=_count(1, 2**17), help="divide each sequence among this many. It implies --whole-graph")
    add("--whole-graph", action="store_true", help="trace every layer, as torch.compile(model) does; slower")
    add("--search", action="store_true", help="find the fastest layouts that fit. The flags that are given stay")
    add("--save", metavar="FILE", help="write the layout as a settings file, for `yafsdp run` and the trainers")
    add("--json", action="store_true", help="print JSON instead of text")
    add("--html", metavar="FILE", help="also write a page: the timeline and the graphs, or the layouts of a search")

    add = command("run", "Run a script for transformers, TRL or Accelerate unchanged, with its model sharded.")
    add("--settings", metavar="FILE", help="a YAML file with arguments of shard() and options of the backend")
    add("script", help="a Python file, or a module such as trl.scripts.dpo")
    add("arguments", nargs=argparse.REMAINDER, help="for the script")

    command("report", "Print the versions of this package, torch, NCCL and the trainers. So does --version.")

    add = command("published", "Simulate the 16 set-ups that Yandex measured with YaFSDP, and compare.")
    add("--json", action="store_true", help="print JSON instead of text")

    add = command("calibrate", "Measure this machine, or under torchrun a cluster, and write a profile.")
    add("--output", metavar="FILE", default="hardware.json", help="the profile to write (default: hardware.json)")
    add("--ranks", type=_count(2, 1024), help="local CPU ranks to start (default: 2)")
    add("--device", choices=("cpu", "cuda"), help="under torchrun (default: GPUs if each rank has one)")
    return parser
