"""`torch.distributed.pipelining` tells only DDP and FSDP2 what it is doing, so we wrap the methods that know."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

Scope = Callable[..., AbstractContextManager[Any]]


def install(step: Scope, backward: Scope, may_scale: Callable[[Any], bool]) -> None:
    """Runs a schedule's step in `step(is_final)`, and a microbatch's backward in `backward(module, wants, is_last)`.

    A stage divides its module's gradients by the number of microbatches only if it `may_scale`.
    """
    from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle
    from torch.distributed.pipelining.stage import _PipelineStageBase

    def in_step(usual: Any, *args: Any, **kwargs: Any) -> Any:
        with step(kwargs.get("finalize_gradients", True)):
            return usual(*args, **kwargs)

    def in_backward(usual: Any, stage: Any, backward_type: str, bwd_kwargs: Any, last_backward: bool = False) -> Any:
        with backward(stage.submod, backward_type, last_backward):
            return usual(stage, backward_type, bwd_kwargs, last_backward)

    def scale(usual: Any, stage: Any, grad_scale_factor: int) -> None:
        if may_scale(stage.submod):
            usual(stage, grad_scale_factor)

    _wrap(PipelineScheduleSingle, "step", in_step)
    _wrap(PipelineScheduleMulti, "step", in_step)
    _wrap(_PipelineStageBase, "backward_maybe_with_nosync", in_backward)
    _wrap(_PipelineStageBase, "scale_grads", scale)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    usual = getattr(kind, name)
    setattr(kind, name, functools.wraps(usual)(lambda *args, **kwargs: wrapper(usual, *args, **kwargs)))
