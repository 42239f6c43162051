"""Finds out from the call stack whether a model is running.

Hooks could tell us too, but an exception would leave their state behind.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from yafsdp_compile import _torch


class Caller(nn.Module):
    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def model_is_running() -> bool:
    if _torch.autograd.backward_id() is not None or _torch.stack.outermost_module_call() is not None:
        return True
    return _is_in_forward()


def watches_backward() -> bool:
    """Whether this is code that autograd has called, other than a module's forward that it runs again."""
    return _torch.autograd.backward_id() is not None and not _is_in_forward()


def _is_in_forward() -> bool:
    # Someone may call `forward` itself.
    forwards = (frame for frame in _torch.stack.frames() if frame.f_code.co_name == "forward")
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in forwards)


def outermost_call() -> object:
    """An object that stays the same throughout the outermost module call, and is new outside any."""
    frame = _torch.stack.outermost_module_call()
    # A frame's id is reused once it returns; a mark among its locals dies with it.
    return object() if frame is None else frame.f_locals.setdefault("<yafsdp>", object())
