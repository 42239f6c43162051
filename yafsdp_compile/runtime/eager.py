"""Runs what no graph covers, as programs of one bucket, so that it is checked and prefetched like a graph.

A linear layer or an embedding computes in the arena. Any other read of a weight gets a copy. The gradients
of a block wait for each other, and share one reduce.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.changes import refuse_changed, versions
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime import operators
from yafsdp_compile.runtime.anchor import make_anchor
from yafsdp_compile.runtime.player import Player
from yafsdp_compile.runtime.runtime import runtime_of

T = TypeVar("T")
Records = tuple[Record, ...]


def read_weight(record: Record) -> Tensor:
    trains = torch.is_grad_enabled()
    with torch.enable_grad():
        weight = _Read.apply(_anchor((record,)), (record,), trains)
    if record.encoding is None:
        runtime_of(record).changes.watch(record.name, weight)
    return weight


def promised_weight(record: Record, promise: Callable[[], Tensor], cast: Callable[[], torch.dtype | None]) -> Tensor:
    """Differentiable like `read_weight`, but it gathers nothing. In the end `cast` tells how the weight was read."""
    with torch.enable_grad():
        return _PromisedRead.apply(_anchor((record,)), (record,), promise, cast)


def copy_of(record: Record, dtype: torch.dtype, trains: bool) -> Tensor:
    return _gather((record,), trains, lambda weight: weight.clone(memory_format=torch.contiguous_format), dtype)


def linear(x: Tensor, records: Records) -> Tensor:
    """`records` are the weight's, and the bias's if there is one."""
    return _Linear.apply(_anchor(records), records, torch.is_grad_enabled(), x)


def promised_linear(x: Tensor, records: Records, promise: Callable[[], Tensor]) -> Tensor:
    """Differentiable like `linear`, but it gathers nothing. `promise` gives a tensor that stands for the result."""
    return _Promised.apply(_anchor(records), records, promise, x)


def embedding(indices: Tensor, record: Record, padding: int | None) -> Tensor:
    return _Embedding.apply(_anchor((record,)), (record,), torch.is_grad_enabled(), indices, padding)


def _anchor(records: Records) -> Tensor | None:
    trained = [record for record in records if record.live.requires_grad]
    return (
        make_anchor(trained) if trained and torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else None
    )


def _remember(ctx: Any, anchor: Tensor | None, records: Records) -> None:
    ctx.set_materialize_grads(False)
    ctx.records, ctx.versions, ctx.deferring = records, versions(records), all(one.deferring for one in records)
    # They may only stand in for parameters during this forward.
    ctx.parameters = [record.reference() for record in records]
    ctx.node = None if anchor is None else anchor.grad_fn
    ctx.trained = tuple(index for index, record in enumerate(records) if record.live.requires_grad)


def _forward(
    ctx: Any,
    anchor: Tensor | None,
    records: Records,
    trains: bool,
    compute: Callable[..., Tensor],
    cast: torch.dtype | None = None,
) -> Tensor:
    _remember(ctx, anchor, records)
    return _gather(records, trains, compute, cast)


def _gather(records: Records, trains: bool, compute: Callable[..., T], cast: torch.dtype | None) -> T:
    runtime = runtime_of(records[0])
    runtime.eager_reads.note(records * trains)
    bound = runtime.bind_layer(records, True, casts=(cast,) * len(records))
    return runtime.run(bound, lambda player: compute(*_gathered(player)), trains=trains)


def _gathered(player: Player) -> list[Tensor]:
    player.executor.start()
    player.executor.wait_for_gather(0)
    return player.slots(player.executor.call_plan.starts[0])


def _backward(
    ctx: Any,
    gradient: Tensor,
    write: Callable[[int, int], None],
    read: Callable[[Tensor], T] | None = None,
    cast: torch.dtype | None = None,
    rows: int | None = None,
    make: Callable[[int], Tensor] | None = None,
) -> tuple[Tensor | None, T | None]:
    """Calls `read(weight)`, then `write(index, offset)` for each gradient. Returns the anchor's and `read`'s result.

    An embedding's gradient has only so many `rows`. One that can wait for its block's comes from `make(index)`.
    """
    reduced = ctx.trained if ctx.node is not None and _torch.autograd.will_run(ctx.node) else ()
    if reduced and torch.is_grad_enabled() and gradient.requires_grad:
        raise ShardingError(
            f"The gradient of {ctx.records[0].name} cannot be differentiated again, because it is reduced outside "
            f"autograd. Use create_graph=True only for gradients with respect to activations."
        )

    anchor = torch.zeros((), dtype=torch.float32, device=gradient.device) if reduced else None
    runtime, records = runtime_of(ctx.records[0]), ctx.records
    if make is not None and reduced and not ctx.deferring and runtime.may_hold(records):
        result = None if read is None else _gather(records, False, lambda weight, *_: read(weight), cast)
        with torch.no_grad():
            for index in reduced:
                runtime.hold(records[index], cast, make(index))
        return anchor, result

    def body(player: Player) -> T | None:
        result = None if read is None else read(_gathered(player)[0])
        if reduced:
            for index, offset in zip(reduced, bound.program.starts[-1].offsets):
                write(index, offset)
            player.executor.start()
        return result

    if not reduced and read is None:
        return None, None
    bound = runtime.bind_layer(records, read is not None, reduced, (cast,) * len(records), rows is not None)
    return anchor, runtime.run(bound, body, ctx.deferring, rows=rows or 0)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, records: Records, trains: bool) -> Tensor:
        def copy(weight: Tensor) -> Tensor:
            weight = weight.clone(memory_format=torch.contiguous_format)
            return weight if records[0].encoding is None else records[0].encoding.from_bytes(weight)

        return _forward(ctx, anchor, records, trains, copy)

    @staticmethod
    @_torch.dynamo.never_traced
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        cast, dense = getattr(ctx, "cast", lambda: None)(), gradient.to_dense()

        def write(index: int, offset: int) -> None:
            operators.write_gradients(None, [index], [offset], [dense])

        # A later kernel may write over a gradient that autograd has also given to it.
        return _backward(ctx, gradient, write, None, cast, make=lambda _: dense.to(cast, copy=True))[0], None, None


class _PromisedRead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, records: Records, promise: Any, cast: Any) -> Tensor:
        _remember(ctx, anchor, records)
        ctx.cast = cast
        return promise()

    @staticmethod
    @_torch.dynamo.never_traced
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_Read.backward(ctx, gradient), None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor | None, records: Records, trains: bool, indices: Tensor, padding: Any
    ) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.padding = padding
        _remember(ctx, anchor, records)
        runtime = runtime_of(records[0])
        bound = runtime.bind_layer(records, True, lookup=True)

        def body(player: Player) -> Tensor:
            if not bound.program.layouts[0].looked_up:
                return F.embedding(indices, _gathered(player)[0]).detach()
            rows = player.executor.look_up(indices)
            _gathered(player)
            return rows

        return runtime.run(bound, body, trains=trains, rows=indices.numel())

    @staticmethod
    @_torch.dynamo.never_traced
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        (indices,) = ctx.saved_tensors
        rows = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        if ctx.padding is not None:
            rows = rows.masked_fill((indices == ctx.padding % ctx.records[0].shape[0]).unsqueeze(-1), 0)

        def write(index: int, offset: int) -> None:
            operators.write_rows(None, [index], [offset], indices, rows)

        return _backward(ctx, gradient, write, rows=indices.numel())[0], None, None, None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, records: Records, trains: bool, x: Tensor) -> Tensor:
        ctx.save_for_backward(x if anchor is not None and records[0].live.requires_grad else None)
        cast = _torch.autograd.autocast_dtype(x.device.type)
        # Autograd forbids writing to a view that a custom function returns.
        return _forward(ctx, anchor, records, trains, lambda *weights: F.linear(x, *weights).detach(), cast)

    @staticmethod
    @_torch.dynamo.never_traced
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 4
        (x,) = ctx.saved_tensors
        count = gradient.shape[:-1].numel()
        rows = gradient.reshape(count, gradient.shape[-1])

        # Under autocast, the gradient has the dtype that forward computed in.
        def read(weight: Tensor) -> Tensor:
            return gradient @ weight.to(gradient.dtype)

        def write(index: int, offset: int) -> None:
            if index == 0:
                operators.write_matmul(
                    None, [0], [offset], rows.t(), x.reshape(count, x.shape[-1]).to(rows.dtype), False
                )
            else:
                operators.write_gradients(None, [1], [offset], [rows.sum(0)])

        def make(index: int) -> Tensor:
            return rows.sum(0) if index else rows.t() @ x.reshape(count, x.shape[-1]).to(rows.dtype)

        wanted = ctx.needs_input_grad[3]
        if wanted:
            refuse_changed(ctx.records, ctx.versions, [0])
        # With `create_graph`, the input's gradient must stay a function of the weight.
        reader = read if wanted and not torch.is_grad_enabled() else None
        anchor, result = _backward(ctx, gradient, write, reader, gradient.dtype, make=make)
        return anchor, None, None, read(read_weight(ctx.records[0])) if wanted and result is None else result


class _Promised(_Linear):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, records: Records, promise: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x if anchor is not None and records[0].live.requires_grad else None)
        _remember(ctx, anchor, records)
        return promise()
