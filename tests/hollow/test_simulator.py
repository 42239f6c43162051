"""The simulator's bytes, launches and peak, beside those that are counted. And what the monitor costs."""

import pytest
import torch

import yafsdp_compile
from benchmarks import hollow
from benchmarks.hollow.jobs import LLAMA_3_8B
from tests.hollow.common import ORDERED, run, small, warmed_up
from tests.tiers import tiered

JOBS = {
    "8": {},
    "64": {"mesh": (64,)},
    "ordered": {"mesh": (64,), "env": ORDERED},
    "replicas": {"mesh": (8, 8)},
    "secondary": {"mesh": (64,), "shard": {"secondary_ranks": 8}},
    "peak": {"tokens": 16384, "options": {"peak_memory": "30GiB"}},
    "microbatches": {"microbatches": 2},
    "hugging face": {"model": "hf", "tokens": 4096, "inputs": "packed", "autocast": True},
}


def both(job):
    training = warmed_up(job)
    torch.cuda.reset_peak_memory_stats()
    with hollow.recording() as log:
        training.forward_backward()
    counted = {"bytes": log.sent_bytes, "launches": len(log.launches), "peak": torch.cuda.max_memory_allocated()}
    step = yafsdp_compile.explain(training.model).accumulated(job.microbatches)
    launches = sum(span.lane in ("gather", "reduce", "all_reduce", "tokens") for span in step.spans)
    return counted, {"bytes": step.bytes_sent, "launches": launches, "peak": step.peak_bytes}


@pytest.mark.inductor
@pytest.mark.extras
@pytest.mark.parametrize("name", tiered(JOBS, long=["peak"], slow=["64", "hugging face"]))
def test_the_simulator_is_within_five_percent(name):
    counted, simulated = run(both, small(True, **{"shape": LLAMA_3_8B, "tokens": 2048} | JOBS[name]))
    print(name, counted, simulated, {key: round(simulated[key] / counted[key], 3) for key in counted})
    assert simulated == pytest.approx(counted, rel=0.05)


def monitored(job):
    training = warmed_up(job)
    with hollow.recording() as without:
        training.step()
    yafsdp_compile.monitor(training.model, every=1)
    for _ in range(2):
        training.step()
    with hollow.recording() as log:
        training.step()
    return [(one.host_waits, len(one.kernels), len(one.launches), len(one.of_kind("record"))) for one in (without, log)]


@pytest.mark.long
def test_the_monitor_adds_only_events():
    without, monitoring = run(monitored, small())
    assert monitoring[:3] == without[:3] and monitoring[0] == 0 and monitoring[3] > without[3]
