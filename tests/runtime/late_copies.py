"""Puts every copy to or from the host off until something waits for it, with NaN in its place until then."""

import collections
import contextlib
import functools
from unittest import mock

import torch

from yafsdp_compile.runtime.host import HostLink


class LateCopy:
    def __init__(self, queue, start, targets):
        self.queue, self.start, self.targets, self.finished = queue, start, targets, False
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
        self.finished = True


@contextlib.contextmanager
def late_copies():
    """Gives a list of each copy's link and bytes."""
    queues, log, copy = collections.defaultdict(collections.deque), [], HostLink.copy

    def late(link, targets, sources, after=None):
        log.append((link, sum(source.nbytes for source in sources)))
        if link.device.type != "cpu":
            return copy(link, targets, sources, after)
        return LateCopy(queues[link], functools.partial(copy, link, targets, sources), targets)

    with mock.patch.object(HostLink, "copy", late):
        yield log
