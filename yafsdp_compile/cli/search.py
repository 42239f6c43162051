"""Finds layouts that fit: the fastest, or those nearest to a job that does not. Bounds say which to simulate next."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from sympy import divisors

from yafsdp_compile.cli.bounds import Bounds
from yafsdp_compile.cli.jobs import Job, explain_job
from yafsdp_compile.cli.models import Model
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.sharding.experts import expert_counts
from yafsdp_compile.simulation.peak_planner import TooLittleMemory

TOLERANCE = 0.01
FEWEST_TRIALS, MOST_TRIALS = 3, 14
# Of the processor. After that no further layout is tried.
MOST_SECONDS = 200
# In a rank's microbatch, if no global batch is given. More gains next to nothing.
_MOST_FREE_TOKENS = 2**14
_MOST_RANKS = 2**14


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

    @property
    def figures(self) -> dict[str, float]:
        own = {name: getattr(self, name) for name in ("step_seconds", "tokens_per_second", "peak_bytes")}
        return {**own, "microbatches": self.job.microbatches}


@dataclass
class Search:
    """The job's `fixed` fields stay. No layout but the `trials` has more tokens per second than `ceiling`."""

    model: Model
    job: Job
    hardware: Hardware
    fixed: Collection[str] = ()
    show: Callable[[str, float], None] = field(default=lambda *_: None)
    trials: list[Trial] = field(default_factory=list)
    ceiling: float = 0.0
    notes: list[str] = field(default_factory=list)
    start: float = field(default_factory=time.process_time)

    @property
    def fitting(self) -> list[Trial]:
        return sorted((one for one in self.trials if one.fits), key=lambda one: -one.tokens_per_second)

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.model, self.job, self.hardware, max(one.rank_tokens for one in self.layouts(self.job)))

    def run(self, nearest: bool = False) -> list[Trial]:
        """For the `nearest`, it takes the first that fits. If none does without offloading, it also adds ranks."""
        # The host's optimizer step is not simulated, so offloading would seem to cost less than it does.
        for offload in (False, True):
            if not self.fitting:
                self._try_best(self.job, offload, nearest)
        job = self.job
        while nearest and job.ranks < _MOST_RANKS and len(self.trials) < MOST_TRIALS:
            if any(one.job.offload == job.offload for one in self.fitting):
                break
            job = replace(job, ranks=2 * job.ranks).in_whole_microbatches()
            self._try_best(job, job.offload, nearest)
        return self.fitting

    def _try_best(self, job: Job, offload: bool, nearest: bool) -> None:
        left = [one for one in self.layouts(job) if one.offload == offload]
        stop = len(self.trials) + (FEWEST_TRIALS if nearest else MOST_TRIALS)
        while speeds := {one: speed for one in left if (speed := one.tokens / self.bounds.seconds(one))}:
            best = max(speeds, key=lambda one: (-len(one.flags(job)) if nearest else 0, speeds[one]))
            # Bounds know nothing yet of what tokens cost on the link, so the first trial sends none if it can.
            plain = [one for one in speeds if not (nearest or self.trials or one.expert_ranks or one.context_ranks)]
            found = [one.tokens_per_second for one in self.fitting]
            is_over = len(self.trials) == stop or (not nearest and time.process_time() - self.start > MOST_SECONDS)
            if is_over or (len(found) >= FEWEST_TRIALS and speeds[best] <= (1 + TOLERANCE) * found[0]):
                self.ceiling = max(self.ceiling, speeds[best])
                return
            best = max(plain, key=speeds.__getitem__, default=best)
            self.show(f"Trying {' '.join(best.flags(self.job)) or 'the plain layout'}", len(self.trials) / stop)
            left.remove(best)
            try:
                if self.simulate(best).fits and nearest:
                    return
            except ShardingError as error:
                kind = "context_ranks" if best.context_ranks else "expert_ranks"
                if kind in self.fixed or not (ranks := getattr(best, kind)):
                    raise
                # What these ranks cannot divide, their multiples cannot either.
                left = [one for one in left if (getattr(one, kind) or 1) % ranks]
                self.notes.append(f"{kind}={ranks} was left out: {error}")

    def simulate(self, job: Job) -> Trial:
        try:
            report = explain_job(self.model, job, self.hardware)
        except TooLittleMemory as error:
            self.trials.append(Trial(job, math.inf, error.least))
        else:
            self.bounds.learn(job, report)
            step = report.accumulated(job.microbatches)
            self.trials.append(Trial(job, step.step_seconds, step.peak_bytes))
        return self.trials[-1]

    def layouts(self, job: Job) -> list[Job]:
        return layouts(job, self.fixed, self.model.layers, self._experts, self.hardware.ranks_per_host)

    @cached_property
    def _experts(self) -> int:
        return math.gcd(*expert_counts(self.model.build().model))


def layouts(job: Job, fixed: Collection[str], layers: int, experts: int, ranks_per_host: int) -> list[Job]:
    """Every way to run the job that keeps its `fixed` fields. Any number that divides `experts` can share them."""
    if job.global_batch:
        sizes = divisors(job.global_batch // job.seq_len or 1)
    else:
        sizes = [2**power for power in range(max(_MOST_FREE_TOKENS // job.seq_len, 1).bit_length())]
    axes: dict[str, list[Any]] = {
        "batch_size": sizes,
        "replicas": divisors(job.ranks),
        "secondary_ranks": [None, ranks_per_host],
        "expert_ranks": [None, *divisors(math.gcd(job.ranks, experts or 1))[1:]],
        "context_ranks": [None, *divisors(math.gcd(job.ranks, job.seq_len))[1:]],
        "offload": [False, True],
    }
    axes = {name: [*dict.fromkeys([getattr(job, name), *axes[name]])] for name in axes if name not in fixed}

    def is_sensible(one: Job) -> bool:
        sharing = one.ranks // one.replicas
        if "secondary_ranks" in axes and one.secondary_ranks and not 1 < one.secondary_ranks < sharing:
            return False
        # Half the sequences on half the ranks would be the same tokens, with less to exchange.
        if {"batch_size", "context_ranks"} <= {*axes} and math.gcd(one.batch_size, one.context_ranks or 1) > 1:
            return False
        return sharing % (one.expert_ranks or 1) == 0

    every = [replace(job, **dict(zip(axes, values))) for values in itertools.product(*axes.values())]
    found = [one for one in every if one.fault(layers) is None and is_sensible(one)]
    if not found:
        raise ValueError(
            job.fault(layers) or f"--expert-ranks {job.expert_ranks} must divide the ranks of one replica."
        )
    return found
