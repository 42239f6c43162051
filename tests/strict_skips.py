"""`--strict-skips` fails a test that is skipped for want of a stand-in, a library or a program.

What no installation can change, such as the number of GPUs or torch's version, belongs in a `skipif` mark. Those skips
stay skips.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail any skip that no skipif mark asks for")


def _judged(node, report):
    if node.config.getoption("--strict-skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in [mark.kwargs.get("reason") for mark in node.iter_markers("skipif")]:
            report.outcome, report.longrepr = "failed", f"--strict-skips forbids this skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged(item, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged(collector, (yield))
