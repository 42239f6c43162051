"""`shard`: the one-time conversion of a model."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.distributed.meetings import agree, digest
from yafsdp_compile.encodings.choosing import is_plain
from yafsdp_compile.encodings.four_bit_stacks import unparametrize
from yafsdp_compile.encodings.four_bits import FourBits
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing, nearest
from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.passes.dynamo.find_blocks import find_block_modules
from yafsdp_compile.runtime.experts import ExpertGroup
from yafsdp_compile.sharding import device_mesh, optimizer_hooks, refusals, registry
from yafsdp_compile.sharding.experts import Experts
from yafsdp_compile.sharding.module_methods import claim_parameters, generates, saves_itself
from yafsdp_compile.sharding.old_parameters import repoint_optimizers, retire
from yafsdp_compile.sharding.parameter_access import Read, TensorParallel, install_reads
from yafsdp_compile.sharding.placements import Form, Placer, choose_forms
from yafsdp_compile.sharding.registry import Mark, Sharding
from yafsdp_compile.sharding.splitter import Splitter

Model = TypeVar("Model", bound=nn.Module)

# Counted for each set of ranks, since a rank may also shard models that the others know nothing of.
_model_numbers: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)


def shard(
    model: Model,
    *,
    mesh: DeviceMesh | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    wire_dtype: torch.dtype | None = None,
    secondary_ranks: int | None = None,
    ignore: Iterable[nn.Module | nn.Parameter | str] = (),
    replicate: Iterable[nn.Module | nn.Parameter | str] = (),
    broadcast_buffers: bool | None = None,
    offload: bool = False,
    placement: Placer | None = None,
    expert_ranks: int | None = None,
    context_ranks: int | None = None,
) -> Model:
    """Replaces each parameter with this rank's shard of rank 0's value, in place, and returns `model`.

    Call it on every rank. Optimizers that already exist move to the new parameters. A second call shards
    the parameters that were added since, with the same settings.

    Args:
        mesh: one dimension shards; two replicate over the first and shard over the second, which costs
            memory and keeps gathers within the second. By default, all ranks.
        param_dtype: what weights are gathered and computed in. Floating inputs of `model` are cast to it.
            Shards, gradients and optimizer state keep their dtype.
        reduce_dtype: what gradients are summed in. By default `param_dtype`.
        wire_dtype: what gradients are sent in. bfloat16 under a float32 sum halves the bytes of a reduce, which
            then becomes an all-to-all. By default `param_dtype` where that is quicker, and else `reduce_dtype`.
        secondary_ranks: after forward, weights stay sharded over groups of this many ranks, usually one
            host, so that backward gathers within them. Each rank holds 1/`secondary_ranks` of the weights more.
        ignore: modules, parameters or their names that stay as they are. Nobody averages their gradients.
        replicate: the same, but they start from rank 0's values and their gradients are averaged, as under DDP.
            Each rank holds them whole, with their optimizer state.
        broadcast_buffers: whether rank 0's buffers replace the others' before the first forward after each backward,
            as under DDP. That costs a small collective in each step. By default they do, except for those that
            compiled code only adds to, such as counts, and for constants that are not persistent.
        offload: keeps shards, their gradients and optimizer state in host memory, where the optimizer then steps.
            That frees the device of all three, and costs a copy before each gather and after each reduce.
        placement: gives the `Shard` that cuts a parameter, or `None` for the default: by rows, unless another
            dimension needs less padding, and a large embedding by columns. A cut by rows makes the whole weight
            contiguous.
        expert_ranks: each this many neighbouring ranks divide a layer's experts between them, and send each other
            tokens in place of weights. The ranks that hold the same experts shard them.
        context_ranks: each this many neighbouring ranks are given the same batch, and compiled code divides its
            tokens among them. That divides the activations too, and costs exchanges around each attention.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard takes an nn.Module, not {type(model).__name__}.")
    root = _torch.stack.unwrap(model)
    precision = Precision(param_dtype, reduce_dtype, wire_dtype)
    refusals.refuse_wrappers(root.modules())
    refusals.refuse_precision(precision)
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False, not {offload!r}.")
    if expert_ranks is not None:
        unparametrize(root)
    ignored, replicated = _ids(root, "ignore", ignore), _ids(root, "replicate", replicate)
    if both := [name for name, value in root.named_parameters() if id(value) in ignored & replicated]:
        raise ValueError(f"Both ignore and replicate hold {listing(both)}. Choose one.")
    plain = unsharded_parameters(root)
    fresh = {name: value for name, value in plain.items() if id(value) not in ignored | replicated}
    refusals.refuse_parameters(fresh)
    wholes = {name: value for name, value in root.named_parameters() if id(value) in replicated}
    if late := [name for name, value in wholes.items() if registry.record_of(value)]:
        raise ShardingError(f"{listing(late)} are sharded already. Pass replicate= in the first call of shard().")

    earlier = registry.mark_of(root)
    is_bare = mesh is None and secondary_ranks is None and context_ranks is None and precision == Precision()
    if earlier is not None and is_bare and offload <= earlier.sharding.offload:
        sharding = earlier.sharding
        mesh = sharding.runtime.groups.mesh if sharding.runtime else None
    else:
        mesh = device_mesh.find_mesh(mesh, list(fresh.values()), offload)
        runtime = None if mesh is None else device_mesh.runtime_for(mesh, secondary_ranks, context_ranks)
        sharding = Sharding(runtime, precision, offload)
        if earlier is not None and earlier.sharding != sharding:
            raise ShardingError("The model is already sharded with other settings. Pass them all in one call.")

    sharding = sharding if placement is None else replace(sharding, placement=placement)
    _convert(root, sharding, mesh, fresh, wholes, ignored, broadcast_buffers, expert_ranks)
    if earlier is None and param_dtype is not None:
        root.register_forward_pre_hook(functools.partial(_cast_inputs, param_dtype), prepend=True, with_kwargs=True)
    if earlier is None and sharding.runtime is not None:
        root.register_forward_hook(_after_forward)
    drifting = [name for name, value in plain.items() if id(value) in ignored and value.requires_grad]
    if drifting and mesh is not None and mesh.size() > 1:
        warnings.warn(
            f"Nobody averages the gradients of {listing(drifting)}, so each rank will train its own copy. To keep "
            f"them whole and equal, pass shard() replicate= in place of ignore=.",
            stacklevel=2,
        )
    return model


