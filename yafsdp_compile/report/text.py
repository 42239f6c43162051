"""The printed report. Equal buckets share a row, so that its length does not grow with the model's depth."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from yafsdp_compile.names import listing, seconds, size
from yafsdp_compile.report.summary import BucketUse, Summary
from yafsdp_compile.schedule.memory import MemoryPlan, Treatment
from yafsdp_compile.simulation import Timeline

_WIDTH = 100
_MOST_BUCKET_ROWS = 10
_MOST_BREAKS = 3
_LANE_CELLS = 80
_CURVE_CELLS = 50


def render(report: Summary) -> str:
    timeline = report.timeline
    lines = [
        f"{report.title}: {setting(report)}",
        "",
        *_bucket_table(report.buckets),
        "",
        *(f"{name:<10}{value}" for name, value in facts(report).items()),
        "",
        f"Simulation on {report.regions[0].graphs.hardware.name}, without the optimizer step:",
        *_totals(report),
        *_lanes(timeline),
    ]
    for plan in report.plans:
        lines += ["", heading(plan), *(f"  {line}" for line in planned(plan)), *_curve(plan)]
    if (remarks := findings(report, _MOST_BREAKS)) or report.notes:
        lines += [
            "",
            *(line for one in remarks for line in textwrap.wrap(_printable(one), _WIDTH, subsequent_indent="  ")),
        ]
    # A note may hold flags to type, so it stays whole.
    return "\n".join([*(_clip(line, _WIDTH).rstrip() for line in lines), *map(_printable, report.notes)])


def _totals(report: Summary) -> list[str]:
    step, shards = report.timeline, f"{size(report.resident_bytes)} of weight shards and optimizer state"
    parts = f"{seconds(step.compute_seconds)} of compute + {seconds(step.exposed_seconds)} of exposed communication"
    if not report.is_complete:
        return [f"{'No total':<10}because code runs outside graphs. Each rank has {shards}", f"{'Graphs':<10}{parts}"]
    peak = f"{size(step.peak_bytes)} per rank, with {shards}"
    return [f"{'Step':<10}{seconds(step.step_seconds)} = {parts}", f"{'Peak':<10}{peak}"]


def setting(report: Summary) -> str:
    topology = report.regions[0].graphs.topology
    replicas = f" in {topology.replicas} replicas" if topology.replicas > 1 else ""
    secondary = f", regathered within {topology.secondary_ranks}" if topology.secondary_ranks else ""
    graphs = sum(not region.eager for region in report.regions)
    return (
        f"{report.parameters:,} parameters on {topology.world_size} ranks{replicas}{secondary}, "
        f"{_count(graphs, 'graph')}"
    )


def facts(report: Summary) -> dict[str, str]:
    uses, timeline = report.buckets, report.timeline
    forward, backward = (sum(getattr(use, f"{way}_gathers") for use in uses) for way in ("forward", "backward"))
    found = {
        "Schedule": f"{_count(forward, 'gather')} in forward, {backward} in backward and "
        f"{sum(use.kept for use in uses)} kept; {_count(sum(use.reduces for use in uses), 'reduce')}"
    }
    plans = [r.graphs.plan for r in report.regions if r.graphs.plan is not None and not r.eager]
    if plans:
        ahead = max(plan.policy.prefetch for plan in plans)
        in_flight = max(plan.policy.reduces_in_flight for plan in plans)
        found["Overlap"] = f"in stages of compute: gathers start up to {ahead} ahead, reduces run for up to {in_flight}"
    found["Arena"] = size(timeline.arena_bytes)
    found["Sent"] = f"{size(timeline.bytes_sent)} per rank and step, {size(timeline.bytes_between_hosts)} between hosts"
    return found


def findings(report: Summary, most_breaks: int | None = None) -> list[str]:
    """Graph breaks, the costliest first, then what is read outside graphs."""
    costs = sorted(((report.break_seconds(each), each) for each in report.breaks), key=lambda pair: -pair[0])
    lines = []
    for cost, each in costs[:most_breaks]:
        place = f" at {os.path.basename(each.place)}" if each.place else ""
        price = f" (simulated waits: {seconds(cost)})" if each.before else ""
        lines.append(f"Graph break{place}{price}: {each.reason}")
    if len(costs) > len(lines):
        lines.append(f"... and {_count(len(costs) - len(lines), 'more graph break')}")
    if eager := [region.graphs.weights[0].name for region in report.regions if region.eager]:
        lines.append(f"Read outside any graph (simulated waits: {seconds(report.eager_seconds)}): {listing(eager, 3)}")
    if report.outside:
        lines.append(f"Read outside any graph, and left out: {listing(report.outside, 3)}")
    return lines


def _bucket_table(uses: Sequence[BucketUse]) -> list[str]:
    groups: dict[tuple[object, ...], list[BucketUse]] = {}
    for use in uses:
        groups.setdefault((_fold(use.label), len(use.weights), use.nbytes), []).append(use)
    rows = list(groups.values())
    if len(rows) > _MOST_BUCKET_ROWS:
        by_size = sorted(rows, key=lambda row: -len(row) * row[0].nbytes)
        largest = set(map(id, by_size[: _MOST_BUCKET_ROWS - 1]))
        rows = [row for row in rows if id(row) in largest]
    layout = "{:<52} {:>6} {:>7} {:>10} {:>7} {:>4} {:>7}".format
    lines = [layout("Bucket", "count", "weights", "size", "gathers", "kept", "reduces")]

    def add(name: str, row: list[BucketUse], weights: object, nbytes: str) -> None:
        gathers = sum(use.forward_gathers + use.backward_gathers for use in row)
        counts = gathers, sum(use.kept for use in row), sum(use.reduces for use in row)
        lines.append(layout(_clip(name, 52, keep_end=True), len(row), weights, nbytes, *counts))

    for row in rows:
        add(_fold(row[0].label) if len(row) > 1 else row[0].label, row, len(row[0].weights), size(row[0].nbytes))
    shown = {id(use) for row in rows for use in row}
    if rest := [use for use in uses if id(use) not in shown]:
        add("(others)", rest, "", "")
    return lines


def _lanes(timeline: Timeline) -> list[str]:
    cell = timeline.step_seconds / _LANE_CELLS
    lines = []
    for lane in ("compute", "gather", "reduce", "all_reduce", "tokens", "upload", "download") if cell else ():
        busy = [0.0] * _LANE_CELLS
        for span in (span for span in timeline.spans if span.lane == lane):
            for index in range(int(span.start / cell), min(int(span.end / cell) + 1, _LANE_CELLS)):
                busy[index] += max(0.0, min(span.end / cell, index + 1) - max(span.start / cell, index))
        if any(busy):
            cells = "".join(
                "#" if share > 0.75 else "+" if share > 0.4 else "." if share > 0.02 else " " for share in busy
            )
            lines.append(f"{lane:<10}|{cells}|")
    return lines


def heading(plan: MemoryPlan) -> str:
    return f"Planned for a peak_memory of {size(plan.target)}: at most {size(plan.peak)}"


def _curve(plan: MemoryPlan) -> list[str]:
    slowest = max(time for _, time in plan.curve) or 1
    rows = (
        f"  {size(peak):>10} {seconds(time):>10} {'#' * round(_CURVE_CELLS * time / slowest)}"
        + " <- chosen" * ((peak, time) == (plan.peak, plan.seconds))
        for peak, time in plan.curve
    )
    return ["Simulated step for other targets:", *rows]


def _fold(label: str) -> str:
    return re.sub(r"\b\d+\b", "*", label)


def _printable(line: str) -> str:
    """Escapes what a terminal would obey, since names come from the model."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def _clip(line: str, width: int, keep_end: bool = False) -> str:
    if len(line := _printable(line)) <= width:
        return line
    return "..." + line[3 - width :] if keep_end else line[: width - 3] + "..."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


