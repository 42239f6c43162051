"""AOTAutograd and Inductor. The parts that take seconds to load are imported on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
from torch._functorch import config as autograd_config
from torch._guards import TracingContext
from torch._inductor import config, custom_graph_pass, list_mode_options
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from yafsdp_compile._torch.caches import Cache

__all__ = ["autograd_config", "config", "list_mode_options"]

Compiler = Callable[..., Any]
# Without it, Inductor guards on the sizes at which it fuses a norm's two reductions, and each range compiles again.
_ANY_SIZE = "mix_order_reduction_non_strict_mode"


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
class ScheduledKernel:
    """`operator` is set if the kernel calls one. `reads` names buffers, each by the one that owns its memory."""

    operator: Any
    origins: Collection[Node]
    reads: set[str]


class KernelCheck(_Check, getattr(custom_graph_pass, "CustomSchedulerPass", object)):  # type: ignore[misc]
    """Calls `check(graph, kernels)` once Inductor has fused and ordered the kernels."""

    option = "_post_fusion_custom_pass"

    def __call__(self, nodes: list[Any]) -> list[Any]:
        from torch._inductor.dependencies import WeakDep

        for step in self.earlier:
            nodes = step(nodes)
        owners = _owners(buffer for buffer in V.graph.buffers if not buffer.get_mutation_names())
        kernels = []
        for part in (part for node in nodes for part in node.get_nodes()):
            # Each mutation gives a buffer a new name. A weak dependency only orders two kernels.
            names = (read.name for read in part.read_writes.reads if not isinstance(read, WeakDep))
            reads = (part.scheduler.mutation_real_name.get(name, name) for name in names)
            operator = getattr(part.node, "op_overload", None)
            kernels.append(ScheduledKernel(operator, part.node.origins, {owners.get(name, name) for name in reads}))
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


def saving_at_most(share: float, cost: Callable[[Node], float]) -> Any:
    """A context in which the partitioner saves this share of activations, and recomputes what has the least `cost`."""

    class Estimator(custom_graph_pass.CustomRuntimeEstimator):
        def __call__(self, node: Node) -> float:
            return cost(node)

        def uuid(self) -> None:
            return None

    # At exactly 0 torch ignores all tags, and would draw random numbers anew.
    settings: dict[str, Any] = {"activation_memory_budget": max(share, 1e-6)}
    if autograd_config.activation_memory_budget_runtime_estimator == "flops":
        settings["activation_memory_budget_runtime_estimator"] = Estimator()
    return autograd_config.patch(settings)


def remove_noops(module: GraphModule) -> None:
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    remove_noop_ops(module.graph)


@functools.cache
def finish_reads_before(ops: tuple[Any, ...]) -> None:
    """Has Inductor compute what reads the tensors in each operator's first argument before it calls the operator.

    It computes elementwise results lazily, and by itself would flush them only after the mutation.
    """
    from torch._inductor.lowering import fallback_handler, lowerings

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
    if any(isinstance(one, torch.SymInt) for one in inputs) and hasattr(config.triton, _ANY_SIZE):
        patches = {f"triton.{_ANY_SIZE}": True, **patches}
    # Inductor's key leaves out which inputs its code may write over.
    tag = f"{torch.compiler.config.cache_key_tag}{donated() if kwargs.get('is_backward') else ''}"
    with config.patch(patches), torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
        return compile_fx_inner(module, inputs, **kwargs)


def donated() -> tuple[int, ...]:
    """The positions of the inputs that the backward which is being compiled may write over."""
    return tuple(getattr(TracingContext.get().fw_metadata, "bw_donated_idxs", None) or ())


def donate(position: int) -> bool:
    """Adds one to those, unless the user has turned donation off."""
    if (positions := getattr(TracingContext.get().fw_metadata, "bw_donated_idxs", None)) is not None:
        positions.append(position)
    return positions is not None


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
    cache: Cache,
) -> Callable[..., Any]:
    """Runs AOTAutograd, with Inductor's decompositions and joint passes unless `inductor_patches` is None.

    `compile_graph(module, inputs, is_backward=..., is_inference=..., ...)` gets each ATen graph.
    """
    from torch._decomp import get_decompositions
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.compile_fx import compile_fx

    class Partitioner(custom_graph_pass.CustomPartitionerFn):
        def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
            return partition(gm, joint_inputs, **kwargs)

        def uuid(self) -> str | None:
            return cache.key

        def __reduce__(self) -> Any:
            # Inductor's settings are pickled to make the key, and copied to be kept.
            return str, (cache.key,)

        def __deepcopy__(self, memo: object) -> Partitioner:
            return self

    def compile_donating(*args: Any, **kwargs: Any) -> Any:
        """Backward may write over saved tensors. torch would then refuse `retain_graph`, but our code copies them."""
        code = compile_graph(*args, **kwargs)
        facts = TracingContext.get().fw_metadata
        if kwargs.get("is_backward") and facts is not None and facts.bw_donated_idxs:
            code.donated = tuple(facts.bw_donated_idxs)
            facts.bw_donated_idxs.clear()
        return code

    # torch's default takes backward to run in the autocast of forward, which no loop does, and so undoes its islands.
    assumed = autograd_config.backward_pass_autocast
    autocast = autograd_config.patch(backward_pass_autocast="off" if assumed == "same_as_forward" else assumed)
    with autocast, cache.in_use():
        if inductor_patches is None:
            return aot_autograd(
                fw_compiler=compile_graph,
                bw_compiler=lambda *args: compile_donating(*args, is_backward=True),
                inference_compiler=lambda *args: compile_graph(*args, is_inference=True),
                partition_fn=partition,
                keep_inference_input_mutations=True,
                # Its fake result has other strides than its real one, on which a later `view` would fail.
                decompositions=get_decompositions([torch.ops.aten.softplus_backward]),  # type: ignore[arg-type]
            )(module, inputs)
        with config.patch({**inductor_patches, "custom_partitioner_fn": Partitioner()}):
            return compile_fx(module, inputs, inner_compile=compile_donating)  # type: ignore[return-value]
