"""A pipeline's step is one epoch, in which every microbatch's backward but the last holds its gradients back."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.parameters.accumulation import no_term
from yafsdp_compile.parameters.gradients import BackwardPass
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime.runtime import Runtime, runtimes

# Of each step that is running: whether an update follows it.
_is_final: list[bool] = []
# The stages' modules whose backward has come to a runtime.
_sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _HalfBackward(BackwardPass):
    """A zero-bubble schedule asks `autograd.grad` for the input's gradients, and later for the weights'.

    It adds the latter to `.grad` itself, and insists on getting them.
    """

    def __init__(self, anchors: Sequence[Any], defers: bool, accumulates: bool) -> None:
        super().__init__(anchors, defers)
        self.fills_grads, self.accumulates = False, accumulates

    def is_unwanted(self, record: Record) -> bool:
        return record not in self.wanted

    def take(self, record: Record, parameter: Tensor) -> Tensor | None:
        return super().take(record, parameter) if record in self.pending else no_term(record)


@functools.cache
def install() -> None:
    # Only for FSDP2 does torch put the division off. It would divide the gradients of earlier steps again.
    _torch.pipelines.install(_step, _backward, lambda module: module not in _sharded or all(_is_final))


@contextlib.contextmanager
def _step(is_final: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _is_final.append(is_final)
        stack.callback(_is_final.pop)
        for runtime in runtimes.values():
            stack.enter_context(runtime.one_epoch())
        yield


@contextlib.contextmanager
def _backward(module: nn.Module, wants: Literal["full", "input", "weight"], is_last: bool) -> Iterator[None]:
    def new_pass(anchors: Sequence[Any]) -> BackwardPass:
        _sharded.add(module)
        if wants == "full":
            return BackwardPass(anchors, not is_last)
        return _HalfBackward(anchors, not is_last, wants == "weight")

    usual, Runtime.new_pass = Runtime.new_pass, new_pass
    try:
        yield
    finally:
        Runtime.new_pass = usual
    for runtime in runtimes.values() if wants == "weight" else ():
        runtime.replication.average_those_of(module)
