"""Finds the fastest layouts that fit. It always simulates next the one whose bound is best."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from yafsdp_compile.cli.bounds import Bounds
from yafsdp_compile.cli.jobs import Job, explain_job
from yafsdp_compile.cli.layouts import layouts
from yafsdp_compile.cli.models import Model
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.report import Report
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.sharding.experts import expert_counts
from yafsdp_compile.simulation.peak_planner import TooLittleMemory

TOLERANCE = 0.01
FEWEST_TRIALS, MOST_TRIALS = 3, 14


@dataclass(frozen=True)
class Trial:
    """A layout for which no memory plan was found has no time, and the least peak that it could have."""

    job: Job
    step_seconds: float
    peak_bytes: int

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= (self.job.peak_memory or 0)

    @property
    def tokens_per_second(self) -> float:
        return self.job.tokens / self.step_seconds


@dataclass
class Findings:
    """Of so many `layouts`, none that is not among the `trials` has more tokens per second than `ceiling`."""

    layouts: int
    trials: list[Trial] = field(default_factory=list)
    ceiling: float = 0.0
    notes: list[str] = field(default_factory=list)

    @property
    def fitting(self) -> list[Trial]:
        return sorted((one for one in self.trials if one.fits), key=lambda one: -one.tokens_per_second)


def search(
    model: Model, job: Job, hardware: Hardware, fixed: Collection[str], show: Callable[[str, float], None]
) -> Findings:
    experts = math.gcd(*expert_counts(model.build().model))
    every = layouts(job, fixed, model.layers, experts, hardware.ranks_per_host)
    found, bounds = Findings(len(every)), Bounds(model, job, hardware, max(one.rank_tokens for one in every))
    # The host's optimizer step is not simulated, so offloading would seem to cost less than it does.
    for offload in (False, True):
        left, stop = [one for one in every if one.offload == offload], len(found.trials) + MOST_TRIALS
        while left and not (offload and any(not one.job.offload for one in found.fitting)):
            speeds = {one: one.tokens / bounds.seconds(one) for one in left}
            best, fitting = max(left, key=speeds.__getitem__), found.fitting
            is_settled = (
                len(fitting) >= FEWEST_TRIALS and speeds[best] <= (1 + TOLERANCE) * fitting[0].tokens_per_second
            )
            if is_settled or not speeds[best] or len(found.trials) == stop:
                found.ceiling = max(found.ceiling, speeds[best])
                break
            show(f"Trying {' '.join(best.flags(job)) or 'the plain layout'}", len(found.trials) / stop)
            left.remove(best)
            try:
                found.trials.append(try_layout(model, best, hardware, bounds.learn))
            except ShardingError as error:
                if (kind := "context_ranks" if best.context_ranks else "expert_ranks") in fixed or not getattr(
                    best, kind
                ):
                    raise
                # What these ranks cannot divide, their multiples cannot either.
                left = [one for one in left if (getattr(one, kind) or 1) % getattr(best, kind)]
                found.notes.append(f"{kind}={getattr(best, kind)} was left out: {error}")
    return found


def try_layout(model: Model, job: Job, hardware: Hardware, learn: Callable[[Job, Report], None]) -> Trial:
    try:
        report = explain_job(model, job, hardware)
    except TooLittleMemory as error:
        return Trial(job, math.inf, error.least)
    learn(job, report)
    step = report.accumulated(job.microbatches)
    return Trial(job, step.step_seconds, step.peak_bytes)
