"""benchmarks/predictions.py, apart from its timings."""

import json
import os

import pytest

from benchmarks import predictions


def race_file(path, age, seconds, inductor=True):
    rows = [{"contender": name, "system": name.partition("@")[0], "seconds": time} for name, time in seconds.items()]
    summary = {
        "race": {"workload": "tiny", "inductor": inductor, "links": [{"name": "loopback"}]},
        "workload": {"shape": {"layers": 2}, "tokens": 16},
        "device": "cpu",
        "ranks": 2,
        "ranks_per_host": 2,
        "links": {"loopback": rows},
    }
    path.write_text(json.dumps(summary))
    os.utime(path, (1000 - age, 1000 - age))
    return path


def test_the_newest_race_with_inductor_counts_for_each_set_up(tmp_path):
    paths = [
        race_file(tmp_path / "a", 1, {"yafsdp": 1.0, "fsdp2": 9.0}),
        race_file(tmp_path / "b", 2, {"yafsdp": 2.0, "yafsdp@1GiB": 3.0}),
        race_file(tmp_path / "c", 0, {"yafsdp": 4.0}, inductor=False),
    ]
    found = {row["contender"]: row["seconds"] for _, _, row in predictions.set_ups(paths)}
    assert found == {"yafsdp": 1.0, "yafsdp@1GiB": 3.0}


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit, match=r"other\.json is not what"):
        predictions.main([str(tmp_path / "other.json")])


def test_errors_count_on_both_sides():
    rows = [{"time_error": -0.3, "memory_error": 0.05}, {"time_error": 0.1, "memory_error": -0.01}]
    assert "Step: 1 of 2 within 20%; median error 20.0%, largest 30.0%" in predictions.conclusion(rows)
