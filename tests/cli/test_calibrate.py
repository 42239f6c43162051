import pytest

from yafsdp_compile.cli import calibrate, main
from yafsdp_compile.schedule.hardware import find_hardware


def test_it_writes_a_profile_that_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "_REPEATS", 1)
    assert main(["calibrate", "--output", str(tmp_path / "here.json")]) == 0
    # Reading checks the range of every figure.
    hardware = find_hardware(tmp_path / "here.json")
    assert (hardware.device, hardware.ranks_per_host) == ("cpu", 2)
    assert hardware.between_hosts == hardware.within_host
    assert hardware.host_bandwidth == hardware.memory_bandwidth


@pytest.mark.parametrize(
    ("flags", "message"), [("--output .", "is a folder"), ("--device cuda", "one rank for each GPU")]
)
def test_it_refuses_before_it_measures(capsys, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["calibrate", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
