"""Puts every copy to or from the host off until something waits for it, with NaN in its place until then."""

import collections
import contextlib
import functools
from unittest import mock

import torch

from yafsdp_compile.distributed.streams import Copy, HostLink

# It holds no tensor. `finished` is a list that is empty until the host has waited.
Entry = collections.namedtuple("Entry", "link finished")


class LateCopy:
    def __init__(self, queue, start, targets):
        self.queue, self.start, self.targets, self.finished = queue, start, targets, []
        for target in targets:
            target.data.fill_(torch.nan if target.is_floating_point() else 0xFF if target.dtype == torch.uint8 else 1)
        queue.append(self)

    def wait(self, stream=None):
        """As on a stream, the copies before it run first."""
        while self.start is not None:
            first = self.queue.popleft()
            first.start()
            first.start = None

    def finish(self):
        self.wait()
        self.finished.append(True)


def _noting_waits(made):
    made.finished = []
    made.__class__ = _Noting
    return made


class _Noting(Copy):
    def finish(self):
        super().finish()
        self.finished.append(True)


@contextlib.contextmanager
def late_copies():
    """Gives a list of each copy and its bytes. On a GPU they are late by themselves."""
    queues, log, copy = collections.defaultdict(collections.deque), [], HostLink.copy

    def late(link, targets, sources, after=None):
        start, nbytes = functools.partial(copy, link, targets, sources, after), sum(one.nbytes for one in sources)
        made = LateCopy(queues[link], start, targets) if link.device.type == "cpu" else _noting_waits(start())
        log.append((Entry(link, made.finished), nbytes))
        return made

    with mock.patch.object(HostLink, "copy", late):
        yield log
