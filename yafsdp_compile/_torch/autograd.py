"""The autograd engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor


def backward_id() -> int | None:
    """Identifies the backward pass that this thread is running, if any."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


def backward_fills_grads() -> bool:
    """True in a plain `backward()`; false in `autograd.grad` and in `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """Whether the backward that is running needs this node."""
    return torch._C._will_engine_execute_node(node)


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode differentiation or TorchScript's tracer is in effect."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_last_in_backward(output: Tensor) -> None:
    output.grad_fn._set_sequence_nr(0)  # type: ignore[union-attr]


def profiler_enabled() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


set_grad_enabled = torch._C._set_grad_enabled
