"""The simulator against the H100's rows."""

import pytest

from benchmarks.one_gpu import predictions


@pytest.mark.long
def test_the_simulated_compute_is_the_h100s():
    ((simulated, measured),) = predictions.against_measured("compute_only")
    assert simulated == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
def test_the_simulated_steps_of_the_whole_graph_are_the_h100s():
    for simulated, measured in predictions.against_measured("yafsdp"):
        assert simulated == pytest.approx(measured, rel=0.1)