_HEADS = {
    "whole": "the loss takes all logits at once",
    "early": "the loss is chunked, with its gradients made in forward",
    "late": "the loss is chunked, and backward computes the logits again",
}


def planned(plan: MemoryPlan) -> list[str]:
    """The parts of the peak, then what happens to each run of equal pieces."""
    lines = [f"{size(nbytes)} for {name}" for name, nbytes in plan.parts.items() if nbytes]
    lines.append(f"Weights may stay gathered in {size(plan.room)}")
    if not plan.may_defer:
        lines.append("There is no room for full gradients, so no_sync reduces as usual")
    for treatment, run in itertools.groupby(plan.treatments, lambda one: replace(one, first_weight="")):
        first, *rest = run
        what = f"{1 + len(rest)} x {first.name}" if first.name else f"The part with {first.first_weight or 'no weight'}"
        if changes := _changes(treatment):
            lines.append(f"{what}: {changes}")
    return lines


def _changes(treatment: Treatment) -> str:
    counts = Counter(treatment.recomputed)
    again = [name if count == 1 else f"{count} {name}" for name, count in counts.items()]
    if treatment.saved < treatment.usual and treatment.head is None:
        again.append("elementwise results")
    facts = [f"{'offloads' if treatment.offloaded else 'saves'} {size(treatment.saved)}"] * bool(
        treatment.name or again
    )
    facts += [f"recomputes {', '.join(again)}"] * bool(again)
    facts += ["runs its MLP in tiles of tokens"] * treatment.tiled
    return "; ".join(facts + ([_HEADS[treatment.head]] if treatment.head else []))
