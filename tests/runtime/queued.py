"""Has CPU ranks take the paths of a GPU: jobs run whole on streams, and the device's answers come late."""

import functools

import pytest
import torch
import torch.distributed as dist

from yafsdp_compile.runtime.streams import Streams
from yafsdp_compile.runtime.transport import Transport

needs_all_to_all = pytest.mark.skipif(torch.__version__ < "2.13", reason="gloo has no all-to-all of lists")


@functools.cache
def as_on_a_gpu():
    """It holds for meshes that are made afterwards."""
    build, choose = Streams.__init__, Transport.choose

    def lagging(self, device, queues, concurrent):
        build(self, device, True, concurrent)
        self.lags = True

    def wait(event):
        event.query = lambda: True

    Streams.__init__ = lagging
    Transport.choose = lambda name, backend, costs: choose(name, "nccl", costs)
    torch.cpu.Event.query, torch.cpu.Event.synchronize = lambda event: False, wait
    dist.ProcessGroup._start_coalescing = dist.ProcessGroup._end_coalescing = lambda group, device: None
    for name in ("alltoall", "alltoall_base"):
        setattr(dist.ProcessGroup, name, lambda *args, call=getattr(dist.ProcessGroup, name): call(*args).wait())  # noqa: B008