def shard_anew(root: nn.Module, sharding: Sharding, fresh: dict[str, Tensor]) -> None:
    """Shards only these of the parameters of `root`."""
    assert sharding.runtime is not None
    refusals.refuse_parameters(fresh)
    reads = (read for module in root.modules() for read in getattr(type(module), "_yafsdp_reads", {}).values())
    expert_ranks = next((read.ranks for read in reads if isinstance(read, Experts)), None)
    _convert(root, sharding, sharding.runtime.groups.mesh, fresh, {}, set(), None, expert_ranks, buffers=False)


def _convert(
    root: nn.Module,
    sharding: Sharding,
    mesh: DeviceMesh | None,
    fresh: dict[str, Tensor],
    wholes: dict[str, Any],
    ignored: set[int],
    broadcast_buffers: bool | None,
    expert_ranks: int | None,
    buffers: bool = True,
) -> None:
    optimizer_hooks.install()
    reads: dict[int, Read] = dict.fromkeys(map(id, fresh.values()))
    replicated, runtime = {id(value) for value in wholes.values()}, sharding.runtime
    if mesh is None or runtime is None:
        return _mark(root, sharding, ignored, replicated, reads)
    groups = runtime.groups
    with _torch.dynamo.real_tensors():
        choices = sharding.precision, sharding.placement, expert_ranks, sharding.offload
        forms = choose_forms(root, fresh, groups.ranks, *choices, groups.shard_mesh)
    splitters = {1: Splitter(groups, mesh, device_mesh.tensor_parallel_mesh(list(fresh.values())))}
    intent = {
        "about to run": "shard()",
        "parameters": [*_describe(fresh.items(), forms)],
        "replicated": [*_describe(wholes.items(), forms)],
        "buffers": [*_describe(root.named_buffers(), forms)],
        "settings": f"{sharding.precision}, {broadcast_buffers=}, offload={sharding.offload}, {expert_ranks=}, "
        f"{groups.topology}",
    }
    remedy = "Build the same model on every rank, and pass shard() the same arguments."
    agree(groups.side, digest(intent), lambda: intent, remedy)
    for value in fresh.values():
        if (form := forms[id(value)]).expert_ranks > 1:
            group = ExpertGroup.of(runtime, form.expert_ranks)
            splitters[group.ranks] = splitters.get(group.ranks) or Splitter(group.groups, group.groups.mesh, group.mesh)
            reads[id(value)] = Experts(group.ranks, group.number, form.shape, form.encoding)
        elif form.encoding is not None:
            reads[id(value)] = form.encoding
        elif isinstance(value, DTensor):
            reads[id(value)] = TensorParallel(value.device_mesh, value.placements, form.shape)

    _mark(root, sharding, ignored, replicated, reads)
    with _torch.dynamo.real_tensors():
        _replace_parameters(root, fresh, forms, splitters)
        _broadcast([*wholes.values(), *(root.buffers() if buffers else ())], splitters[1])
    for module in root.modules():
        claim_parameters(module)
    # A later call for a part of the model leaves the rest as it was.
    marks = registry.marks_on(runtime).items()
    roots = {mark.model: module for module, mark in marks if not mark.path and root in module.modules()}
    for model in {mark.model for mark in map(registry.mark_of, root.modules()) if mark is not None}:
        runtime.replication.keep_buffers_equal(model, roots.get(model, root), broadcast_buffers)


