"""The one-GPU race on CPU, and the simulator against the H100's rows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.one_gpu import predictions


def test_the_simulated_compute_is_the_h100s():
    ((simulated, measured),) = predictions.against_measured("compute_only")
    assert simulated == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
def test_the_simulated_steps_of_the_whole_graph_are_the_h100s():
    for simulated, measured in predictions.against_measured("yafsdp"):
        assert simulated == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
@pytest.mark.inductor
def test_in_one_host_blocks_send_fewer_bytes_than_fsdp2_for_the_same_gradients(tmp_path):
    flags = ["--layers", "2", "--ranks", "8", "--tokens", "8", "--model", "miniature", "--json", tmp_path / "race.json"]
    command = [sys.executable, "-m", "benchmarks.one_gpu.race", "fsdp2_compiled", "yafsdp_blocks", *flags]
    subprocess.run(command, check=True, timeout=500, cwd=Path(__file__).parents[2])
    theirs, ours = json.loads((tmp_path / "race.json").read_text()).values()
    assert ours["sent"] < 0.77 * theirs["sent"]
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=0.02)
