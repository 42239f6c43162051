"""Makes this process rank 0 of a cluster whose other ranks hold the same data, behind a link of a chosen speed.

Compute, streams, the allocator and Python are real. Only a collective's duration is modelled: a latency, plus the
bytes that the rank sends at the bandwidth, one collective at a time.
"""

from __future__ import annotations

import ctypes
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (importing registers the backend)

from yafsdp_compile import _torch

GATHER, SUMS = 0, {torch.float32: 1, torch.bfloat16: 2}
LATENCY = 60e-6
# One message between the CPUs of two hosts.
HOP = 50e-6
# As many as fit in the arguments of link.cu's kernel.
_MOST_JOBS = 160


def build_kernel(folder: str) -> Path:
    built, source = Path(folder, "emulated_link.so"), Path(__file__).with_name("link.cu")
    subprocess.run(["nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", source, "-o", built], check=True)
    return built


class Done(dist.Work):
    def __init__(self, finish=lambda: None, held=()):
        super().__init__()
        self.finish, self.held = finish, held

    def wait(self, timeout=None):
        self.finish()
        self.held = ()
        return True


class Link:
    """It counts the `collectives`, the bytes `sent`, and the `messages` that the host waits for.

    Without a `kernel`, as on the hollow GPU, a collective moves nothing.
    """

    def __init__(self, ranks: int, kernel: Path | None):
        self.gigabytes_per_second, self.collectives, self.sent, self.messages = 300.0, 0, 0, 0
        self.launch = ctypes.CDLL(str(kernel)).launch if kernel else lambda *_: 0
        self.stream, self.last = torch.cuda.Stream(), None
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        self._replace_collectives()
        self._replace_side_groups()

    def _replace_collectives(self):
        def gather(group, outputs, inputs, options):
            sent = sum([row.nbytes for row in inputs]) * (group.size() - 1)
            return self._run(outputs, inputs, group.size(), GATHER, 1, sent, options.asyncOp)

        def reduce(group, outputs, inputs, options):
            scale = 1 if options.reduceOp == dist.ReduceOp.AVG else group.size()
            sent = sum([row.nbytes for row in outputs]) * (group.size() - 1)
            return self._run(outputs, inputs, group.size(), SUMS[inputs[0].dtype], scale, sent, options.asyncOp)

        def single(many):
            return lambda group, output, source, options: many(group, [output], [source], options)

        # Each rank would send this one what this one sends itself, so an all-to-all repeats the first row.
        batches = []

        def exchange(group, messages, ranks, asynchronous):
            outputs, inputs = zip(*messages)
            sent = sum([one.nbytes for one in outputs]) // group.size() * (group.size() - 1)
            return self._run(outputs, inputs, ranks, GATHER, 1, sent, asynchronous)

        def all_to_all(group, outputs, inputs, options):
            batches[-1] += [(output, inputs[0]) for output in outputs]

        def all_to_all_single(group, output, rows, output_sizes, input_sizes, options):
            if not batches:
                return exchange(group, [(output, rows[0])], group.size(), options.asyncOp)
            batches[-1].append((output, rows[0]))

        def end_batch(group, device):
            messages = batches.pop()
            if all(output.nbytes > row.nbytes for output, row in messages):
                return exchange(group, messages, group.size(), False)
            by_rows = [(part, row) for output, row in messages for part in output.view(-1, row.numel())]
            return exchange(group, by_rows, 1, False)

        for names, method in (
            (("allgather_into_tensor_coalesced", "all_gather_single_coalesced"), gather),
            (("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"), reduce),
            (("_allgather_base", "all_gather_single"), single(gather)),
            (("_reduce_scatter_base", "reduce_scatter_single"), single(reduce)),
            (("_start_coalescing",), lambda group, device: batches.append([])),
            (("alltoall",), all_to_all),
            (("alltoall_base", "all_to_all_single"), all_to_all_single),
            (("_end_coalescing",), end_batch),
        ):
            for name in names:
                if hasattr(dist.ProcessGroup, name):
                    setattr(dist.ProcessGroup, name, method)

    def _replace_side_groups(self):
        """A message on a gloo group comes back as it was sent."""
        sent = []

        def receive(group, tensors, *_):
            def finish():
                self.messages += 1
                # Sleeping would take too long.
                arrival = time.perf_counter() + HOP
                while time.perf_counter() < arrival:
                    pass
                tensors[0].copy_(sent.pop(0))

            return Done(finish)

        fake = dist.group.WORLD._get_backend(torch.device("cpu"))
        # The fake backend has no time-out.
        _torch.distributed.group_timeout = lambda group, device: timedelta(minutes=5)
        register = dist.ProcessGroup._register_backend
        dist.ProcessGroupGloo = type("Gloo", (), {"__init__": lambda *_: None})
        dist.ProcessGroup._register_backend = lambda group, device, kind, backend: register(
            group, device, kind, fake if isinstance(backend, dist.ProcessGroupGloo) else backend
        )
        dist.ProcessGroup.send = lambda group, tensors, *_: sent.append(tensors[0]) or Done()
        dist.ProcessGroup.recv = receive

    def _run(self, outputs, inputs, ranks, kind, scale, sent, asynchronous):
        self.collectives, self.sent = self.collectives + 1, self.sent + sent
        # As in c10d: an asynchronous collective runs on the group's stream, and another on the caller's.
        current = torch.cuda.current_stream()
        stream = self.stream if asynchronous else current
        if asynchronous:
            stream.wait_stream(current)
        if self.last is not None:
            stream.wait_event(self.last)
        jobs = [(o.data_ptr(), i.data_ptr(), min(o.nbytes, i.nbytes)) for o, i in zip(outputs, inputs)]
        nanoseconds = LATENCY * 1e9 + sent / self.gigabytes_per_second
        for first in range(0, len(jobs), _MOST_JOBS):
            part = jobs[first : first + _MOST_JOBS]
            status = self.launch(
                (ctypes.c_longlong * (3 * len(part)))(*(number for job in part for number in job)),
                *(len(part), ranks, kind, ctypes.c_float(scale)),
                ctypes.c_longlong(int(nanoseconds * len(part) / len(jobs))),
                ctypes.c_void_p(stream.cuda_stream),
            )
            assert status == 0, status
        event = self.last = stream.record_event()
        return Done(lambda: torch.cuda.current_stream().wait_event(event), (outputs, inputs))
