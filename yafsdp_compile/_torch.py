"""Every private torch API that this package uses, so that a new torch breaks one file."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any, NoReturn

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_current_node
from torch._guards import CompileContext, detect_fake_mode
from torch._inductor import custom_graph_pass
from torch._logging import trace_structured
from torch._subclasses.fake_tensor import is_fake
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "OptimizedModule",
    "StridedShard",
    "detect_fake_mode",
    "is_fake",
    "skip_code",
    "tree_leaves",
    "tree_map_only",
]

SLOW_IMPORTS = ("torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor")


# Modules and tensors


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def refresh_rnn(module: Any) -> None:
    """An RNN keeps a second list of its parameters."""
    module._flat_weights = [module._parameters.get(name) for name in module._flat_weights_names]


def version(tensor: Tensor) -> int:
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def copy_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def was_written(tensor: Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def has_aliases(tensor: Tensor) -> bool:
    # The tensor counts once, and so does the Python object for its storage.
    return storage_users(tensor) > 2


def plain_tensor_methods() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


# The attributes under which `torch.compile` and `checkpoint_wrapper` keep the module that they wrap.
WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def storage_users(tensor: Tensor) -> int:
    """Rises by one with each view or alias of `tensor`."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def become(old: Tensor, new: Tensor) -> None:
    """Gives `old` the data and device of `new`, which is of the same class and is used up.

    `torch.utils.swap_tensors` would lose the attributes of `old`, and refuses any tensor that has a weak
    reference to it, as the weights of `nn.LSTM` do.
    """
    torch._C._swap_tensor_impl(old, new)  # type: ignore[attr-defined]
    if hasattr(new, "_local_tensor"):
        old._local_tensor = new._local_tensor  # type: ignore[attr-defined]
    # Hooks stay on the Python object, but autograd learns of them only when they are assigned.
    if old._backward_hooks:
        old._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        old._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


# DTensor and process groups


def local_tensor(tensor: Tensor) -> Tensor:
    return tensor._local_tensor  # type: ignore[attr-defined]


def wrap_like(local: Tensor, model: Tensor) -> Tensor:
    """`DTensor.from_local` with the layout of `model`, at a tenth of the cost."""
    return DTensor(local, model._spec, requires_grad=False)  # type: ignore[attr-defined,call-arg,arg-type]


def finish_collective(tensor: Tensor) -> Tensor:
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def join_meshes(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate([outer, inner])


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout  # type: ignore[attr-defined]


def group_backend(group: dist.ProcessGroup, device: torch.device) -> str:
    return group._get_backend(device).name().lower()


def group_devices(group: dist.ProcessGroup) -> set[str]:
    return {device.type for device in group._device_types}


def unlisted_gloo_group(name: str, ranks: list[int], timeout: timedelta) -> dist.ProcessGroup:
    """A group that only `ranks` make, and that torch does not count.

    `new_group` names a group by how many came before it, so it hangs if ranks have made different numbers.
    """
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    place = ranks.index(dist.get_rank()), len(ranks)
    group, kind = dist.ProcessGroup(store, *place), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, *place, timeout))
    return group


def all_gather_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> dist.Work:
    options = torch._C._distributed_c10d.AllgatherOptions()
    options.asyncOp = True
    call = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return call(outputs, inputs, options)


def reduce_scatter_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> dist.Work:
    options = dist.ReduceScatterOptions()
    options.asyncOp = True
    call = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return call(outputs, inputs, options)


# Autograd


