import pytest

from benchmarks import hollow


def pytest_runtest_setup(item):
    if reason := hollow.why_unavailable():
        pytest.skip(reason)
