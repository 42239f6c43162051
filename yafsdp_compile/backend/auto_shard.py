"""Shards a model at its first compiled call, when the user has not."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from yafsdp_compile import _torch
from yafsdp_compile.backend import flash_attention, vision_towers
from yafsdp_compile.backend.long_loops import is_too_long
from yafsdp_compile.backend.opaque_kernels import as_one_node
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.passes.markers import parameter_behind
from yafsdp_compile.sharding import device_mesh, registry
from yafsdp_compile.sharding.refusals import refuse_wrappers
from yafsdp_compile.sharding.shard import shard, unsharded_parameters

_SHARD_FIRST = "Call yafsdp_compile.shard(model) on the whole model first."
# The models that their first compiled call has sharded.
_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def shard_if_needed() -> None:
    """Shards the compiled module that is being called."""
    root, callers = find_modules()
    refuse_wrappers([*callers, *(root.modules() if root is not None else ())])
    if root is None:
        return
    if fresh := unsharded_parameters(root):
        if device_mesh.has_other_ranks():
            _refuse_if_unsafe(root, callers, fresh)
        with _torch.dynamo.real_tensors():
            _roots.add(shard(root))
    for module in root.modules():
        if (mark := registry.mark_of(module)) is not None:
            registry.set_mark(module, mark)


@contextlib.contextmanager
def tracing_context(model: object, variables: Mapping[str, Any] | None = None, splits: bool = False) -> Iterator[None]:
    """`splits` says that a model which is not sharded will have its tokens divided."""
    modules = [*model.modules()] if isinstance(model, nn.Module) else registry.marked_modules()
    # transformers sets and resets a context variable in each checkpointed layer, which would keep those uncompiled.
    resets = isinstance(model, nn.Module) and any(vars(one).get("gradient_checkpointing") is True for one in modules)
    as_parameters = _torch.dynamo.weights_as_parameters(parameter_behind)
    splits = splits or any(mark and mark.sharding.context_ranks > 1 for mark in map(registry.mark_of, modules))
    kernels = _torch.tracing.replacing_disabled(as_one_node)
    loops = _torch.tracing.ending_loops(functools.partial(is_too_long, splits))
    attention, towers = flash_attention.traceable(modules), vision_towers.traceable(modules, variables or {}, _roots)
    with _torch.dynamo.tracing_modules(resets), as_parameters, attention, towers, kernels, loops:
        yield


def check_inputs(inputs: Sequence[Any]) -> None:
    """Returns if the graph with these `inputs` can be compiled."""
    _refuse_composable_checkpoint()
    trained = [value for value in inputs if isinstance(value, nn.Parameter) and value.requires_grad]
    missed = [value for value in trained if not registry.record_of(value) and not registry.is_left_whole(value)]
    if missed and device_mesh.has_other_ranks():
        shapes = listing(str(list(value.shape)) for value in missed)
        raise ShardingError(
            f"The compiled code trains parameters of shapes {shapes} that are not sharded, and it is not a module "
            f"that owns them, so the backend cannot tell what to shard. {_SHARD_FIRST}"
        )


def _refuse_composable_checkpoint() -> None:
    """It runs a module again in backward, where only a module that is compiled by itself gives the same graph."""
    _, callers = _torch.stack.compiled_calls()[-1]
    for module in _torch.stack.module_calls()[len(callers) :] if torch.is_grad_enabled() else ():
        if _torch.stack.has_composable_checkpoint(module) and _torch.stack.backend_of(module) is None:
            raise ShardingError(
                f"torch's composable checkpoint would run a {type(module).__name__} compiled in forward, and not "
                f"in backward. Use torch.utils.checkpoint.checkpoint or checkpoint_wrapper in its place, or call "
                f'yafsdp_compile.shard(model) and then block.compile(backend="yafsdp") on each such block.'
            )


def find_modules() -> tuple[nn.Module | None, list[nn.Module]]:
    """The outermost compiled module that is running, and the modules that are calling it."""
    found = (call for call in _torch.stack.compiled_calls() if isinstance(call[0], nn.Module))
    return next(found, (None, _torch.stack.module_calls()))


def _refuse_if_unsafe(root: nn.Module, callers: list[nn.Module], fresh: dict[str, Any]) -> None:
    inside = {id(parameter) for parameter in root.parameters()}
    for caller in callers:
        outside = [name for name, p in unsharded_parameters(caller).items() if p.requires_grad and id(p) not in inside]
        if outside:
            raise ShardingError(
                f"The compiled {type(root).__name__} is one part of a {type(caller).__name__}, whose other "
                f"parameters ({listing(outside)}) would not be averaged over the ranks. {_SHARD_FIRST}"
            )