def unsharded_parameters(root: nn.Module) -> dict[str, Tensor]:
    """The parameters that no call of `shard` has dealt with, by name."""
    done = set()
    for module in root.modules():
        if (mark := registry.mark_of(module)) is not None:
            for attribute, parameter in _torch.tensors.own_parameters(module).items():
                if mark.sharding.runtime is None or attribute in mark.whole or isinstance(parameter, DTensor):
                    done.add(id(parameter))
    return {name: parameter for name, parameter in root.named_parameters() if id(parameter) not in done}


def names_in(root: nn.Module, argument: str, items: Iterable[Any]) -> list[str]:
    """The names of the parameters that such an argument of `shard` stands for."""
    ids = _ids(root, argument, items)
    return [name for name, parameter in root.named_parameters() if id(parameter) in ids]


def _ids(root: nn.Module, argument: str, items: Iterable[Any]) -> set[int]:
    named: dict[str, Any] = dict(root.named_modules(remove_duplicate=False))
    named.update(root.named_parameters(remove_duplicate=False))
    known = {id(value) for value in named.values()}
    ids: set[int] = set()
    for item in [items] if isinstance(items, (str, Tensor, nn.Module)) else items:
        if isinstance(item, str) and item not in named:
            raise ValueError(
                f"{argument} names {item!r}, which the model lacks. Did you mean {nearest(item, named)!r}?"
            )
        item = named[item] if isinstance(item, str) else item
        if id(item) not in known:
            raise ValueError(f"{argument} holds a {type(item).__name__} that is not part of the model.")
        ids.update(map(id, item.parameters() if isinstance(item, nn.Module) else [item]))
    return ids


def _describe(tensors: Iterable[tuple[str, Tensor]], forms: dict[int, Form]) -> Iterator[str]:
    for name, tensor in tensors:
        notes = " frozen" * (isinstance(tensor, nn.Parameter) and not tensor.requires_grad) + " meta" * tensor.is_meta
        if (form := forms.get(id(tensor))) is not None and (form.cut or form.encoding):
            notes += f" as {form.encoding.parts}" if form.encoding else f" cut along {form.cut}"
        yield f"{name} {list(tensor.shape)} {tensor.dtype}{notes}"


