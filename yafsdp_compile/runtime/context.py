"""The ranks that share a sequence, and the kernels of `yafsdp_compile.passes.context_ops`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import Activity, digest, from_each, from_neighbour
from yafsdp_compile.distributed.streams import Job
from yafsdp_compile.errors import RankMismatchError
from yafsdp_compile.passes import context_ops, ops
from yafsdp_compile.passes.strides import order_of
from yafsdp_compile.runtime.lazy_logits import Lazy
from yafsdp_compile.runtime.runtime import Runtime

contexts: list[ContextGroup] = []
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LAZY_REMEDY = "With context_ranks, each rank holds a part of the logits and hidden states. Read them on every rank."


class ContextGroup:
    """Each so many neighbouring ranks of a mesh are given the same batch."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.groups, self.number = runtime, runtime.groups, len(contexts)
        self.group = self.groups.context
        self.ranks, self.rank = self.group.size(), self.group.rank()
        # A rank that left the contract could send zeros for its gradients, but could not compute its heads.
        runtime.coordinator.contracts.is_wary = True
        contexts.append(self)

    @staticmethod
    def of(runtime: object) -> ContextGroup | None:
        return next((one for one in contexts if one.runtime is runtime), None)

    def exchange(self, collective: Callable[..., Any], result: Tensor, x: Tensor, group: Any = None) -> Tensor:
        def job() -> Job[None]:
            yield [collective(group or self.group, result.view(-1), x, not self.groups.streams.queues)]

        x = x.contiguous().view(-1)
        self.runtime.player.exchange(job())
        return result

    def first_value(self, key: object, own: str) -> str:
        """What the first rank of the group to ask under this key has offered. It waits for nobody."""
        return self.group.get_group_store().compare_set(f"yafsdp/context/{digest(key):x}", "", own).decode()

    def check_batch(self, batch: Sequence[Any], plan: object) -> None:
        """Raises on all ranks unless those of each group have the same. For values on a GPU, before the update."""
        tensors = [one for one in batch if isinstance(one, Tensor)]
        shapes, on_host = [(*one.shape, one.dtype) for one in tensors], [one for one in tensors if one.is_cpu]
        own = str(shapes), digest([int(_checksum(one)) for one in on_host]), digest(plan)
        facts, side = {"about to run": "a forward with context_ranks"}, self.groups.side
        self.runtime.meet(Activity.OTHER, facts)
        differs = from_neighbour(side, digest(own), self.ranks) != digest(own)
        if any(self.runtime.meet(Activity.OTHER, facts, [differs]) or ()):
            raise RankMismatchError(self._difference(from_each(side, own)))
        if on_device := [_checksum(one) * (2 * place + 1) for place, one in enumerate(tensors) if not one.is_cpu]:
            sums = on_device[0].new_empty(side.size() // self.ranks, self.ranks)
            self.exchange(_gather, sums, torch.stack(on_device).sum(), dist.group.WORLD)
            message = functools.partial(self._message, "some group", "batches with different values")
            self.runtime.changes.suspect(message, (sums != sums[:, :1]).any())

    def _difference(self, facts: Sequence[tuple[Any, ...]]) -> str:
        rank = next(rank for rank, own in enumerate(facts) if own != facts[rank - rank % self.ranks])
        (shapes, values, _), (other_shapes, other_values, _) = facts[first := rank - rank % self.ranks], facts[rank]
        pair = f"one group ({first} and {rank})"
        if shapes != other_shapes:
            return self._message(pair, f"batches of different shapes: {shapes} and {other_shapes}")
        if values != other_values:
            return self._message(pair, "batches with different values")
        return f"Ranks of {pair} have planned their memory differently. Give all the same options and dynamic sizes."

    def _message(self, who: str, what: str) -> str:
        return (
            f"With context_ranks={self.ranks}, ranks of {who} were given {what}. Give each {self.ranks} neighbouring "
            f"ranks the same batch, as DistributedSampler(data, num_replicas=world_size // {self.ranks}, "
            f"rank=rank // {self.ranks}) does, and the same seed for what is drawn outside the compiled code."
        )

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


def _checksum(tensor: Tensor) -> Tensor:
    """It changes if tokens change places."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
    bits = (bits.sum(-1) if bits.ndim > 2 else bits).reshape(-1).long()
    places = torch.arange(1, len(bits) + 1, device=bits.device) * 0x2545F4914F6CDD1D
    return (bits * (places ^ (places >> 29) | 1)).sum()


class _WhenRead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, context: ContextGroup, dim: int, span: Sequence[int]) -> Tensor:
        ctx.context, ctx.settings, source = context, (dim, span, context.ranks, context.number), part.detach()
        settings = ctx.settings

        def gather() -> Tensor:
            context.runtime.meet(Activity.OTHER, {"about to run": "a read of all tokens"}, remedy=_LAZY_REMEDY)
            with torch.no_grad():
                return context_ops.all_tokens(source.compute() if isinstance(source, Lazy) else source, *settings)

        outer, inner, _, length, _ = span
        shape = *part.shape[:dim], outer * length * inner, *part.shape[dim + 1 :]
        strides = torch.empty_permuted(shape, order_of(part), device="meta").stride()
        return Lazy(gather, shape, part.dtype, part.device, strides)

    @staticmethod
    @_torch.dynamo.never_traced
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.context.runtime.meet(Activity.OTHER, {"about to run": "the backward of all tokens"}, remedy=_LAZY_REMEDY)
        total = ctx.context.exchange(
            _add_up, torch.empty_like(gradient, memory_format=torch.contiguous_format), gradient
        )
        return context_ops.only_real(context_ops.own_tokens(total, *ctx.settings), *ctx.settings, 0), None, None, None


def _gather(group: Any, result: Tensor, x: Tensor, asynchronous: bool) -> Any:
    """As bytes, since no backend takes every dtype."""
    return _torch.collectives.all_gather(group, [result.view(torch.uint8)], [x.view(torch.uint8)], asynchronous)


def _scatter(group: Any, result: Tensor, x: Tensor, asynchronous: bool) -> Any:
    return _torch.collectives.reduce_scatter(group, [result], [x], False, asynchronous)


def _swap(group: Any, result: Tensor, x: Tensor, asynchronous: bool) -> Any:
    return dist.all_to_all_single(result, x, group=group, async_op=asynchronous)


def _add_up(group: Any, result: Tensor, x: Tensor, asynchronous: bool) -> Any:
    return dist.all_reduce(result.copy_(x), group=group, async_op=asynchronous)


def _kernel(function: Callable[..., Any]) -> None:
    ops.library.impl(function.__name__, function, "CompositeExplicitAutograd")


@_kernel
def all_to_all(x: Tensor, ranks: int, group: int, token_bytes: int) -> Tensor:
    return contexts[group].exchange(_swap, x.new_empty(x.shape), x)


@_kernel
def all_gather(x: Tensor, ranks: int, group: int, token_bytes: int) -> Tensor:
    return contexts[group].exchange(_gather, x.new_empty(ranks, *x.shape), x)


@_kernel
def reduce_scatter(x: Tensor, ranks: int, group: int, token_bytes: int) -> Tensor:
    return contexts[group].exchange(_scatter, x.new_empty(x.shape[1:]), x)


@_kernel
def own_places(places: Tensor, group: int) -> Tensor:
    return places + contexts[group].rank * len(places)


@_kernel
def shared(x: Tensor, *rest: int) -> Tensor:
    return x.clone()


@_kernel
def resize(x: Tensor, dim: int, size: int, repeats: bool) -> Tensor:
    result, kept = x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :]), min(size, x.shape[dim])
    result.narrow(dim, 0, kept).copy_(x.narrow(dim, 0, kept))
    rest = result.narrow(dim, kept, size - kept)
    rest.copy_(x.narrow(dim, kept - 1, 1)) if repeats else rest.zero_()
    return result
