"""Compares the simulator's step time and peak memory with what races measured.

It calibrates once for each link and number of ranks, and fits nothing to the races. Given the JSON files of
races on this machine it uses those, the newest for each set-up. Otherwise it runs races of its own.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import network, race, report
from benchmarks.launch import torchrun
from benchmarks.settings import Entry
from benchmarks.workloads import Workload
from yafsdp_compile import explain
from yafsdp_compile.llama import LlamaShape
from yafsdp_compile.report import Report
from yafsdp_compile.schedule.hardware import Hardware, find_hardware
from yafsdp_compile.simulation import Timeline, simulate

TIME_TOLERANCE, MEMORY_TOLERANCE = 0.2, 0.1
# Calibration measures the default transport, so yafsdp-collective is not among them.
SYSTEMS = ("yafsdp", "yafsdp-blocks")
OWN_RACES = (
    "--contenders yafsdp,yafsdp@1GiB,yafsdp-blocks",
    "--contenders yafsdp --tokens 512",
    "--contenders yafsdp --workload lora",
)
COLUMNS: list[report.Column] = [
    ("Workload", lambda row: row["workload"]),
    ("Contender", lambda row: row["contender"]),
    ("Ranks", lambda row: str(row["ranks"])),
    ("Link", lambda row: row["link"]),
    ("Measured, ms", report.figure("seconds", "{:.0f}", 1000)),
    ("Simulated, ms", report.figure("predicted_seconds", "{:.0f}", 1000)),
    ("Error", report.figure("time_error", "{:+.0%}")),
    ("Measured, MiB", report.figure("peak_bytes", "{:.0f}", 1 / report.MIB)),
    ("Simulated, MiB", report.figure("predicted_peak_bytes", "{:.0f}", 1 / report.MIB)),
    ("Error", report.figure("memory_error", "{:+.1%}")),
]


def predict(summary: dict, contender: str, hardware: Hardware | None = None) -> Timeline:
    """Simulates, on `hardware`, the plan that a contender ran in a race."""
    workload = Workload(**{**summary["workload"], "shape": LlamaShape(**summary["workload"]["shape"])})
    traced = _trace(workload, Entry.parse(contender), summary["ranks"], summary["ranks_per_host"], summary["device"])
    graphs = [region.graphs for region in traced.regions]
    return simulate(graphs, resident_bytes=traced.resident_bytes, hardware=hardware, microbatches=workload.microbatches)


@functools.lru_cache(maxsize=1)
def _trace(workload: Workload, entry: Entry, ranks: int, per_host: int, device: str) -> Report:
    model = workload.build(entry.name)
    for block in workload.blocks(model) if entry.system == "yafsdp-blocks" else ():
        block.compile(backend="yafsdp")
    tokens = workload.batches(0, 0, torch.device("cpu"))[0]
    inputs = (
        {"input_ids": tokens, "labels": tokens}
        if workload.hugging_face
        else {"tokens": tokens, "targets": tokens.clone()}
    )
    return explain(
        model,
        **inputs,
        world_size=ranks,
        options={"memory_budget": entry.budget},
        replicas=ranks // per_host if entry.layout == "hybrid" else 1,
        secondary_ranks=per_host if entry.layout == "secondary" else None,
        device=device,
    )


def calibrate(summary: dict, link: dict, folder: Path) -> Hardware:
    """Runs `yafsdp calibrate` on a network like the race's, unless `folder` has that profile already."""
    ranks, per_host, kind = summary["ranks"], summary["ranks_per_host"], summary["race"]["network"]
    name = re.sub(r"\W", "_", link["name"])
    path = folder.resolve() / f"{summary['device']}-{ranks // per_host}x{per_host}-{name}.json"
    if path.exists():
        return find_hardware(path)
    if kind == "shared" and ranks > per_host:
        raise SystemExit(f"that race ran on a cluster; calibrate there, with --output {path}")
    program = ["-m", "yafsdp_compile", "calibrate", "--output", str(path), "--device", summary["device"]]
    options = {
        "env": {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ},
        "stdout": subprocess.DEVNULL,
    }
    with contextlib.ExitStack() as stack:
        if kind == "veth":
            hosts = stack.enter_context(network.two_hosts(link["bits_per_second"]))
        else:
            hosts = [stack.enter_context(network.one_host())] if kind == "loopback" else []
            if link["bits_per_second"]:
                stack.enter_context(network.limited_loopback(link["bits_per_second"], hosts[0]))
        agents = [
            host.popen([*torchrun(hosts, index, per_host), *program], **options) for index, host in enumerate(hosts)
        ] or [subprocess.Popen([*torchrun([], 0, per_host), *program], **options)]
        for agent in agents:
            stack.callback(agent.terminate)
        if any(agent.wait(timeout=900) for agent in agents):
            raise SystemExit("calibration failed; its error is above")
    return find_hardware(path)


