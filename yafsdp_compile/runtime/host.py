"""Copies between the device and pinned host memory, beside the compute. A CPU makes the same copies, at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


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
