"""Importing this gives each new gloo group one worker thread, in place of two.

The two note each finished collective in one string, with no lock (`ProcessGroupGloo::runLoop`). Where ranks outnumber
cores, the thousands of tiny collectives of these tests can corrupt the heap in that way.
"""

import os

import torch.distributed as dist


class Group(dist.ProcessGroupGloo):
    def __init__(self, store, rank, size, timeout, enable_reconfigure=False):
        assert not enable_reconfigure
        options = self._Options()
        options._devices = [self.create_device(interface=os.environ["GLOO_SOCKET_IFNAME"])]
        options._threads, options._timeout = 1, timeout
        super().__init__(store, rank, size, options)


dist.distributed_c10d.ProcessGroupGloo = Group