def set_ups(paths: list[Path]) -> list[tuple[dict, dict, dict]]:
    """A race, a link and a row of its figures, for each set-up that the simulator models."""
    found = {}
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        try:
            summary = json.loads(path.read_bytes())
            links = summary["race"]["links"] if summary["race"]["inductor"] else []
        except (ValueError, KeyError, TypeError):
            raise SystemExit(f"{path} is not what `python -m benchmarks.race --json` writes") from None
        for link in links:
            for row in summary["links"][link["name"]]:
                if row["system"] in SYSTEMS:
                    where = summary["device"], summary["ranks"], summary["ranks_per_host"]
                    key = where, _title(summary), row["contender"], link["name"]
                    found[key] = summary, link, row
    return [found[key] for key in sorted(found)]


def _title(summary: dict) -> str:
    workload = summary["workload"]
    return f"{summary['race']['workload']}, {workload['shape']['layers']} layers, {workload['tokens']} tokens"


def compare(summary: dict, link: dict, row: dict, hardware: Hardware) -> dict:
    timeline = predict(summary, row["contender"], hardware)
    return {
        "workload": _title(summary),
        "ranks": summary["ranks"],
        "link": link["name"],
        **{key: row[key] for key in ("contender", "seconds", "peak_bytes")},
        "predicted_seconds": timeline.step_seconds,
        "predicted_compute_seconds": timeline.compute_seconds,
        "predicted_peak_bytes": timeline.peak_bytes,
        "time_error": timeline.step_seconds / row["seconds"] - 1,
        "memory_error": timeline.peak_bytes / row["peak_bytes"] - 1,
    }


def conclusion(rows: list[dict]) -> str:
    lines = []
    for name, key, tolerance in ("Step", "time_error", TIME_TOLERANCE), ("Peak", "memory_error", MEMORY_TOLERANCE):
        errors = [abs(row[key]) for row in rows]
        lines.append(
            f"- {name}: {sum(error <= tolerance for error in errors)} of {len(errors)} within {tolerance:.0%}; "
            f"median error {statistics.median(errors):.1%}, largest {max(errors):.1%}."
        )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.predictions", description=__doc__)
    parser.add_argument("races", nargs="*", type=Path, help="files from `python -m benchmarks.race --json`")
    parser.add_argument("--profiles", type=Path, metavar="FOLDER", help="keep calibrations here, and reuse them")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the table here")
    arguments = parser.parse_args(argv)
    if missing := [path for path in arguments.races if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    with tempfile.TemporaryDirectory() as scratch:
        paths = list(arguments.races)
        for number, flags in enumerate(() if paths else OWN_RACES):
            paths.append(Path(scratch, f"race{number}.json"))
            with contextlib.redirect_stdout(sys.stderr):
                race.main([*flags.split(), "--json", str(paths[-1])])
        if not (cases := set_ups(paths)):
            raise SystemExit(f"no race timed {' or '.join(SYSTEMS)} with Inductor on")
        folder = arguments.profiles or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        # All calibrations come first, as close in time to the races as they can be.
        profiles = [calibrate(summary, link, folder) for summary, link, _ in cases]
    rows = []
    for number, (case, hardware) in enumerate(zip(cases, profiles), 1):
        print(f"Simulating {number} of {len(cases)}", file=sys.stderr, flush=True)
        rows.append(compare(*case, hardware))
    print(f"{report.markdown(rows, COLUMNS)}\n\n{conclusion(rows)}")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
