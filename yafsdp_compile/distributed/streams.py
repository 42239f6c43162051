"""Runs collectives and copies to pinned host memory beside the compute, and reads the device's answers late."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from yafsdp_compile.distributed.stopwatch import Stopwatch

T = TypeVar("T")

# A job yields the works of the collectives that it has started, and goes on once they are done.
Job = Generator[Sequence[Any], None, T]


def together(jobs: Sequence[Job[None]]) -> Job[None]:
    """Starts each job's next collectives before any is waited for."""
    while steps := {job: works for job in jobs if (works := next(job, None)) is not None}:
        yield [work for works in steps.values() for work in works]


class Task(Generic[T]):
    """A job that has started. It holds the job's tensors until `wait`, which is safe to call again."""

    result: T

    def __init__(self, device: Streams, job: Job[T]) -> None:
        self._device = device
        self.job: Job[T] | None = job
        self.event: Any = None
        self._works: Sequence[Any] = ()

    def advance(self) -> None:
        job, self.job = self.job, None
        assert job is not None
        for work in filter(None, self._works):
            work.wait() if self._device.queues else self._device.waiting(work.wait)
        try:
            self._works, self.job = next(job), job
        except StopIteration as stop:
            self._works, self.result = (), stop.value

    def wait(self) -> T:
        while self.job is not None:
            self.advance()
        if self.event is not None:
            self._device.waiting(functools.partial(self.event.wait, self._device.current_stream()))
            self.event = None
        return self.result


class Streams:
    """A device that `queues` takes a whole job at once, on a stream of high priority. gloo takes it step by step.

    One stream serves every communicator, so their kernels run in the same order on all ranks and cannot deadlock.
    Only if NCCL keeps that order by itself do `concurrent` collectives get a second: those that follow another.
    """

    def __init__(self, device: torch.device, queues: bool, concurrent: bool) -> None:
        self.device, self.queues, self.lags = device, queues, device.type != "cpu"
        self.module: Any = torch.get_device_module(device)
        self.current_stream = functools.partial(self.module.current_stream, device)
        first = self.module.Stream(priority=-1)
        self._streams = first, self.module.Stream(priority=-1) if concurrent else first
        self._current: Any = None
        # The copies of offloaded shards whose values some call has used.
        self.reading: list[Copy] = []
        self.stopwatches: list[Stopwatch] = []

    def waiting(self, wait: Callable[[], T]) -> T:
        """Compute stands still for other ranks during `wait`."""
        for stopwatch in self.stopwatches:
            wait = functools.partial(stopwatch.waiting, wait)
        return wait()

    @functools.cached_property
    def uploads(self) -> HostLink:
        return HostLink(self.device)

    @functools.cached_property
    def downloads(self) -> HostLink:
        return HostLink(self.device)

    def finish_reading(self) -> None:
        """Before the user's code runs. A write on the host would overtake a copy that is still queued.

        A copy that no call has used yet may be torn by such a write, but then it is found stale.
        """
        while self.reading:
            self.reading.pop().finish()

    def run(self, job: Job[T], after: Task[Any] | None = None) -> Task[T]:
        """It follows the work that is queued on the current stream, or else the task that it comes `after`."""
        task = Task(self, job)
        if not self.queues:
            task.advance()
            return task
        stream = self._streams[after is not None]
        if after is None:
            stream.wait_stream(self.current_stream())
        else:
            stream.wait_event(after.event)
        with self.module.stream(stream):
            task.wait()
        task.event = self.module.Event()
        task.event.record(stream)
        return task

    def is_busy(self) -> bool:
        """Whether the compute's stream has work left. Any thread may ask."""
        return self._current is not None and not self._current.query()

    def follow_stream(self) -> None:
        """Collectives order themselves against the current stream, so a change of stream must be bridged."""
        previous, self._current = self._current, self.current_stream()
        if previous is not None and previous != self._current:
            self._current.wait_stream(previous)


class HostFlags:
    """Flags on their way to the host."""

    def __init__(self, device: Streams, flags: Sequence[Tensor]) -> None:
        self._flags = torch.stack([*flags]).to("cpu", non_blocking=True)
        self._event = device.module.Event()
        self._event.record(device.current_stream())

    def has_arrived(self) -> bool:
        return self._event.query()

    def values(self) -> list[bool]:
        """Unless shards are offloaded, this is the only place where the host can wait for the device."""
        if not self.has_arrived():
            self._event.synchronize()
        return self._flags.tolist()


def host_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can copy from and to without holding up the host."""
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=device.type != "cpu")


class Copy:
    """Copies that have started. It holds their tensors, so drop it only once whatever may reuse those has waited.

    `record_stream` would need no such care, but the memory would come back at a time that no plan can count on.
    """

    def __init__(self, link: HostLink, event: Any, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self._link, self._event, self.targets, self._sources = link, event, targets, sources

    def wait(self, stream: Any = None) -> None:
        """Has a stream wait, by default the current one. The host goes on."""
        self._event.wait(stream or self._link.module.current_stream(self._link.device))

    def finish(self) -> None:
        """Has the host wait."""
        self._event.synchronize()


class HostLink:
    """A stream of copies, which run in the order in which they start."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module: Any = torch.get_device_module(device)
        # A cast is a kernel, which must not queue behind the compute that it is meant to overlap.
        self._stream = self.module.Stream(priority=-1, **({} if device.type == "cpu" else {"device": device}))

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], after: Any = None) -> Copy:
        """It follows the event that it comes `after`, or else the work that is queued on the current stream."""
        if after is None:
            self._stream.wait_stream(self.module.current_stream(self.device))
        else:
            self._stream.wait_event(after)
        with self.module.stream(self._stream):
            for target, source in zip(targets, sources):
                if source.dtype != target.dtype:
                    # The device casts, in either direction. Only this stream ever uses the memory in between.
                    source = source.to(self.device, non_blocking=True)
                    source = source.to(target.dtype) if target.is_cpu else source
                target.copy_(source, non_blocking=True)
        event = self.module.Event()
        event.record(self._stream)
        return Copy(self, event, targets, sources)
