"""`yafsdp plan`: simulates a step, and says whether it fits."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict, fields, replace

from yafsdp_compile.cli.jobs import MOST_TOKENS, Job, explain_job
from yafsdp_compile.cli.layout_output import Ranking, settings
from yafsdp_compile.cli.models import Model, find_model
from yafsdp_compile.cli.search import Search, Trial
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import parse_bytes, seconds, size
from yafsdp_compile.progress import Progress
from yafsdp_compile.report import Report
from yafsdp_compile.report.formats import check_writable, write_file
from yafsdp_compile.schedule.hardware import USABLE_SHARE, Hardware, find_hardware
from yafsdp_compile.schedule.memory import usable


def run(arguments: argparse.Namespace) -> int:
    given = {field.name: value for field in fields(Job) if (value := getattr(arguments, field.name))}
    hardware, model = find_hardware(arguments.hardware), find_model(arguments.model)
    model = model.trained_with(arguments.lora_rank, arguments.optimizer_bytes)
    if arguments.memory_budget is not None:
        given["memory_budget"] = parse_bytes(arguments.memory_budget)
    if (peak := arguments.peak_memory) is not None or arguments.search:
        is_auto = peak in (None, "auto")
        given["peak_memory"] = usable(hardware.memory_bytes) if is_auto else parse_bytes(peak, "--peak-memory")
    if arguments.save is not None:
        # A trainer sums gradients in float32, and the file's `param_dtype` alone would narrow that.
        given.setdefault("reduce_dtype", "fp32")
    if arguments.lora_rank is not None:
        # A block that is compiled by itself would be cut at its adapted layers, which repeat.
        given["whole_graph"] = True
    job = Job(**given)
    for path in filter(None, (arguments.html, arguments.save)):
        check_writable(path)
    if not model.has_run:
        # If its config is at fault, that is all that is printed.
        explain_job(model, Job(job.ranks, min(job.seq_len, MOST_TOKENS)), hardware)

    output: Ranking | Report
    if arguments.search:
        with Progress(f"Tracing {model.name}") as progress:
            search = Search(model, job, hardware, set(given), progress.show)
            chosen = [one.job for one in search.run()]
        output = Ranking(search, arguments.hardware)
        print(output.to_json() if arguments.json else output)
    else:
        output, chosen = _print_step(model, job, hardware, arguments.json), [job]
    if arguments.html is not None:
        with Progress(f"Writing {arguments.html}"):
            write_file(arguments.html, output.to_html())
    if arguments.save is not None:
        if not chosen:
            raise ValueError(f"No layout fits, so {arguments.save} was not written. Use more ranks.")
        write_file(arguments.save, settings(chosen[0], hardware, arguments.hardware))
    return 0


def _print_step(model: Model, job: Job, hardware: Hardware, as_json: bool) -> Report:
    if fault := job.fault(model.layers):
        raise ValueError(fault)
    limit, remedies = usable(hardware.memory_bytes), list[Trial]()
    way = "whole" if job.whole_graph else "block by block"
    with Progress(f"Tracing {model.name}: {model.layers} layers, {way}") as progress:
        report = explain_job(model, job, hardware)
        step = report.accumulated(job.microbatches)
        if not (fits := step.peak_bytes <= limit):
            progress.show("It does not fit. Searching for what does", 0.0)
            start = replace(job, peak_memory=limit, global_batch=job.tokens)
            try:
                remedies = Search(model, start, hardware, ["offload"] * job.offload, progress.show).run(nearest=True)
            except (ValueError, ShardingError) as error:
                report.notes.append(f"The search for a layout that fits has failed: {error}")
    # While it runs, AdamW with `foreach` holds one more tensor for each shard. Activations are gone by then.
    if fits and report.timeline.memory[-1][1] + report.holdings.gradients > limit:
        report.notes.append("The optimizer step fits only with AdamW(fused=True).")
    if job.microbatches > 1:
        report.notes.append(f"That is one microbatch. A step of {job.microbatches} takes {seconds(step.step_seconds)}.")

    advice = {" ".join(one.job.flags(job)).replace(f"-memory {limit}", "-memory auto"): one for one in remedies}
    facts = {**report.facts(step), **Trial(job, step.step_seconds, step.peak_bytes).figures, **asdict(job)}
    facts |= {
        "fits": fits,
        "usable_bytes": limit,
        "remedies": [{"flags": key, **advice[key].figures} for key in advice],
    }
    report.notes = [*report.notes, *_verdict(step.peak_bytes, hardware, advice)]
    print(json.dumps(facts, indent=2) if as_json else report)
    return report


def _verdict(peak: int, hardware: Hardware, advice: dict[str, Trial]) -> list[str]:
    limit = usable(hardware.memory_bytes)
    room = f"{size(limit)} usable ({USABLE_SHARE:.0%} of {size(hardware.memory_bytes)})"
    if peak <= limit:
        return [f"Fits: a simulated peak of {size(peak)}, with {room}."]
    lines = [f"  Try {flags}: {size(one.peak_bytes)}, {seconds(one.step_seconds)}" for flags, one in advice.items()]
    last_resort = "  No layout was found that fits. Use shorter sequences, larger devices or tensor parallelism."
    return [f"Does not fit: a simulated peak of {size(peak)}, with {room}.", *(lines or [last_resort])]
