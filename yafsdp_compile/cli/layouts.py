"""The layouts that a search chooses among."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from sympy import divisors

from yafsdp_compile.cli.jobs import Job

# In a rank's microbatch, if no global batch is given. More gains next to nothing.
_MOST_FREE_TOKENS = 2**14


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
    axes = {name: values for name, values in axes.items() if name not in fixed}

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