def backward_id() -> int | None:
    """Identifies the backward pass that this thread is running, if any."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


def backward_fills_grads() -> bool:
    """True in a plain `backward()`; false in `autograd.grad` and in `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_last_in_backward(output: Tensor) -> None:
    output.grad_fn._set_sequence_nr(0)  # type: ignore[union-attr]


def profiler_enabled() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


set_grad_enabled = torch._C._set_grad_enabled


# The call stack

MODULE_CALL = nn.Module._call_impl.__code__


def frames() -> Iterator[FrameType]:
    """The caller's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def compiled_callable(frame: FrameType) -> Any:
    """What was passed to `torch.compile`, if `frame` is the wrapper that it returned."""
    if frame.f_code.co_name != "compile_wrapper" or frame.f_globals["__name__"] != "torch._dynamo.eval_frame":
        return None
    function = frame.f_locals["fn"]
    if getattr(function, "__code__", None) is not None and function.__code__.co_name == "inner":
        function = getattr(function, "__wrapped__", function)
    return getattr(function, "__self__", function)


def unwrap(module: nn.Module) -> nn.Module:
    while isinstance(module, OptimizedModule):
        module = module._orig_mod
    return module


def backend_of(module: nn.Module) -> Any:
    """The backend function that `torch.compile(module)` or `module.compile()` was given, if any."""
    if isinstance(module, OptimizedModule):
        backend = module.dynamo_ctx.callback
    elif (call := vars(module).get("_compiled_call_impl")) is not None:
        cells = dict(zip(call.__code__.co_freevars, call.__closure__ or ()))
        backend = cells["callback"].cell_contents if "callback" in cells else None
    else:
        return None
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(backend, "compiler_fn", None):
        backend = inner
    return backend


# Dynamo


def dynamo_is_running() -> bool:
    return CompileContext.try_get() is not None


def dynamo_is_propagating() -> bool:
    """Whether Dynamo is calling a function on fake tensors, to learn what it returns."""
    return get_current_node() is not None


def allow_fallback() -> None:
    """Lets Dynamo run a frame eagerly if AOTAutograd cannot trace it, which `allow_in_graph` has turned off."""
    InstructionTranslator.current_tx().output.has_user_defined_allowed_in_graph = False


def restart_tracing() -> NoReturn:
    # This is the one restart that a backend may raise, and the one that keeps the old trace's decisions.
    InstructionTranslator.current_tx().speculation_log.clear()
    raise TensorifyScalarRestartAnalysis


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def detach_dynamo_graph(module: GraphModule) -> torch.fx.Graph:
    """Gives `module` a copy of its graph. Dynamo still needs the inputs of the original to call the result."""
    old, new = module.graph, torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for node in old.nodes:
        copies[node] = new.node_copy(node, copies.__getitem__)
        if node.op == "placeholder":
            copies[node]._dynamo_source = getattr(node, "_dynamo_source", None)  # type: ignore[attr-defined]
    module.graph = new
    return new


def add_dynamo_input(module: GraphModule, name: str, value: Tensor) -> Node:
    with module.graph.inserting_before(next(iter(module.graph.nodes))):
        node = module.graph.placeholder(name)
    node.meta["example_value"] = value
    node._dynamo_source = None  # type: ignore[attr-defined]
    return node


def log_artifact(name: str, text: Callable[[], str]) -> None:
    """Adds to the `TORCH_TRACE` log, if there is one."""
    trace_structured("artifact", metadata_fn=lambda: {"name": name, "encoding": "string"}, payload_fn=text)


# AOTAutograd and Inductor, which are imported on first use because they take seconds to load

Compiler = Callable[..., Any]


def inductor_config() -> Any:
    from torch._inductor import config

    return config


def inductor_modes() -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options()


class _Check:
    """Runs the user's own passes and then a check, in a way that Inductor's cache can key."""

    def __init__(self, check: Callable[..., None], files: Sequence[str], earlier: Any) -> None:
        self.check, self.key = check, custom_graph_pass.get_hash_for_files(tuple(files))
        self.earlier = list(earlier) if isinstance(earlier, (list, tuple)) else [earlier] if earlier else []

    def uuid(self) -> Any:
        keys = [step.uuid() if hasattr(step, "uuid") else None for step in self.earlier]
        return None if None in keys else (self.key, *keys)


class GraphCheck(_Check, custom_graph_pass.CustomGraphPass):
    """Calls `check(graph)` after Inductor's own rewrites."""

    option = "post_grad_custom_post_pass"

    def __call__(self, graph: torch.fx.Graph) -> None:
        for step in (*self.earlier, self.check):
            step(graph)


@dataclass(frozen=True)
class Kernel:
    """`operator` is set if the kernel calls one. `reads` names buffers, each by the one that owns its memory."""

    operator: Any
    origins: Collection[Node]
    reads: set[str]


class KernelCheck(_Check, getattr(custom_graph_pass, "CustomSchedulerPass", object)):  # type: ignore[misc]
    """Calls `check(graph, kernels)` once Inductor has fused and ordered the kernels."""

    option = "_post_fusion_custom_pass"

    def __call__(self, nodes: list[Any]) -> list[Any]:
        from torch._inductor.dependencies import WeakDep
        from torch._inductor.virtualized import V

        for step in self.earlier:
            nodes = step(nodes)
        owners = _owners(buffer for buffer in V.graph.buffers if not buffer.get_mutation_names())
        kernels = []
        for part in (part for node in nodes for part in node.get_nodes()):
            # Each mutation gives a buffer a new name. A weak dependency only orders two kernels.
            names = (read.name for read in part.read_writes.reads if not isinstance(read, WeakDep))
            reads = (part.scheduler.mutation_real_name.get(name, name) for name in names)
            operator = getattr(part.node, "op_overload", None)
            kernels.append(Kernel(operator, part.node.origins, {owners.get(name, name) for name in reads}))
        self.check(V.graph.module.graph, kernels)
        return nodes


def _owners(buffers: Iterable[Any]) -> dict[str, str]:
    """Finds the buffers that are views of others. A view that Inductor leaves to torch has a name of its own."""
    owners: dict[str, str] = {}
    for buffer in buffers:
        for source in buffer.get_inputs_that_alias_output():
            owners[buffer.get_name()] = owners.get(source, source)
    return owners


def min_cut_partition(joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, inputs, **kwargs)


def remove_noops(module: GraphModule) -> None:
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    remove_noop_ops(module.graph)


@functools.cache
def finish_reads_before(ops: tuple[Any, ...]) -> None:
    """Has Inductor compute what reads the tensors in each operator's first argument before it calls the operator.

    It computes elementwise results lazily, and by itself would flush them only after the mutation.
    """
    from torch._inductor.lowering import fallback_handler, lowerings
    from torch._inductor.virtualized import V

    def lowering(op: Any) -> Any:
        call = fallback_handler(op)

        def lower(mutated: Any, *args: Any) -> Any:
            for name in (tensor.get_name() for tensor in mutated):
                V.graph.mark_buffer_mutated(name)
                # Otherwise each operator would go through the readers of all that came before it.
                V.graph.name_to_users.pop(name, None)
            return call(mutated, *args)

        return lower

    lowerings.update({op: lowering(op) for op in ops})


def generate_code(module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any], **kwargs: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx_inner

    for node in module.graph.nodes:
        # Patterns do not match across a mutation, but these numbers date from before the arena's operators.
        node.meta.pop("mutation_region_id", None)
    with inductor_config().patch(patches):
        return compile_fx_inner(module, inputs, **kwargs)


def compile_with_inductor(module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=patches)


def boxed(function: Callable[[list[Any]], Any]) -> Any:
    """Marks a function that takes one list of arguments and may empty it."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def trace_autograd(
    module: GraphModule,
    inputs: Sequence[Any],
    partition: Compiler,
    compile_graph: Compiler,
    inductor_patches: dict[str, Any] | None,
) -> Callable[..., Any]:
    """Runs AOTAutograd, with Inductor's decompositions and joint passes unless `inductor_patches` is None.

    `compile_graph(module, inputs, is_backward=..., is_inference=..., ...)` gets each ATen graph.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config as aot_config
    from torch._inductor.compile_fx import compile_fx

    class Partitioner(custom_graph_pass.CustomPartitionerFn):
        def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
            return partition(gm, joint_inputs, **kwargs)

        def uuid(self) -> None:
            return None

    # A hit in AOTAutograd's cache would skip the passes, and with them the schedule that the runtime needs.
    with aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        if inductor_patches is None:
            return aot_autograd(
                fw_compiler=compile_graph,
                bw_compiler=lambda *args: compile_graph(*args, is_backward=True),
                inference_compiler=lambda *args: compile_graph(*args, is_inference=True),
                partition_fn=partition,
                keep_inference_input_mutations=True,
            )(module, inputs)
        with inductor_config().patch({**inductor_patches, "custom_partitioner_fn": Partitioner()}):
            return compile_fx(module, inputs, inner_compile=compile_graph)  # type: ignore[return-value]


# Tracing without running, for reports


def fake_mode(guesses: list[str] | None = None) -> Any:
    """A mode whose tensors have no memory. With `guesses`, reading a value gives zero and is noted there."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

    class Guessing(FakeTensorMode):
        def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            try:
                return super().dispatch(func, types, args, kwargs or {})
            except DataDependentOutputException:
                if guesses is None or func is not torch.ops.aten._local_scalar_dense.default:
                    raise
                guesses.append(str(func))
                return 0.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0

    return Guessing(allow_non_fake_inputs=True)


def size_hint(size: Any) -> int:
    """The example value of a size, without adding a guard. A size that depends on data counts as 1."""
    hint = size.node.hint if isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)) else size
    return 1 if hint is None else hint


@contextlib.contextmanager
def scratch_dynamo() -> Iterator[Callable[[], list[tuple[str, str]]]]:
    """Afterwards Dynamo forgets what it learnt, and keeps all code that it had compiled before.

    Yields a function that lists the graph breaks so far, each as a message and a place, which may be empty.
    """
    from collections import defaultdict

    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
    from torch._dynamo import pgo, utils
    from torch._dynamo.convert_frame import input_codes
    from torch._dynamo.exc import BackendCompilerFailed

    def seen() -> dict[int, Any]:
        return {id(code): code for reference in input_codes.seen if (code := reference()) is not None}

    count = getattr(torch._C._dynamo.eval_frame, "_get_total_cache_entry_count", _debug_get_cache_entry_list)
    in_use = {key: code for key, code in seen().items() if count(code)}

    def forget() -> None:
        for key, code in seen().items():
            if key not in in_use:
                reset_code(code)

    def breaks() -> list[tuple[str, str]]:
        found = []
        for reason in utils.graph_break_reasons[known:]:
            frames = reason.user_stack[-1:]
            found.append((reason.reason, "".join(f"{frame.filename}:{frame.lineno}" for frame in frames)))
        # A break that makes Dynamo skip a frame is only counted.
        return found + [(text, "") for key in ("graph_break", "unimplemented") for text in utils.counters[key]]

    known, counters, shapes = len(utils.graph_break_reasons), dict(utils.counters), pgo._CODE_STATE
    forget()
    utils.counters.clear()
    pgo._CODE_STATE = defaultdict(pgo.CodeState)
    try:
        yield breaks
    except BackendCompilerFailed as error:
        raise error.inner_exception from None
    finally:
        forget()
        del utils.graph_break_reasons[known:]
        utils.counters.clear()
        utils.counters.update(counters)
        pgo._CODE_STATE = shapes


def break_reason(module: GraphModule) -> str:
    """Dynamo's message about the graph break that ends its graph, or nothing."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason.reason if reason is not None and reason.graph_break else ""


def patient_dynamo(recompiles: int) -> Any:
    """Lets Dynamo recompile often, and trace a checkpointed region that has side effects, as transformers' have."""
    return torch._dynamo.config.patch(
        recompile_limit=recompiles,
        accumulated_recompile_limit=recompiles,
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )


def break_place(module: GraphModule) -> str:
    """The file and line of the graph break that ends Dynamo's graph, or nothing."""
    reason = getattr(module, "compile_subgraph_reason", None)
    frames = reason.user_stack[-1:] if reason is not None and reason.graph_break else []
    return "".join(f"{frame.filename}:{frame.lineno}" for frame in frames)


NEEDS_VALUES = (
    torch._subclasses.fake_tensor.DataDependentOutputException,
    torch._subclasses.fake_tensor.DynamicOutputShapeException,
)
