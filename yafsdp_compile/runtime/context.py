"""The ranks that share a sequence, and the kernels of `yafsdp_compile.passes.context_ops`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.agreement.batches import Batch
from yafsdp_compile.collectives.tokens import Collective, TokenExchange
from yafsdp_compile.distributed.meetings import digest
from yafsdp_compile.passes import context_ops, ops
from yafsdp_compile.passes.strides import order_of
from yafsdp_compile.runtime.lazy_logits import Lazy
from yafsdp_compile.runtime.runtime import Runtime

contexts: list[ContextGroup] = []
_PURPOSES = {"all_gather": "a read of all tokens", "all_reduce": "the backward of all tokens"}


class ContextGroup:
    """Each so many neighbouring ranks of a mesh are given the same batch."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.groups, self.number = runtime, runtime.groups, len(contexts)
        self.group = self.groups.token_group(self.groups.topology.context_ranks)
        self.ranks, self.rank = self.group.size(), self.group.rank()
        contexts.append(self)

    @staticmethod
    def of(runtime: object) -> ContextGroup | None:
        return next((one for one in contexts if one.runtime is runtime), None)

    @_torch.dynamo.never_traced
    def exchange(self, collective: Collective, shape: Sequence[int], x: Tensor) -> Tensor:
        tokens = TokenExchange(collective, self.ranks, x.new_empty(shape), x.contiguous())
        return self.runtime.exchange(tokens, _PURPOSES.get(collective, "an exchange of tokens"))

    def first_value(self, key: object, own: str) -> str:
        """What the first rank of the group to ask under this key has offered. It waits for nobody."""
        return self.group.get_group_store().compare_set(f"yafsdp/context/{digest(key):x}", "", own).decode()

    @contextlib.contextmanager
    def checking_batch(self, inputs: Sequence[Any], plan: object) -> Iterator[None]:
        """The first call in it raises on all ranks unless those of each group have the same. See `Batch`."""
        runtime = self.runtime
        runtime.coordinator.batch = Batch(self.groups, inputs, plan)
        try:
            yield
            if runtime.coordinator.batch is not None:
                runtime.run(runtime.bindings.exchange("a graph with context_ranks"), lambda _: None)
        finally:
            runtime.coordinator.batch = None

    @contextlib.contextmanager
    def drawing_apart(self) -> Iterator[None]:
        """Gives each rank random numbers of its own, which follow from the state of its generator.

        That state moves on by one draw, if any was made. So ranks with one seed go on drawing alike outside.
        """
        device, generator = self.groups.device, torch.default_generator
        if device.type != "cpu":
            generator = torch.get_device_module(device).default_generators[device.index]
        state = generator.get_state()
        start = generator.manual_seed(digest((state.numpy().tobytes(), self.rank))).get_state()
        try:
            yield
        finally:
            has_drawn = not torch.equal(generator.get_state(), start)
            generator.set_state(state)
            if has_drawn:
                torch.rand(1, device=device)

    def when_read(self, part: Tensor, dim: int, span: Sequence[int]) -> Tensor:
        """A tensor that is gathered from its parts when it is first read. Gradients flow through it."""
        return _WhenRead.apply(part, self, dim, span)


class _WhenRead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, context: ContextGroup, dim: int, span: Sequence[int]) -> Tensor:
        ctx.context, ctx.settings, source = context, (dim, span, context.ranks, context.number), part.detach()
        settings = ctx.settings

        def gather() -> Tensor:
            with torch.no_grad():
                return context_ops.all_tokens(source.compute() if isinstance(source, Lazy) else source, *settings)

        outer, inner, _, length, _ = span
        shape = *part.shape[:dim], outer * length * inner, *part.shape[dim + 1 :]
        strides = torch.empty_permuted(shape, order_of(part), device="meta").stride()
        return Lazy(gather, shape, part.dtype, part.device, strides)

    @staticmethod
    @_torch.dynamo.never_traced
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = ctx.context.exchange("all_reduce", gradient.shape, gradient)
        return context_ops.only_real(context_ops.own_tokens(total, *ctx.settings), *ctx.settings, 0), None, None, None


@ops.kernel
def all_to_all(x: Tensor, ranks: int, group: int, token_bytes: int) -> Tensor:
    return contexts[group].exchange("all_to_all", x.shape, x)


@ops.kernel
def all_gather(x: Tensor, ranks: int, group: int, token_bytes: int) -> Tensor:
    return contexts[group].exchange("all_gather", (ranks, *x.shape), x)


@ops.kernel
def reduce_scatter(x: Tensor, ranks: int, group: int, token_bytes: int) -> Tensor:
    return contexts[group].exchange("reduce_scatter", x.shape[1:], x)


@ops.kernel
def own_places(places: Tensor, group: int) -> Tensor:
    return places + contexts[group].rank * len(places)


@ops.kernel
def shared(x: Tensor, *rest: int) -> Tensor:
    return x.clone()


@ops.kernel
def resize(x: Tensor, dim: int, size: int, repeats: bool) -> Tensor:
    result, kept = x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :]), min(size, x.shape[dim])
    result.narrow(dim, 0, kept).copy_(x.narrow(dim, 0, kept))
    rest = result.narrow(dim, kept, size - kept)
    rest.copy_(x.narrow(dim, kept - 1, 1)) if repeats else rest.zero_()
    return result
