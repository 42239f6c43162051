"""Evaluation and generation in which ranks do not all make equally many calls."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import Activity
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import parse_bytes
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.runtime.runtime import Runtime, runtime_of
from yafsdp_compile.runtime.uneven import following
from yafsdp_compile.schedule.layout import ALIGNMENT
from yafsdp_compile.schedule.memory import Holdings, Share, usable
from yafsdp_compile.sharding import registry
from yafsdp_compile.sharding.full_parameters import Wanted, gathered

_BUCKET_BYTES = 2**28
# The modules that generate with whole weights if the device has the room, although no option allows it.
rather_whole: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@torch.compiler.disable
def generate(model: nn.Module, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a model's own `generate` on every rank. They may stop at different tokens."""
    shards = (shard for module in model.modules() for _, shard in registry.own_shards(module))
    records = list({record: None for shard in shards if (record := registry.record_of(shard))})
    with contextlib.ExitStack() as stack:
        # Each token has new shapes, and is too small to gain from compiling.
        if records or _torch.stack.backend_of(model) is not None:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if records and runtime_of(records[0]).before_forward is None:
            is_transformers = hasattr(model, "generation_config")
            # transformers turns gradients off. No other `generate` that may need them gets copies of its weights.
            if (is_transformers or not torch.is_grad_enabled()) and _all_keep(model, records):
                stack.enter_context(_whole(model, records))
            elif is_transformers and any(one.groups is not runtime_of(records[0]).groups for one in records):
                # A rank that is done must go on running its experts.
                kwargs = {"synced_gpus": True, **kwargs}
        stack.enter_context(following(records))
        return method(model, *args, **kwargs)


def _all_keep(model: nn.Module, records: Sequence[Record]) -> bool:
    """Whether every rank has the room for the whole model, in the dtype that it computes in."""
    runtime = runtime_of(records[0])
    needed = sum(record.live.numel() * record.layout.dtype.itemsize for record in records)
    allowed = _allowed_bytes(model, runtime, records)
    room = allowed if allowed is not None else runtime.groups.free_bytes() // 2 * (model in rather_whole)
    is_split = any(one.shape != one.live.shape and one.groups is runtime.groups for one in records)
    fits = needed <= room and not is_split and not any(one.live.is_meta for one in records)
    facts, remedy = {"about to run": "generate()"}, "Call generate() on every rank, or inside uneven() or unsharded()."
    refuses, is_capped = runtime.meet(Activity.OTHER, facts, [not fits, allowed is not None], remedy=remedy) or (1, 0)
    if is_capped and not refuses:
        # The whole weights take the arena's place.
        runtime.player.executor.forget()
        runtime.player.executor.reserve(ALIGNMENT, ALIGNMENT)
    runtime.end_epoch()
    return not refuses


def _allowed_bytes(model: nn.Module, runtime: Runtime, records: Sequence[Record]) -> int | None:
    """By the options that the model is compiled with, which need not have run yet."""
    options = _torch.stack.options_of(model) or {}
    budget = options.get("memory_budget") or runtime.coordinator.settings.memory_budget
    limits = [parse_bytes(budget)] if budget else []
    if (peak := options.get("peak_memory")) not in (None, False, "spare"):
        target = usable(runtime.groups.capacity) if peak == "auto" else parse_bytes(peak, "peak_memory")
        held = Holdings(tuple(Share.of(record.live, record.layout) for record in records)).resident
        # The other half is for the cache of keys and values.
        limits.append((target - held) // 2)
    return min(limits, default=None)


@contextlib.contextmanager
def _whole(model: nn.Module, records: Sequence[Record]) -> Iterator[None]:
    """Makes the model a plain one for a while, with copies of its weights and its modules' own classes."""
    copies: dict[int, Tensor] = {}
    with _torch.dynamo.real_tensors():
        wanted = [Wanted(one.live, one.dtype if one.encoding else one.layout.dtype) for one in records]
        for record, weight in zip(records, gathered(wanted, _BUCKET_BYTES)):
            copies[id(record.live)] = (
                record.encoding.original(weight) if record.encoding else nn.Parameter(weight, False)
            )
    changes = runtime_of(records[0]).changes
    for record in (one for one in records if one.encoding is None):
        changes.watch(record.name, copies[id(record.live)])
    marks = {module: mark for module in model.modules() if (mark := registry.mark_of(module)) is not None}
    earlier = {module: (type(module), dict(_torch.tensors.own_parameters(module))) for module in marks}
    try:
        for module, (kind, own) in earlier.items():
            precision, parameters = marks[module].sharding.precision, _torch.tensors.own_parameters(module)
            for name, one in own.items():
                if name in marks[module].replicated and one is not None:
                    parameters[name] = one.detach().to(precision.resolve(one.dtype)[0])
                else:
                    parameters[name] = copies.get(id(one), one)
            module.__class__ = vars(kind).get("_yafsdp_base", kind)
        yield
    finally:
        lost_write = changes.after_forward() or changes.settle()
        for module, (kind, own) in earlier.items():
            module.__class__ = kind
            _torch.tensors.own_parameters(module).update(own)
    if lost_write:
        raise ShardingError(lost_write)
