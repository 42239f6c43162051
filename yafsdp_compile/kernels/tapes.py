"""Splits a kernel whose backward only autograd can call into the forward and the backward of an operator.

Forward records autograd's graph of the one call, which is its tape. Of the saved tensors, the tape lets go of those
that the operator takes or returns, since the compiled graph saves, offloads or recomputes them. Backward restores them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

_ATTRIBUTE = "yafsdp_tape"


class _Sources(torch.autograd.Function):
    """Tensors that want gradients. Unlike leaves, autograd's graph does not hold them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(one.detach() for one in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


class Tape:
    """`saved` is what the kernel has saved for backward. Its owner may put anything there, until the tape plays."""

    def __init__(self) -> None:
        self.saved: list[Any] = []

    def record(self, kernel: Callable[..., Sequence[Tensor]], trained: Sequence[Tensor]) -> list[Tensor]:
        saved = self.saved

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        with torch.enable_grad(), saved_tensors_hooks(pack, saved.__getitem__):
            sources = _Sources.apply(torch.empty(0, device="cpu", requires_grad=True), trained)
            results = kernel(*sources)
            self._sources = list(map(get_gradient_edge, sources))
            self.edges = [get_gradient_edge(one) if one.requires_grad else None for one in results]
        return [one.detach() for one in results]

    def play(self, upstreams: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """It plays once."""
        pairs = [(edge, one.detach()) for edge, one in zip(self.edges, upstreams) if edge and one is not None]
        with torch.no_grad():
            edges, given = zip(*pairs) if pairs else ((), ())
            gradients = torch.autograd.grad(edges, self._sources, given, allow_unused=True)
        self.saved.clear()
        return gradients

    def attach_to(self, handle: Tensor) -> None:
        """So the tape lives as long as the graph saves its handle."""
        setattr(handle.untyped_storage(), _ATTRIBUTE, self)

    @staticmethod
    def take_from(handle: Tensor) -> Any:
        """There is none for a second backward, or if a hook has copied the handle."""
        return vars(handle.untyped_storage()).pop(_ATTRIBUTE, None)
