"""Makes the tests quick, and marks those that long.txt lists."""

import gc
import importlib
import logging
import os
from pathlib import Path

import pytest

# Ranks and pytest's workers already fill the cores. Pools of threads or compilers would only wait for them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# The Hub's client reads this when it is imported, and TRL would report each trainer.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The server from which ranks are forked does not get pytest's path, and may start in a test's own folder.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    long = {line for line in Path(__file__).with_name("long.txt").read_text().splitlines() if not line.startswith("#")}
    for item in items:
        if item.nodeid in long:
            item.add_marker("long")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    # pytest adds its handlers to every logger, and torch then prints each graph for tlparse.
    trace = logging.getLogger("torch.__trace")
    trace.handlers = [one for one in trace.handlers if not type(one).__module__.startswith("_pytest")]
    return (yield)


def pytest_collectstart():
    # Imports make objects that stay alive, and the collector would only walk them.
    gc.disable()


def pytest_collection_finish(session):
    importlib.import_module("tests.fork_server.frozen_heap")
    gc.enable()
    if session.items:
        from tests import fork_server

        fork_server.prepare(inductor=any(item.get_closest_marker("inductor") for item in session.items))
