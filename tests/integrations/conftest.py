import pytest

# Each needs an environment of its own. The Makefile names the file, and then pytest does collect it.
collect_ignore = ["test_torchtitan.py", "test_vllm.py"]


@pytest.fixture(autouse=True, scope="package")
def _offline():
    """Ranks inherit this. TRL reports each trainer to the Hub unless it is told not to."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
            patch.setenv(name, "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
