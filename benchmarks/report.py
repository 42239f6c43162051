"""Turns a race's samples into figures, a verdict on parity and Markdown."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks.settings import FSDP, PEERS, Entry

MIB = 2**20
# Relative. Rounding stays far below this, and ranks that train alone go far above it.
TOLERANCE = 1e-4

Column = tuple[str, Callable[[dict], str]]


def rows(results: dict, link: dict) -> list[dict]:
    """One row of figures for each contender. Times, faults and memory are those of the worst rank."""
    table = [_row(name, ranks, link, results) for name, ranks in results["samples"].items()]
    compute = next((row["seconds"] for row in table if row["system"] == "compute"), None)
    for row in table:
        rivals = [r["seconds"] for r in table if r["system"] in FSDP and r["layout"] == row["layout"]]
        row["over_fastest_fsdp"] = min(rivals) / row["seconds"] if rivals else None
        row["over_bound"] = row["seconds"] / max(compute, row["wire_seconds"] or 0) if compute else None
    return table


def _row(name: str, ranks: list[dict], link: dict, results: dict) -> dict:
    entry = Entry.parse(name)
    steps = list(zip(*(rank["links"][link["name"]] for rank in ranks)))
    seconds = [max(sample["seconds"] for sample in step) for step in steps]
    quartiles = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else seconds * 3
    # Counters belong to a host, not a rank: on loopback, rank 0 sees what every rank sends.
    sent, received = (statistics.median(s[0][key] for s in steps) for key in ("host_sent", "host_received"))
    peak = max(rank["peak_bytes"] for rank in ranks)
    rate = link["bits_per_second"]
    return {
        "contender": name,
        "system": entry.system,
        "budget": entry.budget,
        "layout": entry.layout,
        "seconds": quartiles[1],
        "quartile_seconds": [quartiles[0], quartiles[2]],
        "peak_bytes": peak,
        "target_bytes": ranks[0].get("target_bytes"),
        "above_shards_bytes": peak - ranks[0]["shard_bytes"],
        "sent_bytes_per_rank": sent / results["ranks_per_host"],
        "crossing_bytes": sent + received if results["race"]["network"] == "veth" else None,
        "wire_seconds": 8 * max(sent, received) / rate if rate else None,
        "page_faults": statistics.median(max(sample["page_faults"] for sample in step) for step in steps),
        "first_step_seconds": max(rank["first_step_seconds"] for rank in ranks),
        "cold_first_step_seconds": results.get("cold_first_step_seconds", {}).get(name),
        "warm_first_step_seconds": results.get("warm_first_step_seconds", {}).get(name),
    }


def parity(samples: dict[str, list[dict]]) -> tuple[str | None, dict[str, float]]:
    """The reference contender, and each other's largest relative gap from it.

    Every rank's loss in every step counts, and so does the norm of the first gradient. Compute alone is left
    out, since its ranks never share gradients.
    """
    series = {
        name: [value for rank in ranks for value in (rank["gradient_norm"], *rank["losses"])]
        for name, ranks in samples.items()
        if name != "compute"
    }
    reference = next((name for name in ("ddp", *PEERS, *FSDP, *series) if name in series), None)
    return reference, {
        name: max(_gap(a, b) for a, b in zip(values, series[reference], strict=True))
        for name, values in series.items()
        if name != reference
    }


def _gap(a: float, b: float) -> float:
    return abs(a - b) / max(abs(b), 1e-12) if math.isfinite(a) and math.isfinite(b) else math.inf


def figure(key: str, pattern: str, scale: float = 1) -> Callable[[dict], str]:
    return lambda row: "" if row[key] is None else pattern.format(row[key] * scale)


TIMES: list[Column] = [
    ("Contender", lambda row: row["contender"]),
    ("Step, ms", figure("seconds", "{:.1f}", 1000)),
    ("Quartiles", lambda row: "-".join(f"{1000 * s:.0f}" for s in row["quartile_seconds"])),
    ("Over fastest FSDP", figure("over_fastest_fsdp", "{:.2f}x")),
    ("Peak MiB", figure("peak_bytes", "{:.1f}", 1 / MIB)),
    ("Target MiB", figure("target_bytes", "{:.1f}", 1 / MIB)),
    ("Above shards", figure("above_shards_bytes", "{:.1f}", 1 / MIB)),
]
COLUMNS: list[Column] = [
    *TIMES,
    ("Sent MiB per rank", figure("sent_bytes_per_rank", "{:.1f}", 1 / MIB)),
    ("Wire, ms", figure("wire_seconds", "{:.0f}", 1000)),
    ("Step / max(compute, wire)", figure("over_bound", "{:.2f}")),
    ("Page faults", figure("page_faults", "{:.0f}")),
    ("First step, s", figure("first_step_seconds", "{:.1f}")),
    ("Cold first step, s", figure("cold_first_step_seconds", "{:.1f}")),
    ("Warm first step, s", figure("warm_first_step_seconds", "{:.1f}")),
]


def markdown(table: list[dict], columns: list[Column]) -> str:
    """Columns with nothing in them are left out."""
    filled = [[title, "---", *map(cell, table)] for title, cell in columns if any(map(cell, table))]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*filled))


def summarize(results: dict) -> dict:
    reference, gaps = parity(results["samples"])
    return {
        **results,
        "links": {link["name"]: rows(results, link) for link in results["race"]["links"]},
        "parity": {"reference": reference, "gaps": gaps, "tolerance": TOLERANCE},
    }


def _notes(summary: dict) -> list[str]:
    race = summary["race"]
    notes = [
        f"Step: forward plus backward on the slowest rank, the median of {race['steps']} interleaved steps.",
        "Peak: tensor memory per rank over a whole step, with the optimizer.",
        "First step: set-up, forward and backward, in shared processes and with Inductor's cache as it was "
        "found, so warm for whatever ran before. Only benchmarks.race --cold compares compile times.",
    ]
    if race["network"] == "shared":
        notes.append("Bytes sent are those of all interfaces on rank 0's host, other programs' included.")
    if summary["device"] == "cuda":
        notes.append("Interface counters miss NVLink, PCIe and RDMA traffic.")
    if not race["inductor"]:
        notes.append("Inductor was off, so these times are not those that users get.")
    return notes


def publish(summary: dict, path: str | None, columns: list[Column] = COLUMNS) -> None:
    """Prints the tables, writes the JSON, and exits with an error if the contenders disagree."""
    workload = summary["workload"]
    print(
        f"## {summary['race']['workload']}: {workload['shape']['layers']} layers, "
        f"{workload['microbatches']} x {workload['tokens']} tokens per rank, {summary['ranks']} ranks\n\n"
        f"{summary['hardware']}, torch {summary['torch']}\n"
    )
    for link, table in summary["links"].items():
        print(f"### {link}\n\n{markdown(table, columns)}\n")
    print("\n".join(f"- {note}" for note in _notes(summary)))
    if path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps(summary) + "\n")
    reference, gaps = summary["parity"]["reference"], summary["parity"]["gaps"]
    if wrong := [f"{name} by {gap:.1e}" for name, gap in gaps.items() if gap > TOLERANCE]:
        raise SystemExit(f"FAILED: losses or gradient norms differ from {reference}'s: {', '.join(wrong)}")
    if gaps:
        print(f"- Losses and gradient norms agree with {reference}'s to {max(gaps.values()):.1e}, relative.")
    else:
        print("- Losses were not checked: that takes two contenders besides compute.")
