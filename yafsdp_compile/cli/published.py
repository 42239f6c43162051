"""`yafsdp published`: simulates the set-ups that Yandex measured with YaFSDP, and compares the times.

published.csv holds the figures of the README at github.com/yandex/YaFSDP: A100 80 GB, one sequence on each.
"""

from __future__ import annotations

import argparse
import csv
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import resources
from typing import Any

import torch

from yafsdp_compile.cli.jobs import Job, explain_job
from yafsdp_compile.cli.models import CODE_LLAMA_NOTE, Model, find_model
from yafsdp_compile.progress import Progress
from yafsdp_compile.report import Report
from yafsdp_compile.schedule.hardware import PROFILES, Hardware
from yafsdp_compile.schedule.memory import usable
from yafsdp_compile.simulation import simulate

SOURCE = "https://github.com/yandex/YaFSDP"
_FITTED_MODEL = "llama2-7b"
_PROFILE = PROFILES["a100-80gb"]


@dataclass(frozen=True)
class Row:
    model: str
    ranks: int
    seq_len: int
    checkpoint_layers: int
    measured_seconds: float


def published_rows() -> list[Row]:
    _, *lines = csv.reader(resources.files(__package__).joinpath("published.csv").read_text("utf-8").splitlines())
    return [Row(model, *map(json.loads, numbers)) for model, *numbers in lines]


def run(arguments: argparse.Namespace) -> int:
    rows, reports = published_rows(), {}
    for number, row in enumerate(rows, 1):
        with Progress(f"Tracing {number} of {len(rows)}: {row.model}, {row.ranks} ranks, {row.seq_len} tokens"):
            model = find_model(row.model)
            job = Job(row.ranks, row.seq_len, checkpoint_layers=row.checkpoint_layers, memory_budget=_buffers(model))
            reports[row] = explain_job(model, job, _PROFILE)
    with Progress(f"Fitting two constants on the rows of {_FITTED_MODEL}"):
        comparison = compare(reports)
    print(json.dumps(comparison, indent=2) if arguments.json else render(comparison))
    return 0


def _buffers(model: Model) -> int:
    """Like YaFSDP's buffers: two layers of bf16 weights and gradients, and the head with its gradient."""
    parts = model.build()
    layer, head = (sum(2 * weight.numel() for weight in part.parameters()) for part in (parts.blocks[0], parts.head))
    return 4 * layer + 2 * head


def compare(reports: dict[Row, Report]) -> dict[str, Any]:
    def predict(row: Row, hardware: Hardware) -> float:
        return simulate([region.graphs for region in reports[row].regions], hardware=hardware).step_seconds

    known = [row for row in reports if row.model == _FITTED_MODEL]
    fitted = fit(_PROFILE, lambda hardware: [predict(row, hardware) / row.measured_seconds for row in known])
    table: list[dict[str, Any]] = [
        {
            **asdict(row),
            "used_in_fit": row in known,
            "step_seconds": (time := predict(row, fitted)),
            "error": time / row.measured_seconds - 1,
            "unfitted_seconds": report.step_seconds,
            "unfitted_error": report.step_seconds / row.measured_seconds - 1,
            "peak_bytes": report.peak_bytes,
            "fits": report.peak_bytes <= usable(_PROFILE.memory_bytes),
        }
        for row, report in reports.items()
    ]
    others = [entry for entry in table if not entry["used_in_fit"]]
    return {
        "simulation": True,
        "source": SOURCE,
        "half_flops": fitted.half_flops,
        "between_hosts_bandwidth": fitted.between_hosts.bandwidth,
        "median_error": statistics.median(abs(entry["error"]) for entry in others),
        "largest_error": max(abs(entry["error"]) for entry in others),
        "unfitted_median_error": statistics.median(abs(entry["unfitted_error"]) for entry in others),
        "rows": table,
    }


def fit(start: Hardware, ratios: Callable[[Hardware], Sequence[float]]) -> Hardware:
    """The matrix rate and the bandwidth between hosts that bring `ratios` closest to 1.

    It is Gauss-Newton on logarithms, with short steps because a step time has corners.
    """

    def scaled(logs: torch.Tensor) -> Hardware:
        rate, bandwidth = logs.exp().tolist()
        link = replace(start.between_hosts, bandwidth=start.between_hosts.bandwidth * bandwidth)
        return replace(start, half_flops=start.half_flops * rate, between_hosts=link)

    def errors(logs: torch.Tensor) -> torch.Tensor:
        return torch.tensor(ratios(scaled(logs)), dtype=torch.float64).log()

    # Traffic that is wholly hidden gives no slope, so the start comes from a scan of bandwidths.
    scan = torch.tensor([[0.0, -0.4 * slower] for slower in range(6)], dtype=torch.float64)
    logs, nudge = min(scan, key=lambda logs: errors(logs).norm().item()), 0.02
    for _ in range(12):
        here = errors(logs)
        slopes = torch.stack([(errors(logs + nudge * axis) - here) / nudge for axis in torch.eye(2)], dim=1)
        step = (torch.linalg.pinv(slopes) @ here).clamp(-0.4, 0.4)
        logs = logs - step
        if step.abs().max() < 1e-3:
            break
    return scaled(logs)


def render(comparison: dict[str, Any]) -> str:
    layout = "{:<12}{:>6}{:>8}{:>14}{:>13}{:>14}{:>8}{:>13}{:>10}".format
    header = "Model", "Ranks", "Tokens", "Checkpointed", "Measured, s", "Simulated, s", "Error", "Unfitted, s"
    lines = [
        "A simulation of this backend on A100s, beside the times that Yandex measured with YaFSDP",
        f"({SOURCE}). It tests the cost model, and says nothing on which is faster.",
        "",
        layout(*header, "Peak GiB"),
    ]
    for row in comparison["rows"]:
        setup = row["model"] + "*" * row["used_in_fit"], row["ranks"], row["seq_len"], row["checkpoint_layers"]
        times = f"{row['measured_seconds']:.2f}", f"{row['step_seconds']:.2f}", f"{row['error']:+.1%}"
        lines.append(layout(*setup, *times, f"{row['unfitted_seconds']:.2f}", f"{row['peak_bytes'] / 2**30:.1f}"))
    lines += [
        "",
        f"* Two constants are fitted on these rows alone: {comparison['half_flops'] / 1e12:.0f} TFLOP/s in matrix "
        f"products, and {comparison['between_hosts_bandwidth'] / 1e9:.0f} GB/s per host.",
        f"On the other rows the median error is {comparison['median_error']:.1%} and the largest "
        f"{comparison['largest_error']:.1%}.",
        f"Unfitted is the profile {_PROFILE.name} as it stands, whose median error there is "
        f"{comparison['unfitted_median_error']:.1%}.",
        "Simulated: bf16, block by block, with a budget like YaFSDP's buffers, without the optimizer step.",
        CODE_LLAMA_NOTE,
    ]
    return "\n".join(lines)
