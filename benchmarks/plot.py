"""Plots step time against peak memory on each link: yafsdp's budgets as a curve, its peers as points."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import MIB
from benchmarks.settings import CHECKPOINTING, PEERS

_CURVES = {"yafsdp": "yafsdp, by budget", "yafsdp-peak": "yafsdp, by peak_memory"}
_POINTS = (*PEERS, *CHECKPOINTING, "yafsdp")


def _point(row: dict) -> tuple[float, float]:
    return row["peak_bytes"] / MIB, row["seconds"] * 1000


def draw(summary: dict) -> Figure:
    links = summary["links"]
    figure = Figure(figsize=(5.5 * len(links) + 1.5, 4.5), layout="constrained")
    figure.suptitle(f"{summary['race']['workload']} workload, {summary['ranks']} ranks, {summary['hardware']}")
    for axes, (link, rows) in zip(figure.subplots(1, len(links), squeeze=False)[0], links.items()):
        system = "yafsdp-peak" if any(row["system"] == "yafsdp-peak" for row in rows) else "yafsdp"
        curve = sorted((row for row in rows if (row["system"], row["layout"]) == (system, "flat")), key=_point)
        if curve:
            axes.plot(*zip(*map(_point, curve)), "o-", color="black", label=_CURVES[system])
        for index, row in enumerate(curve):
            # Budgets that give the same plan land on the same spot, so labels alternate sides.
            offset = (4, -13 if index % 2 else 6)
            axes.annotate(row["budget"] or "default", _point(row), offset, textcoords="offset points", size=8)
        for row in rows:
            if row["system"] in _POINTS and row not in curve:
                index = _POINTS.index(row["system"])
                axes.plot(*_point(row), "sD^vP*Xph8"[index], color=f"C{index}", ms=8, label=row["contender"])
        axes.margins(0.12)
        axes.set(title=link, xlabel="Peak tensor memory per rank, MiB", ylabel="Step time, ms", ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path, help="written by benchmarks.race --json")
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args(argv)
    try:
        figure = draw(json.loads(arguments.results.read_text()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.results} is not a result of benchmarks.race --json: {error!r}")
    figure.savefig(arguments.image, dpi=150)


if __name__ == "__main__":
    main()
