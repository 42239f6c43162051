"""The file of settings, and scripts that are run unchanged."""

import importlib.metadata
import inspect
import json
import resource
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.integrations.common import SETTINGS, on_ranks, save_llama, stored
from yafsdp_compile import shard
from yafsdp_compile.backend.options import OPTION_NAMES
from yafsdp_compile.cli import main

pytestmark = pytest.mark.extras
yaml = pytest.importorskip("yaml")

from yafsdp_compile.integrations.settings import Settings  # noqa: E402
from yafsdp_compile.integrations.settings_file import KEYS  # noqa: E402
from yafsdp_compile.integrations.versions import check_version  # noqa: E402

LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10))
LAUGHS = LAUGHS.encode()


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(content, *arguments):
        (file := tmp_path / "settings.yaml").write_bytes(content)
        monkeypatch.setenv("YAFSDP_CONFIG", str(file))
        return Settings(*arguments or (None, None))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_users_save_it_and_arguments_override_it(read, encoding):
    text = "param_dtype: bf16\r\noffload: true # größer\r\nreduce_dtype:\r\n"
    text += "peak_memory: 70GiB\r\nprogress: false\r\ndynamic: true"
    settings = read(text.encode(encoding), {"offload": False}, {"options": {"progress": True}})
    assert settings.sharding == {"param_dtype": torch.bfloat16, "offload": False}
    assert (settings.options.peak_memory, settings.options.progress, settings.compiling["dynamic"]) == (
        70 * 2**30,
        True,
        True,
    )
    assert not read(b"").sharding


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"peak_mem: 1GiB", "unknown key 'peak_mem'. Did you mean 'peak_memory'"),
        (b"param_dtype: half-ish", "Write bfloat16"),
        (b"peak_memory: lots", "peak_memory"),
        (b"- offload", "must hold lines"),
        (b"offload: [", "Cannot read the settings"),
        (b"\xff\xff\xff", "Cannot read the settings"),
        (b"peak_memory: 1GiB\noffload: true\npeak_memory: 2GiB", "gives peak_memory twice"),
        (b"param_dtype: int8", "param_dtype: 'int8'. Write bfloat16"),
        (b"offload: 'false'", "offload: 'false'. It should be a valid boolean"),
        (b"mesh: [2, four]", "mesh: .* valid integer"),
        (b"peak_memory: " + b"9" * 400, "400 characters, and the limit is 64"),
        (b"peak_memory: " + b"9" * 5000, "Cannot read the settings"),
        (b"peak_memory: 9e99", r"the limit is 2\*\*60"),
        (b"mesh: " + b"[" * 5000, "more than 16 levels"),
        (LAUGHS, "more than 16 aliases"),
        (b"mode: max-autotune-no-cudagraphs\nprogress: false", "options or a mode"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("version", ["0.26.2", "1.19.9", "2.0.0.dev0"])
def test_an_unsupported_version_says_so(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: version)
    with pytest.warns(UserWarning, match=rf"does not support trl {version}.*'trl>=1.20,<2'"):
        check_version("trl")


def test_an_endless_file_is_refused_with_status_2(capsys, monkeypatch):
    monkeypatch.setenv("YAFSDP_CONFIG", "")
    assert main(["run", "--settings", "/dev/zero", "train.py"]) == 2
    assert "larger than 256 KiB" in capsys.readouterr().err


def _under_caps(files):
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
    return [main(["run", "--settings", str(file), "train.py"]) for file in files]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of a process's memory")
def test_hostile_files_are_refused_within_caps_on_memory_and_time(tmp_path):
    contents = LAUGHS, b"mesh: " + b"[" * 5000, b"peak_memory: " + b"9" * 2**17, b"mesh: [" + b"1," * 2**16 + b"x]"
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    assert on_ranks(_under_caps, 1, [*tmp_path.iterdir(), "/dev/zero"]) == [[2] * 5]


def test_the_file_takes_every_setting():
    settings = {
        *inspect.signature(shard).parameters,
        *OPTION_NAMES,
        "mode",
        "dynamic",
        "fullgraph",
        "monitor",
        "verify",
    }
    assert set(KEYS) == settings - {"model", "dynamo_passes", "joint_passes", "passes"}


def test_a_missing_script_is_named(capsys):
    assert main(["run", "trl.scripts.dpo2"]) == 2
    assert "neither a file nor a module" in capsys.readouterr().err


SCRIPT = """
import sys

import accelerate
import torch

accelerator = accelerate.Accelerator(cpu=True)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
accelerator.backward(loss := model(torch.ones(2, 4)).sum())
weight = next(model.parameters())
assert sys.argv[1:] == ["--settings", "x"] and loss.dtype == torch.bfloat16 and weight.device_mesh.shape == (1, 2)
assert sys.modules["accelerate"].Accelerator is not type(accelerator)
"""


def _run_script(folder):
    assert main(["run", "--settings", str(folder / "settings.yaml"), str(folder / "train.py"), "--settings", "x"]) == 0


def test_an_accelerate_script_runs_unchanged(tmp_path):
    (tmp_path / "settings.yaml").write_text("inductor: false\nparam_dtype: bfloat16\nmesh: [1, 2]")
    (tmp_path / "train.py").write_text(SCRIPT)
    on_ranks(_run_script, 2, tmp_path)


_GROUPS = []


def _run_trl(folder, output):
    """The script ends by destroying the process group."""
    # DDP must not be the last to hold it: it would keep the GIL while it waits for gloo's thread, which may need it.
    _GROUPS.append(torch.distributed.group.WORLD)
    arguments = ["--config", str(folder / "dpo.yaml"), "--output_dir", str(folder / output)]
    if output == "ours":
        assert main(["run", "trl.scripts.dpo", *arguments]) == 0
    else:
        sys.argv = ["dpo", *arguments]
        runpy.run_module("trl.scripts.dpo", run_name="__main__")
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


@pytest.mark.long
def test_trls_own_script_follows_ddp(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    rows = ({"prompt": f"{n} is", "chosen": f" {n}", "rejected": " no"} for n in range(24))
    (tmp_path / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "settings.yaml").write_text("inductor: false")
    config = {**SETTINGS, "eval_strategy": "no", "bf16": False, "dataset_name": str(tmp_path / "data")}
    config |= {
        "model_name_or_path": save_llama(tmp_path / "base"),
        "env": {"YAFSDP_CONFIG": str(tmp_path / "settings.yaml")},
    }
    (tmp_path / "dpo.yaml").write_text(yaml.safe_dump(config))
    assert on_ranks(_run_trl, 2, tmp_path, "ddp") == [False, False]
    assert on_ranks(_run_trl, 2, tmp_path, "ours") == [True, True]
    assert stored(tmp_path / "ours")
    torch.testing.assert_close(stored(tmp_path / "ours"), stored(tmp_path / "ddp"), rtol=0, atol=1e-5)
