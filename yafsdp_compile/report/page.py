"""The HTML report. The model's names reach the page only as JSON, and its script shows them only as text."""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import asdict
from importlib import resources
from string import Template
from typing import Any

from yafsdp_compile.report import text
from yafsdp_compile.report.graph_text import full_text, graph_lines, weight_names
from yafsdp_compile.report.summary import Summary, label
from yafsdp_compile.simulation import Timeline


def render(report: Summary) -> str:
    data = {
        "title": report.title,
        "setting": text.setting(report),
        "hardware": report.regions[0].graphs.hardware.name,
        "schedule": text.facts(report)["Schedule"],
        "findings": [*text.findings(report), *report.notes],
        "is_complete": report.is_complete,
        "resident": report.resident_bytes,
        "planned": _timeline(report, report.timeline),
        "unoptimized": _timeline(report, report.baseline),
        "buckets": [asdict(use) for use in report.buckets],
        "plans": [
            {"heading": text.heading(plan), "lines": text.planned(plan), "curve": plan.curve, "chosen": plan.peak}
            for plan in report.plans
        ],
        **_graphs(report),
    }
    html, style, script = (
        resources.files(__package__).joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # No "<" may appear in a script element's text, or a name could end the element.
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(html).substitute(style=style, script=script, digest=digest, data=payload)


def _timeline(report: Summary, timeline: Timeline) -> dict[str, Any]:
    spans, occupancy = (
        [{**vars(item), "label": label(report.weights_of(item))} for item in items]
        for items in (timeline.spans, timeline.occupancy)
    )
    return {**timeline.figures, "spans": spans, "occupancy": occupancy, "memory": timeline.memory}


def _graphs(report: Summary) -> dict[str, Any]:
    """Most lines survive most passes, so each is stored once. Equal blocks show the first one's graphs."""
    numbers: dict[str, int] = {}
    graphs: dict[int, dict[str, Any]] = {}

    def numbered(lines: list[str]) -> list[int]:
        return [numbers.setdefault(line, len(numbers)) for line in lines]

    for region in (region for region in report.regions if not region.eager):
        name = label(weight_names(region.graphs)) or "no weights"
        titles = [name, "Dynamo's graph", f"joint graph of {name}"]
        for title, stage in zip(titles, [region.last_stage, *region.earlier]):
            if (key := id(region.graphs.forward if title is name else stage)) not in graphs:
                texts = stage.replay(
                    graph_lines if title is name else lambda one: {"graph": full_text(one).split("\n")}
                )
                stages = [[step, {way: numbered(lines) for way, lines in both.items()}] for step, both in texts.items()]
                graphs[key] = {"label": title, "calls": 0, "stages": stages}
            graphs[key]["calls"] += title is name or not graphs[key]["calls"]
    return {"graphs": list(graphs.values()), "lines": list(numbers)}
