"""Stops an optimizer from stepping parameters whose gradients were meant to be averaged, but were not.

The backend sees only what Dynamo traces. If Dynamo skips a whole model, or a layer added after the
sharding, each rank would train its own copy without a word.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.parameters.changes import Writes
from yafsdp_compile.sharding import device_mesh, full_tensor_fallback, host_meshes, refusals, registry
from yafsdp_compile.sharding.old_parameters import map_state
from yafsdp_compile.sharding.sharded_tensor import adopt

# Equal gradients may differ by this share, and those that should be zero by this much.
_ROUNDING, _NOISE = 0.05, 1e-6
_checked: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    nn.modules.module.register_module_module_registration_hook(_before_wrapping)
    _torch.stack.scope_compiled_calls()


def _before_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP takes its model under this name, before it touches a parameter."""
    if name == "module" and child is not None and any(map(_is_ours, child.modules())):
        refusals.refuse_wrappers([parent])


@torch.compiler.disable
def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Records the update. Foreach and fused kernels, the usual ones on GPUs, leave a DTensor's version as it was."""
    Writes.count += 1
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    torch.autograd.graph.increment_version([p for p in parameters if registry.is_known(p) and p.grad is not None])


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure: Callable[[], Any] | None = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return _check(optimizer)

    def checked() -> Any:
        # The model may first run, and so be sharded, only now.
        loss = closure()
        _check(optimizer)
        return loss

    for runtime in device_mesh.runtimes.values():
        runtime.end_epoch()
    return (args, {**kwargs, "closure": checked}) if "closure" in kwargs else ((args[0], checked, *args[2:]), kwargs)


@torch.compiler.disable
def _check(optimizer: Optimizer) -> None:
    for runtime in device_mesh.runtimes.values():
        runtime.end_epoch()
        runtime.changes.check(stepping=True)
    for module, (_, missing) in registry.set_aside.items():
        records = (registry.record_of(p) for group in optimizer.param_groups for p in group["params"])
        if (mark := registry.mark_of(module)) and any(record and record.model == mark.model for record in records):
            raise ShardingError(
                f"A forward has replaced the parameter {min(missing)} of a {type(module).__name__} for good, as by a "
                f"parametrization, so it would no longer train. Do that before the model is sharded."
            )
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if _checked.get(optimizer) == count or not device_mesh.has_other_ranks():
        return
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    plain = {id(p) for p in parameters if p.requires_grad and not isinstance(p, DTensor)}
    roots = [module for module in registry.marked_modules() if _is_ours(module)]
    roots += [module for module, (backend, _) in _torch.stack.compiled_modules().items() if _is_our_backend(backend)]
    for module in roots if plain else ():
        missed = [name for name, p in module.named_parameters() if id(p) in plain and not registry.is_left_whole(p)]
        if missed:
            # Dynamo skips all that FSDP wraps, so the backend had no chance to refuse it.
            refusals.refuse_wrappers(module.modules())
            names = map(_torch.stack.plain_name, missed)
            raise ShardingError(
                f"The optimizer is about to update {listing(names)}, whose gradients were not averaged over the "
                f"ranks: they were never sharded, because no compiled graph used them. Call "
                f"yafsdp_compile.shard(model) once the model has all its parameters."
            )
    if any(map(registry.record_of, parameters)):
        _refuse_unfit_optimizer(optimizer)
    _refuse_unsummed_gradients([p for p in parameters if p.grad is not None])
    _claim_state(optimizer)
    if optimizer not in _checked:
        optimizer.register_load_state_dict_post_hook(_claim_state)
    _checked[optimizer] = count


def _claim_state(optimizer: Optimizer) -> None:
    """State that was loaded from a file must be this rank's."""
    # An optimizer may also keep state under keys of its own, such as a count.
    states = {key: state for key, state in optimizer.state.items() if registry.is_known(key)}
    pairs = [(p, value) for p, state in states.items() for value in _torch.tensors.tree_leaves(state)]
    full_tensor_fallback.refuse_other_ranks_shards(pairs)
    for _, value in pairs:
        adopt(value)
    # It may be from a run that cut the parameter along another dimension.
    for parameter in dict.fromkeys(p for p, value in pairs if _is_miscut(p, value)):
        optimizer.state[parameter] = map_state(functools.partial(_cut_like, parameter), states[parameter])


def _is_miscut(parameter: Any, value: object) -> bool:
    if not isinstance(value, DTensor) or value.shape != parameter.shape:
        return False
    return value.device_mesh.shape == parameter.device_mesh.shape and value.placements != parameter.placements


def _cut_like(parameter: Any, value: Tensor) -> Tensor:
    if not _is_miscut(parameter, value):
        return value
    return _torch.distributed.wrap_as(full_tensor_fallback.recut(value, parameter), parameter, parameter.placements)


def _refuse_unfit_optimizer(optimizer: Optimizer) -> None:
    """The optimizers of bitsandbytes hand a tensor's address to their kernels, and a `DTensor` has none."""
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ShardingError("SparseAdam cannot step shards, whose gradients are dense. Use torch.optim.Adam.")
    if any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__):
        raise ShardingError(
            f"bitsandbytes' {type(optimizer).__name__} cannot step shards. Use torchao.optim.AdamW8bit, which in a "
            f'Trainer is optim="adamw_torch_8bit". Or keep the trained parameters whole, as suits LoRA, with '
            f"shard(model, replicate=[...])."
        )


def _refuse_unsummed_gradients(parameters: list[Any]) -> None:
    """Nothing sums the gradient of a parameter that tensor parallelism has left out, so it must be equal."""
    for parameter in parameters:
        if (record := registry.record_of(parameter)) is None or record.groups is not record.mesh_groups:
            continue
        if parameter.device_mesh.ndim == record.groups.mesh.ndim or not parameter.placements[-1].is_replicate():
            continue
        mesh, own = host_meshes.device_mesh_of(parameter), _torch.distributed.local_tensor(parameter.grad)
        first = (own := own.to(record.groups.device, torch.float32)).clone()
        dist.broadcast(first, group=mesh.get_group(mesh.ndim - 1), group_src=0)
        norms = torch.stack([(own - first).norm(), first.norm()])
        for group in mesh.get_all_groups():
            dist.all_reduce(norms, dist.ReduceOp.MAX, group)
        if norms[0] > _ROUNDING * norms[1] + _NOISE:
            raise ShardingError(
                f"Tensor-parallel ranks have different gradients for {record.name}, which they all hold, so their "
                f"copies would drift apart. Give them the same batch and seed. If its module sees only a part of the "
                f"tokens, add it to the plan with SequenceParallel."
            )


def _is_ours(module: nn.Module) -> bool:
    if (mark := registry.mark_of(module)) is not None:
        return not mark.path
    return _is_our_backend(_torch.stack.backend_of(module))


def _is_our_backend(backend: object) -> bool:
    return getattr(backend, "__module__", "").startswith("yafsdp_compile.")