def _mark(root: nn.Module, sharding: Sharding, ignored: set[int], replicas: set[int], splits: dict[int, Read]) -> None:
    earlier = registry.mark_of(root)
    number = earlier.model if earlier else next(_model_numbers[sharding.runtime and sharding.runtime.groups.side])
    numel = earlier.model_numel if earlier else sum(parameter.numel() for parameter in root.parameters())
    paths = {module: _torch.stack.plain_name(path) for path, module in root.named_modules()}
    blocks = {module: paths[block] for block in find_block_modules(root) for module in block.modules()}
    for module, path in paths.items():
        own = _torch.tensors.own_parameters(module)
        mark = registry.mark_of(module) or Mark(sharding, path, number, numel, blocks.get(module))
        whole = {name for name, value in own.items() if id(value) in ignored | replicas}
        copies = {name for name, value in own.items() if id(value) in replicas}
        registry.set_mark(module, replace(mark, whole=mark.whole | whole, replicated=mark.replicated | copies))
        reads = {name: splits.get(id(value)) for name, value in own.items() if id(value) in splits or name in copies}
        if reads or generates(type(module)) or (sharding.runtime is not None and saves_itself(type(module))):
            given = mark.sharding
            device = given.device_if_offloaded
            install_reads(module, given.precision.param_dtype, reads, device=device, splits=given.context_ranks > 1)


def _replace_parameters(
    root: nn.Module, fresh: dict[str, Tensor], forms: dict[int, Form], splitters: dict[int, Splitter]
) -> None:
    # A module that an earlier call has marked keeps that call's settings.
    marked = (module for module in root.modules() if (mark := registry.mark_of(module)) and mark.sharding.offload)
    offloaded = {id(parameter) for module in marked for parameter in module.parameters(recurse=False)}

    def cut(value: Tensor, old: Tensor) -> Tensor:
        form = forms[id(old)]
        splitter = splitters[form.expert_ranks]
        if form.encoding is not None and not is_plain(value):
            value = form.encoding.plain(value)
        value = value if form.expert_ranks == 1 else splitter.own_experts(value)
        return splitter.shard(value, form.cut, id(old) in offloaded)

    replacements = {}
    for old in fresh.values():
        replacements[id(old)] = new = nn.Parameter(cut(old, old), old.requires_grad)
        # What a subclass has there is its data.
        vars(new).update({key: value for key, value in vars(old).items() if key not in vars(new) and is_plain(old)})
        if old.is_meta:
            registry.constructors_writes[new] = _torch.tensors.versions([old])[0]
        _torch.autograd.copy_hooks(old, new)
    repoint_optimizers(replacements, cut)
    for module in root.modules():
        own = _torch.tensors.own_parameters(module)
        own.update({name: replacements[id(old)] for name, old in own.items() if id(old) in replacements})
        _torch.tensors.refresh_rnn(module)
        if isinstance(registry.read_of(module, "weight"), FourBits):
            # It is a second reference to all the scales.
            module.quant_state = None  # type: ignore[assignment]
    for name, old in fresh.items():
        retire(old, name)


def _broadcast(tensors: Collection[Tensor], splitter: Splitter) -> None:
    for tensor in tensors:
        if not tensor.is_meta and not _torch.tensors.wraps_others(tensor) and tensor.layout == torch.strided:
            value = splitter.from_first_rank(tensor)
            if value.device != tensor.device:
                tensor.data = value
            elif not torch.equal(value, tensor):
                tensor.copy_(value)


def _after_forward(module: nn.Module, args: Any, output: Any) -> None:
    # Where Dynamo traces this, the end of the compiled call stands in for it.
    if not torch.compiler.is_dynamo_compiling():
        _end_forward(module)


_torch.dynamo.skip_code(_after_forward.__code__)


@torch.compiler.disable
def _end_forward(module: nn.Module) -> None:
    if (mark := registry.mark_of(module)) and (runtime := mark.sharding.runtime) and runtime.outermost == id(module):
        runtime.end_forward()


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _torch.tensors.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
