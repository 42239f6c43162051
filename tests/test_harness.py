"""The tools of the tests hide no failure."""

import functools
import os
import re
import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.harness import run_cases
from yafsdp_compile.testing import RankFailure


def passes():
    dist.barrier()


def fails(rank):
    for variant in ("first", "second", "third"):
        assert (dist.get_rank(), variant) != (rank, "second")


def dies():
    os._exit(1)


def test_each_failure_names_its_case_and_the_later_cases_run(tmp_path):
    cases = passes, functools.partial(fails, rank=1), dies, functools.partial(os.makedirs, tmp_path / "last")
    with pytest.raises(RankFailure) as caught:
        run_cases(2, *cases)
    names = re.findall(r"^Case (\d) of 4, (\S+?)[(:]", str(caught.value), re.MULTILINE)
    # Only one rank can make the folder.
    assert names == [("2", "fails"), ("3", "dies"), ("4", "makedirs")]
    assert "fails(rank=1)" in str(caught.value)
    assert sys.version_info < (3, 11) or "In fails: rank=1, variant='second'" in str(caught.value)


SKIPS = """
import pytest

@pytest.mark.skipif(True, reason="needs 2 GPUs")
def test_machine(): pass

@pytest.mark.skipif(False, reason="needs 2 GPUs")
def test_stand_in(): pytest.skip("needs g++")

@pytest.fixture
def browser(): pytest.skip("needs Chromium")

def test_fixture(browser): pass
"""


def test_strict_skips(tmp_path):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_library.py").write_text("import pytest; pytest.importorskip('no_such_library')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.strict_skips", "--continue-on-collection-errors"]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for flags, summary in (([], " 4 skipped in"), (["--strict-skips"], " 1 failed, 1 skipped, 2 errors in")):
        done = subprocess.run(command + flags, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert summary in done.stdout and bool(done.returncode) == bool(flags), done.stdout
