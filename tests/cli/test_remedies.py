"""Which layouts the search offers for a job that does not fit. A formula stands in for the simulator."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from yafsdp_compile.cli.jobs import Job
from yafsdp_compile.cli.search import FEWEST_TRIALS, MOST_TRIALS, Search, Trial
from yafsdp_compile.schedule.hardware import PROFILES

LIMIT = 1000


def peak(job):
    """Shards of 8000 in all, and 100 for each 1024 tokens of a rank."""
    return (0 if job.offload else 8000 * job.replicas // job.ranks) + 100 * job.rank_tokens // 1024


def seconds(job):
    return job.microbatches * (job.rank_tokens * (1 + 0.1 * (job.context_ranks or 1)) + 100 / job.replicas)


class ByFormula(Search):
    """Its bounds know nothing of the `hidden` bytes."""

    _experts, hidden = 0, 0
    bounds = SimpleNamespace(seconds=lambda job: seconds(job) if peak(job) <= LIMIT else math.inf)

    def simulate(self, job):
        self.trials.append(Trial(job, seconds(job), peak(job) + self.hidden))
        return self.trials[-1]


def search_near(job):
    start = replace(job, peak_memory=LIMIT, global_batch=job.tokens)
    return ByFormula(SimpleNamespace(layers=4), start, PROFILES["a100-80gb"], ["offload"] * job.offload)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (Job(16, 2048, secondary_ranks=4), {""}),
        (Job(16, 2048, batch_size=4), {"--batch-size 2 --global-batch 131072"}),
        (Job(256, 2048, replicas=32), {"--replicas 16"}),
        (Job(16, 16384), {"--context-ranks 4 --global-batch 262144"}),
        (Job(2, 2048), {"--offload", "--ranks 16"}),
        (Job(2, 2048, global_batch=8192), {"--offload", "--ranks 16 --global-batch 32768"}),
        (Job(2, 32768, offload=True), {"--ranks 4 --context-ranks 4 --global-batch 131072"}),
    ],
)
def test_the_fewest_changes_are_offered(job, expected):
    found = search_near(job).run(nearest=True)
    assert {" ".join(one.job.flags(replace(job, peak_memory=LIMIT))) for one in found} == expected
    assert all(one.job.tokens == job.tokens for one in found if one.job.ranks == job.ranks)


def test_it_gives_up_after_a_few_trials():
    search = search_near(Job(16, 2048))
    search.hidden = LIMIT
    assert search.run(nearest=True) == [] and len(search.trials) < MOST_TRIALS + FEWEST_TRIALS
