"""`--slow-share K/N` keeps one of N fixed parts of the slow tests. Any N successive values of K cover them all."""

import zlib

from yafsdp_compile import _torch

# The server from which ranks are forked imports these.
_torch.SLOW_IMPORTS += ("tests.one_gloo_worker",)


def pytest_addoption(parser):
    parser.addoption("--slow-share", metavar="K/N", help="run only part K of N of the slow tests")


def pytest_collection_modifyitems(config, items):
    if share := config.getoption("--slow-share"):
        part, parts = map(int, share.split("/"))
        slow = (item for item in items if item.get_closest_marker("slow"))
        left_out = [item for item in slow if zlib.crc32(item.nodeid.encode()) % parts != part % parts]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]
