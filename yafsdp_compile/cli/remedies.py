"""Finds changes that make a job fit. Arithmetic proposes each one, and a simulation confirms it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from yafsdp_compile.cli.jobs import Job

_MOST_RANKS = 2**14
_FEWEST_TOKENS = 128


@dataclass(frozen=True)
class Outcome:
    """`shard_bytes` are the weights, gradients and optimizer state of one rank.

    `unpadded` is the job with more replicas, if its weights have too few rows for so many ranks.
    """

    job: Job
    step_seconds: float
    peak_bytes: int
    shard_bytes: int
    arena_bytes: int
    unpadded: Job | None = None


def find_remedies(first: Outcome, layers: int, limit: int, simulate: Callable[[Job], Outcome]) -> list[Outcome]:
    """Each kind of change that is enough by itself; failing that, one combination; failing that, nothing."""
    run = simulate
    simulate = functools.cache(lambda job: first if job == first.job else run(job.in_whole_microbatches()))

    def default_budget(now: Outcome) -> Outcome:
        return simulate(replace(now.job, memory_budget=None)) if now.job.memory_budget else now

    def one_copy(now: Outcome) -> Outcome:
        job = replace(now.job, replicas=1, secondary_ranks=None)
        return now if job == now.job else simulate(job)

    def less_padding(now: Outcome) -> Outcome:
        return simulate(now.unpadded) if now.unpadded else now

    def checkpoint(now: Outcome) -> Outcome:
        done = now.job.checkpoint_layers
        if done == layers or now.shard_bytes + now.arena_bytes > limit:
            return now
        fitting, failing = simulate(replace(now.job, checkpoint_layers=layers)), now
        # The peak falls by a fixed amount for each layer until another moment of the step takes over.
        for _ in range(3):
            low, high = failing.job.checkpoint_layers, fitting.job.checkpoint_layers
            if fitting.peak_bytes > limit:
                break
            share = (failing.peak_bytes - limit) / (failing.peak_bytes - fitting.peak_bytes)
            if (count := low + math.ceil(share * (high - low))) >= high:
                break
            tried = simulate(replace(now.job, checkpoint_layers=count))
            fitting, failing = (tried, failing) if tried.peak_bytes <= limit else (fitting, tried)
        return fitting

    def more_ranks(now: Outcome) -> Outcome:
        while now.peak_bytes > limit and (room := limit - (now.peak_bytes - now.shard_bytes)) > 0:
            if (ranks := now.job.ranks * _doublings(now.shard_bytes / room)) > _MOST_RANKS:
                break
            # With more ranks than a weight has rows, only its padding grows.
            if (tried := simulate(replace(now.job, ranks=ranks))).peak_bytes >= now.peak_bytes:
                break
            now = tried
        return now

    def room_for_shards(now: Outcome) -> Outcome:
        """Leaves half of the memory to activations, so that the other changes can help."""
        ranks = now.job.ranks * _doublings(2 * now.shard_bytes / limit)
        if 2 * now.shard_bytes <= limit or ranks > _MOST_RANKS:
            return now
        return less_padding(simulate(replace(now.job, ranks=ranks)))

    def fewer_tokens(now: Outcome) -> Outcome:
        while now.peak_bytes > limit and (room := limit - now.shard_bytes - now.arena_bytes) > 0:
            job, factor = now.job, _doublings((now.peak_bytes - now.shard_bytes - now.arena_bytes) / room)
            if job.batch_size > 1:
                now = simulate(replace(job, batch_size=max(job.batch_size // factor, 1)))
            elif job.seq_len // factor >= _FEWEST_TOKENS:
                now = simulate(replace(job, seq_len=job.seq_len // factor))
            else:
                break
        return now

    changes = (default_budget, less_padding, one_copy, checkpoint, more_ranks, fewer_tokens)
    if alone := [outcome for change in changes if (outcome := change(first)).peak_bytes <= limit]:
        return alone
    now = first
    for change in (default_budget, less_padding, one_copy, room_for_shards, checkpoint, more_ranks, fewer_tokens):
        now = min(now, change(now), key=lambda outcome: outcome.peak_bytes)
        if now.peak_bytes <= limit:
            return [now]
    return []


def _doublings(factor: float) -> int:
    """The least power of two, from 2 on, that reaches `factor`."""
    return 2 ** max(1, math.ceil(math.log2(max(factor, 1))))
