"""Takes a captured graph through AOTAutograd and the passes, and then through Inductor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.backend import kernel_order
from yafsdp_compile.backend.caching import Interface, cache_key
from yafsdp_compile.backend.capture import Captured
from yafsdp_compile.backend.idle import IdleGradients, Reach
from yafsdp_compile.backend.options import Options
from yafsdp_compile.backend.watching import watching_names
from yafsdp_compile.passes import ops, verify
from yafsdp_compile.passes.graphs import Graphs, copy_module
from yafsdp_compile.passes.nodes import fake_mode
from yafsdp_compile.passes.pipeline import run_passes
from yafsdp_compile.passes.programs import program_of
from yafsdp_compile.passes.recompute_weights import recompute_weights
from yafsdp_compile.schedule.hardware import Hardware, Topology
from yafsdp_compile.schedule.layout import ALIGNMENT

# Takes a list of arguments, which it may empty.
Boxed = Callable[[list[Any]], Any]
# Gives compiled code what it needs to run.
Connect = Callable[[Interface, Boxed], Boxed]
Observer = Callable[[str, Graphs], None]


class Target(NamedTuple):
    """What a graph is planned for. `model_numel` counts the parameters of the model that it belongs to."""

    topology: Topology
    hardware: Hardware
    model_numel: int


def lower(
    module: GraphModule,
    captured: Captured,
    target: Target,
    options: Options,
    connect: Connect,
    observe: Observer | None = None,
    is_piece: bool = False,
    dry: bool = False,
) -> Callable[..., Any]:
    """`observe` sees the graphs as "traced", and again after each pass, unless the cache has the result.

    If it is `dry`, no code is generated.
    """
    backward: GraphModule | None = None
    graphs: Graphs | None = None
    reach: Reach | None = None
    is_part = 2 * sum(weight.numel for weight in captured.weights) <= target.model_numel

    def partition(joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        nonlocal backward, reach
        recompute_weights(joint, kwargs["num_fwd_outputs"])
        forward, backward = _torch.inductor.min_cut_partition(joint, inputs, **kwargs)
        reach = Reach.of(backward.graph)
        return forward, backward

    def rewrite(forward: GraphModule, is_inference: bool) -> Graphs:
        # AOTAutograd goes on using its own graphs, which must not gain the arena as an input.
        pair = copy_module(forward), None if is_inference or backward is None else copy_module(backward)
        new = Graphs(*pair, captured.weights, captured.device, target.topology, target.hardware, options.memory_budget)
        new.part = is_part
        for part in new.modules.values() if options.inductor else ():
            # Inductor would do this later, and a copy that vanishes then lengthens a weight's life.
            _torch.inductor.remove_noops(part)
        after_pass("traced", new)
        run_passes(new, list(map(watching_names, options.passes)) if is_piece else options.passes, after_pass)
        return new

    def after_pass(name: str, current: Graphs) -> None:
        for direction, part in current.modules.items():
            _torch.dynamo.log_artifact(f"yafsdp_{name}_{direction}", lambda part=part: _text(part))  # type: ignore[misc]
        if observe is not None:
            observe(name, current)

    def compile_graph(original: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Boxed:
        nonlocal graphs
        is_backward = kwargs.get("is_backward", False)
        if not is_backward:
            graphs = rewrite(original, kwargs.get("is_inference", False))
        assert graphs is not None
        rewritten = graphs.modules["backward" if is_backward else "forward"]
        interface = Interface.of(graphs, reach if is_backward else None)
        if options.inductor and not dry:
            return cache.hold(interface, _generate(rewritten, original, inputs, graphs, options, kwargs))
        return _torch.inductor.boxed(connect(interface, lambda args: torch.fx.Interpreter(rewritten).boxed_run(args)))

    layouts = [replace(weight, name="") for weight in captured.weights]
    facts = layouts, captured.device.type, target.topology, target.hardware, options.memory_budget, is_part
    cache = _torch.caches.Cache(None if dry else cache_key(list(options.passes), *facts), connect)
    patches = options.inductor_patches if options.inductor else None
    return _torch.inductor.trace_autograd(module, captured.inputs, partition, compile_graph, patches, cache)


def lower_plain(module: GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    """A graph that reads no sharded parameter."""
    idle, reaches, patches = IdleGradients(), list[Reach](), dict(options.inductor_config)
    if not any(isinstance(value, torch.Tensor) and value.requires_grad for value in inputs):
        return _torch.inductor.compile_with_inductor(module, inputs, patches)

    def partition(joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = _torch.inductor.min_cut_partition(joint, inputs, **kwargs)
        reaches.append(Reach.of(backward.graph))
        return forward, backward

    def compile_graph(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Boxed:
        code = _torch.inductor.generate_code(graph, inputs, patches, **kwargs)
        return cache.hold(reaches[-1] if kwargs.get("is_backward") else None, code)

    def connect(reach: Reach | None, code: Boxed) -> Boxed:
        idle.reach = reach or idle.reach
        return idle.around(code) if reach else code

    def run(*args: Any) -> Any:
        first = _torch.autograd.next_node_number()
        idle.watch(outputs := compiled(*args), first)
        return outputs

    cache = _torch.caches.Cache(cache_key([]), connect)
    compiled = _torch.inductor.trace_autograd(module, inputs, partition, compile_graph, patches, cache)
    return run


def _text(module: GraphModule) -> str:
    return module.print_readable(print_output=False, include_stride=True)


def _generate(
    rewritten: GraphModule,
    original: GraphModule,
    inputs: Sequence[Any],
    graphs: Graphs,
    options: Options,
    kwargs: dict[str, Any],
) -> Boxed:
    # Inductor edits the graph that it is given, and reports show ours.
    module = copy_module(rewritten)
    module.graph.output_node().meta.update(original.graph.output_node().meta)
    program = program_of(graphs, kwargs.get("is_backward", False))
    arena, trained = [], program.members("reduce_start")
    for node in module.graph.find_nodes(op="placeholder")[len(inputs) :]:
        # The graph gets only the part that it reads, which leaves the runtime free to move the gradients.
        with fake_mode(module.graph):
            node.meta["val"] = node.meta["val"].new_empty(
                (program.weight_bytes or ALIGNMENT) // node.meta["val"].itemsize
            )
        arena.append(node.meta["val"])

    patches = options.inductor_patches
    for kind, check in (
        (_torch.inductor.GraphCheck, lambda graph: verify.verify(graph, graphs.weights, trained, program.arena_bytes)),
        (_torch.inductor.KernelCheck, kernel_order.check_kernel_order),
    ):
        users_pass = patches.get(kind.option, getattr(_torch.inductor.inductor_config(), kind.option))
        patches[kind.option] = kind(
            check, [verify.__file__, kernel_order.__file__, _torch.inductor.__file__], users_pass
        )
    _torch.inductor.finish_reads_before(ops.ARENA_OPS)
    return _torch.inductor.generate_code(module, [*inputs, *arena], patches, **kwargs)
