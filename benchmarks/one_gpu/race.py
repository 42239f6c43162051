"""Races sharded trainers on one GPU, as rank 0 of an emulated cluster.

Each contender has its own process and an empty compile cache. They compile side by side, then take turns.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import hollow
from benchmarks.one_gpu.contenders import KINDS, MODELS, Trainer, is_whole
from benchmarks.one_gpu.link import Link, build_kernel

# yafsdp learns the order of a step in the first, and checks it in the second.
_WARM_UP = 2


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.one_gpu.race", description=__doc__)
    add, usual = parser.add_argument, ["compute_only", "fsdp2_compiled", "yafsdp", "yafsdp_blocks"]
    add("names", nargs="*", type=_contender, default=usual, help=f"{' '.join(KINDS)}; ours may end in @BUDGET")
    add("--model", choices=MODELS, default="llama3-8b")
    add("--hf", action="store_true", help="Hugging Face's Llama on a packed batch, with ours under autocast")
    add("--layers", type=int)
    add("--checkpoint-layers", type=int, default=0)
    add("--tokens", type=int, default=2048)
    add("--ranks", type=int, default=64, help="in hosts of 8")
    add("--reduce", choices=("float32", "bfloat16"), default="float32", help="what gradients are summed in")
    add("--wire", choices=("float32", "bfloat16"), help="what yafsdp sends them in; by default it chooses")
    add("--options", default="{}", help="more options for the backend, as JSON")
    add("--links", type=float, nargs="+", default=[300, 1000, 100], help="in GB/s")
    add("--steps", type=int, default=5)
    add("--json", type=Path, help="also write the results, with each contender's kernels, to this file")
    add("--hollow", action="store_true", help="rehearse on the hollow GPU, where times and values mean nothing")
    add("--child", help=argparse.SUPPRESS)
    add("--kernel", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        _contend(args.child, args)
    elif not args.hollow and not torch.cuda.is_available():
        parser.error("this needs a GPU. `make bench-hollow` counts a step's costs without one.")
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(_referee(args, Path(folder)))


def _contender(name: str) -> str:
    if name.partition("@")[0] not in KINDS:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(KINDS)}, not {name!r}")
    return name


def _referee(args: argparse.Namespace, folder: Path) -> bool:
    """Returns whether a contender failed."""
    kernel = ["--kernel", str(build_kernel(str(folder)))] if not args.hollow else []
    environment = hollow.environment() if args.hollow else os.environ
    children, results = {}, {}
    with contextlib.ExitStack() as stack:
        for name in dict.fromkeys(args.names):
            cache = tempfile.mkdtemp(dir=folder)
            settings = {
                "TORCHINDUCTOR_CACHE_DIR": cache,
                "TRITON_CACHE_DIR": cache,
                "TORCHINDUCTOR_COMPILE_THREADS": "4",
            }
            log = Path(cache, "log")
            child = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.one_gpu.race", *sys.argv[1:], "--child", name, *kernel],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(log.open("w")),
                text=True,
                env=environment | settings | {"LOCAL_WORLD_SIZE": str(min(args.ranks, 8))},
            )
            stack.callback(child.kill)
            children[name] = child, log
        ready = [name for name, (child, _) in children.items() if "ready\n" in iter(child.stdout.readline, "")]
        for name, (child, log) in children.items():
            lines = child.communicate("\n" if name in ready else None)[0].splitlines()
            result = {key: value for line in lines if line.startswith("{") for key, value in json.loads(line).items()}
            results[name] = result if child.returncode == 0 else result | {"error": log.read_text()[-2500:]}
            print(name, json.dumps({k: v for k, v in results[name].items() if k != "kernels"}), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return any("error" in result for result in results.values())


def _contend(name: str, args: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    if args.hollow:
        hollow.set_up()
    link = Link(args.ranks, args.kernel)
    shape = replace(MODELS[args.model], checkpointed_layers=args.checkpoint_layers)
    shape = replace(shape, layers=args.layers or shape.layers)
    # Equal blocks share their code, so two of them compile all, and leave the GPU's memory to the others.
    trainer = Trainer(name, shape if is_whole(name) else replace(shape, layers=2), args)
    first = trainer.step(norm=True)
    report = {"first_step_s": round(first["ms"] / 1e3, 1)}
    trainer = trainer if is_whole(name) else None
    gc.collect()
    torch.cuda.empty_cache()
    print("ready", flush=True)
    input()
    if trainer is None:
        trainer = Trainer(name, shape, args)
        first = trainer.step(norm=True)
    report |= {"loss": first["loss"], "grad_norm": first["grad_norm"]}
    for _ in range(_WARM_UP):
        trainer.step()
    torch.cuda.reset_peak_memory_stats()
    for speed in args.links:
        link.gigabytes_per_second, link.collectives, link.sent, link.messages = speed, 0, 0, 0
        steps = [trainer.step() for _ in range(args.steps)]
        times = ("ms", "host_ms", "optimizer_ms")
        report |= {f"{key} at {speed:g} GB/s": round(statistics.median(s[key] for s in steps), 1) for key in times}
    report |= {key: getattr(link, key) // args.steps for key in ("collectives", "sent", "messages")}
    report |= {"peak_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.max_memory_reserved()}
    link.gigabytes_per_second = args.links[0]
    # The hollow GPU has no stand-in for the profiler.
    report["kernels"] = [] if args.hollow else _kernel_times(trainer)
    print(json.dumps(report), flush=True)


def _kernel_times(trainer: Trainer) -> list[list[object]]:
    """The 40 costliest kernels of a step, each as milliseconds, count and name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trainer.step()
    times = collections.defaultdict(list)
    for event in profile.events():
        if event.device_type.name == "CUDA":
            times[event.name[:200]].append(event.device_time / 1e3)
    return sorted(([round(sum(each), 2), len(each), name] for name, each in times.items()), reverse=True)[:40]


if __name__ == "__main__":
    main()
