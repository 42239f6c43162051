"""More work, less memory or a slower machine is never simulated to be faster."""

import functools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yafsdp_compile.cli.jobs import Job, explain_job
from yafsdp_compile.cli.models import _llama
from yafsdp_compile.llama import LlamaShape
from yafsdp_compile.schedule.hardware import PROFILES
from yafsdp_compile.simulation import simulate

MODEL, H100 = _llama("small", LlamaShape(2048, 4, 16, 5632, 32000, 4)), PROFILES["h100-80gb"]


@functools.cache
def report(tokens=2048, recomputed=0, **changes):
    return explain_job(MODEL, Job(16, tokens, checkpoint_layers=recomputed, **changes), H100)


@pytest.mark.parametrize("tokens", [512, 131_072])
def test_recomputing_and_more_tokens_take_longer(tokens):
    assert report(tokens).step_seconds < report(tokens, 4).step_seconds < report(131_072, 4).step_seconds * 1.001


def slower(hardware, name, share):
    if name in ("within_host", "between_hosts"):
        link = getattr(hardware, name)
        return replace(hardware, **{name: replace(link, bandwidth=link.bandwidth * share)})
    return replace(hardware, **{name: getattr(hardware, name) * share})


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    tokens=st.sampled_from([512, 131_072]),
    name=st.sampled_from(["within_host", "between_hosts", "half_flops", "memory_bandwidth", "attention_share"]),
    shares=st.tuples(st.floats(0.05, 1), st.floats(0.05, 0.95)),
    microbatches=st.integers(1, 2),
)
def test_a_slower_part_never_shortens_the_step(tokens, name, shares, microbatches):
    regions, fast = [region.graphs for region in report(tokens).regions], slower(H100, name, shares[0])
    machines = fast, slower(fast, name, shares[1])
    quick, slow = (simulate(regions, hardware=one, microbatches=microbatches).step_seconds for one in machines)
    assert quick <= slow * (1 + 1e-9)


def test_a_lower_peak_is_never_planned_to_be_faster():
    (plan,) = report(32_768, peak_memory=2**36, whole_graph=True).plans
    seconds = [each for _, each in plan.curve]
    assert len(seconds) > 3 and seconds == sorted(seconds, reverse=True)
    lean = report(32_768, peak_memory=plan.curve[0][0], whole_graph=True)
    assert lean.step_seconds > report(32_768, peak_memory=2**36, whole_graph=True).step_seconds
