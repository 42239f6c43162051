"""`yafsdp plan`: simulates a step, and says whether it fits."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict, fields, replace
from pathlib import Path

from yafsdp_compile.cli.console import check_writable, write_file
from yafsdp_compile.cli.jobs import Job, explain_job, unpadded
from yafsdp_compile.cli.models import Model, find_model
from yafsdp_compile.cli.remedies import Outcome, find_remedies
from yafsdp_compile.names import parse_bytes, seconds, size
from yafsdp_compile.progress import Progress
from yafsdp_compile.report import Report
from yafsdp_compile.schedule.hardware import USABLE_SHARE, Hardware, find_hardware
from yafsdp_compile.schedule.memory import usable

_MOST_TOKENS = 2**24


def run(arguments: argparse.Namespace) -> int:
    settings = {field.name: getattr(arguments, field.name) for field in fields(Job)}
    budget = None if arguments.memory_budget is None else parse_bytes(arguments.memory_budget)
    hardware, model = find_hardware(arguments.hardware), find_model(arguments.model)
    job = Job(**{**settings, "memory_budget": budget})
    if (peak := arguments.peak_memory) is not None:
        peak = usable(hardware.memory_bytes) if peak == "auto" else parse_bytes(peak, "--peak-memory")
        job = replace(job, peak_memory=peak, whole_graph=True)
    job = replace(job, whole_graph=job.whole_graph or (job.context_ranks or 1) > 1)
    _check(job, model)
    if arguments.html is not None:
        check_writable(Path(arguments.html))

    with Progress(f"Tracing {model.name}: {model.layers} layers, {'whole' if job.whole_graph else 'block by block'}"):
        report = explain_job(model, job, hardware)
        outcome, limit = _outcome(job, report), usable(hardware.memory_bytes)
    fits = outcome.peak_bytes <= limit

    def attempt(other: Job) -> Outcome:
        with Progress(f"{'' if fits else 'It does not fit. '}Trying {_flags(job, other)}"):
            return _outcome(other, explain_job(model, other, hardware))

    remedies = [] if fits or job.peak_memory else find_remedies(outcome, model.layers, limit, attempt)
    if fits and outcome.unpadded and not job.peak_memory:
        other = attempt(outcome.unpadded)
        if other.peak_bytes <= limit and other.step_seconds < outcome.step_seconds:
            report.notes = [*report.notes, f"For less padding, try {_advice(job, other)}"]
    # While it runs, AdamW with `foreach` holds one more tensor for each shard. Activations are gone by then.
    if fits and report.timeline.memory[-1][1] + report.holdings.gradients > limit:
        report.notes = [*report.notes, "The optimizer step fits only with AdamW(fused=True)."]
    facts = json.loads(report.to_json())
    report.notes = [*report.notes, *_verdict(outcome, hardware, remedies)]
    if arguments.json:
        facts = {key: value for key, value in facts.items() if key not in ("regions", "buckets")}
        facts["tokens_per_second"] = job.tokens / report.step_seconds
        changes = [
            {"flags": _flags(job, each.job), "step_seconds": each.step_seconds, "peak_bytes": each.peak_bytes}
            for each in remedies
        ]
        print(json.dumps({**facts, **asdict(job), "fits": fits, "usable_bytes": limit, "remedies": changes}, indent=2))
    else:
        print(report)
    if arguments.html is not None:
        with Progress(f"Writing {arguments.html}"):
            write_file(Path(arguments.html), report.to_html())
    return 0


def _check(job: Job, model: Model) -> None:
    if job.checkpoint_layers > model.layers:
        raise ValueError(f"--checkpoint-layers is {job.checkpoint_layers}, but the model has {model.layers} layers.")
    if job.batch_size * job.seq_len > _MOST_TOKENS:
        raise ValueError(f"--batch-size times --seq-len counts one rank's tokens, and must be at most {_MOST_TOKENS}.")
    if job.ranks % job.replicas:
        raise ValueError(f"--replicas {job.replicas} must divide --ranks {job.ranks}.")
    if job.ranks % (job.context_ranks or 1):
        raise ValueError(f"--context-ranks {job.context_ranks} must divide --ranks {job.ranks}.")
    if job.secondary_ranks and (each := job.ranks // job.replicas) % job.secondary_ranks:
        raise ValueError(f"--secondary-ranks {job.secondary_ranks} must divide the {each} ranks of one replica.")


def _outcome(job: Job, report: Report) -> Outcome:
    shards = report.holdings.resident
    return Outcome(
        job, report.step_seconds, report.peak_bytes, shards, report.timeline.arena_bytes, unpadded(job, report)
    )


def _flags(old: Job, new: Job) -> str:
    changed = {key.replace("_", "-"): value for key, value in asdict(new).items() if value != getattr(old, key)}
    return " ".join(f"without --{key}" if value is None else f"--{key} {value}" for key, value in changed.items())


def _advice(old: Job, new: Outcome) -> str:
    return f"{_flags(old, new.job)}: {size(new.peak_bytes)}, {seconds(new.step_seconds)}"


def _verdict(outcome: Outcome, hardware: Hardware, remedies: list[Outcome]) -> list[str]:
    peak, limit = outcome.peak_bytes, usable(hardware.memory_bytes)
    room = f"{size(limit)} usable ({USABLE_SHARE:.0%} of {size(hardware.memory_bytes)})"
    if peak <= limit:
        return [f"Fits: a simulated peak of {size(peak)}, with {room}."]
    lines = [f"Does not fit: a simulated peak of {size(peak)}, with {room}."]
    lines += [f"  Try {_advice(outcome.job, each)}" for each in remedies]
    if outcome.job.peak_memory:
        lines.append("  Try --peak-memory auto.")
    elif not remedies:
        tried = ", even of --replicas" if outcome.unpadded else ""
        lines.append(f"  No change of flags was enough{tried}. Use larger devices, or tensor parallelism.")
    return lines
